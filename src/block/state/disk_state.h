/* The state that shards share: nexuses, disks, and what each nexus has at each disk.
 *
 * One lock, the server's, guards all of it, and is never held across I/O or a callback. Reads and
 * writes do not take it: they work from a copy in their path (see path.h), which is good for as
 * long as the disk's `generation` stays the same. */
#pragma once

#include "base/workers.h"
#include "block/observe.h"
#include "block/state/identity.h"
#include "scsi/wire.h"

#include <pthread.h>
#include <stdatomic.h>

enum { TRANSITIONS_IMPLICIT = 1, TRANSITIONS_EXPLICIT = 2 }; /* as INQUIRY reports them */

/* Only that shard touches it. */
struct server_shard {
    struct shard *shard;
    block_tracer *tracer;
    void *tracer_context;
    struct list sessions;
};

struct block_server {
    pthread_mutex_t lock;
    struct workers *workers;
    struct list nexuses;
    unsigned shard_count;
    struct server_shard shards[];
};

/* A host port and a target port. Names are in lower case. */
struct registrant {
    uint8_t host_port_id[SCSI_PORT_ID_BYTES];
    uint16_t relative_port;
    uint8_t gateway;  /* of the gateway that has the port; 0 unless the disk is shared */
    bool is_srp;      /* then `host_name` is only for people */
    bool any_port_id; /* only in a registration made for a host by its name alone */
    char host_name[NAME_BYTES_MAX], target_name[NAME_BYTES_MAX];
};

struct nexus {
    struct registrant id;
    unsigned session_count;
    struct list itl_nexuses;
    struct list_node node;
};

/* In the order in which they are reported. Gateways exchange these numbers. */
enum block_event {
    EVENT_POWER_ON,
    EVENT_DISK_RESET,
    EVENT_NEXUS_LOSS,
    EVENT_BECAME_READY,
    EVENT_CAPACITY_CHANGED,
    EVENT_PORT_STATE_CHANGED,
    EVENT_REGISTRATIONS_PREEMPTED,
    EVENT_RESERVATIONS_PREEMPTED,
    EVENT_RESERVATIONS_RELEASED,
    EVENT_SETTINGS_CHANGED,
    DISK_EVENT_COUNT,
};

/* An I_T_L nexus, made at its first command. Until then it is owed EVENT_POWER_ON, which tells
 * a host all that any other attention would. */
struct itl_nexus {
    struct nexus *nexus;
    struct block_disk *disk;
    unsigned path_count, reset_count;
    unsigned events;          /* a bit for each */
    struct list copy_results; /* oldest first */
    struct list_node nexus_node, disk_node;
};

/* What commands need to know of a disk's store. */
struct medium {
    uint8_t *memory;
    uint64_t block_count;
    uint32_t serial; /* differs after each attachment */
    uint32_t file_digest;
    uint32_t physical_block_bytes; /* as hosts are told */
    struct store_layout layout;    /* its chunk and its discard unit are at least a block */
    uint8_t block_shift;
    bool read_only, is_thin, is_rotational, has_write_cache, cannot_compare;
};

/* What MODE SELECT can change. The defaults are all false. */
struct host_settings {
    bool extended_errors, write_protected, cache_disabled;
};

/* The store accesses that a barrier awaits and holds back: writes within a range of bytes, and
 * perhaps reads. */
struct hold {
    uint64_t start_bytes, end_bytes;
    bool reads_too;
};

/* One shard's side of a disk. Only that shard touches it, apart from posting `message`. */
struct io_channel {
    _Alignas(CACHE_LINE_BYTES) struct list accesses;
    uint64_t progress_ns; /* when the store last answered, or was first asked */
    uint32_t store_count, awaited_count;
    bool holding;
    struct hold hold;
    struct list held_tasks, paths;
    struct block_counts *counts; /* from its first path */
    struct block_disk *disk;
    struct shard *shard;
    struct message message;
};

struct block_disk {
    /* Read for every command, and rarely written. */
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t generation;
    _Atomic uint32_t late_count;                           /* of `late_writes` */
    _Atomic uint64_t tokens_start_bytes, tokens_end_bytes; /* around all that are alive */

    /* Fixed. */
    struct block_server *server;
    char *name, *reservation_path;
    struct identity identity;
    uint8_t transitions;
    uint32_t block_bytes, physical_block_bytes; /* as configured, so perhaps 0 */
    enum write_cache_mode write_cache;
    bool read_only, passthrough, is_shared;

    /* Under the lock. */
    struct store *store; /* NULL while offline */
    struct medium medium;
    struct host_settings settings;
    uint32_t cache_epoch; /* from 1; it grows when a host turns the cache off, and when that ends */
    struct list itl_nexuses, tokens;
    bool is_reserved; /* by RESERVE (6) or (10) */
    struct registrant reserver;
    uint64_t reserved_ns;
    struct reservations *reservations; /* NULL until read; replaced whole, inside the barrier */
    struct port_group *port_groups;
    size_t port_group_count;
    struct list barriers; /* the first is the active one */

    /* Under the lock, for a shared disk: see sharing.c. */
    struct cluster *cluster; /* good while there is a store */
    uint64_t record_generation;
    uint8_t gateway;
    bool has_record, is_out_of_step, is_detaching, owes_release;

    pthread_mutex_t late_lock;
    struct list late_writes; /* see late_writes.c */

    struct barrier *barrier; /* the active one, for the shards that it has messaged */
    atomic_uint shards_pending;
    atomic_bool owes_announcement; /* its last one failed */
    _Atomic uint64_t read_errors, write_errors;
    struct work_queue save_queue, announce_queue;
    struct io_channel io_channels[];
};

static inline void server_lock(struct block_server *server) {
    pthread_mutex_lock(&server->lock);
}

static inline void server_unlock(struct block_server *server) {
    pthread_mutex_unlock(&server->lock);
}

/* Awaits changes on their way to other gateways. It is passed only on its own shard, where `done`
 * follows the last of them, never from inside a call. Wherever one is taken, it may be NULL. */
struct update_waiter {
    struct shard *shard;
    unsigned update_count;
    void (*done)(struct update_waiter *waiter);
};

/* These two take the lock. Joining returns NULL without memory. */
struct nexus *nexus_join(struct block_server *server, const struct scsi_session_options *options);
void nexus_leave(struct block_server *server, struct nexus *nexus, struct update_waiter *waiter);

/* Whether `id`, which may have `any_port_id`, stands for `other`. */
bool registrant_covers(const struct registrant *id, const struct registrant *other);

/* A nexus as one disk knows it. */
static inline struct registrant itl_registrant(const struct itl_nexus *itl) {
    struct registrant id = itl->nexus->id;
    id.gateway = itl->disk->gateway;
    return id;
}

/* The number that hosts see for a port or portal group. Each gateway has its own 256. */
static inline uint16_t gateway_port(uint16_t number, uint8_t gateway) {
    return (uint16_t)(number + (gateway << 8));
}

/* The rest need the lock. */

static inline void disk_changed(struct block_disk *disk) {
    atomic_fetch_add(&disk->generation, 1);
}

static inline enum write_cache_mode disk_write_cache(const struct block_disk *disk) {
    bool lacks_cache = disk->medium.serial && !disk->medium.has_write_cache;
    return lacks_cache || disk->settings.cache_disabled ? WRITE_CACHE_OFF : disk->write_cache;
}

struct itl_nexus *itl_obtain(struct nexus *nexus,
                             struct block_disk *disk); /* NULL without memory */
void itl_destroy(struct itl_nexus *itl, struct update_waiter *waiter);
bool itl_is_reserver(const struct itl_nexus *itl);
void itl_release(struct itl_nexus *itl,
                 struct update_waiter *waiter); /* ends its RESERVE, if any */
void itl_raise(struct itl_nexus *itl, enum block_event event);
enum scsi_sense_code link_first_attention(const struct itl_nexus *itl); /* or SENSE_NONE */

/* Raises an attention for every nexus but `except`, which may be NULL. */
void disk_raise(struct block_disk *disk, enum block_event event, const struct nexus *except);

/* late_writes.c. From any thread. UINT64_MAX if none is under way. */
uint64_t late_writes_running_since_ns(struct block_disk *disk);
