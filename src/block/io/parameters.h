/* Moving parameters and replies between the host and a task's `buffer`, which is on the heap. */
#pragma once

#include "block/task/task.h"

/* Sends the first `total_bytes` of the buffer, which may be none, and ends the task. */
void task_send_buffer(struct block_task *task);

/* Receives the host's next `length_bytes` into the start of the buffer, and goes on to `next`. */
void task_receive(struct block_task *task, uint32_t length_bytes, task_step *next);
