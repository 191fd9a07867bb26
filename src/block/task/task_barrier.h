/* A task's use of its own disk's barrier. A task does no I/O inside it. If the task ends there, it
 * leaves before its status is sent. */
#pragma once

#include "block/task/barrier.h"

/* `next` runs inside, unless the barriers before this one have left the task no right to go on. */
void task_enter_barrier(struct block_task *task, enum hold hold, task_step *next);
void task_leave_barrier(struct block_task *task, task_step *next);

/* For an ending task that has a `barrier`. False if it must wait to be woken. */
bool task_quit_barrier(struct block_task *task);
