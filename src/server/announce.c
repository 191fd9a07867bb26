#include "server/announce.h"

#include "server/generation/urls.h"

#include <inttypes.h>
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

static void print_urls(FILE *out, unsigned protocol, const struct catalog_portal *portal,
                       const struct catalog_target *target, const struct lun_numbers *numbers) {
    for (unsigned number = 0; number < numbers->end; number++)
        if (numbers->is_used[number])
            (void)fprintf(out, "%s\n", disk_url(protocol, &portal->address, target, number).text);
}

static void announce_nvme(FILE *out, unsigned protocol, const struct catalog_portal *portal,
                          const struct address *reachable, const struct catalog_target *target,
                          const struct lun_numbers *numbers) {
    const char *transport = protocol == PROTOCOL_NVME_RDMA ? "rdma" : "tcp";
    print_urls(out, protocol, portal, target, numbers);
    /* Linux's default delay would make each lost connection a pause of 10 s. */
    (void)fprintf(out, "nvme connect -t %s -a %s -s %u --reconnect-delay=1 -n ", transport,
                  address_host_text(reachable).text, address_port(reachable));
    print_shell_word(out, target->name, PLAIN_CHARACTERS ":");
    (void)fputc('\n', out);
}

static void announce_portal(FILE *out, const struct catalog_target *target,
                            const struct catalog_portal *portal, const struct ifaddrs *interfaces,
                            const struct lun_numbers *numbers) {
    struct address reachable = reachable_address(portal->address, interfaces, NULL);
    if (portal->protocols & PROTOCOL_ISCSI)
        print_urls(out, PROTOCOL_ISCSI, portal, target, numbers);
    if (portal->protocols & PROTOCOL_ISER)
        print_urls(out, PROTOCOL_ISER, portal, target, numbers);
    if (portal->protocols & PROTOCOL_NVME_RDMA)
        announce_nvme(out, PROTOCOL_NVME_RDMA, portal, &reachable, target, numbers);
    if (portal->protocols & PROTOCOL_NVME_TCP)
        announce_nvme(out, PROTOCOL_NVME_TCP, portal, &reachable, target, numbers);
    if (portal->protocols & PROTOCOL_SRP) {
        char guid[sizeof "0123456789abcdef"];
        (void)snprintf(guid, sizeof guid, "%016" PRIx64, target->guid);
        print_urls(out, PROTOCOL_SRP, portal, target, numbers);
        /* What a Linux host writes to /sys/class/infiniband_srp/PORT/add_target. That text cannot
         * shorten its delay of 10 s before it reconnects, so a command does that first. */
        (void)fputs("modprobe ib_srp && echo 1 >/sys/module/ib_srp/parameters/reconnect_delay\n",
                    out);
        (void)fprintf(out, "id_ext=%s,ioc_guid=%s,dest=%s\n", guid, guid,
                      address_text(&reachable).text);
    }
}

void announce_targets(FILE *out, const struct catalog *catalog) {
    struct lun_numbers numbers = {0};
    struct ifaddrs *interfaces = NULL;
    (void)getifaddrs(&interfaces);
    for (size_t index = 0; index < catalog->target_count; index++) {
        const struct catalog_target *target = &catalog->targets[index];
        collect_numbers(&numbers, target);
        for (size_t portal = 0; portal < target->portal_count; portal++)
            announce_portal(out, target, &target->portals[portal], interfaces, &numbers);
    }
    freeifaddrs(interfaces);
}

/* Ends a mount command. */
static void print_mount_operands(FILE *out, const struct address *address, const char *path) {
    (void)fprintf(out, address->any.sa_family == AF_INET6 ? " '[%s]':" : " %s:",
                  address_host_text(address).text);
    print_shell_word(out, path, PLAIN_CHARACTERS);
    (void)fputs(" /mnt\n", out);
}

static void announce_export(void *out, const struct config *config, const struct address *address,
                            const struct export_description *export) {
    const char *name = export->name;
    const char *family = address->any.sa_family == AF_INET6 ? "6" : "";
    bool has_usual_port = config->nfs_port == NFS_DEFAULT_PORT;
    (void)fprintf(out, "%s\n%s\n", export_url(*address, config->nfs_port, name, "tcp").text,
                  export_url(*address, config->nfs_rdma_port, name, "rdma").text);
    (void)fputs("mount -t nfs", out);
    if (!has_usual_port)
        (void)fprintf(out, " -o port=%u", config->nfs_port);
    print_mount_operands(out, address, name);
    (void)fprintf(out, "mount -t nfs -o vers=4.2,proto=rdma%s,port=%u", family,
                  config->nfs_rdma_port);
    print_mount_operands(out, address, name);
    /* Clients find NLM through rpcbind, where a server on another port may not be listed. */
    (void)fprintf(
        out, "mount -t nfs -o vers=3,proto=rdma%s,port=%u,mountport=%u,mountproto=tcp%s%s", family,
        config->nfs_rdma_port, config->nfs_port, family, has_usual_port ? "" : ",nolock");
    print_mount_operands(out, address, export->path);
}

void announce_exports(FILE *out, const struct config *config) {
    struct ifaddrs *interfaces = NULL;
    (void)getifaddrs(&interfaces);
    for (size_t index = 0; index < config->exports_count; index++)
        export_each_address(config, &config->exports[index].nfs, interfaces, announce_export, out);
    freeifaddrs(interfaces);
}
