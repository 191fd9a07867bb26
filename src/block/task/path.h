/* A path is one session's way to one LUN. It keeps a copy of all that a command must know about the
 * disk, so that admitting a read or a write is one comparison and one mask. */
#pragma once

#include "block/state/disk_state.h"

/* What may stop a command. Each operation lists those that stop it. */
enum condition {
    STOP_ABSENT = 1 << 0, /* no such LUN */
    STOP_EVENT = 1 << 1,
    STOP_NO_PORT_STATES = 1 << 2,
    STOP_NO_EXPLICIT_TRANSITIONS = 1 << 3,
    STOP_NO_COPIES = 1 << 4,
    STOP_SHARED = 1 << 5, /* for what cannot be atomic across gateways */
    STOP_TRANSITIONING = 1 << 6,
    STOP_UNAVAILABLE = 1 << 7,
    STOP_STANDBY = 1 << 8,
    STOP_RESERVED = 1 << 9,         /* by another nexus's RESERVE */
    STOP_WRITE_EXCLUDED = 1 << 10,  /* by a persistent reservation of any type */
    STOP_ACCESS_EXCLUDED = 1 << 11, /* by one of the exclusive access types */
    STOP_OFFLINE = 1 << 12,
    STOP_THICK = 1 << 13, /* the store cannot unmap */
    STOP_READ_ONLY = 1 << 14,
    STOP_SOFTWARE_PROTECTED = 1 << 15,
    STOP_READER = 1 << 16, /* this host may only read, so it must not hinder those who write */
    STOP_NO_COMPARE = 1 << 17,

    STOPS_UNSUPPORTED = STOP_NO_PORT_STATES | STOP_NO_EXPLICIT_TRANSITIONS | STOP_NO_COPIES |
                        STOP_SHARED | STOP_THICK | STOP_NO_COMPARE,
    STOPS_ALWAYS = STOP_ABSENT | STOP_EVENT,
    STOPS_PORT = STOPS_ALWAYS | STOP_TRANSITIONING | STOP_UNAVAILABLE,
    STOPS_MEDIUM = STOPS_PORT | STOP_STANDBY | STOP_RESERVED | STOP_OFFLINE,
    STOPS_READ = STOPS_MEDIUM | STOP_ACCESS_EXCLUDED,
    STOPS_CONTROL = STOPS_MEDIUM | STOP_WRITE_EXCLUDED,
    STOPS_WRITE = STOPS_CONTROL | STOP_READ_ONLY | STOP_SOFTWARE_PROTECTED,
};

struct path {
    const _Atomic uint32_t *disk_generation;
    uint32_t generation;
    unsigned conditions;
    struct medium medium;
    struct host_settings settings;
    bool write_cache; /* a write by this session needs FUA or a flush to be durable */
    uint32_t cache_epoch, flushed_epoch; /* the disk's, now and at this session's last flush */
    bool read_only, passthrough;
    bool has_lost_its_file; /* the disk came back online with another */
    uint16_t port_group;
    struct store_queue *queue;
    struct cluster *cluster;       /* NULL unless a shared store is attached */
    struct io_channel *io_channel; /* NULL, with `disk` and `itl`, where the LUN is absent */
    struct block_counts *counts;

    /* Its task set, and its share of the session: see share.c. */
    uint32_t enabled_count, barring_count;
    size_t pool_bytes;
    struct list dormant_tasks, buffer_waiters;
    struct deferred retry;

    struct block_session *session;
    struct block_disk *disk;
    struct itl_nexus *itl;
    struct list_node io_channel_node, retired_node, written_node;
};

/* The session's `absent` path for a LUN that it lacks. NULL without memory. */
struct path *path_find(struct block_session *session, uint64_t lun);

/* For the `index`th LUN of the session's map. NULL without memory. */
struct path *path_at(struct block_session *session, size_t index);

void path_init_absent(struct path *path, struct block_session *session);
void path_retire(struct path *path);

/* A nexus that has lost its last way to a disk loses its RESERVE and attentions there too. */
void path_destroy(struct path *path, bool is_unmapped);

void path_refresh(struct path *path);

static inline void path_update(struct path *path) {
    if (__builtin_expect(path->generation != atomic_load(path->disk_generation), false))
        path_refresh(path);
}

/* The host has sent SYNCHRONIZE CACHE, and so shown that it knows of the cache. */
void path_note_flush(struct path *path);

/* For the first of `conditions` that has sense data; SENSE_NONE for a reservation conflict. */
enum scsi_sense_code condition_sense(unsigned conditions);

static inline bool path_is_reader(const struct path *path) {
    return path->read_only && !path->disk->read_only;
}

static inline uint32_t path_block_bytes(const struct path *path) {
    return UINT32_C(1) << path->medium.block_shift;
}

static inline bool path_has_blocks(const struct path *path, uint64_t lba, uint64_t block_count) {
    return lba <= path->medium.block_count && block_count <= path->medium.block_count - lba;
}
