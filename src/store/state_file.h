/* Small files that must outlive the process and a loss of power. Every call here blocks. */
#pragma once

#include "base/error.h"

/* Afterwards, and after a crash at any moment, the file is wholly old or wholly new. Only its owner
 * may read it. Calls for one path must not overlap. */
bool state_file_replace(const char *path, const void *bytes, size_t length_bytes,
                        struct error *error);

/* Sets a little space aside, if there is any, for state_file_replace to use on a full disk. */
void state_file_reserve(const char *path);

/* The whole file and a terminator that `length_bytes` does not count; the caller frees it. On NULL
 * the error's code is ENOENT for a missing file, and EFBIG for one over `limit_bytes`. */
char *state_file_read(const char *path, size_t limit_bytes, size_t *length_bytes,
                      struct error *error);

/* Durably. A file that is already missing is no failure. */
bool state_file_remove(const char *path, struct error *error);

/* Removes a file that nothing will read again, and its reserve. A crash may bring them back. */
void state_file_discard(const char *path);

/* Makes a directory, and any missing parent, for its owner alone. One that exists is no failure. */
bool make_private_directory(const char *path, struct error *error);

/* Makes the creation, renaming or removal of `path` durable. */
bool sync_parent_directory(const char *path, struct error *error);
