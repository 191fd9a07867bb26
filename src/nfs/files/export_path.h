/* Resolves the path of an export. It may pass through another export, whose clients must not be
 * able to redirect it with a symbolic link or a rename. These calls block. */
#pragma once

#include "nfs/files/private.h"

/* Gives the real path at which the export was last opened, or else resolves its path now. */
bool export_tree_locate(struct export_tree *tree, char location[PATH_MAX]);

/* Returns an O_PATH descriptor, or -1. It follows symbolic links, but none that a client could have
 * made. */
int export_path_open(struct file_layer *layer, const char *path, struct error *error);

/* Returns the relative path from one export down to another inside it, however their paths are
 * spelt, or NULL. It may use `room`. */
const char *export_below(const struct export_entry *outer, const struct export_entry *inner,
                         char room[PATH_MAX]);

/* Whether an export inside `outer` is at this real path, or below it. */
bool export_lies_within(const struct export_entry *outer, const char *location);
