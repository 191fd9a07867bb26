/* The protocols that the server speaks. This is the one place that starts and stops the block
 * protocols' services, and that hands a connection to any protocol. */
#pragma once

#include "base/event/shard.h"
#include "config/config.h"

struct services {
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct nvme_service *nvme;
    struct nfs_server *nfs; /* NULL until there is an export: see server/instance/exports.h */
};

/* On the main thread. services_destroy also undoes a start that failed or was never made. */
bool services_start(struct services *services, struct block_server *block,
                    const struct catalog *catalog, struct error *error);
void services_set_catalog(struct services *services, const struct catalog *catalog);
void services_destroy(struct services *services);

/* On `shard`. Each gives a connection to the protocol that its endpoint's `uses` name. */
void services_serve_socket(const struct services *services, unsigned uses, struct shard *shard,
                           int fd, const struct address *local, const struct address *remote);
void services_serve_queue_pair(const struct services *services, unsigned uses, struct shard *shard,
                               struct queue_pair *pair);
