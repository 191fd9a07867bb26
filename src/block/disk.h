/* A disk, as the server manages it. It starts offline: hosts can list it, but not use it. It serves
 * a store from block_disk_attach until block_disk_detach, and never closes that store. */
#pragma once

#include "block/server.h"
#include "store/store.h"

enum {
    DISK_VENDOR_CHARACTERS = 8,
    DISK_PRODUCT_CHARACTERS = 16,
    DISK_REVISION_CHARACTERS = 4,
    DISK_SERIAL_CHARACTERS_MAX = 200,
    DISK_NAA_BYTES_MAX = 16,
    DISK_DESIGNATOR_BYTES_MAX = 1024,
};

/* NAA 6 under 02-50-53, a locally administered company id, with four bits left to fill. */
#define OWN_NAA_PREFIX UINT32_C(0x60250530)

/* Gateways exchange these numbers, so they are fixed. */
enum port_state {
    PORT_ACTIVE_OPTIMIZED = 0x0,
    PORT_ACTIVE_NON_OPTIMIZED = 0x1,
    PORT_STANDBY = 0x2,
    PORT_UNAVAILABLE = 0x3,
    PORT_TRANSITIONING = 0xf,
};

/* A port group is a set of target ports through which a disk is equally accessible. It has the
 * ports that it lists, and any other whose portal names it. */
struct port_group_options {
    uint16_t id;
    enum port_state state;
    bool preferred;
    const uint16_t *relative_ports;
    size_t relative_port_count;
};

/* When a write may be acknowledged before it is durable. */
enum write_cache_mode {
    WRITE_CACHE_AFTER_FLUSH, /* once its session has flushed the disk: some hosts never do */
    WRITE_CACHE_ON,
    WRITE_CACHE_OFF,
};

/* A disk keeps its identity when it is pointed at another file, as hosts need after a move. These
 * digests let our own client tell such disks apart. */
struct disk_origin {
    uint32_t server_digest, path_digest;
};

/* The identifiers of a disk that had them on another target. Each is zeros if the disk lacks it. If
 * it lacks all three, a front end that needs them makes them from the NAA. */
struct disk_unique_ids {
    uint8_t uuid[16], nguid[16], eui64[8];
};

enum { DISK_IOPS_MIN = 10, DISK_IOPS_MAX = 10000000, DISK_MIB_PER_S_MAX = 1000000 };

/* What all hosts together may ask of a disk in a second. 0 is no limit. */
struct disk_limits {
    uint32_t iops, mib_per_s;
};

/* Everything is copied. */
struct block_disk_options {
    const char *name;                        /* for the log */
    const char *vendor, *product, *revision; /* printable ASCII; NULL for Penstock's own */
    const char *serial;
    bool serial_ends_in_nul;         /* as hosts see it, because LIO's does */
    uint8_t naa[DISK_NAA_BYTES_MAX]; /* 16 bytes if its first digit is 6, and otherwise 8 */
    /* The identifiers of a disk that was imported from another target, already encoded. A front end
     * reports these in place of the ones that it would make from the fields above. */
    const uint8_t *designators;
    size_t designator_bytes;
    struct disk_unique_ids unique_ids;
    struct disk_origin origin;
    uint32_t block_bytes; /* 512 or 4096; 0 takes the store's */
    /* A power of two. 0 takes a device's, and otherwise the block size. */
    uint32_t physical_block_bytes;
    bool read_only; /* a read-only store makes it so too */
    enum write_cache_mode write_cache;
    struct disk_limits limits;
    /* Its store has a `cluster`, which then keeps its reservations, and gives whichever of `serial`
     * and `naa` is left empty. It must be detached before that store is closed. */
    bool shared;
    bool passthrough; /* its store is a device that takes the hosts' commands as they are */
    /* The target changes a port group's state implicitly, and a host changes it explicitly. */
    bool without_implicit_transitions, without_explicit_transitions;
    /* A group that is not listed is active and optimized. */
    const struct port_group_options *port_groups;
    size_t port_group_count;
    /* The file, in an existing directory, for reservations that outlive the process. With NULL,
     * hosts are told that none can. */
    const char *reservation_path;
    bool keeps_every_reservation; /* in that file, even if no host asks for it */
};

struct block_disk;

/* From any thread. Destroy a disk once no open session maps it and no call below is pending. */
struct block_disk *block_disk_create(struct block_server *server,
                                     const struct block_disk_options *options, struct error *error);
void block_disk_destroy(struct block_disk *disk);

const char *block_disk_name(const struct block_disk *disk);

/* Brings an offline disk online, from any thread. The first success reads `reservation_path`, which
 * may block. It fails, and the disk stays offline, if that file is damaged or unreadable, or the
 * store cannot serve the block size or is smaller than a block. */
bool block_disk_attach(struct block_disk *disk, struct store *store, struct error *error);

/* From any thread; hosts get an event. A size that is no larger is ignored. */
void block_disk_grow(struct block_disk *disk, uint64_t size_bytes);

/* Lists the `id_digest` of every other gateway that has ever served the disk, and returns how many.
 * There are none unless it is shared and online. From any thread, with room for
 * CLUSTER_GATEWAYS_MAX. */
size_t block_disk_other_gateways(struct block_disk *disk, uint32_t *id_digests);

/* Tells a shared disk, every few seconds and from any thread, whether its cluster `holds_lease`. An
 * owner that is cut off from the cluster then sends its hosts to the gateway that replaces it. */
void block_disk_note_lease(struct block_disk *disk, bool holds_lease);

/* An implicit transition, from any thread. False without memory. */
bool block_disk_set_port_group(struct block_disk *disk, const struct port_group_options *group);

/* From any thread. Commands that are waiting follow the new limits within 20 ms. */
void block_disk_set_limits(struct block_disk *disk, struct disk_limits limits);

/* These three are called on `shard`'s thread, and `done` follows there, never from inside the call,
 * with 0 or an errno value. They return false, and do nothing, without memory. */
typedef void block_disk_done(void *context, int code);

/* Makes every completed write durable. An offline disk has none. */
bool block_disk_flush(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                      void *context);

/* Goes offline, awaits all I/O and flushes. The store may then be closed. */
bool block_disk_detach(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                       void *context);

/* Removes every reservation and registration, and their file, even a damaged one. */
bool block_disk_clear_reservations(struct block_disk *disk, struct shard *shard,
                                   block_disk_done *done, void *context);
