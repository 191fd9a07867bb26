/* Every access to a store or to a RAM disk's memory passes here. This is what lets the barrier,
 * range locks, late writes and tokens see all I/O, whichever front end it comes from. */
#pragma once

#include "block/task/barrier.h"
#include "block/task/range_lock.h"

/* The slow half of access_is_held. */
bool access_must_wait(struct block_task *task, struct path *path, enum store_action action,
                      struct byte_range range);

/* True if the barrier, a freeze or a snapshot holds such an access back. The task is then woken
 * when it should ask again, or has been ended. access_admit checks this too. A task asks beforehand
 * so as not to wait with a window in hand. */
static inline bool access_is_held(struct block_task *task, struct path *path,
                                  enum store_action action, struct byte_range range) {
    return __builtin_expect(path->io_channel->is_guarded, false) &&
           access_must_wait(task, path, action, range);
}

/* Returns the task's next access, which the caller must pass at once to one of the three functions
 * below. Or it returns NULL: the task is then woken when it should ask again, or has been ended by
 * a condition in its `stopped_by`. The task must have fewer than TASK_ACCESSES_MAX. */
struct access *access_admit(struct block_task *task, struct path *path, enum store_action action,
                            struct byte_range range);

static inline bool write_must_be_durable(const struct block_task *task, const struct path *path) {
    return path->medium.has_write_cache && (task->is_durable || !path->write_cache);
}

/* Sends it to the store. The task is woken when it is ACCESS_COMPLETED. A failure ends the task. */
void access_submit(struct access *access, uint8_t *buffer);

/* Begins a zero-copy send, which lasts until access_end_zero_copy. */
void access_begin_zero_copy(struct access *access);

/* The caller has copied to or from the RAM disk itself, or has not used the access after all. */
static inline void access_end_at_once(struct access *access) {
    if (__builtin_expect(list_is_linked(&access->tracked.node), false))
        range_access_end(access);
}

void access_end_zero_copy(struct access *access);

/* Accesses are retired in the order in which they were submitted. If the oldest has completed, this
 * retires it and returns it, and the caller takes over its window. Otherwise it returns NULL. */
struct access *access_retire(struct block_task *task);

/* All of that in one, for a task with no other access: makes one request of the store, within
 * the disk's limits, and goes on to `next` if it succeeds. */
void task_io(struct block_task *task, struct path *path, enum store_action action,
             struct byte_range range, uint8_t *buffer, task_step *next);

/* The request that task_io makes, for the fields that only some actions use. */
static inline struct store_request *task_io_request(struct block_task *task) {
    return &task->accesses[0].request;
}

/* STORE_SHARE uses two ranges at once, and a task that waits must hold neither. A task with no
 * other access admits the source, which is like a read, and then the request itself. It then calls
 * task_share at once, or access_end_source if it cannot go on. Either way, the end of the source
 * also ends the task's `pin`. */
bool access_admit_source(struct block_task *task, struct path *path, struct byte_range range);
void access_end_source(struct block_task *task);
void task_share(struct block_task *task, struct access *access, task_step *next);

/* Makes every completed write to the task's disk durable, and goes on to `next`. */
void task_flush(struct block_task *task, task_step *next);
