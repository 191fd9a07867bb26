/* The way to an export's directory, which may lead through another export, whose clients must not
 * be able to turn it elsewhere. Both calls block. */
#pragma once

#include "nfs/file_private.h"

/* Returns an O_PATH descriptor, or -1. It follows symbolic links, but none that a client could have
 * made. */
int export_path_open(struct file_layer *layer, const char *path, struct error *error);

/* Whether an export inside `outer` is at this real path, or below it. */
bool export_lies_within(const struct export_entry *outer, const char *location);
