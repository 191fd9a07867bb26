/* What the iSCSI target's connections on all shards have in common. */
#include "iscsi/target/connection.h"

#include <stdatomic.h>
#include <stdlib.h>

struct iscsi_service *iscsi_service_create(struct block_server *server,
                                           const struct catalog *catalog, struct error *error) {
    struct iscsi_service *service = calloc(1, sizeof *service);
    if (!service) {
        fail_errno(error, "cannot start the iSCSI target");
        return NULL;
    }
    service->server = server;
    host_table_init(&service->hosts, catalog);
    return service;
}

void iscsi_service_destroy(struct iscsi_service *service) {
    if (service)
        host_table_destroy(&service->hosts);
    free(service);
}

void iscsi_service_set_catalog(struct iscsi_service *service, const struct catalog *catalog) {
    service->hosts.catalog = catalog;
}

/* A TSIH is never 0, because a login uses that value to ask for a new session. */
uint16_t iscsi_service_next_tsih(struct iscsi_service *service) {
    return (uint16_t)(atomic_fetch_add(&service->session_count, 1) % UINT16_MAX + 1);
}
