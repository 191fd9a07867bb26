/* The discovery log. A host sees the portals at which a subsystem would admit it, and no others. */
#include "base/crc32c.h"
#include "nvme/target/admin/admin.h"

#include <stdio.h>

struct discovery_listing {
    const struct nvme_queue *queue;
    const struct nvme_page *page; /* NULL to take the checksum instead */
    uint64_t entry_count;
    uint32_t checksum;
};

static void add_entry(struct discovery_listing *listing, const char *name,
                      const struct address *address, unsigned protocol, uint16_t port_id) {
    enum { RELIABLE_CONNECTED = 1, ANY_PROVIDER = 1, RDMA_CM = 1, SAME_LOG_EVERYWHERE = 1 };
    uint8_t entry[NVME_DISCOVERY_RECORD_BYTES] = {0};
    bool is_rdma = protocol == PROTOCOL_NVME_RDMA, is_subsystem = listing->entry_count > 0;
    char service[sizeof "65535"];
    (void)snprintf(service, sizeof service, "%u", address_port(address));
    entry[NVME_DISCOVERY_TRTYPE] = is_rdma ? NVME_TRTYPE_RDMA : NVME_TRTYPE_TCP;
    entry[NVME_DISCOVERY_ADRFAM] =
        address->any.sa_family == AF_INET ? NVME_ADRFAM_IPV4 : NVME_ADRFAM_IPV6;
    entry[NVME_DISCOVERY_SUBTYPE] = is_subsystem ? NVME_SUBTYPE_NVM : NVME_SUBTYPE_THIS_DISCOVERY;
    entry[NVME_DISCOVERY_TREQ] = NVME_TREQ_NO_FLOW_CONTROL;
    put_le16(entry + NVME_DISCOVERY_PORTID, port_id);
    put_le16(entry + NVME_DISCOVERY_CNTLID, NVME_ANY_CONTROLLER);
    put_le16(entry + NVME_DISCOVERY_ASQSZ, NVME_ADMIN_ENTRIES);
    put_le16(entry + NVME_DISCOVERY_EFLAGS, is_subsystem ? 0 : SAME_LOG_EVERYWHERE);
    nvme_put_padded(entry + NVME_DISCOVERY_TRSVCID, NVME_DISCOVERY_TRSVCID_BYTES, service);
    memcpy(entry + NVME_DISCOVERY_SUBNQN, name, strnlen(name, NAME_BYTES_MAX - 1));
    nvme_put_padded(entry + NVME_DISCOVERY_TRADDR, NVME_DISCOVERY_TRADDR_BYTES,
                    address_host_text(address).text);
    if (is_rdma)
        memcpy(entry + NVME_DISCOVERY_TSAS, (uint8_t[]){RELIABLE_CONNECTED, ANY_PROVIDER, RDMA_CM},
               3);
    listing->entry_count++;
    if (listing->page)
        nvme_page_put(listing->page, listing->entry_count * sizeof entry, entry, sizeof entry);
    else
        listing->checksum = crc32c_add(listing->checksum, entry, sizeof entry);
}

static void list_subsystem(struct discovery_listing *listing, const struct catalog_target *target) {
    static const unsigned protocols[] = {PROTOCOL_NVME_RDMA, PROTOCOL_NVME_TCP};
    const struct host_connection *host = &listing->queue->host;
    for (size_t i = 0; i < target->portal_count; i++) {
        const struct catalog_portal *portal = &target->portals[i];
        const char *refusal;
        struct address address;
        if (!(portal->protocols & (PROTOCOL_NVME_RDMA | PROTOCOL_NVME_TCP)) ||
            !catalog_portal_address(portal, &host->local, &address) ||
            !catalog_admit(target, portal, host->name, &host->remote, NULL, &refusal))
            continue;
        for (size_t each = 0; each < array_length(protocols); each++)
            if (portal->protocols & protocols[each])
                add_entry(listing, target->name, &address, protocols[each], portal->relative_port);
    }
}

/* The first entry is this discovery controller's own. */
static void list_all(struct discovery_listing *listing, const struct catalog *catalog) {
    const struct host_connection *host = &listing->queue->host;
    add_entry(listing, NVME_DISCOVERY_NQN, &host->local, host->protocol, 0);
    for (size_t i = 0; i < catalog->target_count; i++)
        list_subsystem(listing, &catalog->targets[i]);
}

uint64_t nvme_write_discovery_log(struct nvme_queue *queue, const struct nvme_page *page) {
    struct nvme_service *service = queue->service;
    struct discovery_listing listing = {.queue = queue, .page = page};
    uint8_t header[16];
    pthread_mutex_lock(&service->lock);
    const struct catalog *catalog = service->hosts.catalog;
    put_le64(header + NVME_DISCOVERY_GENERATION, service->generation);
    pthread_mutex_unlock(&service->lock);
    list_all(&listing, catalog);
    put_le64(header + NVME_DISCOVERY_ENTRY_COUNT, listing.entry_count);
    nvme_page_put(page, 0, header, sizeof header);
    return (listing.entry_count + 1) * NVME_DISCOVERY_RECORD_BYTES;
}

bool nvme_discovery_has_changed(struct nvme_queue *queue) {
    struct discovery_listing listing = {.queue = queue, .checksum = CRC32C_START};
    list_all(&listing, queue->service->hosts.catalog);
    uint32_t old_checksum = nvme_admin_of(queue)->discovery_checksum;
    nvme_admin_of(queue)->discovery_checksum = listing.checksum;
    return listing.checksum != old_checksum;
}
