/* Replaces a local file by renaming a finished one over it. Where the file system allows, the new
 * one has no name until then, so that not even a crash leaves anything behind. */
#include "base/text.h"
#include "cli/copy/job.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ACL_ATTRIBUTE "system.posix_acl_access"

static bool cannot_replace(struct copy_end *end, const char *cause, int code) {
    return copy_fail(end->job, ENOTSUP, "cannot replace %s: %s%s%s; " IN_PLACE_ADVICE, end->name,
                     cause, code ? ": " : "", code ? errno_text(code) : "");
}

/* ---- What the new file takes from the old ---- */

/* These attributes sign the old content or grant it rights, so they must not pass to the new. */
static bool is_about_content(const char *name) {
    return strcmp(name, "security.ima") == 0 || strcmp(name, "security.evm") == 0 ||
           strcmp(name, "security.capability") == 0;
}

/* One that is already right is left, since a label may be inherited where it cannot be set. */
static bool copy_attribute(int old_fd, int fd, const char *name) {
    static char wanted[XATTR_SIZE_MAX], present[XATTR_SIZE_MAX];
    ssize_t length_bytes = fgetxattr(old_fd, name, wanted, sizeof wanted);
    if (length_bytes < 0)
        return errno == ENODATA || errno == EOPNOTSUPP;
    return (fgetxattr(fd, name, present, sizeof present) == length_bytes &&
            memcmp(wanted, present, (size_t)length_bytes) == 0) ||
           fsetxattr(fd, name, wanted, (size_t)length_bytes, 0) == 0;
}

/* The new file may have inherited an ACL that the old one lacks. */
static bool copy_attributes(int old_fd, int fd) {
    static char names[XATTR_LIST_MAX];
    if (fgetxattr(fd, ACL_ATTRIBUTE, NULL, 0) > 0 && fremovexattr(fd, ACL_ATTRIBUTE) != 0)
        return false;
    ssize_t length_bytes = flistxattr(old_fd, names, sizeof names);
    if (length_bytes < 0)
        return errno == EOPNOTSUPP;
    for (const char *name = names; name < names + length_bytes; name += strlen(name) + 1)
        if (!is_about_content(name) && !copy_attribute(old_fd, fd, name))
            return false;
    return true;
}

/* FAT and its like refuse to set even what a file already has. */
static bool keep_attributes(struct copy_end *end) {
    struct stat old, made;
    if (fstat(end->old_fd, &old) != 0 || fstat(end->fd, &made) != 0)
        return copy_fail_errno(end, "examine");
    if ((made.st_uid != old.st_uid || made.st_gid != old.st_gid) &&
        fchown(end->fd, old.st_uid, old.st_gid) != 0)
        return cannot_replace(end, "a new file cannot have its owner and group", errno);
    if (!copy_attributes(end->old_fd, end->fd))
        return cannot_replace(end, "a new file cannot have its ACL and attributes", errno);
    if (fstat(end->fd, &made) != 0 ||
        (made.st_mode != old.st_mode && fchmod(end->fd, old.st_mode & ALLPERMS) != 0))
        return cannot_replace(end, "a new file cannot have its mode", errno);
    if (fstat(end->fd, &made) != 0 || made.st_mode != old.st_mode || made.st_uid != old.st_uid ||
        made.st_gid != old.st_gid)
        return cannot_replace(end, "a new file does not take its owner and mode", 0);
    return true;
}

/* Images on Btrfs often have copy-on-write turned off, which works only on an empty file. */
static void keep_nocow_flag(int old_fd, int fd) {
    int old_flags, flags;
    if (ioctl(old_fd, FS_IOC_GETFLAGS, &old_flags) == 0 && old_flags & FS_NOCOW_FL &&
        ioctl(fd, FS_IOC_GETFLAGS, &flags) == 0)
        ioctl(fd, FS_IOC_SETFLAGS, &(int){flags | FS_NOCOW_FL});
}

/* ---- Beginning ---- */

/* The kernel has followed the same links already, by its own rules for shared directories. */
static bool follow_any(UNUSED const void *context, UNUSED const char *link,
                       UNUSED struct error *error) {
    return true;
}

static bool open_directory(struct copy_end *end) {
    char location[PATH_MAX];
    struct error error;
    if (!path_resolve(end->operands[0], follow_any, NULL, location, &error))
        return copy_fail(end->job, error.code, "cannot open %s: %s", end->name, error.message);
    char *slash = strrchr(location, '/');
    text_copy(end->file_name, sizeof end->file_name, slash + 1);
    slash[1] = '\0';
    if (!end->replaces && path_below("/dev", location) && !path_below("/dev/shm", location))
        return copy_fail(end->job, ENODEV, "there is no device %s: check its name", end->name);
    end->directory_fd = open(location, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return end->directory_fd >= 0 || copy_fail_errno(end, "open the directory of");
}

static struct partial_name partial_name_of(const struct copy_end *end) {
    return partial_name(end->file_name, strlen(end->file_name), end->path_operation.token);
}

static bool create_partial(struct copy_end *end) {
    struct partial_name partial = partial_name_of(end);
    mode_t mode = end->replaces ? 0600 : 0666;
    partial_name_remove_stale(end->directory_fd, &partial);
    end->fd = openat(end->directory_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (end->fd < 0 && errno == EOPNOTSUPP) {
        end->fd =
            openat(end->directory_fd, partial.text, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
        end->path_operation.partial = partial;
    }
    if (end->fd < 0)
        return end->replaces ? cannot_replace(end, "no new file can be made beside it", errno)
                             : copy_fail_errno(end, "create");
    flock(end->fd, LOCK_EX | LOCK_NB);
    return true;
}

static bool check_replaceable(struct copy_end *end) {
    struct statx named;
    if (statx(end->directory_fd, end->file_name, AT_SYMLINK_NOFOLLOW, STATX_INO, &named) != 0 ||
        named.stx_ino != end->status.st_ino)
        return cannot_replace(end, "its name does not lead to it", 0);
    if (named.stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return cannot_replace(end, "it is a mount point", 0);
    return end->status.st_nlink == 1 ||
           cannot_replace(end, "it has other hard links, which a new file would not", 0);
}

bool copy_begin_replacement(struct copy_end *end, uint64_t size_bytes) {
    end->is_file = end->is_partial = true;
    if (!open_directory(end) || (end->replaces && !check_replaceable(end)) || !create_partial(end))
        return false;
    if (end->replaces) {
        keep_nocow_flag(end->old_fd, end->fd);
        if (!keep_attributes(end))
            return false;
    }
    return ftruncate(end->fd, (off_t)size_bytes) == 0 || copy_fail_errno(end, "set the size of");
}

/* ---- Ending ---- */

static bool give_partial_name(struct copy_end *end) {
    end->path_operation.partial = partial_name_of(end);
    if (linkat(AT_FDCWD, descriptor_path(end->fd).text, end->directory_fd,
               end->path_operation.partial.text, AT_SYMLINK_FOLLOW) != 0)
        return copy_fail_errno(end, "name the new");
    return true;
}

/* A directory that may not be read cannot be flushed, but its file system can. */
static bool flush_directory(struct copy_end *end) {
    int fd = openat(end->directory_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_flushed = (fd >= 0 ? fsync(fd) : syncfs(end->fd)) == 0 || errno == EINVAL ||
                      copy_fail_errno(end, "flush the directory of");
    if (fd >= 0)
        close(fd);
    return is_flushed;
}

static bool check_name_unchanged(struct copy_end *end) {
    struct stat named;
    return fstatat(end->directory_fd, end->file_name, &named, AT_SYMLINK_NOFOLLOW) != 0 ||
           (end->replaces && named.st_ino == end->status.st_ino) ||
           copy_fail(end->job, EBUSY, NAME_TAKEN_FORMAT, end->name);
}

/* The attributes are copied again, because writing clears some, and the owner may have changed
 * others. */
bool copy_publish(struct copy_end *end) {
    if (end->replaces && !keep_attributes(end))
        return false;
    if (!*end->path_operation.partial.text && !give_partial_name(end))
        return false;
    if (fsync(end->fd) != 0)
        return copy_fail_errno(end, "flush");
    if (!check_name_unchanged(end))
        return false;
    if (renameat(end->directory_fd, end->path_operation.partial.text, end->directory_fd,
                 end->file_name))
        return copy_fail_errno(end, "replace");
    end->rename_is_uncertain = !flush_directory(end);
    end->is_partial = false;
    return !end->rename_is_uncertain;
}

void copy_abandon(struct copy_end *end) {
    if (*end->path_operation.partial.text)
        unlinkat(end->directory_fd, end->path_operation.partial.text, 0);
}
