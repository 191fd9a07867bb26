/* Claims a disk with the locks that other programs respect, and lists it for this process's own NFS
 * exports. */
#include "store/claim.h"

#include "base/log.h"
#include "base/path.h"
#include "store/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

struct claimed_file {
    dev_t device;
    ino_t inode;
    char *location; /* without symbolic links */
};

static struct {
    pthread_rwlock_t lock;
    void *tree;
    atomic_size_t count;
} claimed = {.lock = PTHREAD_RWLOCK_INITIALIZER};

static int compare_files(const void *left, const void *right) {
    const struct claimed_file *a = left, *b = right;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

static bool remember(const char *path, const struct stat *file, struct error *error) {
    struct claimed_file *entry = malloc(sizeof *entry);
    char *location = entry ? realpath(path, NULL) : NULL;
    if (!location) {
        fail_errno(error, "cannot open the disk %s", path);
        free(entry);
        return false;
    }
    *entry = (struct claimed_file){file->st_dev, file->st_ino, location};
    pthread_rwlock_wrlock(&claimed.lock);
    void **node = (void **)tsearch(entry, &claimed.tree, compare_files);
    bool is_added = node && *node == entry;
    claimed.count += is_added;
    pthread_rwlock_unlock(&claimed.lock);
    if (is_added)
        return true;
    free(location);
    free(entry);
    return node ? fail(error, EBUSY, "%s is already served; list each disk once", path)
                : fail(error, ENOMEM, "no memory for the disk %s", path);
}

void claim_release(const struct stat *file) {
    struct claimed_file key = {file->st_dev, file->st_ino, NULL};
    pthread_rwlock_wrlock(&claimed.lock);
    struct claimed_file *entry = *(struct claimed_file **)tfind(&key, &claimed.tree, compare_files);
    tdelete(&key, &claimed.tree, compare_files);
    claimed.count--;
    pthread_rwlock_unlock(&claimed.lock);
    free(entry->location);
    free(entry);
}

bool claim_covers(dev_t device, ino_t inode) {
    if (atomic_load_explicit(&claimed.count, memory_order_relaxed) == 0)
        return false;
    pthread_rwlock_rdlock(&claimed.lock);
    bool is_claimed =
        tfind(&(struct claimed_file){device, inode, NULL}, &claimed.tree, compare_files);
    pthread_rwlock_unlock(&claimed.lock);
    return is_claimed;
}

struct directory_search {
    const char *directory;
    bool is_found;
};

static void check_claim(const void *node, UNUSED VISIT order, void *context) {
    struct directory_search *search = context;
    const char *location = (*(struct claimed_file *const *)node)->location;
    search->is_found |= path_below(search->directory, location) != NULL;
}

bool claim_lies_below(const char *directory) {
    struct directory_search search = {.directory = directory};
    pthread_rwlock_rdlock(&claimed.lock);
    twalk_r(claimed.tree, check_claim, &search);
    pthread_rwlock_unlock(&claimed.lock);
    return search.is_found;
}

/* A file is mounted through a loop device, which takes no lock on it. */
static bool refuse_loop_device(const char *path, const struct stat *file, struct error *error) {
    static const char prefix[] = "/sys/block/";
    glob_t loops = {0};
    bool is_free = true;
    (void)glob("/sys/block/loop*/loop/backing_file", GLOB_NOSORT, NULL, &loops);
    for (size_t index = 0; is_free && index < loops.gl_pathc; index++) {
        char *attached_path = sysfs_read_line(loops.gl_pathv[index]);
        const char *name = loops.gl_pathv[index] + strlen(prefix);
        struct stat attached;
        if (attached_path && stat(attached_path, &attached) == 0 && is_same_file(file, &attached))
            is_free = fail(error, EBUSY,
                           "%s is in use by /dev/%.*s, and may be mounted; unmount and detach it "
                           "(losetup -d)",
                           path, (int)strcspn(name, "/"), name);
        free(attached_path);
    }
    globfree(&loops);
    return is_free;
}

/* flock follows the file through any path, and holds between two opens by one process. */
static bool lock_file(int fd, const char *path, struct error *error) {
    if (flock(fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno == EWOULDBLOCK)
        return fail(error, EBUSY,
                    "%s is already served, by this server or another, or locked by some other "
                    "program; list each disk once, and stop what holds it",
                    path);
    log_warning("cannot lock %s (%s): make sure that nothing else serves it", path,
                errno_text(errno));
    return true;
}

/* QEMU and qemu-nbd lock bytes of an image that they have open, and flock does not see that. */
static bool lock_bytes(int fd, const char *path, struct error *error) {
    /* A lock on one of these tells QEMU that it may not write, or resize. It may still read. */
    static const off_t forbidding_bytes[] = {201, 203};
    for (size_t index = 0; index < array_length(forbidding_bytes); index++)
        (void)fcntl(
            fd, F_OFD_SETLK,
            &(struct flock){.l_type = F_RDLCK, .l_start = forbidding_bytes[index], .l_len = 1});
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
        return true;
    return fail(error, EBUSY,
                "%s is locked by another program, such as QEMU, or is already served; stop what "
                "holds it ('fuser' finds it)",
                path);
}

bool claim_take(int fd, const char *path, const struct stat *file, bool read_only,
                struct error *error) {
    bool is_device = S_ISBLK(file->st_mode); /* and so was opened with O_EXCL */
    if (!is_device && !(lock_file(fd, path, error) && refuse_loop_device(path, file, error)))
        return false;
    if (!read_only && !lock_bytes(fd, path, error))
        return false;
    return remember(path, file, error);
}
