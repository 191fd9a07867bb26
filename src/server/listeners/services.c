#include "server/listeners/services.h"

#include "iscsi/target/service.h"
#include "nfs/server.h"
#include "nvme/target/service.h"
#include "srp/target/service.h"

bool services_start(struct services *services, struct block_server *block,
                    const struct catalog *catalog, struct error *error) {
    services->iscsi = iscsi_service_create(block, catalog, error);
    if (!services->iscsi)
        return false;
    services->srp = srp_service_create(block, catalog, error);
    if (!services->srp)
        return false;
    services->nvme = nvme_service_create(block, catalog, error);
    return services->nvme != NULL;
}

void services_set_catalog(struct services *services, const struct catalog *catalog) {
    iscsi_service_set_catalog(services->iscsi, catalog);
    srp_service_set_catalog(services->srp, catalog);
    nvme_service_set_catalog(services->nvme, catalog);
}

void services_destroy(struct services *services) {
    iscsi_service_destroy(services->iscsi);
    srp_service_destroy(services->srp);
    nvme_service_destroy(services->nvme);
    if (services->nfs)
        nfs_server_destroy(services->nfs);
}

void services_serve_socket(const struct services *services, unsigned uses, struct shard *shard,
                           int fd, const struct address *local, const struct address *remote) {
    if (uses == USE_NFS_TCP)
        rpc_serve_socket(nfs_server_service(services->nfs), shard, fd, local, remote);
    else if (uses & USES_OF_NVME)
        nvme_serve_socket(services->nvme, shard, fd, local, remote);
    else
        iscsi_serve_socket(services->iscsi, shard, fd, local, remote);
}

void services_serve_queue_pair(const struct services *services, unsigned uses, struct shard *shard,
                               struct queue_pair *pair) {
    if (uses == USE_SRP)
        srp_serve_queue_pair(services->srp, shard, pair);
    else if (uses == USE_NFS_RDMA)
        rpc_serve_queue_pair(nfs_server_service(services->nfs), shard, pair);
    else if (uses & USES_OF_NVME)
        nvme_serve_queue_pair(services->nvme, shard, pair);
    else
        iscsi_serve_queue_pair(services->iscsi, shard, pair);
}
