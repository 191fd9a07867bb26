/* A snapshot keeps a disk's content of one moment readable until it has been copied.
 *
 * It stores nothing. A write to a part that has not been copied waits, and the copier does that
 * part next. No part is copied twice, so the copy ends however much the hosts write. If the copier
 * leaves a write waiting for SNAPSHOT_PATIENCE_NS, the snapshot is abandoned and the write goes on.
 */
#pragma once

#include "block/disk.h"
#include "block/range.h"

#define SNAPSHOT_PATIENCE_NS (5 * SECOND_NS)

struct block_snapshot;

/* Both are called on `shard`'s thread, and `done` follows there with 0, never from inside the call.
 * The first returns NULL without memory. It covers the disk's first `size_bytes`. */
struct block_snapshot *block_snapshot_begin(struct block_disk *disk, struct shard *shard,
                                            uint64_t size_bytes, block_disk_done *done,
                                            void *context);
/* Once the copier has stopped. It frees the snapshot. */
void block_snapshot_end(struct block_snapshot *snapshot, block_disk_done *done, void *context);

/* These are for the copier, which is one thread. It reads each range from the store itself. */

/* The range to copy next, or an empty one at the end. It is at most about `step_bytes` long, and
 * `is_wanted` if a write is waiting for it. */
struct byte_range block_snapshot_next(struct block_snapshot *snapshot, uint64_t step_bytes,
                                      bool *is_wanted);
/* The copier needs the disk no more for this range, which starts where block_snapshot_next said.
 * It may be longer. */
void block_snapshot_release(struct block_snapshot *snapshot, struct byte_range range);

/* From any thread. Once it is abandoned, what is read from the disk may be newer. */
void block_snapshot_abandon(struct block_snapshot *snapshot);
bool block_snapshot_is_abandoned(const struct block_snapshot *snapshot);
