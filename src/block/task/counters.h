/* Counting tasks, for each session and each disk. block/observe.h is how the counts are read. */
#pragma once

#include "block/task/session_state.h"

void count_release(struct block_task *task);

/* For a task that is asleep and has not been released. */
enum wait_reason task_wait_reason(const struct block_task *task);

/* `code` is the errno value with which the disk's store failed a request. */
void count_store_failure(struct block_disk *disk, int code);

/* For a channel whose store owed it an answer until now. */
static inline void count_any_stall(const struct io_channel *channel, uint64_t now_ns) {
    if (__builtin_expect(now_ns >= channel->progress_ns + STORE_STALL_NS, false))
        stall_counter_note(&channel->disk->stalls, channel->progress_ns, now_ns);
}
