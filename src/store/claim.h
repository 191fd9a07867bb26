/* Keeps other writers away from a file or device that is served as a disk. */
#pragma once

#include "base/error.h"

#include <sys/stat.h>

static inline bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Fails with EBUSY if something else uses it, and blocks. A claim lasts until it is released and
 * the descriptor is closed. */
bool claim_take(int fd, const char *path, const struct stat *file, bool read_only,
                struct error *error);
void claim_release(const struct stat *file);

/* Whether this process has claimed that file, or any below a real path. From any thread, without
 * blocking. */
bool claim_covers(dev_t device, ino_t inode);
bool claim_lies_below(const char *directory);
