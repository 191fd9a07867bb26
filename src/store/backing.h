/* The file or block device behind a disk: claiming it, measuring it, and the calls that io_uring
 * would only pass to a thread. Every call here may block. */
#pragma once

#include "base/error.h"
#include "store/store.h"

#include <sys/stat.h>

enum direct_io { DIRECT_FOR_DEVICES, DIRECT_ON, DIRECT_OFF };

struct backing {
    int fd;
    struct stat file; /* when opened */
    bool is_device, is_direct, is_read_only, is_thin, is_sparse, is_rotational;
    uint32_t block_bytes, physical_block_bytes;
    uint32_t
        /* The block size that a new disk gets. Unlike `block_bytes`, it does not change when the
         * file gets reflinks. */
        usual_block_bytes;
    bool has_reflinks; /* on XFS, which then needs larger blocks for direct I/O */
    struct store_layout layout;
};

/* Fails with EBUSY if the disk is mounted, attached to a loop device or already served. `location`,
 * unless it is NULL, is the resolved path, which is opened in its place. */
bool backing_open(struct backing *backing, const char *path, const char *location, bool read_only,
                  enum direct_io direct, struct error *error);
void backing_close(struct backing *backing);

/* Gives up direct I/O, so that blocks smaller than `block_bytes` can be served. */
void backing_use_page_cache(struct backing *backing);

/* False once opening `path` again would not find this file's data. */
bool backing_has_name(const struct backing *backing, const char *path);

/* A hash of the file's inode number and birth time, which neither a reboot nor a write changes. */
uint32_t backing_digest(const struct backing *backing);

/* For a disk that is served in blocks of `block_bytes`. */
struct store_sharing backing_sharing(const struct backing *backing, uint32_t block_bytes);

/* Makes an empty file for its owner alone, unless something is there already. */
bool backing_create(const char *path, const char *location, struct error *error);

/* Explains, from errno, why a disk's file could not be created. Returns false. */
bool backing_fail_to_create(const char *path, struct error *error);

/* The space that a file takes in its file system. -1 for a device, or if it cannot be told. */
int64_t backing_allocated_bytes(const struct backing *backing);

/* These return 0 or an errno value. */
int backing_measure(const struct backing *backing, uint64_t *size_bytes);
int backing_extend(const struct backing *backing, uint64_t size_bytes); /* a file; durably */
int backing_zero(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes);
int backing_discard(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes);
int backing_share(const struct backing *backing, uint64_t offset_bytes, uint64_t length_bytes,
                  const struct backing *source, uint64_t source_offset_bytes);

/* How much of the range, from its start, is all data or all hole. What cannot be told counts as
 * data. */
uint64_t backing_map_extent(const struct backing *backing, uint64_t offset_bytes,
                            uint64_t length_bytes, bool *is_mapped);
