#include "server/announce.h"

#include "base/text.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-"

/* Text that needs it is quoted for the shell, as $'...'. */
static void print_shell_word(FILE *out, const char *text, const char *plain_characters) {
    bool is_plain = text[strspn(text, plain_characters)] == '\0';
    (void)fputs(is_plain ? "" : "$'", out);
    for (; *text; text++)
        (void)fprintf(out, *text == ' ' || strchr(plain_characters, *text) ? "%c" : "\\x%02x",
                      (uint8_t)*text);
    (void)fputs(is_plain ? "" : "'", out);
}

/* The LUNs or NSIDs that at least one host of a target can see. */
struct lun_numbers {
    bool is_used[UINT16_MAX + 1];
    unsigned end;
};

static void collect_numbers(struct lun_numbers *numbers, const struct catalog_target *target) {
    memset(numbers->is_used, 0, numbers->end);
    numbers->end = 0;
    for (size_t rule = 0; rule < target->rule_count; rule++) {
        const struct disk_map *map = &target->rules[rule].map;
        for (size_t index = 0; index < map->count; index++) {
            numbers->is_used[map->entries[index].number] = true;
            numbers->end = max32(numbers->end, map->entries[index].number + 1U);
        }
    }
}

static void print_urls(FILE *out, const char *scheme, const struct catalog_portal *portal,
                       const char *target, const struct lun_numbers *numbers) {
    struct address_text address = address_text(&portal->address);
    char encoded[3 * NAME_BYTES_MAX];
    text_percent_encode(encoded, sizeof encoded, target, ":");
    for (unsigned number = 0; number < numbers->end; number++)
        if (numbers->is_used[number])
            (void)fprintf(out, "%s://%s/%s/%u\n", scheme, address.text, encoded, number);
}

static void announce_nvme(FILE *out, const char *transport, const struct catalog_portal *portal,
                          const char *nqn, const struct lun_numbers *numbers) {
    char scheme[sizeof "nvme+rdma"];
    (void)snprintf(scheme, sizeof scheme, "nvme+%s", transport);
    print_urls(out, scheme, portal, nqn, numbers);
    (void)fprintf(out, "nvme connect -t %s -a %s -s %u -n ", transport,
                  address_host_text(&portal->address).text, address_port(&portal->address));
    print_shell_word(out, nqn, PLAIN_CHARACTERS ":");
    (void)fputc('\n', out);
}

static void announce_portal(FILE *out, const struct catalog_target *target,
                            const struct catalog_portal *portal,
                            const struct lun_numbers *numbers) {
    if (portal->protocols & PROTOCOL_ISCSI)
        print_urls(out, "iscsi", portal, target->name, numbers);
    if (portal->protocols & PROTOCOL_ISER)
        print_urls(out, "iser", portal, target->name, numbers);
    if (portal->protocols & PROTOCOL_NVME_RDMA)
        announce_nvme(out, "rdma", portal, target->name, numbers);
    if (portal->protocols & PROTOCOL_NVME_TCP)
        announce_nvme(out, "tcp", portal, target->name, numbers);
    if (portal->protocols & PROTOCOL_SRP) {
        char guid[sizeof "0123456789abcdef"];
        (void)snprintf(guid, sizeof guid, "%016" PRIx64, target->guid);
        print_urls(out, "srp", portal, guid, numbers);
        /* What a Linux host writes to /sys/class/infiniband_srp/PORT/add_target. */
        (void)fprintf(out, "id_ext=%s,ioc_guid=%s,dest=%s\n", guid, guid,
                      address_text(&portal->address).text);
    }
}

void announce_targets(FILE *out, const struct catalog *catalog) {
    struct lun_numbers numbers = {0};
    for (size_t index = 0; index < catalog->target_count; index++) {
        const struct catalog_target *target = &catalog->targets[index];
        collect_numbers(&numbers, target);
        for (size_t portal = 0; portal < target->portal_count; portal++)
            announce_portal(out, target, &target->portals[portal], &numbers);
    }
}

static void print_export_url(FILE *out, struct address address, uint16_t port, const char *path,
                             const char *transport) {
    char encoded[3 * PATH_MAX + 1];
    text_percent_encode(encoded, sizeof encoded, path, "/");
    address_set_port(&address, port);
    (void)fprintf(out, "nfs://%s%s?proto=%s\n", address_text(&address).text, encoded, transport);
}

/* Ends a mount command. */
static void print_mount_operands(FILE *out, const struct address *address, const char *path) {
    (void)fprintf(out, address->any.sa_family == AF_INET6 ? " '[%s]':" : " %s:",
                  address_host_text(address).text);
    print_shell_word(out, path, PLAIN_CHARACTERS);
    (void)fputs(" /mnt\n", out);
}

static bool has_secure_client(const struct export_description *export) {
    for (size_t index = 0; index < export->client_count; index++)
        if (export->clients[index].secure)
            return true;
    return false;
}

static void announce_export(FILE *out, const struct config *config, const struct address *address,
                            const struct export_description *export) {
    const char *path = export->path;
    const char *family = address->any.sa_family == AF_INET6 ? "6" : "";
    print_export_url(out, *address, config->nfs_port, path, "tcp");
    print_export_url(out, *address, config->nfs_rdma_port, path, "rdma");
    (void)fprintf(out, "mount -t nfs -o vers=4.2,proto=rdma%s,port=%u", family,
                  config->nfs_rdma_port);
    print_mount_operands(out, address, path);
    (void)fprintf(
        out, "mount -t nfs -o vers=3,proto=rdma%s,port=%u,mountport=%u,mountproto=tcp%s,nolock",
        family, config->nfs_rdma_port, config->nfs_port, family);
    print_mount_operands(out, address, path);
    /* Linux takes no reserved port for RDMA, so without an adapter here it needs TCP. */
    if (has_secure_client(export)) {
        (void)fprintf(out, "mount -t nfs -o vers=4.2,proto=tcp%s,port=%u", family,
                      config->nfs_port);
        print_mount_operands(out, address, path);
    }
}

void announce_exports(FILE *out, const struct config *config) {
    for (size_t index = 0; index < config->exports_count; index++) {
        const struct export_description *export = &config->exports[index].nfs;
        for (size_t address = 0; address < export->listen_count; address++)
            announce_export(out, config, &export->listen[address], export);
    }
}
