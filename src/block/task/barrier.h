/* Each disk's barrier: hold, drain or abort, change, resume. One is active at a time, in order.
 *
 * It holds and drains accesses to the store, not whole commands. So it never waits for a host to
 * send data, and a dead host cannot delay the command that fences it. */
#pragma once

#include "block/task/task.h"

#define HOLD_NOTHING ((struct hold){0, 0, false})
#define HOLD_WRITES ((struct hold){0, UINT64_MAX, false})
#define HOLD_EVERYTHING ((struct hold){0, UINT64_MAX, true})

enum abort_manner { ABORT_NONE, ABORT_SILENTLY, ABORT_WITH_STATUS };

struct barrier {
    struct block_disk *disk;
    struct shard *shard; /* the owner's: `entered` and `left` run there, never from inside a call */
    struct hold hold;
    /* What becomes of a path's tasks. Called on that path's shard; may be NULL. */
    enum abort_manner (*aborts)(const struct barrier *barrier, const struct path *path);
    void (*entered)(struct barrier *barrier);
    void (*left)(struct barrier *barrier); /* it may now be freed */

    struct list_node node;
    struct message message;
};

/* From any thread. */
void barrier_enter(struct barrier *barrier);
void barrier_enter_with_lock(struct barrier *barrier);

/* From inside: applies `aborts` on every shard once more, and then calls `entered` again. */
void barrier_sweep(struct barrier *barrier);
void barrier_leave(struct barrier *barrier);

static inline bool hold_covers(const struct hold *hold, enum store_action action,
                               uint64_t offset_bytes, uint64_t length_bytes) {
    if (!hold->reads_too && !action_writes(action))
        return false;
    return hold->end_bytes == UINT64_MAX ||
           (offset_bytes < hold->end_bytes && offset_bytes + length_bytes > hold->start_bytes);
}

void barrier_access_ended(struct io_channel *io_channel);

/* A task's use of its own disk's barrier. It leaves when it ends, before its status is sent. */
struct task_barrier {
    struct barrier barrier;
    struct block_task *task;
    enum { BARRIER_ENTERING, BARRIER_INSIDE, BARRIER_LEAVING } state;
};

void task_enter_barrier(struct block_task *task, struct hold hold, task_step *next);
void task_leave_barrier(struct block_task *task, task_step *next);

/* For an ending task. False if it must wait to be woken. */
bool task_quit_barrier(struct block_task *task);

static inline bool task_is_inside_barrier(const struct block_task *task) {
    return task->barrier && task->barrier->state == BARRIER_INSIDE;
}
