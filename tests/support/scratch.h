/* Empties and removes a test's temporary directory. */
#pragma once

#include <ftw.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static inline int remove_entry(const char *path, const struct stat *status, int type,
                               struct FTW *place) {
    return place->level ? remove(path) : 0;
}

static inline bool empty_directory(const char *path) {
    return nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0;
}

static inline bool remove_directory(const char *path) {
    return empty_directory(path) && rmdir(path) == 0;
}
