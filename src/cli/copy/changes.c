/* Noticing that a source has changed while it was being read. */
#include "base/text.h"
#include "cli/copy/job.h"
#include "store/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

/* A change within the same tick of the clock as the last one would leave the same times. */
#define TIME_TICK_NS (20 * MILLISECOND_NS)
#define COARSE_TIME_TICK_NS (2 * SECOND_NS)

static uint32_t file_system_of(int fd) {
    struct statfs system;
    return fstatfs(fd, &system) == 0 ? (uint32_t)system.f_type : 0;
}

/* The kernel gives a lease for reading only while nobody may write. Network file systems refuse one
 * for reasons of their own, and overlayfs does not count a mapping whose descriptor is closed. */
int copy_test_for_writers(int fd) {
    uint32_t type = file_system_of(fd);
    if (type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC)
        return EOPNOTSUPP;
    (void)signal(SIGIO, SIG_IGN);
    if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
        return errno;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return type == OVERLAYFS_SUPER_MAGIC ? EOPNOTSUPP : 0;
}

/* A write through a mapping shows in a file's times only if its page was clean, which on tmpfs it
 * never is. Returns whether there may be a writer. */
static bool look_for_writers(struct copy_end *end) {
    int writers = copy_test_for_writers(end->fd);
    end->has_writer |= writers == EAGAIN || (writers && file_system_of(end->fd) == TMPFS_MAGIC);
    return writers;
}

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * SECOND_NS + (uint64_t)time.tv_nsec;
}

static void pause_for(struct copy_job *job, uint64_t pause_ns) {
    for (uint64_t now_ns = monotonic_ns(), end_ns = now_ns + pause_ns;
         now_ns < end_ns && copy_may_continue(job); now_ns = monotonic_ns())
        copy_wait(job, end_ns - now_ns, -1, 0);
}

/* The sectors that the kernel has written to a device and discarded, once its cache is clean. */
static void describe_device(const struct copy_end *end, char *version, size_t capacity_bytes) {
    char path[64], written[24] = "", discarded[24] = "";
    (void)fdatasync(end->fd);
    (void)snprintf(path, sizeof path, "/sys/dev/block/%u:%u/stat", major(end->status.st_rdev),
                   minor(end->status.st_rdev));
    char *line = sysfs_read_line(path);
    if (line)
        (void)sscanf(line, "%*s %*s %*s %*s %*s %*s %23s %*s %*s %*s %*s %*s %*s %23s", written,
                     discarded);
    free(line);
    (void)snprintf(version, capacity_bytes, "%s.%s", written, discarded);
}

void copy_watch_source(struct copy_end *end) {
    if (end->remote) {
        pause_for(end->job, end->is_file ? TIME_TICK_NS : 0);
    } else if (S_ISBLK(end->status.st_mode)) {
        describe_device(end, end->version, sizeof end->version);
    } else if (end->is_file) {
        if (look_for_writers(end))
            (void)fdatasync(end->fd);
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        uint64_t tick_ns = end->status.st_ctim.tv_nsec ? TIME_TICK_NS : COARSE_TIME_TICK_NS;
        if (nanoseconds(now) < nanoseconds(end->status.st_ctim) + tick_ns)
            pause_for(end->job, tick_ns);
    }
}

/* The call to statx makes a network file system fetch the times from its server. */
static bool has_same_times(struct copy_end *end) {
    struct stat now;
    (void)statx(end->fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS,
                &(struct statx){0});
    if (fstat(end->fd, &now) != 0)
        return copy_fail_errno(end, "examine");
    return now.st_size == end->status.st_size &&
           nanoseconds(now.st_mtim) == nanoseconds(end->status.st_mtim) &&
           nanoseconds(now.st_ctim) == nanoseconds(end->status.st_ctim);
}

bool copy_fail_for_change(struct copy_end *end) {
    return copy_fail(
        end->job, EIO,
        "%s changed while it was being read; stop what writes to it, or take a snapshot",
        end->name);
}

/* Of a remote disk, only that it is the same disk can be known. */
bool copy_source_is_unchanged(struct copy_end *end) {
    char version[sizeof end->version] = "";
    if (!copy_may_continue(end->job))
        return false;
    if (end->remote) {
        if (!copy_check_remote(end, penstock_refresh(end->remote)))
            return false;
        if (end->is_file && client_file_is_longer(end->remote))
            return copy_fail_for_change(end);
        text_copy(version, sizeof version, client_facts(end->remote)->version);
    } else if (S_ISBLK(end->status.st_mode)) {
        describe_device(end, version, sizeof version);
    } else if (end->is_file) {
        look_for_writers(end);
        return has_same_times(end) || copy_fail_for_change(end);
    }
    return strcmp(version, end->version) == 0 || copy_fail_for_change(end);
}
