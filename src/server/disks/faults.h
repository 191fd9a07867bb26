/* The faults that took disks offline while they were served, such as a failed flush or a deleted
 * file. They are kept apart from the disks, so that a disk which `apply` reopens, or removes and
 * adds again, stays offline. A stop forgets them, and `penstock restart` all but failed flushes. */
#pragma once

#include "server/disks/disks.h"
#include "store/file.h"

void disk_faults_add(struct list *faults, const struct disk *disk, enum file_fault kind,
                     const struct error *cause);

/* The cause for any disk that had this one's identity or file, or NULL. */
const struct error *disk_faults_find(const struct list *faults, const struct disk *disk);
/* The same for a failed flush alone. */
const struct error *disk_faults_find_failed_flush(const struct list *faults,
                                                  const struct disk *disk);
void disk_faults_forget(struct list *faults, const struct disk *disk, bool only_failed_flushes);

bool disk_faults_log_failed_flushes(const struct list *faults); /* true if there are any */
void disk_faults_clear(struct list *faults);
