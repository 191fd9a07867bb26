/* A disk on a file or a block device. */
#pragma once

#include "store/backing.h"
#include "store/file_io.h"
#include "store/store.h"

enum { FILE_STORE_THREADS_MAX = 32 };

/* Whether the file has been served to hosts before. Without a record in the state directory, that
 * may not be known. */
enum file_history { FILE_SERVED, FILE_PERHAPS_SERVED, FILE_NEVER_SERVED };

struct file_store_options {
    const char *path;
    const char *location; /* NULL, or where `path` leads: then no symbolic link is followed */
    enum file_history history;
    bool read_only;
    enum direct_io direct;
    bool never_shares;    /* no copy from it or to it shares blocks */
    uint64_t least_bytes; /* a shorter file is extended; nothing is ever cut */
    bool is_capped;       /* and no more than that is served */
    /* Makes a missing file. Without it an empty file is refused too, for its content is gone. */
    bool may_create;
    uint32_t block_bytes; /* to serve, through the page cache if need be; 0 takes its own */
    /* The size that hosts have seen. A shorter file is refused with EMEDIUMTYPE, and never
     * extended. */
    uint64_t known_bytes;
    unsigned shard_count;
    struct file_io *io;
    struct workers *workers;
};

/* Why a store has stopped serving, for good. */
enum file_fault { FILE_HEALTHY, FILE_SYNC_FAILED, FILE_TRUNCATED, FILE_PATH_LOST };

/* These block, and may be called from any thread. An int is 0 or an errno value. */
struct store *file_store_open(const struct file_store_options *options, struct error *error);
bool file_store_extend(struct store *base, uint64_t least_bytes, struct error *error);
bool file_store_was_replaced(struct store *base);       /* and has not been put back */
int64_t file_store_allocated_bytes(struct store *base); /* see backing_allocated_bytes */
int file_store_sync(struct store *base);
/* Makes the same range of another file share the store's blocks. For a store with `sharing`. */
int file_store_share_with(struct store *base, int fd, uint64_t offset_bytes, uint64_t length_bytes);
/* Measures the file, and checks it for faults. The size that it gives, at most `limit_bytes`, is
 * served from then on, so a later truncation below it is a fault. */
int file_store_measure(struct store *base, uint64_t limit_bytes, uint64_t *size_bytes);

/* From any thread, without blocking. Unless the store is healthy, it describes the fault in
 * `cause`. */
enum file_fault file_store_fault(struct store *base, struct error *cause);
