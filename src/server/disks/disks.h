/* The disks' lives: opening, retrying, noticing growth, releasing and flushing. Calls are made on
 * the main thread and only start work; turn the control loop until the disk is idle. */
#pragma once

#include "server/disks/identity.h"
#include "server/runtime/runtime.h"

struct disks;

enum disk_desired_state {
    DISK_UNSTARTED,
    DISK_SERVED,
    DISK_OFFLINE,    /* offline on request */
    DISK_REMOVED, /* no longer in the configuration */
};

struct disk {
    const struct config_disk *config; /* from the newest configuration that has it */
    struct disk_identity identity;
    struct block_disk *block;
    enum disk_desired_state desired_state;
    bool is_online;
    struct error *failure;      /* why it did not open or grow, or NULL */
    int flush_code, clear_code; /* of its latest flush, and clearing of reservations */
    uint64_t size_bytes;
    struct cluster *cluster; /* while it is online and shared with other gateways */
    unsigned generation_count;        /* the editions that list it */
};

struct disks *disks_create(const struct runtime *runtime, struct error *error);
void disks_destroy(struct disks *disks); /* after each disk */

/* Ends retries and the watch for growth, and flushes every disk. */
void disks_stop(struct disks *disks);
bool disks_are_idle(const struct disks *disks);
/* Idle, but for removed disks and slow retries of Ceph. */
bool disks_have_finished_opening(const struct disks *disks);

/* After disks_stop: logs, and returns false, if any disk may have unflushed data. */
bool disks_report_flush(const struct disks *disks);
const char *flush_failure_text(int code);

/* Files are checked from now on, for as long as some host is connected: an idle server never wakes.
 */
void disks_check_soon(struct disks *disks);

struct disk *disk_create(struct disks *disks, const struct config_disk *config,
                         struct error *error);
void disk_destroy(struct disk *disk); /* while it is idle, and no session maps it */

/* Asking again for DISK_SERVED retries at once. */
void disk_set_desired_state(struct disk *disk, enum disk_desired_state desired_state);
/* Serves whatever its store now holds, and records that. */
void disk_accept(struct disk *disk);

/* For when the administrator has been told of it. */
void disk_forget_failed_flush(struct disk *disk);

/* Whether a disk that `is_online` has just stopped serving. Then `failure` says why. */
bool disk_has_fault(struct disk *disk);
bool disk_awaits_acceptance(const struct disk *disk);

void disk_flush(struct disk *disk);
void disk_clear_reservations(struct disk *disk);

/* To the size that `config` now gives. If that says `create`, the file is recorded as made. */
void disk_extend(struct disk *disk);

/* Until it is, it may still be reading an earlier `config`. */
bool disk_is_idle(const struct disk *disk);
