#include "cli/selftest/test_client.h"

#include "rdma/strict/strict.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

/* Those on TCP come last, for comparison. */
const struct tested_protocol tested_protocols[] = {
    {"iSER", "iser", SERVICE_ISER, RAM_SERVER_TARGET, ""},
    {"SRP", "srp", SERVICE_SRP, RAM_SERVER_SRP_GUID, ""},
    {"NVMe over RDMA", "nvme+rdma", SERVICE_NVME, RAM_SERVER_SUBSYSTEM, ""},
    {"NFS 3 over RDMA", "nfs", SERVICE_NFS_RDMA, NULL, "?proto=rdma&version=3"},
    {"NFS 4.1 over RDMA", "nfs", SERVICE_NFS_RDMA, NULL, "?proto=rdma&version=4.1"},
    {"iSCSI over TCP", "iscsi", SERVICE_ISCSI, RAM_SERVER_TARGET, ""},
    {"NFS 4.1 over TCP", "nfs", SERVICE_NFS, NULL, "?proto=tcp&version=4.1"},
};

const size_t tested_protocol_count = array_length(tested_protocols);

void test_client_fail(struct test_client *client, const char *format, ...) {
    if (client->has_failed)
        return;
    client->has_failed = true;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(client->error.message, sizeof client->error.message, format, arguments);
    va_end(arguments);
}

static void take_notice(void *client, const char *text) {
    test_client_fail(client, "%s", text);
}

static bool set_options(struct penstock *disk, const struct ram_server *server, unsigned lun) {
    const struct rdma_options *rdma = &server->machine->rdma;
    char name[sizeof RAM_SERVER_HOST_PREFIX + sizeof server->keys[lun].text];
    (void)snprintf(name, sizeof name, RAM_SERVER_HOST_PREFIX "%s", server->keys[lun].text);
    char nqn[sizeof RAM_SERVER_NQN_PREFIX + sizeof server->keys[lun].text];
    (void)snprintf(nqn, sizeof nqn, RAM_SERVER_NQN_PREFIX "%s", server->keys[lun].text);
    const char *const options[][2] = {
        {"rdma", rdma->mode == RDMA_VERBS ? "verbs" : "builtin"},
        {"rdma_profile", rdma->profile ? rdma->profile->name : NULL},
        {"mpa_crc", rdma->without_mpa_crc ? "off" : "on"},
        {"initiator_name", name},
        {"host_nqn", nqn},
        {"keep_alive", "600"}, /* a handle lies idle while the other's data is checked */
        {"port_id", server->keys[lun].text},
    };
    for (size_t index = 0; index < array_length(options); index++)
        if (options[index][1] &&
            penstock_set_option(disk, options[index][0], options[index][1]) < 0)
            return false;
    return true;
}

static bool open_lun(struct penstock *disk, const struct tested_protocol *protocol,
                     const struct ram_server *server, unsigned lun) {
    char path[3 * sizeof server->export_path], url[sizeof path + 256];
    struct address address = server->machine->address;
    address_set_port(&address, server->ports[protocol->service]);
    text_percent_encode(path, sizeof path, server->export_path, "/");
    if (protocol->target)
        (void)snprintf(url, sizeof url, "%s://%s/%s/%u%s", protocol->scheme,
                       address_text(&address).text, protocol->target,
                       lun + (protocol->service == SERVICE_NVME), protocol->options);
    else
        (void)snprintf(url, sizeof url, "%s://%s%s/%s%s", protocol->scheme,
                       address_text(&address).text, path, server->keys[lun].text,
                       protocol->options);
    return set_options(disk, server, lun) && penstock_open(disk, url) == 0;
}

void test_client_open(struct test_client *client, const struct tested_protocol *protocol,
                      const struct ram_server *server) {
    *client = (struct test_client){0};
    for (unsigned lun = 0; lun < LUN_COUNT && !client->has_failed; lun++) {
        struct penstock *disk = client->disks[lun] = penstock_create();
        if (!disk)
            test_client_fail(client, "cannot start the client: %s", errno_text(errno));
        else if (!open_lun(disk, protocol, server, lun))
            test_client_fail(client, "%s", penstock_error(disk));
        else
            penstock_on_notice(disk, take_notice, client);
    }
}

void test_client_close(struct test_client *client, unsigned first_lun) {
    for (unsigned lun = first_lun; lun < LUN_COUNT; lun++) {
        if (client->disks[lun])
            penstock_destroy(client->disks[lun]);
        client->disks[lun] = NULL;
    }
}
