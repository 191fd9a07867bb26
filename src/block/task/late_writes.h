/* Keeps an old write from landing on a newer one.
 *
 * A host that gives up on a path sends its writes again on another, and the first copies may still
 * be here. So a write becomes late when it is aborted while the store has it. It also becomes late
 * when it has waited for most of a second, because a pulled cable ends no session.
 *
 * Late writes are listed at their disk, where every shard can see them. A write that overlaps one
 * waits until the store has finished with it. A younger write from another
 * session may be the second copy, or newer data. So if it overlaps any part of the late command,
 * even a part that has yet to reach the store, that command is superseded and writes no more.
 *
 * While a disk has no late write, this costs each write one load from memory. */
#pragma once

#include "block/task/session_state.h"

void late_writes_init(struct block_session *session);

/* Starts the timer that finds a session's late writes. For whenever a write starts to wait. */
void late_writes_watch(struct block_session *session);

/* For a write that must first wait for something else, and may become late meanwhile. */
void late_write_expect(struct block_task *task, struct block_disk *disk, struct byte_range range);

/* For a write that must follow a store request of any shard. The task is woken to look again. */
void late_write_retry_soon(struct block_task *task);

/* For a write that is ready for the store, while its disk has late writes. True if it must not go
 * now. Its task then waits, or has been ended. The task must have no other access in the store. */
bool late_writes_stop(struct block_task *task, const struct path *path, struct byte_range range);

/* Lists as late the writes that the task has in the store. */
void late_write_note_in_store(struct block_task *task);

/* For a late task, when the store has answered one of its accesses. */
void late_write_note_completed(struct block_task *task, const struct access *access);

void late_write_end(struct block_task *task); /* for a late task */

/* When the host last sent any of the oldest late write that is under way, or UINT64_MAX. Other
 * gateways hold their own writes back for it. Between two of its store requests a write is still
 * under way. One that waits for its host or for a barrier is not, since that could take any time.
 * From any thread. */
uint64_t late_writes_running_since_ns(struct block_disk *disk);
