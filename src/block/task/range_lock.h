/* Range locks make a read and the write that follows it atomic, against every access on every
 * shard. Only accesses that overlap the range wait, and no shard that is not concerned gets a
 * message.
 *
 * To take a lock, a shard must see the other shards' accesses. So each I/O channel lists them under
 * a mutex of its own, which is called tracking. That mutex costs every access a little, so a disk
 * is not tracked until the first lock is wanted there. One pass of the barrier then starts tracking
 * on every shard, and it goes on for as long as the disk exists. */
#pragma once

#include "block/task/session_state.h"

void range_locks_init(struct block_disk *disk);
void range_locks_destroy(struct block_disk *disk);

/* The barrier calls this on each shard. It starts tracking if the disk's locks `are_wanted`. */
void range_tracking_update(struct io_channel *channel);

/* ---- Locks: once the disk's locks `are_ready` ---- */

/* True if the task now holds a range of its own disk. Otherwise it is woken when it should ask
 * again. Locks and accesses that overlap are served in the order in which they first asked. */
bool range_lock(struct block_task *task, struct byte_range range);

/* Gives up the task's lock, or its place in the queue, if it has either. */
void range_unlock(struct block_task *task);

/* ---- Accesses: on a channel that `is_tracked` ---- */

/* True if the access may go ahead, and range_access_end must then follow. Otherwise a lock covers
 * it, and its task is woken when it should ask again. */
bool range_access_begin(struct access *access, struct byte_range range);
void range_access_end(struct access *access);
