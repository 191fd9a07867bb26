/* What went wrong with disks while they were served. It is kept apart from them, so that a disk
 * which `apply` reopens, or removes and adds again, still has it. A restart forgets it. */
#pragma once

#include "server/disks/disks.h"
#include "store/file.h"

void disk_faults_add(struct list *faults, const struct disk *disk, enum file_fault kind,
                     const struct error *cause);

/* The cause for any disk that had this one's identity or file, or NULL. */
const struct error *disk_faults_find(const struct list *faults, const struct disk *disk);
void disk_faults_forget(struct list *faults, const struct disk *disk, bool only_failed_flushes);

bool disk_faults_log_failed_flushes(const struct list *faults); /* true if there are any */
void disk_faults_clear(struct list *faults);
