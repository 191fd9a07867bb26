/* Paths that may lead through directories in which others can make symbolic links. */
#pragma once

#include "base/error.h"

#include <limits.h>
#include <sys/types.h>

/* What is left of `path` below `directory`, "" for the same, or NULL. Only the text counts. */
const char *path_below(const char *directory, const char *path);

/* Given a symbolic link's own real path. False, with the reason, if it must not be followed. */
typedef bool link_judge(const void *context, const char *link, struct error *error);

/* These block. Like realpath, but what is missing is kept as it is written. */
bool path_resolve(const char *path, link_judge *may_follow, const void *context,
                  char location[PATH_MAX], struct error *error);

/* Like open, for a resolved path: a link that has appeared in it since fails with ELOOP. */
int path_open_resolved(const char *location, int flags, mode_t mode);
