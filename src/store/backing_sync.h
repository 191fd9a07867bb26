/* Syncs a disk's file or device, whole or in ranges, and remembers the first failure for good,
 * since a disk's hosts cannot be asked to write their data again.
 *
 * Linux reports a failed write-back once to each open file description, to whichever caller syncs
 * it first. A sync that runs beside that caller succeeds, though its data may be lost. So the file
 * is opened a second time, only to collect errors. Each sync ends by asking that descriptor, under
 * a lock that is never held during I/O, and so any number of syncs may overlap. A failed flush of
 * the device's own cache goes only to the sync that asked for it. A sync beside that one has a
 * flush of its own, and relies on the device's answer to it.
 *
 * Direct I/O leaves no pages for a sync to wait for, so there the syncs take turns.
 *
 * Every call here may block. An int is 0 or an errno value.
 */
#pragma once

#include "store/backing.h"

#include <pthread.h>
#include <stdatomic.h>

struct backing_sync {
    int fd;
    int error_fd;      /* -1 unless `may_overlap` */
    bool may_overlap;  /* otherwise the caller must run one sync at a time */
    bool takes_ranges; /* the functions for ranges may be used, and may overlap */
    pthread_mutex_t lock;
    atomic_int failure;
};

/* Before the first write. `is_local` says that the file's pages are not another file's, as they are
 * on overlayfs, and that no server holds its errors. */
void backing_sync_init(struct backing_sync *sync, const struct backing *backing, bool is_local);
void backing_sync_destroy(struct backing_sync *sync);

int backing_sync_all(struct backing_sync *sync);

/* Makes one range durable, and also each range that backing_sync_write_back has finished. */
int backing_sync_range(struct backing_sync *sync, uint64_t offset_bytes, uint64_t length_bytes);

/* These only move a range from the page cache to the device. A later sync reports any failure. */
void backing_sync_start_write_back(struct backing_sync *sync, uint64_t offset_bytes,
                                   uint64_t length_bytes);
void backing_sync_write_back(struct backing_sync *sync, uint64_t offset_bytes,
                             uint64_t length_bytes);
