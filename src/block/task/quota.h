/* When a task may start, and how much of its session one disk may use.
 *
 * A host can order the tasks of a path, and those whose turn has not come stay dormant.
 *
 * Beyond that, a stalled disk must not take a session's other disks down with it. So in a session
 * with several disks, each disk that could stall has a quota: three quarters of the commands, and
 * of the pool, that the other disks leave. A task that would exceed it waits. Only when the disk
 * has really stalled are waiting tasks refused, so that the host can use their credits elsewhere.
 */
#pragma once

#include "block/task/session_state.h"

/* False if the task must wait, or has been refused. */
bool quota_enable(struct block_task *task);
void quota_disable(struct block_task *task); /* for every task, enabled or not, when it is freed */

bool quota_is_stalled(const struct path *path); /* for a path that has a task in progress */

/* For a command that has changed nothing, and would wait for its disk's limit or for a thaw. Such
 * commands do not count towards the quota, or they would keep the disk's other commands dormant.
 * They are refused instead, if this says that the host may need their credits for another disk. */
bool quota_is_needed_elsewhere(const struct block_task *task);

/* Ends such a command. It is not counted as a read or a write, since its host will send it again.
 */
static inline bool quota_refuse(struct block_task *task) {
    task->kind = TASK_OTHER;
    return task_end(task, BLOCK_QUEUE_FULL);
}

/* Whether a path may take this much more of the pool now. */
bool quota_allows_buffer(const struct path *path, size_t size_bytes);

/* Wakes a path's waiting tasks once the loop has handled its events. */
static inline void quota_retry_soon(struct path *path) {
    loop_defer(path->session->shard->loop, &path->retry);
}
void quota_retry(struct deferred *retry); /* the callback of that `retry` */

/* Starts the session's `stall_timer`. For whenever a task starts to wait for the session. */
void quota_watch_for_stalls(struct block_session *session);

/* For when that timer expires. Sets `has_stalled_disk`, and has those disks' waiting tasks refused.
 */
void quota_find_stalls(struct block_session *session);
