/* Reads and writes: the operations that must be fast.
 *
 * A transfer moves in windows, so that one of any size fits a fixed pool. The front end moves one
 * window while the store works on up to TASK_ACCESSES_MAX others.
 *
 * The front end first sets the task's `start_bytes`, and its `total_bytes`, which is not zero. */
#pragma once

#include "block/task/task.h"

/* With `flushes_first`, it reads what is on stable storage. `total_bytes` may end inside a block.
 */
void task_read(struct block_task *task, bool flushes_first);

/* `total_bytes` is whole blocks. Set `is_durable` first, if the host asks for that. */
void task_write(struct block_task *task);
