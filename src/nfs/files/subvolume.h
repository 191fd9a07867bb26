/* Btrfs subvolumes, which keep their number wherever they are moved. None of this needs root. */
#pragma once

#include "nfs/files/private.h"

/* The subvolume that holds a handle's file, or 0 if it is not on Btrfs. */
uint64_t subvolume_of(const struct handle_fields *fields);

/* Gives the subvolume's path below a directory, or ENOENT if it is not there. Blocks. */
int subvolume_find(int directory_fd, uint64_t subvolume, char path[PATH_MAX]);
