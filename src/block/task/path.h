/* A path is one session's way to one disk. It keeps a copy of all that a command must know about
 * the disk, so that admitting a read or a write takes one comparison and one mask, and no lock. */
#pragma once

#include "block/state/nexus.h"

struct path {
    /* The copy is good while these two are equal. */
    const _Atomic uint32_t *disk_generation;
    uint32_t generation;

    unsigned conditions; /* see conditions.h */
    struct medium medium;
    struct host_settings settings;
    bool write_cache; /* a write of this session may be acknowledged before it is durable */
    uint32_t cache_epoch, flushed_epoch; /* the disk's, now and at this session's last flush */
    bool read_only, passthrough, is_limited;
    bool has_lost_its_file; /* the disk came back online with another file */
    uint16_t port_group;
    struct store_queue *queue; /* NULL while the disk is offline */
    struct cluster *cluster;   /* NULL unless a shared store is attached */

    /* See quota.c. */
    uint32_t enabled_count, blocking_count;
    uint32_t throttled_count; /* enabled tasks that wait for a disk's limit */
    size_t pool_bytes;
    struct list dormant_tasks, buffer_waiters;
    struct deferred retry;

    struct block_session *session;
    /* These four are NULL on the session's `absent` path. */
    struct block_disk *disk;
    struct itl_nexus *itl;
    struct io_channel *io_channel;
    struct block_counts *counts;
    struct list_node io_channel_node, retired_node, written_node;

    /* See control/ownership.h. Other threads read these, under the server's lock. */
    bool needs_owner;
    uint16_t portal_port, portal_group; /* as the session's portal gives them */
    struct list_node ownership_node;
};

void path_refresh(struct path *path);
void path_note_portal(struct path *path); /* the part of that which bids use; needs the lock */

/* Refreshes the copy if the disk has changed. */
static inline void path_update(struct path *path) {
    if (__builtin_expect(path->generation != atomic_load(path->disk_generation), false))
        path_refresh(path);
}

/* The host has asked for a flush, and so shown that it knows of the write cache. */
void path_note_flush(struct path *path);

/* Whether this host may only read a disk that others may write. */
static inline bool path_is_reader(const struct path *path) {
    return path->read_only && !path->disk->read_only;
}

static inline uint32_t path_block_bytes(const struct path *path) {
    return UINT32_C(1) << path->medium.block_shift;
}

static inline bool path_has_blocks(const struct path *path, uint64_t lba, uint64_t block_count) {
    return lba <= path->medium.block_count && block_count <= path->medium.block_count - lba;
}
