/* What the state directory remembers of an export's file systems. Every call blocks. */
#pragma once

#include "nfs/files/volume.h"

#include <limits.h>

/* Whether the file of any of these records can be read. */
bool export_record_check(const char *record, struct error *error);

/* Fails, with the cure, if the file system that should hold the export is not mounted: by
 * /etc/fstab, or because it was mounted when the export was last served. */
bool export_record_check_mounted(const struct export_tree *tree, struct error *error);

/* If a name is recorded under `key`, it replaces `*name`. Otherwise `*name` is recorded. A failure
 * is logged. */
void export_record_keep_name(const struct export_tree *tree, uint64_t key, uint64_t *name);

/* The path of each volume that is mounted inside the export, for its handles after a restart. */
bool export_record_add_volume(const struct export_tree *tree, uint32_t id, const char *path,
                              struct error *error);
bool export_record_find_volume(const struct export_tree *tree, uint32_t id, char path[PATH_MAX],
                               struct error *error);
