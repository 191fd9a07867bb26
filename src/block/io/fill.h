/* Operations that change many blocks with little or no data: discarding, zeroing and repeating one
 * block. Each ends the task. */
#pragma once

#include "block/task/task.h"

/* Returns room for the ranges that the task is to discard, which the front end checks and fills in
 * before it calls task_discard. NULL, with the task ended, without memory. */
struct byte_range *task_plan_discard(struct block_task *task, size_t range_count);
void task_discard(struct block_task *task);

/* Repeats one block from the task's `start_bytes` on. The host sends that block if `has_block`, and
 * otherwise it is zeros. With `may_discard`, zeros may be made by discarding. */
void task_write_same(struct block_task *task, uint64_t length_bytes, bool has_block,
                     bool may_discard);
