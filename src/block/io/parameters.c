/* Moving a rare command's parameters and reply between the heap and the transport. */
#include "block/task/task.h"

#include <stdlib.h>

uint8_t *task_buffer(struct block_task *task, size_t size_bytes) {
    size_bytes = round_up(max_size(size_bytes, 1), PAGE_BYTES);
    free(task->buffer);
    task->buffer = aligned_alloc(PAGE_BYTES, size_bytes);
    if (task->buffer)
        memset(task->buffer, 0, size_bytes);
    else
        task_end(task, SCSI_STATUS_BUSY);
    return task->buffer;
}

void *task_work(struct block_task *task, size_t size_bytes) {
    task->work = calloc(1, size_bytes);
    if (!task->work)
        task_end(task, SCSI_STATUS_BUSY);
    return task->work;
}

static void send_reply(struct block_task *task) {
    struct window *wire = &task->wire;
    if (task->stepping)
        return;
    if (wire->in_use)
        window_give(task, wire);
    if (!window_take(task, wire, task->total_bytes - task->moved_bytes) || task->ending)
        return;
    wire->in_use = true;
    memcpy(wire->bytes, task->buffer + task->moved_bytes, wire->length_bytes);
    task_send_step(task, wire->bytes, wire->length_bytes);
}

void task_reply(struct block_task *task, size_t length_bytes, uint32_t allocation_bytes) {
    if (task_want(task, SCSI_DATA_IN, min_size(length_bytes, allocation_bytes)))
        task_then(task, task->total_bytes ? send_reply : task_finish);
}

/* `stored_bytes` is where in the transfer the buffer starts. */
static void receive_more(struct block_task *task) {
    struct window *wire = &task->wire;
    if (task->stepping)
        return;
    if (wire->in_use) {
        memcpy(task->buffer + (task->moved_bytes - wire->length_bytes - task->stored_bytes),
               wire->bytes, wire->length_bytes);
        window_give(task, wire);
    }
    if (task->moved_bytes == task->total_bytes) {
        task_then(task, task->next);
    } else if (window_take(task, wire, task->total_bytes - task->moved_bytes) && !task->ending) {
        wire->in_use = true;
        task_receive_step(task, wire->bytes, wire->length_bytes);
    }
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

void task_receive_list(struct block_task *task, uint32_t length_bytes, size_t size_bytes,
                       task_step *next) {
    if (!task_want(task, SCSI_DATA_OUT, length_bytes))
        return;
    if (task->total_bytes < length_bytes)
        task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
    else if (task_buffer(task, max_size(length_bytes, size_bytes)))
        task_receive(task, length_bytes, next);
}
