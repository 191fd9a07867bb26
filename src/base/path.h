/* Resolves and opens paths that may lead through directories in which others can make symbolic
 * links, and names the temporary files that replace others. */
#pragma once

#include "base/error.h"

#include <limits.h>
#include <sys/types.h>

enum { PATH_LINKS_MAX = 40 }; /* symbolic links followed in one path, as the kernel has it */

/* What is left of `path` below `directory`, "" for the same, or NULL. Only the text counts. */
const char *path_below(const char *directory, const char *path);

bool is_device_path(const char *path); /* by its spelling alone */

/* For a path that was found read-only. If the systemd unit would make it so, this is the end of a
 * message that says that, and otherwise NULL. It blocks. */
const char *path_read_only_hint(const char *path);

/* Decides whether to follow a symbolic link, given the link's own real path. False, with the
 * reason, if it must not be followed. */
typedef bool link_check(const void *context, const char *link, struct error *error);

/* Like realpath, but the part that does not exist is kept as it is written. It blocks. */
bool path_resolve(const char *path, link_check *may_follow, const void *context,
                  char location[PATH_MAX], struct error *error);

/* Like open, for a resolved path: a symbolic link that has appeared in it since fails with ELOOP.
 */
int path_open_resolved(const char *location, int flags, mode_t mode);

/* A path in /proc that names a descriptor, for the system calls that cannot take one. With O_PATH
 * it leads to the file itself, even if that is a symbolic link. */
struct descriptor_path {
    char text[32];
};

struct descriptor_path descriptor_path(int fd);

/* The name of a file that will replace `name` in its directory once it is whole. Those for one name
 * differ only in the token. */
struct partial_name {
    char text[sizeof ".penstock-partial-01234567-0123456789abcdef"];
};

struct partial_name partial_name(const char *name, size_t name_bytes, uint64_t token);
bool partial_name_is_like(const struct partial_name *partial, const char *other);

/* Removes the others like it. Their writers hold a flock, so one without is from a program that was
 * killed. It blocks. */
void partial_name_remove_stale(int directory_fd, const struct partial_name *partial);
