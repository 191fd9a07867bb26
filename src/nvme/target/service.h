/* The NVMe over Fabrics target, over TCP and over RDMA. */
#pragma once

#include "block/catalog.h"
#include "block/server.h"
#include "nvme/protocol.h"
#include "rdma/provider/provider.h"

/* Shared by all shards. Destroy it once they have no peers left. */
struct nvme_service;

struct nvme_service *nvme_service_create(struct block_server *server, const struct catalog *catalog,
                                         struct error *error);
void nvme_service_destroy(struct nvme_service *service);

/* From any thread. New hosts use it at once, and each connection when it is reconfigured. */
void nvme_service_set_catalog(struct nvme_service *service, const struct catalog *catalog);

/* On the shard's thread. Each takes the connection over, and lists it among the shard's peers. */
void nvme_serve_socket(struct nvme_service *service, struct shard *shard, int fd,
                       const struct address *local, const struct address *remote);
void nvme_serve_queue_pair(struct nvme_service *service, struct shard *shard,
                           struct queue_pair *pair);

/* The queue depth that a controller would publish on such a device, or 0 if none fits. */
uint32_t nvme_rdma_depth(const char *device_name, const struct device_limits *limits);
