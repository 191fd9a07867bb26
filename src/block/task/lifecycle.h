/* A task's life, from the arrival of its command to its release, and the steps of its wire side. */
#pragma once

#include "block/task/buffers.h"

#include <string.h>

/* The session's `run_task`. */
task_step task_run;

/* The slow half of task_create. */
struct block_task *task_take_unused(struct block_session *session);

/* Makes a task for a command. The front end then sets its `tag`, `order` and `path`, may end it,
 * and calls task_start.
 *
 * `first_data` is what came with the command, up to the session's `first_data_bytes_max`. It may
 * have any length and alignment, and is needed only until task_start returns. */
static inline struct block_task *task_create(struct block_session *session, void *command,
                                             const uint8_t *first_data, uint32_t first_bytes) {
    struct block_task *task = session->free_tasks;
    if (task)
        session->free_tasks = task->next_free;
    else
        task = task_take_unused(session);
    session->task_count++;
    memset(task, 0, offsetof(struct block_task, wire_window));
    task->command = command;
    task->first_bytes = first_bytes;
    task->first_data = first_bytes ? first_data : NULL;
    if (is_first_buffer(session, first_data))
        task->first_buffer = session->mapping + (first_data - session->mapping);
    return task;
}

void task_start(struct block_task *task);

/* ---- Steps: each needs WIRE_IDLE ---- */

/* Sends the transfer's next bytes. Sending the last of them ends the task. */
static inline void task_send_step(struct block_task *task, const uint8_t *data,
                                  uint32_t length_bytes) {
    uint32_t offset_bytes = task->moved_bytes;
    bool with_status = false;
    task->moved_bytes += length_bytes;
    task->wire_state = WIRE_SENDING_DATA;
    if (task->moved_bytes == task->total_bytes) {
        task->phase = TASK_ENDING;
        /* A pass-through command can have both data and another result, which then follows. */
        with_status = task->result == BLOCK_OK;
        if (with_status)
            task->status_state = STATUS_GIVEN;
    }
    task->session->front_end->send(task, data, offset_bytes, length_bytes, with_status);
}

static inline void task_receive_step(struct block_task *task, uint8_t *buffer,
                                     uint32_t length_bytes) {
    uint32_t offset_bytes = task->moved_bytes;
    task->moved_bytes += length_bytes;
    task->wire_state = WIRE_RECEIVING;
    task->session->front_end->receive(task, buffer, offset_bytes, length_bytes);
}

enum step_result {
    STEP_OK,
    STEP_LOST,    /* it was cancelled, or the connection is ending: the task ends with no status */
    STEP_CORRUPT, /* the data that was received is bad */
};

/* The front end has finished a step. */
void task_step_done(struct block_task *task, enum step_result result);
