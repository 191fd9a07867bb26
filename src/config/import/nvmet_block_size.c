/* Finds the block size that nvmet gave a namespace, which its file does not say. With another one,
 * hosts would misread the partition table, so without evidence there is no answer. */
#include "config/import/nvmet.h"
#include "store/sysfs.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { SMALL_BLOCK_BYTES = 512, LARGE_BLOCK_BYTES = 4096 };

struct block_size_evidence {
    uint32_t block_bytes; /* 0 for none */
    const char *source;
};

/* nvmet takes the block size of the file's inode. That is what statfs reports on these file
 * systems, but need not be on others. */
static uint32_t file_system_block_bytes(const char *path) {
    static const uint32_t plain_types[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                           TMPFS_MAGIC, RAMFS_MAGIC};
    struct statfs system;
    if (statfs(path, &system) != 0)
        return 0;
    for (size_t index = 0; index < array_length(plain_types); index++)
        if ((uint32_t)system.f_type == plain_types[index])
            return (uint32_t)min64((uint64_t)system.f_bsize, LARGE_BLOCK_BYTES);
    return 0;
}

/* With buffered_io, nvmet treats a device as a file in /dev. */
static struct block_size_evidence follow_nvmet(const char *path, const struct stat *file,
                                               enum nvmet_buffering buffering) {
    if (S_ISREG(file->st_mode))
        return (struct block_size_evidence){file_system_block_bytes(path),
                                            "its file system's, which nvmet gives a file"};
    if (buffering == BUFFERING_ON)
        return (struct block_size_evidence){file_system_block_bytes(path),
                                            "because the running target has buffered_io on it"};
    return (struct block_size_evidence){
        (uint32_t)sysfs_block_number(file->st_rdev, "logical_block_size"),
        buffering == BUFFERING_OFF
            ? "the device's own, as on the running target"
            : "the device's own; if nvmet had buffered_io on it, which is not saved, set 4096"};
}

static bool has_gpt_header(int fd, off_t offset_bytes) {
    char signature[sizeof "EFI PART" - 1];
    return pread(fd, signature, sizeof signature, offset_bytes) == sizeof signature &&
           memcmp(signature, "EFI PART", sizeof signature) == 0;
}

/* A GPT's header is in the second block. 0 unless exactly one size puts it there. */
static uint32_t gpt_block_bytes(const char *path) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return 0;
    bool is_small = has_gpt_header(fd, SMALL_BLOCK_BYTES);
    bool is_large = has_gpt_header(fd, LARGE_BLOCK_BYTES);
    close(fd);
    if (is_small == is_large)
        return 0;
    return is_small ? SMALL_BLOCK_BYTES : LARGE_BLOCK_BYTES;
}

static uint32_t give_up(struct nvmet *nvmet, const char *path, const char *reason) {
    import_omit(nvmet->import, &nvmet->place,
                "the block size of %.300s, which the file does not give: %s. A wrong one ruins the "
                "partition table, so set block_size to what 'blockdev --getss' prints on a host",
                path, reason);
    return 0;
}

uint32_t nvmet_find_block_bytes(struct nvmet *nvmet, const char *path,
                                enum nvmet_buffering buffering) {
    struct stat file;
    if (stat(path, &file) != 0 || !(S_ISREG(file.st_mode) || S_ISBLK(file.st_mode)))
        return give_up(nvmet, path, "no such file or device can be seen here");
    struct block_size_evidence found = follow_nvmet(path, &file, buffering);
    uint32_t table_bytes = gpt_block_bytes(path);
    if (!found.block_bytes)
        found = (struct block_size_evidence){table_bytes, "for which its GPT was written"};
    if (!found.block_bytes)
        return give_up(nvmet, path, "neither its file system nor a GPT shows it");
    /* A running target settles it: the table may be a virtual machine's, which sees other blocks.
     */
    if (table_bytes && table_bytes != found.block_bytes && buffering == BUFFERING_UNKNOWN)
        return give_up(nvmet, path,
                       import_format(nvmet->import,
                                     "nvmet would use %u here, but its GPT was written for %u",
                                     found.block_bytes, table_bytes));
    import_warn(nvmet->import, &nvmet->place, "%.300s gets the block size %u, %s", path,
                found.block_bytes, found.source);
    return found.block_bytes;
}
