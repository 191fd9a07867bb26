#include "store/clone_file.h"

#include "base/bytes.h"
#include "base/random.h"
#include "base/text.h"
#include "store/backing.h"
#include "store/state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* A clone leaves this fraction of its file system free, or this much if that is less. */
enum { RESERVE_DIVISOR = 20 };
#define RESERVE_BYTES_MAX GIB

static bool fail_to(const char *verb, const struct clone_file *file, struct error *error) {
    return fail_errno(error, "cannot %s %.300s", verb, file->path);
}

/* The lock tells a later clone that a partial file is not one that a crash has left. */
static bool open_staged(struct clone_file *file) {
    partial_name_remove_stale(file->directory_fd, &file->name);
    file->fd = openat(file->directory_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file->fd < 0 && errno == EOPNOTSUPP) {
        file->fd = openat(file->directory_fd, file->name.text,
                          O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
        file->is_named = file->fd >= 0;
    }
    if (file->fd >= 0)
        (void)flock(file->fd, LOCK_EX | LOCK_NB);
    return file->fd >= 0;
}

static bool open_directory(struct clone_file *file, const char *location) {
    const char *name = strrchr(location, '/') + 1;
    size_t directory_bytes = (size_t)(name - location);
    uint64_t token;
    random_secret(&token, sizeof token);
    file->name = partial_name(name, strlen(name), token);
    errno = ENAMETOOLONG;
    if (directory_bytes + sizeof file->name.text > sizeof file->staged_path)
        return false;
    text_copy(file->staged_path, directory_bytes + 1, location);
    file->directory_fd = path_open_resolved(file->staged_path, O_PATH | O_DIRECTORY | O_CLOEXEC, 0);
    memcpy(file->staged_path + directory_bytes, file->name.text, sizeof file->name.text);
    return file->directory_fd >= 0;
}

bool clone_file_create(struct clone_file *file, const char *location, uint64_t size_bytes,
                       struct error *error) {
    struct stat existing;
    if (lstat(file->path, &existing) == 0)
        return fail(error, EEXIST,
                    "%.300s exists, and a clone replaces nothing; give another --path", file->path);
    return (errno == ENOENT && open_directory(file, location) && open_staged(file) &&
            ftruncate(file->fd, (off_t)size_bytes) == 0) ||
           backing_fail_to_create(file->path, error);
}

static bool has_room(const struct clone_file *file, size_t length_bytes, struct error *error) {
    struct statvfs system;
    if (fstatvfs(file->fd, &system) != 0 || system.f_blocks == 0)
        return true;
    uint64_t reserve_bytes =
        min64(system.f_blocks / RESERVE_DIVISOR * system.f_frsize, RESERVE_BYTES_MAX);
    return system.f_bavail * system.f_frsize >= reserve_bytes + length_bytes ||
           fail(error, ENOSPC,
                "there is no room for %.300s, since a clone leaves %s free; free some space, or "
                "give another --path",
                file->path, size_text(reserve_bytes).text);
}

/* How many bytes from the start are pages of zeros, or pages that are not. */
static size_t run_bytes(const uint8_t *bytes, size_t length_bytes, bool of_zeros) {
    size_t done_bytes = 0;
    while (done_bytes < length_bytes &&
           is_all_zero(bytes + done_bytes, min_size(PAGE_BYTES, length_bytes - done_bytes)) ==
               of_zeros)
        done_bytes += PAGE_BYTES;
    return min_size(done_bytes, length_bytes);
}

bool clone_file_write(struct clone_file *file, const uint8_t *bytes, uint64_t offset_bytes,
                      size_t length_bytes, struct error *error) {
    size_t done_bytes = run_bytes(bytes, length_bytes, true);
    if (done_bytes < length_bytes && !has_room(file, length_bytes - done_bytes, error))
        return false;
    while (done_bytes < length_bytes) {
        ssize_t written = pwrite(file->fd, bytes + done_bytes,
                                 run_bytes(bytes + done_bytes, length_bytes - done_bytes, false),
                                 (off_t)(offset_bytes + done_bytes));
        if (written <= 0)
            return fail_to("write", file, error);
        done_bytes += (size_t)written;
        done_bytes += run_bytes(bytes + done_bytes, length_bytes - done_bytes, true);
    }
    return true;
}

/* The first sync is the long one, and a crash during it leaves no name. The second is for the count
 * of links. */
bool clone_file_stage(struct clone_file *file, struct error *error) {
    if (fsync(file->fd) != 0)
        return fail_to("sync", file, error);
    if (!file->is_named && linkat(AT_FDCWD, descriptor_path(file->fd).text, file->directory_fd,
                                  file->name.text, AT_SYMLINK_FOLLOW) != 0)
        return fail_to("name", file, error);
    file->is_named = true;
    if (fsync(file->fd) != 0)
        return fail_to("sync", file, error);
    close(file->fd);
    file->fd = -1;
    return sync_parent_directory(file->staged_path, error);
}

void clone_file_keep(struct clone_file *file) {
    close(file->directory_fd);
}

void clone_file_discard(struct clone_file *file) {
    if (file->fd >= 0)
        close(file->fd);
    if (file->is_named)
        unlinkat(file->directory_fd, file->name.text, 0);
    if (file->directory_fd >= 0)
        close(file->directory_fd);
}
