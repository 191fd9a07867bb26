/* Asynchronous reads and writes on any descriptor. They go through one io_uring for each shard, or
 * through worker threads where io_uring is forbidden or would only start a thread of its own.
 * Writes to the page cache always go to workers.
 *
 * Other calls that block (syncs, fallocate, open) are jobs on the same work queue: see
 * base/event/workers.h.
 */
#pragma once

#include "base/event/shard.h"
#include "base/event/workers.h"

/* The most requests that one queue may have inside io_uring, which is as many as a connection has
 * credits. That also limits how many of io_uring's threads it can hold. */
enum { FILE_QUEUE_DEPTH = 128 };

/* One for the process. A shard gets its ring when it first needs one. */
struct file_io;

struct file_io *file_io_create(bool may_use_io_uring, struct error *error);

/* Whether this process can use io_uring. If not, the message has the cause and the cure. */
bool file_io_check_io_uring(struct error *error);

/* With no request in flight, once the shards' loops have stopped and before they are destroyed. */
void file_io_destroy(struct file_io *io);

struct file_request;

/* One shard's queue for one disk or exported file. It needs no clean-up once its requests are done.
 */
struct file_queue {
    struct file_io *io;
    struct shard *shard;
    struct work_queue *work_queue;
    /* Its owner sets this if it has durable writes to the page cache. It runs on a worker, makes
     * a chain of finished writes durable, and returns 0 or an errno value. */
    int (*sync_writes)(struct file_queue *queue, const struct file_request *first);
    struct list waiting, cached_writes, durable_writes;
    struct work_queue write_queue; /* on this shard's own threads, so shards need no common lock */
    struct deferred dispatch;
    unsigned requests_in_ring, durable_jobs;
    bool needs_workers;
};

/* Whether even a call that is told not to wait may wait, as on FUSE or NFS, where it asks a server
 * for the file's size. Only workers touch such a file. This call may block too. */
bool file_needs_workers(int fd);

/* All of a disk's queues use one `work_queue`, which limits its worker threads. */
void file_queue_init(struct file_queue *queue, struct file_io *io, struct shard *shard,
                     struct work_queue *work_queue, bool needs_workers);

/* Requests run in no particular order. The descriptor and the buffer must last until `done`. */
struct file_request {
    int fd;
    bool is_write;
    bool is_direct; /* the descriptor has O_DIRECT */
    /* A direct write then has RWF_DSYNC, and any other is followed by the queue's `sync_writes`. */
    bool durable;
    uint8_t *buffer;
    uint64_t offset_bytes;
    uint32_t length_bytes;
    /* Short transfers are continued, so this is less than the length only after a failure or for a
     * read that met the end of the file. */
    uint32_t transferred_bytes;
    /* On the queue's shard, never from inside file_submit. `code` is 0 or an errno value. */
    void (*done)(struct file_request *request, int code);

    struct file_request *next_in_job; /* links the chain that `sync_writes` is given */

    /* Private to file_io.c. */
    int code;
    struct file_queue *queue;
    struct list_node node;
    struct job job;
};

/* Takes any number of requests. Those of one turn of the loop start together. */
void file_submit(struct file_queue *queue, struct file_request *request);

/* The requests of a chain that each start where the last one ends. */
struct file_run {
    uint64_t length_bytes;
    struct file_request *next; /* the first that is not part of it, or NULL */
};

struct file_run file_run_from(const struct file_request *first);
