#include "block/task/buffers.h"

#include "block/task/quota.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* ---- Windows ---- */

static uint32_t power_of_two_within(size_t bytes, size_t limit_bytes) {
    return UINT32_C(1) << (31 - __builtin_clz((uint32_t)min_size(bytes, limit_bytes)));
}

void buffers_init(struct block_session *session) {
    size_t size_bytes = pool_bytes(session->pool);
    session->window_bytes = power_of_two_within(size_bytes / 8, WINDOW_BYTES_MAX);
    /* A RAM disk's window is copied at once, so it should still be in the processor's cache. */
    session->memory_window_bytes = power_of_two_within(size_bytes / 4, POOL_ROW_BYTES);
}

static uint32_t window_limit(const struct block_task *task) {
    const struct block_session *session = task->session;
    if (session->has_stalled_disk)
        return POOL_SMALL_BYTES;
    return task->path->medium.memory ? session->memory_window_bytes : session->window_bytes;
}

/* What a buffer counts for in a disk's quota. It is never less than the pool sets aside. */
static size_t charge_for(uint32_t length_bytes) {
    if (length_bytes <= PAGE_BYTES)
        return PAGE_BYTES;
    return (size_t)1 << (32 - __builtin_clz(length_bytes - 1));
}

static void window_granted(struct pool_waiter *waiter, uint8_t *buffer) {
    struct block_task *task = container_of(waiter, struct block_task, pool_waiter);
    task->awaited_window->bytes = buffer;
    task_wake(task);
}

/* A task queues for a window only if it holds none, because tasks that waited while they held one
 * could deadlock. A further window only adds overlap. Without it the task carries on with those
 * that it has, and asks again when it has finished with one. */
bool window_take(struct block_task *task, struct window *window, uint32_t remaining_bytes) {
    if (window->length_bytes)
        return window->bytes != NULL;
    struct block_session *session = task->session;
    struct path *path = task->path;
    uint32_t length_bytes = min32(remaining_bytes, window_limit(task));
    size_t charge_bytes = charge_for(length_bytes);
    bool may_queue = task->window_count == 0;
    if (!quota_allows_buffer(path, charge_bytes)) {
        if (may_queue)
            task_wait_in(task, &path->buffer_waiters);
        return false;
    }
    window->bytes = pool_take(session->pool, length_bytes, may_queue ? &task->pool_waiter : NULL);
    if (!window->bytes) {
        if (!may_queue)
            return false;
        task->pool_waiter.granted = window_granted;
        task->awaited_window = window;
        quota_watch_for_stalls(session);
    }
    window->length_bytes = length_bytes;
    task->window_count++;
    path->pool_bytes += charge_bytes;
    session->pool_bytes += charge_bytes;
    return window->bytes != NULL;
}

void window_give(struct block_task *task, struct window *window) {
    struct block_session *session = task->session;
    struct window given;
    window_move(&given, window);
    task->window_count--;
    task->path->pool_bytes -= charge_for(given.length_bytes);
    session->pool_bytes -= charge_for(given.length_bytes);
    if (!list_is_empty(&task->path->buffer_waiters))
        quota_retry_soon(task->path);
    if (given.bytes)
        pool_give(session->pool, given.bytes, given.length_bytes);
    else
        pool_cancel(session->pool, &task->pool_waiter);
}

void windows_shrink_requests(struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        const struct pool_waiter *waiter = &task->pool_waiter;
        if (list_is_linked(&waiter->node) && waiter->size_bytes > POOL_SMALL_BYTES) {
            task_wait_in(task, &task->path->buffer_waiters);
            quota_retry_soon(task->path);
            window_give(task, task->awaited_window);
        }
    }
}

/* ---- First buffers ---- */

uint8_t *block_take_first_buffer(struct block_session *session, uint32_t length_bytes) {
    assert(length_bytes <= session->first_buffer_bytes);
    uint32_t index = session->free_first_count
                         ? session->free_first_buffers[--session->free_first_count]
                         : session->used_first_buffers++;
    assert(index < session->commands_max);
    return session->mapping + index * session->first_buffer_bytes;
}

void block_give_first_buffer(struct block_session *session, uint8_t *buffer) {
    session->free_first_buffers[session->free_first_count++] =
        (uint32_t)((size_t)(buffer - session->mapping) / session->first_buffer_bytes);
}

void task_keep_first_data(struct block_task *task) {
    if (task->first_buffer)
        return;
    task->first_buffer = block_take_first_buffer(task->session, task->first_bytes);
    task->first_data = memcpy(task->first_buffer, task->first_data, task->first_bytes);
}

/* ---- The heap ---- */

uint8_t *task_buffer(struct block_task *task, size_t size_bytes) {
    size_bytes = round_up(max_size(size_bytes, 1), PAGE_BYTES);
    free(task->buffer);
    task->buffer = aligned_alloc(PAGE_BYTES, size_bytes);
    if (task->buffer)
        memset(task->buffer, 0, size_bytes);
    else
        task_end(task, BLOCK_BUSY);
    return task->buffer;
}

void *task_work(struct block_task *task, size_t size_bytes) {
    task->work = calloc(1, size_bytes);
    if (!task->work)
        task_end(task, BLOCK_BUSY);
    return task->work;
}

void task_free_heap(struct block_task *task) {
    free(task->buffer);
    free(task->work);
    task->buffer = NULL;
    task->work = NULL;
}
