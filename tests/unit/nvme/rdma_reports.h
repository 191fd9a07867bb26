/* What the target's RDMA queues are using, for tests. */
#pragma once

#include "block/peer_report.h"
#include "rdma/channel_report.h"
#include "support/nvme_host.h"

static inline struct channel_report report_of(const struct raw_queue *queue) {
    list_each (node, &nvme_rig->shards[queue->options.shard].peers) {
        struct peer_report report = {0};
        if (peer_describe(container_of(node, struct peer, node), &report) &&
            report.controller_id == queue->controller_id && report.queue_id == queue->id)
            return channel_report(report.channel);
    }
    fail_msg("the target has no queue %u of controller %u", queue->id, queue->controller_id);
    return (struct channel_report){0};
}

/* Unlike nvme_await, this looks after every event. */
#define step_until(condition)                                                \
    for (uint64_t end_ns = loop_now_ns(nvme_loop) + SECOND_NS; !(condition); \
         loop_turn(nvme_loop, MILLISECOND_NS))                               \
    assert_true(loop_now_ns(nvme_loop) < end_ns && "in time: " #condition)

static inline bool is_answered(const struct raw_queue *queue) {
    return queue->completion_count == queue->command_count;
}
