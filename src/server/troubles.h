/* What went wrong with disks while they were served. It is kept apart from them, so that a disk
 * which `apply` reopens, or removes and adds again, still has it. A restart forgets it. */
#pragma once

#include "server/disks.h"
#include "store/file.h"

void troubles_add(struct list *troubles, const struct disk *disk, enum file_trouble kind,
                  const struct error *cause);

/* The cause for any disk that had this one's identity or file, or NULL. */
const struct error *troubles_find(const struct list *troubles, const struct disk *disk);
void troubles_forget(struct list *troubles, const struct disk *disk, bool only_failed_flushes);

bool troubles_log_failed_flushes(const struct list *troubles); /* true if there are any */
void troubles_clear(struct list *troubles);
