#include "nfs/export_path.h"

#include "base/text.h"
#include "nfs/file_volume.h"

#include <linux/openat2.h>
#include <stdio.h>
#include <sys/syscall.h>

enum { LINKS_MAX = 40 }; /* as the kernel has it */

static bool has_writer(const struct export_description *export) {
    for (size_t index = 0; index < export->client_count; index++)
        if (!export->clients[index].read_only)
            return true;
    return false;
}

/* By the names that exports were found at, so that another export's hung file system is not
 * touched. One that has not been found yet is looked for. */
static const char *writable_export_over(struct file_layer *layer, const char *link) {
    const struct export_entry *entry;
    char top[PATH_MAX];
    for (size_t index = 0; (entry = export_at(layer, index)); index++) {
        const char *rest = has_writer(&entry->description) && share_locate(entry->share, top)
                               ? path_below(top, link)
                               : NULL;
        if (rest && *rest)
            return entry->description.path;
    }
    return NULL;
}

/* `done` has no symbolic links, so its parent is found by cutting it. */
static bool append_name(char done[PATH_MAX], const char *name, size_t name_bytes) {
    size_t done_bytes = strlen(done);
    if (name_bytes == 2 && name[0] == '.' && name[1] == '.' && done_bytes)
        *strrchr(done, '/') = '\0';
    else if (strspn(name, ".") != name_bytes || name_bytes > 2)
        return (size_t)snprintf(done + done_bytes, PATH_MAX - done_bytes, "/%.*s", (int)name_bytes,
                                name) < PATH_MAX - done_bytes;
    return true;
}

static bool resolve(struct file_layer *layer, const char *path, char done[PATH_MAX],
                    struct error *error) {
    char left[PATH_MAX], target[2 * PATH_MAX];
    text_copy(left, sizeof left, path);
    *done = '\0';
    unsigned link_count = 0;
    for (const char *next = left; *(next += strspn(next, "/"));) {
        size_t name_bytes = strcspn(next, "/");
        if (!append_name(done, next, name_bytes))
            return fail(error, ENAMETOOLONG, "its path is too long");
        next += name_bytes;
        ssize_t target_bytes = readlink(done, target, PATH_MAX);
        if (target_bytes <= 0)
            continue;
        const char *outer = writable_export_over(layer, done);
        if (outer)
            return fail(
                error, ELOOP,
                "%.150s is a symbolic link inside the export %.150s, whose clients may have "
                "made it; put a directory there, or export the real path",
                done, outer);
        text_copy(target + target_bytes, PATH_MAX, next);
        if (++link_count > LINKS_MAX || !text_copy(left, sizeof left, target))
            return fail(error, ELOOP, "its path has too many symbolic links");
        *(*left == '/' ? done : strrchr(done, '/')) = '\0';
        next = left;
    }
    return true;
}

int export_path_open(struct file_layer *layer, const char *path, struct error *error) {
    char location[PATH_MAX];
    if (!resolve(layer, path, location, error))
        return -1;
    struct open_how how = {.flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
                           .resolve = RESOLVE_NO_SYMLINKS};
    int fd = (int)syscall(SYS_openat2, AT_FDCWD, *location ? location : "/", &how, sizeof how);
    if (fd < 0)
        fail_errno(error, "cannot open %s as a directory", path);
    return fd;
}

bool export_lies_within(const struct export_entry *outer, const char *location) {
    char top[PATH_MAX];
    const char *moved = outer->has_inner_exports && share_locate(outer->share, top)
                            ? path_below(top, location)
                            : NULL;
    const struct export_entry *entry;
    for (size_t index = 0; moved && (entry = export_at(outer->share->layer, index)); index++) {
        const char *inner = path_below(outer->description.path, entry->description.path);
        if (inner && path_below(moved, inner))
            return true;
    }
    return false;
}
