/* Linux never reads how many receives an accepted queue has, and sizes its tags at its first
 * connection only. So a queue is granted in full or not at all, and the depth that a controller
 * publishes depends on the device alone. When memory is short, a controller has fewer queues and
 * less in-capsule data, and a queue works on fewer of its commands at once. */
#include "nvme/target/rdma_sizes.h"

#include "rdma/channel_report.h"

enum {
    SLOTS_PER_ENTRY = 2, /* a transfer and its response */
    LEAN_SEND_SLOTS = 32,
    ADMIN_TASKS = 1,
    TASKS_MIN = 4,
    QUEUES_WANTED_MIN = 4, /* a host's cores each post to their own queue, however few ours are */
};
#define CAPSULE_BYTES_MAX (8 * KIB)
#define POOL_BYTES (8 * MIB)

static struct channel_demand demand_for(const struct rdma_queue_size *size,
                                        const struct nvme_mover *mover,
                                        struct memory_account *account) {
    return (struct channel_demand){
        .credits = size->entries,
        .needs_all_credits = true,
        .receive_bytes = NVME_ENTRY_BYTES + size->capsule_bytes,
        .send_bytes = NVME_COMPLETION_BYTES,
        .usual_send_bytes = NVME_COMPLETION_BYTES,
        .send_slots_max =
            max32(size->is_lean ? 0 : SLOTS_PER_ENTRY * size->entries, LEAN_SEND_SLOTS),
        .pool_bytes = size->is_admin ? POOL_BYTES_MIN : POOL_BYTES,
        .account = account,
        .owner_bytes = nvme_queue_bytes(mover, size->is_admin, size->entries, size->tasks_max,
                                        size->capsule_bytes),
        .is_lean = size->is_lean,
    };
}

static struct channel_cost cost_of(const struct rdma_queue_size *size,
                                   const struct nvme_mover *mover, struct memory_account *account,
                                   const struct queue_pair *pair) {
    struct channel_demand demand = demand_for(size, mover, account);
    return channel_cost(pair, &demand);
}

/* All of a controller's queues share one connection's allowance and its quota of locked memory, so
 * that they leave room for the hosts that follow, and for what those reserve in the meantime. */
static size_t count_that_fit(const struct rdma_queue_size *size, struct nvme_queue *admin,
                             const struct queue_pair *pair) {
    struct channel_cost cost = cost_of(size, admin->mover, &admin->account, pair);
    if (cost.credits < size->entries)
        return 0;
    return min64(memory_allowance_bytes(&admin->account) / cost.reserved_bytes,
                 pair->limits.locked_bytes / cost.pinned_bytes);
}

uint32_t rdma_entries_max(const struct nvme_mover *mover, struct memory_account *account,
                          const struct queue_pair *pair) {
    struct rdma_queue_size size = {.is_lean = true, .entries = NVME_QUEUE_ENTRIES_MAX};
    return cost_of(&size, mover, account, pair).credits;
}

struct nvme_queue_plan rdma_plan_queues(struct nvme_queue *admin, const struct queue_pair *pair) {
    struct rdma_queue_size size = {.capsule_bytes = CAPSULE_BYTES_MAX};
    size.entries = size.tasks_max = rdma_entries_max(admin->mover, &admin->account, pair);
    while (size.capsule_bytes && !count_that_fit(&size, admin, pair))
        size.capsule_bytes = size.capsule_bytes > PAGE_BYTES ? size.capsule_bytes / 2 : 0;
    size_t count = max_size(count_that_fit(&size, admin, pair), 1);
    return (struct nvme_queue_plan){
        .queue_count = (uint16_t)min_size(count, nvme_queue_count(admin, QUEUES_WANTED_MIN)),
        .entries = (uint16_t)size.entries,
        .capsule_bytes = size.capsule_bytes,
    };
}

struct channel_demand rdma_fit_queue(struct rdma_queue_size *size, const struct nvme_mover *mover,
                                     struct memory_account *account,
                                     const struct queue_pair *pair) {
    size_t allowance_bytes = memory_allowance_bytes(account);
    size->tasks_max = size->is_admin ? ADMIN_TASKS : size->entries;
    size->is_lean = false;
    size->is_lean =
        size->is_admin || cost_of(size, mover, account, pair).reserved_bytes > allowance_bytes;
    /* In-capsule data has nowhere to wait but in a task. */
    while (!size->capsule_bytes && size->tasks_max / 2 >= TASKS_MIN &&
           cost_of(size, mover, account, pair).reserved_bytes > allowance_bytes)
        size->tasks_max /= 2;
    return demand_for(size, mover, account);
}

bool rdma_check_plan(struct nvme_queue *admin, const struct queue_pair *pair, struct error *error) {
    struct nvme_queue_plan plan = rdma_plan_queues(admin, pair);
    struct rdma_queue_size size = {.entries = plan.entries, .capsule_bytes = plan.capsule_bytes};
    struct channel_demand demand = rdma_fit_queue(&size, admin->mover, &admin->account, pair);
    return memory_has_room(&admin->account,
                           plan.queue_count * channel_cost(pair, &demand).reserved_bytes, error);
}
