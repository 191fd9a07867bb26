/* Opens a disk's file or device, finds its geometry, and zeroes, discards, shares and maps its
 * ranges. */
#include "store/backing.h"

#include "base/crc32c.h"
#include "base/path.h"
#include "store/claim.h"
#include "store/state_file.h"
#include "store/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/btrfs.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { SECTOR_BYTES = 512 };
/* Shorter ranges are written, because many small unwritten extents would fragment a file. */
#define ZERO_BY_WRITING_BYTES_MAX MIB

static bool explain_open_failure(const char *path, struct error *error) {
    int code = errno;
    const char *cure = "";
    if (code == EBUSY)
        return fail(error, code,
                    "%s is in use: it is mounted, part of another device or already served; "
                    "unmount it, or stop what holds it",
                    path);
    if (code == ENOENT && is_device_path(path))
        cure = "; check its name with 'lsblk', or attach or activate the device";
    else if (code == ENOENT)
        cure = "; check the path, and that its file system is mounted, or for a new and blank disk "
               "use 'truncate -s SIZE FILE'";
    else if (code == EACCES || code == EPERM)
        cure = "; give this user permission to read and write it";
    else if (code == EROFS && !(cure = path_read_only_hint(path)))
        cure = "; make it writable, or serve it from a configuration file with 'read_only: true'";
    return fail(error, code, "cannot open the disk %s: %s%s", path, errno_text(code), cure);
}

static uint32_t size_attribute(dev_t device, const char *name) {
    return (uint32_t)min64(sysfs_block_number(device, name), UINT32_MAX);
}

static bool describe_device(struct backing *backing, const char *path, struct error *error) {
    dev_t device = backing->file.st_rdev;
    int block_bytes = 0, is_write_protected = 0;
    if (ioctl(backing->fd, BLKSSZGET, &block_bytes) != 0 ||
        ioctl(backing->fd, BLKPBSZGET, &backing->physical_block_bytes) != 0 ||
        ioctl(backing->fd, BLKROGET, &is_write_protected) != 0)
        return fail_errno(error, "cannot query the device %s", path);
    backing->block_bytes = backing->usual_block_bytes = (uint32_t)block_bytes;
    backing->is_read_only |= is_write_protected != 0;
    backing->is_rotational = sysfs_block_number(device, "rotational");
    backing->is_thin = sysfs_block_number(device, "discard_max_bytes");
    backing->layout = (struct store_layout){
        .alignment_bytes = size_attribute(device, "alignment_offset"),
        .chunk_bytes = size_attribute(device, "minimum_io_size"),
        .stripe_bytes = size_attribute(device, "optimal_io_size"),
        .discard_unit_bytes = size_attribute(device, "discard_granularity"),
        .discard_alignment_bytes = size_attribute(device, "discard_alignment"),
        /* Only the zeroing command both frees space and promises zeros. */
        .discard_is_a_hint = !sysfs_block_number(device, "write_zeroes_max_bytes"),
    };
    return true;
}

/* Before Linux 6.1, and on some file systems since, statx does not say. Then the file system's
 * device does. One without a device, such as Btrfs or NFS, takes any whole sector. */
static void probe_direct_alignment(struct backing *backing) {
    struct statx details;
    struct statfs system;
    uint32_t device_bytes =
        max32(SECTOR_BYTES, size_attribute(backing->file.st_dev, "logical_block_size"));
    backing->block_bytes = device_bytes;
    if (statx(backing->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &details) != 0 ||
        !(details.stx_mask & STATX_DIOALIGN))
        return;
    backing->block_bytes = max32(SECTOR_BYTES, details.stx_dio_offset_align);
    backing->has_reflinks = backing->block_bytes > device_bytes &&
                            fstatfs(backing->fd, &system) == 0 && system.f_type == XFS_SUPER_MAGIC;
    backing->usual_block_bytes = backing->has_reflinks ? device_bytes : backing->block_bytes;
}

static int change_range(int fd, int mode, uint64_t offset_bytes, uint64_t length_bytes) {
    int result =
        fallocate(fd, mode | FALLOC_FL_KEEP_SIZE, (off_t)offset_bytes, (off_t)length_bytes);
    return result == 0 ? 0 : errno;
}

static void describe_file(struct backing *backing) {
    backing->block_bytes = backing->usual_block_bytes = SECTOR_BYTES;
    if (backing->is_direct)
        probe_direct_alignment(backing);
    backing->physical_block_bytes = max32(PAGE_BYTES, backing->block_bytes);
    /* A hole beyond the end changes nothing, and shows whether the file system can make one. */
    uint64_t beyond_bytes = round_up((uint64_t)backing->file.st_size, MIB) + MIB;
    backing->is_thin =
        change_range(backing->fd, FALLOC_FL_PUNCH_HOLE, beyond_bytes, PAGE_BYTES) != EOPNOTSUPP;
    /* An empty file is about to be extended, with a hole. */
    off_t size_bytes = backing->file.st_size, allocated_bytes = backing->file.st_blocks * S_BLKSIZE;
    backing->is_sparse = backing->is_thin && (size_bytes == 0 || allocated_bytes < size_bytes);
}

static bool describe(struct backing *backing, const char *path, struct error *error) {
    if (backing->is_direct && fcntl(backing->fd, F_SETFL, O_DIRECT) != 0)
        return fail(error, EINVAL,
                    "the file system of %s has no direct I/O; serve it with 'direct: false'", path);
    if (backing->is_device)
        return describe_device(backing, path, error);
    describe_file(backing);
    return true;
}

static int open_at(const char *path, const char *location, int flags, mode_t mode) {
    return location ? path_open_resolved(location, flags, mode) : open(path, flags, mode);
}

bool backing_open(struct backing *backing, const char *path, const char *location, bool read_only,
                  enum direct_io direct, struct error *error) {
    /* The type is checked before the open, because opening a pipe waits and opening a tape rewinds
     * it. */
    struct stat found;
    if (stat(path, &found) != 0)
        return explain_open_failure(path, error);
    if (S_ISDIR(found.st_mode))
        return fail(error, EISDIR, "%s is a directory, not a disk; serve it as an export", path);
    if (!S_ISREG(found.st_mode) && !S_ISBLK(found.st_mode))
        return fail(error, ENOTBLK, "%s cannot be a disk; give a regular file or a block device",
                    path);
    bool is_device = S_ISBLK(found.st_mode);
    *backing = (struct backing){
        .fd = open_at(path, location,
                      (read_only ? O_RDONLY : O_RDWR) | (is_device ? O_EXCL : 0) | O_CLOEXEC, 0),
        .is_device = is_device,
        .is_direct = direct == DIRECT_ON || (direct == DIRECT_FOR_DEVICES && is_device),
        .is_read_only = read_only,
    };
    if (backing->fd < 0)
        return explain_open_failure(path, error);
    bool is_claimed;
    if (fstat(backing->fd, &backing->file) == 0 && is_same_file(&backing->file, &found))
        is_claimed = claim_take(backing->fd, path, &backing->file, read_only, error);
    else
        is_claimed =
            fail(error, EAGAIN, "%s was replaced while it was being opened; try again", path);
    if (!is_claimed) {
        close(backing->fd);
        return false;
    }
    if (describe(backing, path, error))
        return true;
    backing_close(backing);
    return false;
}

void backing_close(struct backing *backing) {
    claim_release(&backing->file);
    close(backing->fd);
    backing->fd = -1;
}

void backing_use_page_cache(struct backing *backing) {
    (void)fcntl(backing->fd, F_SETFL, 0); /* clearing O_DIRECT cannot fail */
    backing->is_direct = false;
    /* A device discards only its own whole blocks. */
    backing->layout.discard_is_a_hint |= backing->is_device;
}

bool backing_has_name(const struct backing *backing, const char *path) {
    if (backing->is_device) /* its data does not go with its name */
        return true;
    struct statx named; /* without the times, for the reason in backing_measure */
    if (statx(AT_FDCWD, path, 0, STATX_INO, &named) == 0)
        return named.stx_ino == backing->file.st_ino &&
               makedev(named.stx_dev_major, named.stx_dev_minor) == backing->file.st_dev;
    return errno != ENOENT && errno != ENOTDIR; /* any other failure says nothing of the name */
}

uint32_t backing_digest(const struct backing *backing) {
    struct statx file = {0};
    (void)statx(backing->fd, "", AT_EMPTY_PATH, STATX_BTIME, &file);
    uint64_t marks[] = {backing->file.st_ino, (uint64_t)file.stx_btime.tv_sec,
                        file.stx_btime.tv_nsec};
    return crc32c_add(CRC32C_START, marks, sizeof marks);
}

/* XFS can be made without reflinks. It says so before it looks at the ranges, and refuses these
 * ranges in any case. */
static bool xfs_can_share(const struct backing *backing) {
    return backing_share(backing, 1, 1, backing, 1) != EOPNOTSUPP;
}

struct store_sharing backing_sharing(const struct backing *backing, uint32_t block_bytes) {
    struct statfs system;
    if (backing->is_device || fstatfs(backing->fd, &system) != 0)
        return (struct store_sharing){0};
    struct store_sharing sharing = {backing->file.st_dev, (uint32_t)system.f_bsize};
    /* Each subvolume of Btrfs has a device number of its own, but they can share blocks. */
    struct btrfs_ioctl_fs_info_args btrfs = {0};
    if (system.f_type == BTRFS_SUPER_MAGIC && ioctl(backing->fd, BTRFS_IOC_FS_INFO, &btrfs) == 0) {
        memcpy(&sharing.file_system_id, btrfs.fsid, sizeof sharing.file_system_id);
        return sharing;
    }
    /* Once a file has shared blocks, XFS puts a direct write of part of a block in the page cache,
     * without waiting for direct writes to that block. The stale page can then undo one of them. */
    bool writes_parts_directly = backing->is_direct && block_bytes < sharing.unit_bytes;
    if (system.f_type == XFS_SUPER_MAGIC && !writes_parts_directly && xfs_can_share(backing))
        return sharing;
    return (struct store_sharing){0};
}

bool backing_fail_to_create(const char *path, struct error *error) {
    int code = errno;
    const char *hint = code == EROFS ? path_read_only_hint(path) : NULL;
    return fail(error, code, "cannot create %.300s: %s%s", path, errno_text(code),
                hint ? hint : "; check its directory");
}

bool backing_create(const char *path, const char *location, struct error *error) {
    int fd = open_at(path, location, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0)
        close(fd);
    else if (errno != EEXIST)
        return backing_fail_to_create(path, error);
    return sync_parent_directory(path, error);
}

int backing_measure(const struct backing *backing, uint64_t *size_bytes) {
    if (backing->is_device)
        return ioctl(backing->fd, BLKGETSIZE64, size_bytes) == 0 ? 0 : errno;
    /* If the times were asked for too, Linux would have the next write update them in the inode. */
    struct statx file;
    if (statx(backing->fd, "", AT_EMPTY_PATH, STATX_SIZE, &file) != 0)
        return errno;
    *size_bytes = file.stx_size;
    return 0;
}

int64_t backing_allocated_bytes(const struct backing *backing) {
    enum { STAT_BLOCK_BYTES = 512 };
    struct statx file;
    if (backing->is_device || statx(backing->fd, "", AT_EMPTY_PATH, STATX_BLOCKS, &file) != 0 ||
        !(file.stx_mask & STATX_BLOCKS))
        return -1;
    return (int64_t)file.stx_blocks * STAT_BLOCK_BYTES;
}

int backing_extend(const struct backing *backing, uint64_t size_bytes) {
    return ftruncate(backing->fd, (off_t)size_bytes) == 0 && fsync(backing->fd) == 0 ? 0 : errno;
}

static int write_zeros(int fd, uint64_t offset_bytes, uint64_t length_bytes) {
    static _Alignas(PAGE_BYTES)
        uint8_t zeros[256 * KIB]; /* not const: that would fill the binary */
    while (length_bytes > 0) {
        ssize_t written = pwrite(fd, zeros, min64(sizeof zeros, length_bytes), (off_t)offset_bytes);
        if (written <= 0)
            return written < 0 ? errno : EIO;
        offset_bytes += (uint64_t)written;
        length_bytes -= (uint64_t)written;
    }
    return 0;
}

int backing_zero(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes) {
    bool is_aligned =
        !backing->is_device || (offset_bytes | length_bytes) % backing->block_bytes == 0;
    int code = length_bytes > ZERO_BY_WRITING_BYTES_MAX && is_aligned
                   ? change_range(backing->fd, FALLOC_FL_ZERO_RANGE, offset_bytes, length_bytes)
                   : EOPNOTSUPP;
    return code == EOPNOTSUPP ? write_zeros(backing->fd, offset_bytes, length_bytes) : code;
}

static int hint_discard(const struct backing *backing, uint64_t offset_bytes,
                        uint64_t length_bytes) {
    uint64_t start_bytes = round_up(offset_bytes, backing->block_bytes);
    uint64_t end_bytes =
        (offset_bytes + length_bytes) / backing->block_bytes * backing->block_bytes;
    if (end_bytes <= start_bytes)
        return 0;
    uint64_t range[2] = {start_bytes, end_bytes - start_bytes};
    return ioctl(backing->fd, BLKDISCARD, range) == 0 || errno == EOPNOTSUPP ? 0 : errno;
}

int backing_discard(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes) {
    if (length_bytes == 0)
        return 0;
    if (backing->layout.discard_is_a_hint)
        return hint_discard(backing, offset_bytes, length_bytes);
    int code = change_range(backing->fd, FALLOC_FL_PUNCH_HOLE, offset_bytes, length_bytes);
    /* A device may find out only now that it cannot, and hosts were promised zeros. */
    return code == EOPNOTSUPP ? backing_zero(backing, offset_bytes, length_bytes) : code;
}

int backing_share(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes,
                  const struct backing *source, uint64_t source_offset_bytes) {
    struct file_clone_range range = {.src_fd = source->fd,
                                     .src_offset = source_offset_bytes,
                                     .src_length = length_bytes,
                                     .dest_offset = offset_bytes};
    return ioctl(backing->fd, FICLONERANGE, &range) == 0 ? 0 : errno;
}

uint64_t backing_map_extent(const struct backing *backing, uint64_t offset_bytes,
                            uint64_t length_bytes, bool *is_mapped) {
    *is_mapped = true;
    if (backing->is_device)
        return length_bytes;
    off_t data = lseek(backing->fd, (off_t)offset_bytes, SEEK_DATA);
    if (data < 0) {
        *is_mapped = errno != ENXIO;
        return length_bytes;
    }
    /* A block that holds any data is mapped. */
    uint64_t block_bytes = backing->physical_block_bytes;
    uint64_t data_block = (uint64_t)data / block_bytes * block_bytes;
    if (data_block > offset_bytes) {
        *is_mapped = false;
        return min64(length_bytes, data_block - offset_bytes);
    }
    off_t hole = lseek(backing->fd, data, SEEK_HOLE);
    if (hole <= data)
        return length_bytes;
    return min64(length_bytes, round_up((uint64_t)hole, block_bytes) - offset_bytes);
}
