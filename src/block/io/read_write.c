#include "block/io/read_write.h"

#include "base/cold_copy.h"
#include "block/task/access.h"
#include "block/task/lifecycle.h"
#include "block/task/throttle.h"

/* Up to `length_bytes` of the transfer, from the first byte that the store has not been given. */
static struct byte_range next_range(const struct block_task *task, uint32_t length_bytes) {
    return (struct byte_range){task->start_bytes + task->stored_bytes, length_bytes};
}

/* ---- Reading a RAM disk ---- */

static bool allows_zero_copy(struct block_task *task, struct byte_range range) {
    const struct medium *medium = &task->path->medium;
    return task->session->front_end->allows_zero_copy(
        task, medium->memory, medium->block_count << medium->block_shift, range.offset_bytes,
        (uint32_t)range.length_bytes);
}

static void read_memory(struct block_task *task) {
    struct window *window = &task->wire_window;
    if (task->wire_state != WIRE_IDLE)
        return;
    if (window->is_filled) {
        window_give(task, window);
        if (task_is_ending(task))
            return;
    }
    uint32_t length_bytes = min32(task->total_bytes - task->moved_bytes, WINDOW_BYTES_MAX);
    struct byte_range range = {task->start_bytes + task->moved_bytes, length_bytes};
    struct access *access = access_admit(task, task->path, STORE_READ, range);
    if (!access) {
        window_drop(task, window);
        return;
    }
    const uint8_t *data = task->path->medium.memory + range.offset_bytes;
    if (!window->length_bytes && allows_zero_copy(task, range)) {
        access_begin_zero_copy(access);
        task_send_step(task, data, length_bytes);
        return;
    }
    window->is_filled = window_take(task, window, length_bytes);
    if (window->is_filled)
        memcpy(window->bytes, data, window->length_bytes);
    access_end_at_once(access);
    if (window->is_filled)
        task_send_step(task, window->bytes, window->length_bytes);
}

/* ---- Reading a store ---- */

/* False if the task must wait, or has ended. */
static bool read_next_window(struct block_task *task) {
    struct path *path = task->path;
    struct window *window = &task->store_window;
    uint32_t remaining_bytes =
        (uint32_t)round_up(task->total_bytes - task->stored_bytes, path_block_bytes(path));
    if (access_is_held(task, path, STORE_READ, next_range(task, remaining_bytes))) {
        window_drop(task, window);
        return false;
    }
    if (!window_take(task, window, remaining_bytes))
        return false;
    struct access *access =
        access_admit(task, path, STORE_READ, next_range(task, window->length_bytes));
    if (!access)
        return false;
    task->stored_bytes += window->length_bytes;
    window_move(&access->window, window);
    access_submit(access, access->window.bytes);
    return true;
}

static void send_next_window(struct block_task *task) {
    struct window *window = &task->wire_window;
    window_drop(task, window);
    struct access *access = task_is_ending(task) ? NULL : access_retire(task);
    if (!access)
        return;
    window_move(window, &access->window);
    task_send_step(task, window->bytes,
                   min32(window->length_bytes, task->total_bytes - task->moved_bytes));
}

static void read_store(struct block_task *task) {
    if (task->wire_state == WIRE_IDLE)
        send_next_window(task);
    while (!task_is_ending(task) && task->stored_bytes < task->total_bytes &&
           task->access_count < TASK_ACCESSES_MAX && read_next_window(task)) {
    }
}

static inline void start_reading(struct block_task *task, bool flushes_first) {
    if (task->path->medium.memory) {
        task->advance = read_memory;
        read_memory(task);
    } else if (flushes_first) {
        task_flush(task, read_store);
    } else {
        task_then(task, read_store);
    }
}

static bool is_within_limit(struct block_task *task, enum store_action action) {
    return throttle_admit(task, task->path, action, next_range(task, task->total_bytes));
}

static void read_within_limit(struct block_task *task) {
    if (is_within_limit(task, STORE_READ))
        start_reading(task, false);
}

static void flush_and_read_within_limit(struct block_task *task) {
    if (is_within_limit(task, STORE_READ))
        start_reading(task, true);
}

void task_read(struct block_task *task, bool flushes_first) {
    if (__builtin_expect(task->path->is_limited, false))
        task_then(task, flushes_first ? flush_and_read_within_limit : read_within_limit);
    else
        start_reading(task, flushes_first);
}

/* ---- Writing ---- */

/* A durable write in several parts would otherwise be synced once for each. */
static void submit_write(struct block_task *task, struct access *access, uint8_t *buffer) {
    if (task->stored_bytes < task->total_bytes && task->path->medium.syncs_durable_writes)
        task->syncs_at_end |= write_must_be_durable(task, task->path);
    access_submit(access, buffer);
}

static void finish_write(struct block_task *task) {
    if (task->syncs_at_end)
        task_io(task, task->path, STORE_FLUSH,
                (struct byte_range){task->start_bytes, task->total_bytes}, NULL, task_finish);
    else
        task_finish(task);
}

static void write_window(struct block_task *task) {
    struct path *path = task->path;
    struct window *window = &task->wire_window;
    struct byte_range range = next_range(task, window->length_bytes);
    struct access *access = access_admit(task, path, STORE_WRITE, range);
    if (!access)
        return;
    task->stored_bytes += window->length_bytes;
    if (path->medium.memory) {
        cold_copy(path->medium.memory + range.offset_bytes, window->bytes, window->length_bytes);
        access_end_at_once(access);
        window_give(task, window);
    } else {
        window_move(&access->window, window);
        submit_write(task, access, access->window.bytes);
    }
}

static void receive_window(struct block_task *task) {
    struct window *window = &task->wire_window;
    uint32_t remaining_bytes = task->total_bytes - task->stored_bytes;
    if (access_is_held(task, task->path, STORE_WRITE, next_range(task, remaining_bytes))) {
        window_drop(task, window);
        return;
    }
    if (!window_take(task, window, remaining_bytes))
        return;
    /* The first window starts with whatever first data did not go to the store by itself. */
    uint32_t leftover_bytes = task->moved_bytes - task->stored_bytes;
    if (leftover_bytes)
        memcpy(window->bytes, task->first_data + task->stored_bytes, leftover_bytes);
    task->first_data = NULL;
    window->is_filled = true;
    task_receive_step(task, window->bytes + leftover_bytes, window->length_bytes - leftover_bytes);
}

static void write_windows(struct block_task *task) {
    const struct window *window = &task->wire_window;
    for (struct access *access; task->access_count && (access = access_retire(task));)
        window_drop(task, &access->window);
    bool has_received = window->is_filled && task->wire_state == WIRE_IDLE;
    if (has_received && task->access_count < TASK_ACCESSES_MAX && !task_is_ending(task))
        write_window(task);
    if (task_is_ending(task) || window->is_filled)
        return;
    if (task->stored_bytes < task->total_bytes)
        receive_window(task);
    else if (!task->access_count)
        finish_write(task);
}

/* How much of the first data goes to the store from where it is. That is all its whole blocks,
 * unless it is so short that a request of its own would cost more than a copy to the first window.
 */
static uint32_t direct_first_bytes(const struct block_task *task) {
    if (task->first_bytes >= task->total_bytes)
        return task->total_bytes;
    if (task->first_bytes < POOL_SMALL_BYTES && !task->path->medium.memory)
        return 0;
    return task->first_bytes & ~(path_block_bytes(task->path) - 1);
}

/* False if the task must wait, or has ended. */
static bool store_first_data(struct block_task *task, uint32_t length_bytes) {
    struct path *path = task->path;
    struct access *access = access_admit(task, path, STORE_WRITE, next_range(task, length_bytes));
    if (!access)
        return false;
    task->stored_bytes = length_bytes;
    if (path->medium.memory) {
        cold_copy(path->medium.memory + task->start_bytes, task->first_data, length_bytes);
        access_end_at_once(access);
    } else {
        task_keep_first_data(task);
        submit_write(task, access, task->first_buffer);
    }
    return true;
}

static void write_first_data(struct block_task *task) {
    uint32_t length_bytes = direct_first_bytes(task);
    if (length_bytes && !store_first_data(task, length_bytes))
        return;
    task->advance = write_windows;
    write_windows(task);
}

static bool writes_to(const struct block_task *task, UNUSED const struct block_disk *disk,
                      struct byte_range range) {
    return ranges_overlap((struct byte_range){task->start_bytes, task->total_bytes}, range);
}

static void write_within_limit(struct block_task *task) {
    if (is_within_limit(task, STORE_WRITE))
        task_then(task, write_first_data);
}

void task_write(struct block_task *task) {
    task->writes_to = writes_to;
    task->moved_bytes = min32(task->first_bytes, task->total_bytes);
    if (__builtin_expect(task->path->is_limited, false)) {
        task_then(task, write_within_limit);
        return;
    }
    task->advance = write_first_data;
    write_first_data(task);
}
