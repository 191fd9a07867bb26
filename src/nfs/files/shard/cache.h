/* The open file cache: each shard's descriptors of the files that are being read and written. A
 * file is closed soon after its last use, or sooner when the layer has too many open. */
#pragma once

#include "nfs/files/data.h"
#include "nfs/files/private.h"

enum { OPEN_FILE_READERS = 4 };

/* How long a check of an open file is trusted. For that long it may go unnoticed that the file has
 * left the export, or that its ACL has changed while its mode has not. */
#define OPEN_FILE_TRUST_NS SECOND_NS

/* The descriptor for writing one file, which every shard's open_file for it refers to. */
struct file_writer {
    struct list_node node;
    unsigned references; /* under the layer's writers_lock */
    struct file_layer *layer;
    const struct export_tree *tree;
    struct nfs_handle handle;
    uint64_t fsid, fileid;
    int fd;
    atomic_bool is_dirty;
    struct group_sync sync;
};

struct open_file {
    /* Constant. */
    struct file_cache *cache;
    struct shard *shard;
    struct file_layer *layer;
    const struct export_entry *entry;
    struct work_queue *work_queue;
    struct nfs_handle handle;

    /* Private to cache.c. */
    struct list_node in_bucket, in_idle;
    unsigned transfer_count;
    uint64_t used_ns;
    struct job closing;
    bool synced_at_close;

    /* For reads, on the shard. */
    atomic_int read_fd; /* -1 until a worker opens it */
    struct file_queue queue;
    struct file_attributes attributes;
    uint64_t attributes_ns, read_trusted_until_ns;
    struct permitted_reader {
        struct file_user user;
        uint32_t mode, uid, gid; /* the file's, when the kernel let this identity read it */
        uint64_t until_ns;
    } readers[OPEN_FILE_READERS];
    unsigned next_reader;

    /* For writes and commits. */
    struct file_writer *writer;      /* set once, by the worker that runs a batch */
    uint64_t write_trusted_until_ns; /* used only by that worker */
    /* Writes go to a worker in batches, one at a time. Those that arrive during a batch form the
     * next, and so pay for one pair of thread switches together. */
    struct list waiting_writes, running_writes;
    struct job write_job;
    bool job_syncs; /* the batch is one stable write, which its own worker syncs */
    struct deferred start_writes;
    struct group_sync_queue syncs; /* zeroed until it is first needed */
};

/* Finds or adds the transfer's open file, which stays until the transfer finishes. Returns false if
 * memory ran out. */
bool file_cache_attach(struct file_transfer *transfer);

/* Ends the transfer's use of its open file, and calls its `done`. */
void file_transfer_finish(struct file_transfer *transfer, int code);

/* Whatever else keeps an export's descriptors for a shard. Its timer expires after
 * OPEN_FILE_TRUST_NS, or when the shard stops. It then unlinks its node, closes the descriptors,
 * and is released. */
struct file_keeper {
    const struct export_tree *tree;
    struct timer expiry;
    struct list_node node;
    struct file_cache *cache;
};

struct file_keeper *file_cache_find_keeper(struct file_layer *layer, const struct shard *shard,
                                           const struct export_tree *tree);
bool file_cache_add_keeper(struct file_layer *layer, struct shard *shard,
                           struct file_keeper *keeper); /* false if memory ran out */
void file_cache_release_keeper(struct file_keeper *keeper);

/* read.c */
void file_start_read(struct file_transfer *transfer);

/* write.c */
void file_start_write_or_commit(struct file_transfer *transfer);

/* writer.c. Both block.
 *
 * The first checks that the transfer's file may still be written, and gives its open file a writer.
 */
int open_writer(struct file_transfer *transfer);

/* Drops a reference. The last one syncs what was written, and returns whether that worked. */
bool writer_release(struct file_layer *layer, struct file_writer *writer);

/* Syncs each file that is open for writing in the tree. A failure changes the write verifier. */
void writers_sync(struct export_tree *tree);
