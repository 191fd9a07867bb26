/* The RDMA data mover. */
#include "nvme/target/queue.h"
#include "rdma/channel.h"

void nvme_serve_queue_pair(UNUSED struct nvme_service *service, UNUSED struct shard *shard,
                           struct queue_pair *pair) {
    channel_refuse(pair, NULL, 0);
}
