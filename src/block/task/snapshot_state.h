/* What a snapshot knows: which parts are copied, and which ones writes are waiting for. */
#pragma once

#include "block/snapshot.h"
#include "block/task/barrier.h"

enum { SNAPSHOT_WANTED_MAX = 128 }; /* any other write asks again when it is woken */

struct wanted_ranges {
    size_t count;
    struct byte_range ranges[SNAPSHOT_WANTED_MAX];
};

struct snapshot_shard {
    struct io_channel *channel;
    atomic_bool has_waiter, is_wake_posted;
    struct message wake;
};

struct block_snapshot {
    struct barrier barrier;
    struct list_node node; /* in its disk's snapshots */
    struct timer watchdog;
    block_disk_done *done;
    void *context;

    uint64_t size_bytes;
    unsigned part_shift;
    _Atomic uint64_t *copied; /* a bit for each part */
    atomic_bool is_abandoned;

    pthread_mutex_t lock; /* guards `wanted` */
    struct wanted_ranges wanted;
    _Atomic uint64_t step_count; /* of the copier */
    uint64_t watched_step_count, watched_ns;

    /* The copier's own. */
    struct wanted_ranges batch;
    size_t batch_index;
    uint64_t next_part; /* all before it are copied */

    struct snapshot_shard shards[];
};

/* Whether a write must wait for a snapshot of the disk. If so, the channel's held tasks are woken
 * when it should ask again. Not while the barrier holds writes. */
bool snapshots_hold(struct io_channel *channel, struct byte_range range);
