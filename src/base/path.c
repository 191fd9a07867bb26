#include "base/path.h"

#include "base/crc32c.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

const char *path_below(const char *directory, const char *path) {
    size_t length_bytes = strcmp(directory, "/") == 0 ? 0 : strlen(directory);
    if (strncmp(directory, path, length_bytes) != 0)
        return NULL;
    const char *rest = path + length_bytes;
    return *rest == '\0' || *rest == '/' ? rest + strspn(rest, "/") : NULL;
}

bool is_device_path(const char *path) {
    return strncmp(path, "/dev/", 5) == 0 && strncmp(path, "/dev/shm/", 9) != 0;
}

/* Adds one component to the resolved path `done`. That has no symbolic links, so ".." simply
 * removes its last component. */
static bool append_name(char done[PATH_MAX], const char *name, size_t name_bytes) {
    size_t done_bytes = strlen(done);
    if (name_bytes == 2 && name[0] == '.' && name[1] == '.' && done_bytes)
        *strrchr(done, '/') = '\0';
    else if (strspn(name, ".") != name_bytes || name_bytes > 2)
        return (size_t)snprintf(done + done_bytes, PATH_MAX - done_bytes, "/%.*s", (int)name_bytes,
                                name) < PATH_MAX - done_bytes;
    return true;
}

bool path_resolve(const char *path, link_check *may_follow, const void *context,
                  char location[PATH_MAX], struct error *error) {
    char left[PATH_MAX], target[2 * PATH_MAX];
    text_copy(left, sizeof left, path);
    if (*path != '/' && !getcwd(location, PATH_MAX))
        return fail_errno(error, "cannot find the directory that %s starts from", path);
    if (*path == '/' || !location[1])
        *location = '\0';
    unsigned link_count = 0;
    for (const char *next = left; *(next += strspn(next, "/"));) {
        size_t name_bytes = strcspn(next, "/");
        if (!append_name(location, next, name_bytes))
            return fail(error, ENAMETOOLONG, "its path is too long");
        next += name_bytes;
        ssize_t target_bytes = readlink(location, target, PATH_MAX);
        if (target_bytes <= 0)
            continue;
        if (!may_follow(context, location, error))
            return false;
        text_copy(target + target_bytes, PATH_MAX, next);
        if (++link_count > PATH_LINKS_MAX || !text_copy(left, sizeof left, target))
            return fail(error, ELOOP, "its path has too many symbolic links");
        /* An absolute target starts again at the root, and a relative one in the link's folder. */
        if (*left == '/')
            *location = '\0';
        else
            *strrchr(location, '/') = '\0';
        next = left;
    }
    if (!*location)
        text_copy(location, PATH_MAX, "/");
    return true;
}

static bool follow_any(UNUSED const void *context, UNUSED const char *link,
                       UNUSED struct error *error) {
    return true;
}

const char *path_read_only_hint(const char *path) {
    static const char *const protected[] = {"/etc", "/usr", "/boot",
                                            "/efi"}; /* ProtectSystem=full */
    char location[PATH_MAX] = "";
    if (!path_resolve(path, follow_any, NULL, location, &(struct error){0}))
        return NULL;
    for (size_t index = 0; index < array_length(protected); index++)
        if (path_below(protected[index], location))
            return "; the systemd unit makes /etc, /usr and /boot read-only, so use a path "
                   "elsewhere, "
                   "such as under /srv, or add this one to the unit's ReadWritePaths=";
    return NULL;
}

int path_open_resolved(const char *location, int flags, mode_t mode) {
    struct open_how how = {.flags = (unsigned)flags, .mode = mode, .resolve = RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, AT_FDCWD, location, &how, sizeof how);
}

struct descriptor_path descriptor_path(int fd) {
    struct descriptor_path path;
    (void)snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

struct partial_name partial_name(const char *name, size_t name_bytes, uint64_t token) {
    struct partial_name partial;
    (void)snprintf(partial.text, sizeof partial.text, ".penstock-partial-%08x-%016" PRIx64,
                   crc32c_add(CRC32C_START, name, name_bytes), token);
    return partial;
}

bool partial_name_is_like(const struct partial_name *partial, const char *other) {
    return strlen(other) == strlen(partial->text) &&
           strncmp(other, partial->text, strlen(other) - 2 * sizeof(uint64_t)) == 0;
}

void partial_name_remove_stale(int directory_fd, const struct partial_name *partial) {
    int fd = openat(directory_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *directory = fd >= 0 ? fdopendir(fd) : NULL;
    for (struct dirent *entry; directory && (entry = readdir(directory));) {
        if (!partial_name_is_like(partial, entry->d_name))
            continue;
        int left_fd = openat(fd, entry->d_name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (left_fd >= 0 && flock(left_fd, LOCK_EX | LOCK_NB) == 0)
            unlinkat(fd, entry->d_name, 0);
        if (left_fd >= 0)
            close(left_fd);
    }
    if (directory)
        closedir(directory);
    else if (fd >= 0)
        close(fd);
}
