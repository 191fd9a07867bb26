#include "block/task/quota.h"

#include "block/task/late_writes.h"

#define STALL_NS (2 * SECOND_NS)

/* A RAM disk never stalls, and a session with one disk has no other to protect. */
static bool has_quota(const struct path *path) {
    return path->session->map.count > 1 && path->disk && !path->medium.memory;
}

bool quota_is_stalled(const struct path *path) {
    const struct io_channel *channel = path->io_channel;
    bool is_waiting = channel->store_count || channel->is_holding || channel->range_waiter_count;
    return is_waiting && loop_now_ns(channel->shard->loop) - channel->progress_ns >= STALL_NS;
}

/* A disk that has nothing may always take something, so that every disk makes progress. */
static bool exceeds_quota(size_t own, size_t more, size_t all_disks, size_t capacity) {
    size_t left_by_others = capacity - min_size(all_disks - own, capacity);
    return own && own + more > left_by_others * 3 / 4;
}

void quota_watch_for_stalls(struct block_session *session) {
    if (session->map.count > 1 && !session->stall_timer.running)
        timer_start(session->shard->loop, &session->stall_timer, STALL_NS / 4);
}

void quota_find_stalls(struct block_session *session) {
    session->has_stalled_disk = false;
    for (size_t i = 0; i < session->map.count; i++) {
        struct path *path = session->paths[i];
        if (path && path->enabled_count && quota_is_stalled(path)) {
            session->has_stalled_disk = true;
            quota_retry_soon(path);
        }
    }
    if (session->task_count)
        quota_watch_for_stalls(session);
}

void quota_retry(struct deferred *retry) {
    struct path *path = container_of(retry, struct path, retry);
    task_wake_all(&path->buffer_waiters);
    task_wake_all(&path->dormant_tasks);
}

static bool must_wait(const struct block_task *task) {
    const struct path *path = task->path;
    const struct block_session *session = task->session;
    if (path->passthrough && path->enabled_count >= STORE_PASSTHROUGH_COMMANDS_MAX)
        return true;
    if (task->order == ORDER_HEAD_OF_QUEUE)
        return false;
    if (path->blocking_count || !list_is_empty(&path->dormant_tasks))
        return true;
    if (task->order == ORDER_ORDERED)
        return path->enabled_count != 0;
    return has_quota(path) && !path->io_channel->is_frozen &&
           exceeds_quota(path->enabled_count - path->throttled_count, 1,
                         session->enabled_count - path->throttled_count, session->commands_max);
}

/* A host that has no credit left cannot say that it wants another disk, so credits are kept free
 * beforehand. But not for a host that has only ever used one: QEMU logs in once for each disk, and
 * gives up on a command that is refused too often. */
bool quota_is_needed_elsewhere(const struct block_task *task) {
    const struct block_session *session = task->session;
    const struct path *path = task->path;
    if (session->map.count == 1 || path->enabled_count <= max32(session->commands_max * 3 / 4, 1))
        return false;
    bool (*may_refuse)(const struct block_task *) = session->front_end->may_refuse;
    return quota_is_stalled(path) ||
           (session->nexus->disk_count > 1 && (!may_refuse || may_refuse(task)));
}

static bool wait_or_refuse(struct block_task *task) {
    struct path *path = task->path;
    if (has_quota(path) && quota_is_stalled(path) && !path->passthrough)
        return quota_refuse(task);
    task_wait_in(task, &path->dormant_tasks);
    late_writes_watch(task->session);
    quota_watch_for_stalls(task->session);
    return false;
}

bool quota_enable(struct block_task *task) {
    struct path *path = task->path;
    if (must_wait(task))
        return wait_or_refuse(task);
    task->turn = TURN_ENABLED;
    if (task->order != ORDER_SIMPLE) {
        task->turn = TURN_BLOCKING;
        path->blocking_count++;
    }
    path->enabled_count++;
    task->session->enabled_count++;
    return true;
}

void quota_disable(struct block_task *task) {
    struct path *path = task->path;
    if (task->turn == TURN_BLOCKING)
        path->blocking_count--;
    if (task->turn != TURN_DORMANT) {
        path->enabled_count--;
        task->session->enabled_count--;
    }
    /* Even a task that never started may have been the one that the others waited behind. */
    if (!list_is_empty(&path->dormant_tasks) || !list_is_empty(&path->buffer_waiters))
        quota_retry_soon(path);
}

bool quota_allows_buffer(const struct path *path, size_t size_bytes) {
    const struct block_session *session = path->session;
    if (!has_quota(path))
        return true;
    return list_is_empty(&path->buffer_waiters) &&
           !exceeds_quota(path->pool_bytes, size_bytes, session->pool_bytes,
                          pool_bytes(session->pool));
}
