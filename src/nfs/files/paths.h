/* Finds a handle's file where open_by_handle_at cannot be used: by its last known name, and failing
 * that by a search of the export. The names are kept only in memory, so the first use after a
 * restart searches. For a volume that opens by handle, no name is kept. */
#pragma once

#include "nfs/files/volume.h"

#define PATHS_BYTES_MAX (128 * MIB)
enum { PATHS_SEARCH_DEPTH_MAX = 256 };

struct path_table *path_table_create(void);
void path_table_free(struct path_table *table);

void paths_remember(struct volume *volume, uint64_t inode, uint64_t parent_inode, const char *name);
void paths_note_gone(struct volume *volume, uint64_t inode);

/* Gives an O_PATH descriptor of the file that has this inode number now. Blocks. */
int paths_open(struct volume *volume, uint64_t inode, int *fd, struct statx *status);
