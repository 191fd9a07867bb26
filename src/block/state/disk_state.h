/* The state that all shards can reach: the server, and its disks.
 *
 * One lock, the server's, guards it unless a comment says otherwise, and is never held across I/O
 * or a callback. Reads and writes do not take that lock. They work from a copy in their path (see
 * task/path.h), which is good for as long as the disk's `generation` stays the same. */
#pragma once

#include "base/event/workers.h"
#include "base/stall_counter.h"
#include "block/observe.h"
#include "block/range.h"
#include "block/result.h"
#include "block/state/conditions.h"
#include "block/state/identity.h"

#include <pthread.h>
#include <stdatomic.h>

/* Who may change the states of a disk's port groups: the target, hosts, both or neither. */
enum { TRANSITIONS_IMPLICIT = 1, TRANSITIONS_EXPLICIT = 2 };

/* Only that shard touches the first part. */
struct server_shard {
    struct shard *shard;
    block_tracer *tracer;
    void *tracer_context;
    struct list sessions;

    /* See session/watch.c. */
    unsigned watcher_count;
    bool is_notice_posted;
    struct message notice;
};

struct block_server {
    pthread_mutex_t lock;
    struct workers *workers;
    struct list nexuses;
    uint32_t gateway_digest;
    atomic_bool refuses_changes;
    atomic_uint change_count; /* that hosts have asked for, and that have not ended */
    unsigned shard_count;
    struct server_shard shards[];
};

/* What commands need to know of a disk's store. */
struct medium {
    uint8_t *memory; /* a RAM disk's bytes, or NULL */
    uint64_t block_count;
    uint32_t serial; /* 0 until the first attachment, and different after each */
    uint32_t file_digest;
    uint32_t physical_block_bytes; /* as hosts are told */
    struct store_layout layout;    /* its chunk and its discard unit are at least a block */
    struct store_sharing sharing;
    uint8_t block_shift;
    bool read_only, is_thin, is_sparse, is_rotational;
    bool has_write_cache, syncs_durable_writes, cannot_compare;
    bool has_atomic_pages; /* a loss of power cannot leave a part of a write of one aligned page */
};

/* The settings that hosts can change, and that a reset clears. They bind every host. */
struct host_settings {
    bool extended_errors; /* errors are reported in the protocol's longer format */
    bool write_protected, cache_disabled;
};

/* Which store accesses a barrier waits for, and holds back while it is active. */
enum hold { HOLD_NOTHING, HOLD_WRITES, HOLD_EVERYTHING };

/* A disk has one I/O channel for each shard, which lists that shard's I/O to it. Only that shard
 * touches it, apart from `message` and what a lock guards. */
struct io_channel {
    _Alignas(CACHE_LINE_BYTES) struct list accesses; /* in the store, or in a zero-copy send */
    uint32_t store_count;                            /* those in the store */
    uint64_t progress_ns; /* when the store last answered, or when the wait for it began */
    struct list paths;
    struct block_counts *counts; /* NULL until its first path is made */
    struct block_disk *disk;
    struct shard *shard;

    /* See task/barrier.c. */
    bool is_holding;
    enum hold hold;
    uint32_t awaited_count;
    struct list held_tasks;
    struct message message;
    bool is_frozen;
    bool is_guarded; /* it holds something, or is frozen, or its disk has a snapshot */

    /* See task/throttle.c. */
    uint32_t ticket_count;
    struct timer throttle_timer;
    struct list answered_tickets; /* under the throttle's lock */

    /* See task/range_lock.c. */
    bool is_tracked;
    uint32_t range_waiter_count;
    pthread_mutex_t tracked_lock;
    struct list tracked_accesses;
};

/* See task/range_lock.c. */
struct range_locks {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t count; /* held or waiting */
    atomic_bool are_wanted, are_ready;
    pthread_mutex_t lock; /* guards the queue */
    struct list queue;
};

/* See task/throttle.c. Its lock guards all of it. */
struct throttle {
    _Alignas(CACHE_LINE_BYTES) pthread_mutex_t lock;
    struct disk_limits limits;
    uint64_t operations_due_ns, bytes_due_ns; /* when each limit will have covered all so far */
    uint64_t served_ns;                       /* of the share that was served last, before that */
    struct list shares;                       /* those that have tickets */
};

/* See control/ownership.h. NONE leads to BIDDING, and that back to NONE or on to HELD, DRAINING and
 * NONE. Going offline leads from any to NONE. */
enum ownership_state { OWNERSHIP_NONE, OWNERSHIP_BIDDING, OWNERSHIP_HELD, OWNERSHIP_DRAINING };

struct disk_ownership {
    enum ownership_state state;
    bool has_bid;             /* since the disk came online */
    bool lacks_lease;         /* another gateway may have fenced this one, and taken over */
    unsigned contested_count; /* of its latest bids, in a row */
    uint64_t last_bid, last_decided_bid; /* numbered from 1; a deferred bid decides nothing */
    uint64_t awaited_bid;                /* the first that includes the newest host */
    struct list paths;                   /* that need an owner, and whose sessions are open */
    size_t path_count;
};

struct block_disk {
    /* Every command reads these without the lock, and they are rarely written. */
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t generation;
    _Atomic uint32_t late_count; /* the length of `late_writes` */
    _Atomic uint64_t tokens_start_bytes,
        tokens_end_bytes; /* around all valid tokens and all pins */

    /* These never change. */
    struct block_server *server;
    char *name, *reservation_path;
    struct disk_identity identity;
    uint8_t transitions;
    uint32_t block_bytes, physical_block_bytes; /* as configured, so perhaps 0 */
    enum write_cache_mode write_cache;
    bool read_only, passthrough, is_shared, keeps_every_reservation;

    struct store *store; /* NULL while the disk is offline */
    struct medium medium;
    struct host_settings settings;
    uint32_t cache_epoch; /* from 1; it grows whenever the cache comes or goes */
    struct list itl_nexuses, tokens, token_pins;
    struct port_group *port_groups;
    size_t port_group_count;
    struct list barriers; /* the first is the active one */
    bool is_limited;

    /* These change only inside the barrier, which is all that guards them: see block/freeze.h and
     * block/snapshot.h. */
    unsigned freeze_count;
    struct list snapshots;

    /* A transient reservation gives one nexus the whole disk, until that nexus ends or the disk is
     * reset. Persistent ones are in `reservations`. */
    bool is_reserved;
    struct registrant reserver;
    uint64_t reserved_ns;
    struct reservations *reservations; /* NULL until read; replaced whole, inside the barrier */

    /* For a shared disk: see control/cluster.c. */
    struct cluster *cluster; /* valid while there is a store */
    uint64_t record_generation;
    uint8_t gateway;     /* this gateway's number; 0 for a disk that is not shared */
    bool has_record;     /* `record_generation` is valid */
    bool is_out_of_step; /* it could not follow another gateway's change, so it serves nothing */
    bool is_detaching;
    bool owes_release; /* the record has a transient reservation of one of our ended nexuses */
    atomic_bool owes_announcement; /* its last one failed; read without the lock */
    struct disk_ownership ownership;

    pthread_mutex_t late_lock; /* guards the list: see task/late_writes.c */
    struct list late_writes;

    /* The active barrier, for the shards that it has messaged, and how many have yet to answer. */
    struct barrier *barrier;
    atomic_uint shards_pending;

    _Atomic uint64_t read_errors, write_errors;   /* for hosts */
    _Atomic uint64_t io_failures, space_failures; /* for the administrator */
    struct stall_counter stalls;
    struct work_queue save_queue, announce_queue;
    struct range_locks range_locks;
    struct throttle throttle;
    struct io_channel io_channels[];
};

static inline void server_lock(struct block_server *server) {
    pthread_mutex_lock(&server->lock);
}

static inline void server_unlock(struct block_server *server) {
    pthread_mutex_unlock(&server->lock);
}

/* Whether its reservations can outlive the process. */
static inline bool disk_can_keep_reservations(const struct block_disk *disk) {
    return disk->reservation_path || disk->is_shared;
}

/* These need the lock. */

/* Makes every path read the disk's state again before its next command or access, and tells the
 * sessions that watch their disks. */
void disk_changed(struct block_disk *disk);

static inline bool disk_is_owned_here(const struct block_disk *disk) {
    return disk->ownership.state == OWNERSHIP_HELD && !disk->ownership.lacks_lease;
}

static inline enum write_cache_mode disk_write_cache(const struct block_disk *disk) {
    bool lacks_cache = disk->medium.serial && !disk->medium.has_write_cache;
    return lacks_cache || disk->settings.cache_disabled ? WRITE_CACHE_OFF : disk->write_cache;
}
