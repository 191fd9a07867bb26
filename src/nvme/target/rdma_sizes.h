/* How large an RDMA queue is: what a controller promises, and what each connection then takes. */
#pragma once

#include "nvme/target/queue.h"
#include "rdma/channel.h"

struct rdma_queue_size {
    bool is_admin;
    bool is_lean; /* it has few send slots and small buffers of its own, to save memory */
    uint32_t entries, capsule_bytes, tasks_max;
};

/* The most entries that an I/O queue can have on the device of `pair`. `account` may be NULL. */
uint32_t rdma_entries_max(const struct nvme_mover *mover, struct memory_account *account,
                          const struct queue_pair *pair);

/* For the I/O queues of a controller whose admin queue has come as `pair`. */
struct nvme_queue_plan rdma_plan_queues(struct nvme_queue *admin, const struct queue_pair *pair);

/* Completes a size whose `is_admin`, `entries` and `capsule_bytes` are set, and keeps those three.
 * Returns what to ask of the channel. */
struct channel_demand rdma_fit_queue(struct rdma_queue_size *size, const struct nvme_mover *mover,
                                     struct memory_account *account, const struct queue_pair *pair);

/* False if the memory limit would now refuse the I/O queues that such a controller offers. */
bool rdma_check_plan(struct nvme_queue *admin, const struct queue_pair *pair, struct error *error);
