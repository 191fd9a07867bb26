#include "block/task/counters.h"

#include <errno.h>

static uint64_t recent_ns(struct block_session *session) {
    if (session->clock_ns < session_now_ns(session) ||
        ++session->clock_uses % LATENCY_REQUESTS_PER_CLOCK_READING == 0)
        session->clock_ns = monotonic_ns();
    return session->clock_ns;
}

static inline void count_traffic(struct block_traffic *traffic, const struct block_task *task) {
    if (task->kind == TASK_READ) {
        traffic->reads++;
        traffic->read_bytes += task->moved_bytes;
    } else if (task->kind == TASK_WRITE) {
        traffic->writes++;
        traffic->written_bytes += task->stored_bytes;
    } else {
        traffic->other_commands++;
    }
    if (task_is_aborted(task))
        traffic->aborts++;
    else if (task->result >= BLOCK_FIRST_ERROR)
        traffic->errors++;
}

void count_release(struct block_task *task) {
    struct block_counts *counts = task->path->counts;
    count_traffic(&task->session->traffic, task);
    if (!counts)
        return;
    uint64_t latency_ns = max64(recent_ns(task->session), task->arrival_ns) - task->arrival_ns;
    count_traffic(&counts->traffic, task);
    counts->latency_ns += latency_ns;
    counts->latencies[latency_bucket(latency_ns)]++;
    if (task->kind != TASK_OTHER)
        coarse_latencies_count(task->kind == TASK_READ ? &counts->read_latencies
                                                       : &counts->write_latencies,
                               latency_ns);
}

void count_store_failure(struct block_disk *disk, int code) {
    atomic_fetch_add(code == ENOSPC || code == EDQUOT ? &disk->space_failures : &disk->io_failures,
                     1);
}

void block_disk_count(const struct block_disk *disk, const struct shard *shard,
                      struct block_counts *sum) {
    const struct block_counts *counts = disk->io_channels[shard->index].counts;
    if (!counts)
        return;
    sum->traffic.reads += counts->traffic.reads;
    sum->traffic.writes += counts->traffic.writes;
    sum->traffic.other_commands += counts->traffic.other_commands;
    sum->traffic.read_bytes += counts->traffic.read_bytes;
    sum->traffic.written_bytes += counts->traffic.written_bytes;
    sum->traffic.errors += counts->traffic.errors;
    sum->traffic.aborts += counts->traffic.aborts;
    sum->limited_ns += counts->limited_ns;
    sum->latency_ns += counts->latency_ns;
    coarse_latencies_add(&sum->read_latencies, &counts->read_latencies);
    coarse_latencies_add(&sum->write_latencies, &counts->write_latencies);
    for (size_t i = 0; i < LATENCY_BUCKETS; i++)
        sum->latencies[i] += counts->latencies[i];
}

uint64_t block_disk_silence_ns(const struct block_disk *disk, const struct shard *shard) {
    const struct io_channel *io_channel = &disk->io_channels[shard->index];
    if (!io_channel->store_count)
        return 0;
    count_any_stall(io_channel, loop_now_ns(shard->loop));
    return loop_now_ns(shard->loop) - io_channel->progress_ns;
}

enum wait_reason task_wait_reason(const struct block_task *task) {
    if (task->in_store_count || task_waits_in(task, &task->session->following_tasks))
        return AWAITS_STORE;
    if (task->wire_state != WIRE_IDLE)
        return AWAITS_HOST;
    if (task->ticket.path)
        return AWAITS_LIMIT;
    if (task->turn == TURN_DORMANT)
        return AWAITS_ORDER;
    if (list_is_linked(&task->pool_waiter.node) || task_waits_in(task, &task->path->buffer_waiters))
        return AWAITS_MEMORY;
    return AWAITS_BARRIER;
}

const char *wait_reason_name(enum wait_reason state) {
    static const char *const names[WAIT_REASONS] = {
        [AWAITS_STORE] = "store",     [AWAITS_HOST] = "host",   [AWAITS_MEMORY] = "memory",
        [AWAITS_BARRIER] = "barrier", [AWAITS_ORDER] = "order", [AWAITS_LIMIT] = "limit",
        [AWAITS_NOTHING] = "running",
    };
    return names[state];
}

void block_session_describe(const struct block_session *session,
                            struct block_session_report *report) {
    *report = (struct block_session_report){.traffic = session->traffic};
    for (uint32_t i = 0; i < session->used_tasks; i++)
        if (session->tasks[i].command)
            report->tasks[task_wait_reason(&session->tasks[i])]++;
}

void block_session_list_caching(const struct block_session *session,
                                block_caching_callback *callback, void *context) {
    list_each (node, &session->written_paths) {
        struct path *path = container_of(node, struct path, written_node);
        path_update(path);
        if (!path->passthrough)
            callback(context, path->disk->name, path->write_cache);
    }
}
