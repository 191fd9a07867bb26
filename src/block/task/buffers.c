#include "block/task/buffers.h"

#include "block/session.h"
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

/* A stream's writes to a RAM disk ask for about this much data between them. The bytes then pass
 * through the socket and the window without leaving the processor's cache. */
static uint32_t stream_window_bytes(const struct block_session *session) {
    enum { TOTAL_BYTES = 640 * KIB, LEAST_BYTES = 64 * KIB };
    uint32_t share_bytes = TOTAL_BYTES / session->task_count & ~(uint32_t)(PAGE_BYTES - 1);
    return min32(max32(share_bytes, LEAST_BYTES), session->memory_window_bytes);
}

static uint32_t window_limit(const struct block_task *task) {
    const struct block_session *session = task->session;
    if (session->has_stalled_disk)
        return POOL_SMALL_BYTES;
    if (!task->path->medium.memory)
        return session->window_bytes;
    return session->is_stream && task->kind == TASK_WRITE ? stream_window_bytes(session)
                                                          : session->memory_window_bytes;
}

static void count_window(struct block_task *task, uint32_t length_bytes) {
    task->path->pool_bytes += pool_rounded_bytes(length_bytes);
    task->session->pool_bytes += pool_rounded_bytes(length_bytes);
}

static void uncount_window(struct block_task *task, uint32_t length_bytes) {
    task->path->pool_bytes -= pool_rounded_bytes(length_bytes);
    task->session->pool_bytes -= pool_rounded_bytes(length_bytes);
}

/* It may be smaller than was asked for, if the pool has shrunk meanwhile. */
static void window_granted(struct pool_waiter *waiter, uint8_t *buffer) {
    struct block_task *task = container_of(waiter, struct block_task, pool_waiter);
    struct window *window = task->awaited_window;
    uncount_window(task, window->length_bytes);
    window->bytes = buffer;
    window->length_bytes = (uint32_t)waiter->size_bytes;
    count_window(task, window->length_bytes);
    task_wake(task);
}

/* The quota leaves the other disks a part of the pool's limit, but a pool that is short of memory
 * never reaches that. So a session with several disks sets one window aside while it has any, and
 * lends it only when a disk has stalled, and only to the others. */
static void set_spare_aside(struct block_session *session) {
    if (!session->pool_bytes && session->map.count > 1 && !session->spare_window &&
        pool_growth_bytes_max(session->pool))
        session->spare_window = pool_take(session->pool, POOL_SMALL_BYTES, NULL);
}

static void return_spare_if_idle(struct block_session *session) {
    uint8_t *spare = session->spare_window;
    if (session->pool_bytes || !spare)
        return;
    session->spare_window = NULL;
    pool_give(session->pool, spare, POOL_SMALL_BYTES);
}

static bool may_have_spare(const struct block_task *task) {
    const struct block_session *session = task->session;
    return session->has_stalled_disk && session->spare_window && !session->spare_is_lent &&
           !(task->path->disk && quota_is_stalled(task->path));
}

/* The tasks that wait for the pool take turns with it. */
static void lend_spare(struct block_session *session) {
    for (uint32_t step = 1; step <= session->used_tasks; step++) {
        uint32_t index = (session->last_borrower + step) % session->used_tasks;
        struct block_task *task = &session->tasks[index];
        struct pool_waiter *waiter = &task->pool_waiter;
        if (!list_is_linked(&waiter->node) || !may_have_spare(task))
            continue;
        session->spare_is_lent = true;
        session->last_borrower = index;
        list_remove(&waiter->node);
        waiter->size_bytes = min_size(waiter->size_bytes, POOL_SMALL_BYTES);
        window_granted(waiter, session->spare_window);
        pool_serve_waiters(session->pool);
        return;
    }
}

/* A task queues for a window only if it holds none, because tasks that waited while they held one
 * could deadlock. A further window only adds overlap. Without it the task carries on with those
 * that it has, and asks again when it has finished with one. */
bool window_take(struct block_task *task, struct window *window, uint32_t remaining_bytes) {
    if (window->length_bytes)
        return window->bytes != NULL;
    struct block_session *session = task->session;
    struct path *path = task->path;
    uint32_t length_bytes =
        (uint32_t)pool_fit(session->pool, min32(remaining_bytes, window_limit(task)));
    bool may_queue = task->window_count == 0;
    if (!quota_allows_buffer(path, pool_rounded_bytes(length_bytes))) {
        if (may_queue)
            task_wait_in(task, &path->buffer_waiters);
        return false;
    }
    set_spare_aside(session);
    bool takes_spare = may_queue && may_have_spare(task);
    window->bytes =
        takes_spare ? session->spare_window
                    : pool_take(session->pool, length_bytes, may_queue ? &task->pool_waiter : NULL);
    session->spare_is_lent |= takes_spare;
    if (!window->bytes) {
        if (!may_queue)
            return false;
        task->pool_waiter.granted = window_granted;
        task->pool_waiter.compromise = POOL_LESS_IF_SHORT;
        task->awaited_window = window;
        quota_watch_for_stalls(session);
    }
    window->length_bytes = length_bytes;
    task->window_count++;
    count_window(task, length_bytes);
    return window->bytes != NULL;
}

void window_give(struct block_task *task, struct window *window) {
    struct block_session *session = task->session;
    struct window given;
    window_move(&given, window);
    task->window_count--;
    uncount_window(task, given.length_bytes);
    if (!list_is_empty(&task->path->buffer_waiters))
        quota_retry_soon(task->path);
    if (!given.bytes) {
        pool_cancel(session->pool, &task->pool_waiter);
    } else if (given.bytes != session->spare_window) {
        pool_give(session->pool, given.bytes, given.length_bytes);
    } else {
        session->spare_is_lent = false;
        lend_spare(session);
    }
    return_spare_if_idle(session);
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
    lend_spare(session);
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

static bool charge_heap(struct block_task *task, size_t size_bytes) {
    struct block_session *session = task->session;
    if (!session->account ||
        session->reserved_heap_bytes + size_bytes <= BLOCK_SESSION_HEAP_BYTES) {
        session->reserved_heap_bytes += size_bytes;
        task->reserved_heap_bytes += (uint32_t)size_bytes;
        return true;
    }
    if (!memory_borrow_heap(session->account, size_bytes))
        return false;
    task->borrowed_heap_bytes += (uint32_t)size_bytes;
    return true;
}

uint8_t *task_buffer(struct block_task *task, size_t size_bytes) {
    size_bytes = round_up(max_size(size_bytes, 1), PAGE_BYTES);
    free(task->buffer);
    task->buffer = charge_heap(task, size_bytes) ? aligned_alloc(PAGE_BYTES, size_bytes) : NULL;
    if (task->buffer)
        memset(task->buffer, 0, size_bytes);
    else
        task_end(task, BLOCK_BUSY);
    return task->buffer;
}

void *task_work(struct block_task *task, size_t size_bytes) {
    task->work = charge_heap(task, size_bytes) ? calloc(1, size_bytes) : NULL;
    if (!task->work)
        task_end(task, BLOCK_BUSY);
    return task->work;
}

void task_free_heap(struct block_task *task) {
    struct block_session *session = task->session;
    free(task->buffer);
    free(task->work);
    session->reserved_heap_bytes -= task->reserved_heap_bytes;
    if (task->borrowed_heap_bytes)
        memory_return_heap(session->account, task->borrowed_heap_bytes);
    task->buffer = NULL;
    task->work = NULL;
    task->reserved_heap_bytes = task->borrowed_heap_bytes = 0;
}
