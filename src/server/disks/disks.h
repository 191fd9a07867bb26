/* Brings each disk to the state that is wanted of it: opens and retries it, notices growth and
 * faults, flushes and closes it.
 *
 * Calls are made on the main thread and only start the work. To wait for it, turn the control loop
 * until the disk is idle. */
#pragma once

#include "server/disks/identity.h"
#include "server/runtime/runtime.h"

struct disks;

enum disk_desired_state {
    DISK_UNSTARTED,
    DISK_SERVED,
    DISK_OFFLINE, /* by `penstock offline` */
    DISK_REMOVED, /* no longer in the configuration */
};

struct disk {
    const struct config_disk *config; /* from the newest configuration that has it */
    struct derived_identity identity;
    struct block_disk *block;
    enum disk_desired_state desired_state;
    bool is_online;
    bool is_block_device;       /* when it was last online */
    bool is_on_trial;           /* it is being created, and is dropped unless it opens */
    struct error *failure;      /* why it did not open or grow, or NULL */
    int flush_code, clear_code; /* errno values of its latest flush and clearing of reservations */
    uint64_t size_bytes;
    int64_t allocated_bytes;   /* at the latest check, while it is online; -1 unless it is a file */
    struct cluster *cluster;   /* while it is online and shared with other gateways */
    unsigned generation_count; /* how many generations list it */
    /* While it is pinned, it must keep its store and its size. */
    unsigned pin_count;
    const char *pinned_for; /* "frozen" or "being cloned", to follow "the disk is" */
};

struct disks *disks_create(const struct runtime *runtime, struct error *error);
void disks_destroy(struct disks *disks); /* after disk_destroy for each disk */

/* Ends retries and the watch for growth, and flushes every disk. */
void disks_stop(struct disks *disks);
/* A pinned disk counts as busy once the server is stopping. */
bool disks_are_idle(const struct disks *disks);
/* Like disks_are_idle, but it ignores removed disks, and Ceph disks whose open is being retried,
 * which can take long. */
bool disks_have_finished_opening(const struct disks *disks);

/* After disks_stop: logs, and returns false, if any disk may have unflushed data. */
bool disks_report_flush(const struct disks *disks);
const char *flush_failure_text(int code);

/* Starts the periodic check of the disks' files. It goes on only while some host is connected, so
 * that an idle server never wakes. */
void disks_check_soon(struct disks *disks);

struct disk *disk_create(struct disks *disks, const struct config_disk *config,
                         struct error *error);
/* Once no session maps it. One that is not idle is freed when it becomes so. */
void disk_destroy(struct disk *disk);

/* Setting DISK_SERVED again retries a failed open at once. */
void disk_set_desired_state(struct disk *disk, enum disk_desired_state desired_state);
/* Serves whatever its store now holds, and records that. */
void disk_accept(struct disk *disk);

/* Call it once the administrator has been told of the failure. */
void disk_forget_failed_flush(struct disk *disk);

/* For a new disk at the path of one that went offline with a fault. */
void disk_forget_faults(struct disk *disk);

/* After disks_stop: whether hosts' writes to it may have been lost. The next program is told, and
 * keeps the disk offline until the administrator has been told too. */
bool disk_has_failed_flush(const struct disk *disk, struct error *cause);
void disk_note_failed_flush(struct disk *disk, const char *cause);

/* Whether a disk that `is_online` has just stopped serving. Then `failure` says why. */
bool disk_has_fault(struct disk *disk);
bool disk_awaits_acceptance(const struct disk *disk);

/* The word for its kind of store. Unlike the configuration, it tells a device from a file. */
const char *disk_kind_word(const struct disk *disk);

void disk_flush(struct disk *disk);
void disk_clear_reservations(struct disk *disk);

/* Grows the file to the size that `config` now gives. If that has `create`, the file is also
 * recorded as created. */
void disk_extend(struct disk *disk);

/* Grows the file to at least that size. */
void disk_grow(struct disk *disk, uint64_t least_bytes);

/* Returns the disk's store, or NULL if it is not being served. The store then stays open until
 * disk_unpin, even if a fault takes the disk offline. */
struct store *disk_pin(struct disk *disk, const char *pinned_for);
void disk_unpin(struct disk *disk);

/* Fails with EBUSY if it is pinned. */
bool disk_check_unpinned(const struct disk *disk, struct error *error);

bool disk_is_idle(const struct disk *disk);
