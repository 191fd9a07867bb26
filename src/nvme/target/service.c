/* What the NVMe target's queues on all shards have in common. */
#include "nvme/target/controller.h"

#include <stdlib.h>

struct nvme_service *nvme_service_create(struct block_server *server, const struct catalog *catalog,
                                         struct error *error) {
    struct nvme_service *service = malloc(sizeof *service);
    if (!service) {
        fail_errno(error, "cannot start the NVMe target");
        return NULL;
    }
    *service = (struct nvme_service){.server = server, .generation = 1};
    pthread_mutex_init(&service->lock, NULL);
    list_init(&service->controllers);
    host_table_init(&service->hosts, catalog);
    return service;
}

void nvme_service_destroy(struct nvme_service *service) {
    if (!service)
        return;
    host_table_destroy(&service->hosts);
    pthread_mutex_destroy(&service->lock);
    free(service);
}

/* A host that reads the discovery log in parts starts again if the generation has moved. Under the
 * lock, no part can have the new catalog and the old generation. */
void nvme_service_set_catalog(struct nvme_service *service, const struct catalog *catalog) {
    pthread_mutex_lock(&service->lock);
    service->hosts.catalog = catalog;
    service->generation++;
    pthread_mutex_unlock(&service->lock);
}
