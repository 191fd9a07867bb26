/* When a task may start, and when it may have a buffer.
 *
 * Task attributes order the tasks of a path. Beyond that, a session with several LUNs lets no disk
 * that could stall take more than three quarters of the commands, or of the pool, that the other
 * disks leave. What exceeds that share waits. Only if the disk has really stalled are waiting
 * commands refused, so that the host can use their credits for other disks. */
#include "block/session/session.h"
#include "store/sg_device.h"

#define STALL_NS (2 * SECOND_NS)

static bool may_stall(const struct path *path) {
    return path->session->luns.count > 1 && path->io_channel && !path->medium.memory;
}

static bool is_stalled(const struct path *path) {
    const struct io_channel *io_channel = path->io_channel;
    return (io_channel->store_count || io_channel->holding) &&
           loop_now_ns(io_channel->shard->loop) - io_channel->progress_ns >= STALL_NS;
}

static bool exceeds_share(size_t own, size_t more, size_t all, size_t capacity) {
    size_t left = capacity - min_size(all - own, capacity);
    return own && own + more > left * 3 / 4;
}

static void watch_for_stalls(struct block_session *session) {
    if (session->luns.count > 1 && !session->stall_timer.running)
        timer_start(session->shard->loop, &session->stall_timer, STALL_NS / 4);
}

static void retry_soon(struct path *path) {
    loop_defer(path->session->shard->loop, &path->retry);
}

void share_retry(struct deferred *retry) {
    struct path *path = container_of(retry, struct path, retry);
    task_wake_all(&path->buffer_waiters);
    task_wake_all(&path->dormant_tasks);
}

/* A stalled disk's buffers may leave no large run free, so those who await one ask for less. */
static void shrink_requests(struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (list_is_linked(&task->waiter.node) && task->waiter.size_bytes > POOL_SMALL_BYTES) {
            task_wait_in(task, &task->path->buffer_waiters);
            retry_soon(task->path);
            window_give(task, task->awaited_window);
        }
    }
}

static void check_for_stalls(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, stall_timer);
    session->has_stalled_disk = false;
    for (size_t i = 0; i < session->luns.count; i++) {
        struct path *path = session->paths[i];
        if (path && path->enabled_count && is_stalled(path)) {
            session->has_stalled_disk = true;
            retry_soon(path);
        }
    }
    if (session->has_stalled_disk)
        shrink_requests(session);
    if (session->task_count)
        watch_for_stalls(session);
}

static uint32_t power_of_two_within(size_t bytes, size_t limit_bytes) {
    return UINT32_C(1) << (31 - __builtin_clz((uint32_t)min_size(bytes, limit_bytes)));
}

void share_init(struct block_session *session) {
    size_t size_bytes = pool_bytes(session->pool);
    session->window_bytes = power_of_two_within(size_bytes / 8, SCSI_WINDOW_BYTES_MAX);
    /* Small enough to be still in the processor's cache when it is copied. */
    session->memory_window_bytes = power_of_two_within(size_bytes / 4, POOL_ROW_BYTES);
    session->stall_timer.expired = check_for_stalls;
}

static bool must_wait(const struct block_task *task) {
    const struct path *path = task->path;
    const struct block_session *session = task->session;
    enum scsi_attribute attribute = task->command->attribute;
    if (path->passthrough && path->enabled_count >= SG_DEVICE_COMMANDS_MAX)
        return true;
    if (attribute == SCSI_HEAD_OF_QUEUE)
        return false;
    if (path->barring_count || !list_is_empty(&path->dormant_tasks))
        return true;
    if (attribute == SCSI_ORDERED)
        return path->enabled_count != 0;
    return may_stall(path) &&
           exceeds_share(path->enabled_count, 1, session->enabled_count, session->commands_max);
}

bool share_enable(struct block_task *task) {
    struct path *path = task->path;
    if (task->command->attribute == SCSI_ACA)
        return task_fail(task, SENSE_INVALID_MESSAGE);
    if (must_wait(task)) {
        if (may_stall(path) && is_stalled(path) && !path->passthrough)
            return task_end(task, SCSI_STATUS_TASK_SET_FULL);
        task_wait_in(task, &path->dormant_tasks);
        late_writes_watch(task->session);
        watch_for_stalls(task->session);
        return false;
    }
    task->enabled = true;
    task->barring = task->command->attribute != SCSI_SIMPLE;
    path->barring_count += task->barring;
    path->enabled_count++;
    task->session->enabled_count++;
    return true;
}

void share_disable(struct block_task *task) {
    struct path *path = task->path;
    path->barring_count -= task->barring;
    path->enabled_count -= task->enabled;
    task->session->enabled_count -= task->enabled;
    /* Even a task that never started may have been the one that the others waited behind. */
    if (!list_is_empty(&path->dormant_tasks) || !list_is_empty(&path->buffer_waiters))
        retry_soon(path);
}

static void window_granted(struct pool_waiter *waiter, uint8_t *buffer) {
    struct block_task *task = container_of(waiter, struct block_task, waiter);
    task->awaited_window->bytes = buffer;
    task_wake(task);
}

static uint32_t window_limit(const struct block_task *task) {
    const struct block_session *session = task->session;
    if (session->has_stalled_disk)
        return POOL_SMALL_BYTES;
    return task->path->medium.memory ? session->memory_window_bytes : session->window_bytes;
}

/* What the pool sets aside for a buffer. */
static size_t charge_for(uint32_t length_bytes) {
    return length_bytes <= PAGE_BYTES ? PAGE_BYTES
                                      : (size_t)1 << (32 - __builtin_clz(length_bytes - 1));
}

bool window_take(struct block_task *task, struct window *window, uint32_t remaining_bytes) {
    if (window->length_bytes)
        return window->bytes != NULL;
    struct block_session *session = task->session;
    struct path *path = task->path;
    uint32_t length_bytes = min32(remaining_bytes, window_limit(task));
    size_t charge_bytes = charge_for(length_bytes);
    /* A second window only adds overlap. The task is woken when it has done with its first. */
    bool is_second = task->wire.bytes || task->disk.bytes;
    if (may_stall(path) && (!list_is_empty(&path->buffer_waiters) ||
                            exceeds_share(path->pool_bytes, charge_bytes, session->pool_bytes,
                                          pool_bytes(session->pool)))) {
        if (!is_second)
            task_wait_in(task, &path->buffer_waiters);
        return false;
    }
    window->bytes = pool_take(session->pool, length_bytes, is_second ? NULL : &task->waiter);
    if (!window->bytes) {
        if (is_second)
            return false;
        task->waiter.granted = window_granted;
        task->awaited_window = window;
        watch_for_stalls(session);
    }
    window->length_bytes = length_bytes;
    path->pool_bytes += charge_bytes;
    session->pool_bytes += charge_bytes;
    return window->bytes != NULL;
}

void window_give(struct block_task *task, struct window *window) {
    struct block_session *session = task->session;
    struct window given = *window;
    *window = (struct window){0};
    task->path->pool_bytes -= charge_for(given.length_bytes);
    session->pool_bytes -= charge_for(given.length_bytes);
    if (!list_is_empty(&task->path->buffer_waiters))
        retry_soon(task->path);
    if (given.bytes)
        pool_give(session->pool, given.bytes, given.length_bytes);
    else
        pool_cancel(session->pool, &task->waiter);
}
