/* The SRP target. Hosts log in through RDMA/CM. */
#pragma once

#include "rdma/provider/provider.h"
#include "scsi/transport.h"

/* Shared by all shards. Destroy it once they have no peers left. */
struct srp_service;

struct srp_service *srp_service_create(struct block_server *server, const struct catalog *catalog,
                                       struct error *error);
void srp_service_destroy(struct srp_service *service);

/* From any thread. New logins use it at once, and each connection when it is reconfigured. */
void srp_service_set_catalog(struct srp_service *service, const struct catalog *catalog);

/* On the shard's thread. Takes the pair over, and lists it among the shard's peers. A host names a
 * target by its `guid`, as both `id_ext` and `ioc_guid`. */
void srp_serve_queue_pair(struct srp_service *service, struct shard *shard,
                          struct queue_pair *pair);
