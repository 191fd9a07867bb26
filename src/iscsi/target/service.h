/* The iSCSI target, over TCP and over iSER. */
#pragma once

#include "rdma/channel.h"
#include "scsi/transport.h"

/* Shared by all shards. Destroy it once they have no peers left. */
struct iscsi_service;

struct iscsi_service *iscsi_service_create(struct block_server *server,
                                           const struct catalog *catalog, struct error *error);
void iscsi_service_destroy(struct iscsi_service *service);

extern const struct channel_demand iser_demand; /* of each connection */

/* From any thread. New logins use it at once, and each connection when it is reconfigured. */
void iscsi_service_set_catalog(struct iscsi_service *service, const struct catalog *catalog);

/* On the shard's thread. Each takes the connection over, and lists it among the shard's peers. */
void iscsi_serve_socket(struct iscsi_service *service, struct shard *shard, int fd,
                        const struct address *local, const struct address *remote);
void iscsi_serve_queue_pair(struct iscsi_service *service, struct shard *shard,
                            struct queue_pair *pair);
