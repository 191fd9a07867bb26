/* Operations that read blocks for the target's own use: to check them, to compare them with the
 * host's data, or to combine the two. Each starts at the task's `start_bytes`, and ends the task. A
 * difference ends it with BLOCK_MISCOMPARE. */
#pragma once

#include "block/task/task.h"

/* Reads the blocks and throws them away. */
void task_check_medium(struct block_task *task, uint64_t length_bytes);

/* Receives one block, unless the length is zero, and compares every block with it. */
void task_compare_with_block(struct block_task *task, uint64_t length_bytes);

/* These three receive the task's `total_bytes`. */
void task_compare(struct block_task *task);
void task_write_and_read_back(struct block_task *task, bool compares); /* the write is durable */
/* Writes the host's bits ORed with the disk's. Each chunk is atomic. Not for a shared disk. */
void task_or_write(struct block_task *task);

/* Receives twice `length_bytes`, and atomically writes the second half if the blocks equal the
 * first. The length is 1 to compare_blocks_max blocks. */
void task_compare_and_write(struct block_task *task, uint32_t length_bytes);

/* A shared disk's store does the comparing, and takes one block at most. */
static inline uint32_t compare_blocks_max(const struct path *path) {
    if (path->disk->is_shared)
        return path->medium.cannot_compare ? 0 : 1;
    return min32(CHUNK_BYTES / 2 >> path->medium.block_shift, UINT8_MAX);
}
