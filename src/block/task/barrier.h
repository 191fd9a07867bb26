/* Each disk's barrier: hold, drain or abort, change, resume. One is active at a time, in order.
 *
 * It holds and drains accesses to the store, not whole commands. So it never waits for a host to
 * send data, and a dead host cannot delay the command that fences it. */
#pragma once

#include "block/task/task.h"

enum abort_manner { ABORT_NONE, ABORT_SILENTLY, ABORT_WITH_STATUS };

struct barrier {
    struct block_disk *disk;
    struct shard *shard; /* the owner's: `entered` and `left` run there, never from inside a call */
    enum hold hold;
    /* What becomes of a path's tasks. Called on that path's shard; may be NULL. */
    enum abort_manner (*aborts)(const struct barrier *barrier, const struct path *path);
    void (*entered)(struct barrier *barrier);
    void (*left)(struct barrier *barrier); /* it may now be freed */

    struct list_node node;
    struct message message;
};

/* From any thread. The second is for a caller that holds the server's lock. */
void barrier_enter(struct barrier *barrier);
void barrier_enter_with_lock(struct barrier *barrier);

/* Takes a barrier out of the queue, after which none of its callbacks runs. False, with nothing
 * done, if it is already the active one. */
bool barrier_withdraw(struct barrier *barrier);

/* From inside: applies `aborts` on every shard once more, and then calls `entered` again. */
void barrier_sweep(struct barrier *barrier);
void barrier_leave(struct barrier *barrier);

static inline bool hold_covers(enum hold hold, enum store_action action) {
    return hold == HOLD_EVERYTHING || (hold == HOLD_WRITES && action_writes(action));
}

/* For the end of an access that `blocks_barrier`. */
void barrier_access_ended(struct io_channel *channel);
