/* Opens the file that the walk has found, and tells the owner that the client is up. */
#include "base/crc32c.h"
#include "nfs/client/private.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* It reads /proc, because umask() can only read the mask by setting it, for every thread. */
uint32_t nfs_new_file_mode(void) {
    static const char label[] = "Umask:";
    uint32_t mask = 077;
    FILE *status = fopen("/proc/thread-self/status", "re");
    for (char line[128]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, label, strlen(label)) == 0)
            mask = (uint32_t)strtoul(line + strlen(label), NULL, 8);
    if (status)
        (void)fclose(status);
    return 0666 & ~mask;
}

void nfs_update_file_info(struct nfs_client *client) {
    const struct remote_attributes *attributes = &client->attributes;
    struct nfs_file_info *file_info = &client->file_info;
    file_info->size_bytes = max64(file_info->size_bytes, min64(attributes->size_bytes, INT64_MAX));
    (void)snprintf(file_info->version, sizeof file_info->version,
                   "%" PRIx64 ".%" PRIx64 ".%" PRIx64, attributes->size_bytes,
                   attributes->modified_ns, attributes->changed_ns);
}

void nfs_operation_done(struct nfs_client *client) {
    if (client->state != NFS_OPENING)
        return;
    client->operation = &client->plain_open;
    client->was_opened = true;
    client->state = NFS_UP;
    client->handler->up(client->owner);
}

static void complete_open(struct nfs_client *client) {
    struct nfs_file_info *file_info = &client->file_info;
    if (client->state != NFS_OPENING)
        return;
    if (!file_info->transfer_bytes || !file_info->calls_max) {
        nfs_fail_step(client, EPROTO, "the server allows no room for data");
        return;
    }
    file_info->transfer_bytes =
        min32(file_info->transfer_bytes, client->connection->payload_bytes_max);
    if (file_info->transfer_bytes > PAGE_BYTES)
        file_info->transfer_bytes &= ~(uint32_t)(PAGE_BYTES - 1);
    uint32_t minor_version = client->ops->major_version == 3 ? 0 : client->session.minor_version;
    static const char *const names[] = {"NFSv3", "NFSv4.1", "NFSv4.2"};
    file_info->has_holes = minor_version == 2;
    file_info->has_lease = minor_version > 0;
    (void)snprintf(file_info->transport, sizeof file_info->transport, "%s over %s",
                   names[minor_version], client->connection->transport);
    if (!client->was_opened) {
        nfs_update_file_info(client);
        (void)snprintf(file_info->identity, sizeof file_info->identity, "nfs.%s.%" PRIu64 ".%08x",
                       address_host_text(&client->options.first_address).text,
                       client->attributes.fileid,
                       crc32c_add(CRC32C_START, client->handle.bytes, client->handle.length_bytes));
    }
    nfs_operation_done(client);
}

bool nfs_require_regular_file(struct nfs_client *client) {
    if (client->attributes.type == NFS4_DIRECTORY)
        nfs_fail_step(client, EISDIR, "it is a directory; add a file's name to the URL");
    else if (client->attributes.type != NFS4_REGULAR)
        nfs_fail_step(client, EINVAL, "it is not a regular file");
    return client->attributes.type == NFS4_REGULAR;
}

uint32_t nfs_finish_open(struct nfs_client *client, uint32_t status) {
    if (!status)
        complete_open(client);
    return status;
}

uint32_t nfs_finish_open_after_resize(struct nfs_client *client, uint32_t status) {
    return nfs_send_step_if_ok(client, status, &client->ops->getattr, nfs_finish_open);
}

static uint32_t extend_if_short(struct nfs_client *client, uint32_t status) {
    const struct nfs_open_options *options = &client->options;
    if (!options->creates || client->attributes.size_bytes >= options->size_bytes)
        return nfs_finish_open(client, status);
    client->changes = (struct remote_changes){CHANGE_SIZE, .size_bytes = options->size_bytes};
    return nfs_send_step_if_ok(client, status, &client->ops->setattr, nfs_finish_open_after_resize);
}

static uint32_t rights_known(struct nfs_client *client, uint32_t status) {
    if (!status && !(client->rights & NFS_ACCESS_READ))
        return NFS4ERR_ACCESS;
    client->file_info.read_only = !(client->rights & NFS_ACCESS_MODIFY);
    return nfs_send_step_if_ok(client, status, &client->ops->open, client->after_open);
}

void nfs_open_for_io(struct nfs_client *client, nfs_continuation *next) {
    client->after_open = next;
    if (nfs_require_regular_file(client))
        nfs_send_step_then(client, &client->ops->access, rights_known);
}

void nfs_reopen(struct nfs_client *client) {
    nfs_send_step_then(client, &client->ops->open, nfs_finish_open);
}

void nfs_open_and_extend(struct nfs_client *client) {
    nfs_open_for_io(client, extend_if_short);
}
