#include "store/backing_sync.h"

#include "base/path.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

/* No file has a page there, so this waits for nothing, and only reports write-back errors. */
static int collect_error(int fd) {
    return sync_file_range(fd, INT64_MAX - 1, 1, SYNC_FILE_RANGE_WAIT_BEFORE) == 0 ? 0 : errno;
}

/* In a sync of a range, ext4, XFS and block devices use the range only to choose pages. They then
 * commit the whole inode and flush the whole device, so one such sync finishes any ranges that were
 * written back before it. Other file systems promise no such thing, or always sync every page. */
static bool takes_ranges(const struct backing *backing) {
    struct statfs system;
    return backing->is_device ||
           (fstatfs(backing->fd, &system) == 0 &&
            (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC));
}

/* Mapping a file sets its access time, under a lock that the whole process shares. That waits for
 * the file system, so one that had stalled would stop every disk. Only a file's owner can turn it
 * off. A device's times are not on the device. */
static bool make_safe_to_map(const struct backing *backing) {
    return backing->is_device ||
           fcntl(backing->fd, F_SETFL, fcntl(backing->fd, F_GETFL) | O_NOATIME) == 0;
}

/* The second descriptor only makes syncs quicker, so it must not take the place of a disk's first.
 * The kernel gives out the lowest free descriptor. */
static bool has_spare_descriptors(const struct backing *backing) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)backing->fd < limit.rlim_cur / 8;
}

void backing_sync_init(struct backing_sync *sync, const struct backing *backing, bool is_local) {
    *sync = (struct backing_sync){.fd = backing->fd, .error_fd = -1};
    pthread_mutex_init(&sync->lock, NULL);
    if (is_local && !backing->is_read_only && !backing->is_direct && has_spare_descriptors(backing))
        sync->error_fd = open(descriptor_path(backing->fd).text, O_RDONLY | O_CLOEXEC);
    sync->may_overlap = sync->error_fd >= 0;
    sync->takes_ranges = sync->may_overlap && takes_ranges(backing) && make_safe_to_map(backing);
}

void backing_sync_destroy(struct backing_sync *sync) {
    if (sync->may_overlap)
        close(sync->error_fd);
    pthread_mutex_destroy(&sync->lock);
}

/* Takes the result of a system call that synced, and returns the first failure of any. */
static int conclude(struct backing_sync *sync, int result) {
    int code = result == 0 ? 0 : errno;
    pthread_mutex_lock(&sync->lock);
    if (!sync->failure)
        sync->failure = code || !sync->may_overlap ? code : collect_error(sync->error_fd);
    code = sync->failure;
    pthread_mutex_unlock(&sync->lock);
    return code;
}

int backing_sync_all(struct backing_sync *sync) {
    return sync->failure ? sync->failure : conclude(sync, fdatasync(sync->fd));
}

/* Only msync can sync a range without writing it. The mapping is never touched. */
int backing_sync_range(struct backing_sync *sync, uint64_t offset_bytes, uint64_t length_bytes) {
    uint64_t lead_bytes = offset_bytes % (uint64_t)getpagesize();
    size_t mapped_bytes = (size_t)(lead_bytes + length_bytes);
    void *mapping = mmap(NULL, mapped_bytes, PROT_NONE, MAP_SHARED, sync->fd,
                         (off_t)(offset_bytes - lead_bytes));
    if (mapping == MAP_FAILED)
        return backing_sync_all(sync);
    int code = conclude(sync, msync(mapping, mapped_bytes, MS_SYNC));
    munmap(mapping, mapped_bytes);
    return code;
}

void backing_sync_start_write_back(struct backing_sync *sync, uint64_t offset_bytes,
                                   uint64_t length_bytes) {
    (void)sync_file_range(sync->fd, (off_t)offset_bytes, (off_t)length_bytes,
                          SYNC_FILE_RANGE_WRITE);
}

/* Only with all three flags does Linux write every dirty page of the range. */
void backing_sync_write_back(struct backing_sync *sync, uint64_t offset_bytes,
                             uint64_t length_bytes) {
    if (sync_file_range(sync->fd, (off_t)offset_bytes, (off_t)length_bytes,
                        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                            SYNC_FILE_RANGE_WAIT_AFTER) != 0)
        (void)conclude(sync, -1);
}
