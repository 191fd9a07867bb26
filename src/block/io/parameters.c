#include "block/io/parameters.h"

#include "block/task/lifecycle.h"

/* For when the front end has finished with the last window. False if the task must wait for the
 * next, or has ended. */
static bool take_next_window(struct block_task *task) {
    struct window *window = &task->wire_window;
    if (window->is_filled)
        window_give(task, window);
    if (!window_take(task, window, task->total_bytes - task->moved_bytes) || task_is_ending(task))
        return false;
    window->is_filled = true;
    return true;
}

static void send_more(struct block_task *task) {
    const struct window *window = &task->wire_window;
    if (task->wire_state != WIRE_IDLE || !take_next_window(task))
        return;
    memcpy(window->bytes, task->buffer + task->moved_bytes, window->length_bytes);
    task_send_step(task, window->bytes, window->length_bytes);
}

void task_send_buffer(struct block_task *task) {
    task_then(task, task->total_bytes ? send_more : task_finish);
}

/* `stored_bytes` is where in the transfer the buffer starts. */
static void receive_more(struct block_task *task) {
    struct window *window = &task->wire_window;
    if (task->wire_state != WIRE_IDLE)
        return;
    if (window->is_filled) {
        uint32_t offset_bytes = task->moved_bytes - window->length_bytes - task->stored_bytes;
        memcpy(task->buffer + offset_bytes, window->bytes, window->length_bytes);
        window_give(task, window);
    }
    if (task->moved_bytes == task->total_bytes)
        task_then(task, task->next);
    else if (take_next_window(task))
        task_receive_step(task, window->bytes, window->length_bytes);
}

void task_receive(struct block_task *task, uint32_t length_bytes, task_step *next) {
    task->stored_bytes = task->moved_bytes;
    task->total_bytes = task->moved_bytes + length_bytes;
    if (task->moved_bytes < task->first_bytes) {
        uint32_t ready_bytes = min32(length_bytes, task->first_bytes - task->moved_bytes);
        memcpy(task->buffer, task->first_data + task->moved_bytes, ready_bytes);
        task->moved_bytes += ready_bytes;
    }
    if (task->moved_bytes >= task->first_bytes)
        task->first_data = NULL;
    task->next = next;
    task_then(task, receive_more);
}
