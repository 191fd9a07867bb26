/* Group commit: many requests that need a file to be durable are answered by one sync.
 *
 * A sync covers only the writes that completed before it began. So a request never joins the sync
 * that is running. It waits for the next one, with all the others that arrive meanwhile.
 *
 * Linux reports a failed write-back once, to whichever caller syncs the descriptor first, and then
 * treats the pages as clean. A second sync would succeed though the data is lost. So unless a file
 * has another guard against that, its syncs run one at a time, and each failure is recorded before
 * the next sync can start. All the shards that wait meanwhile then share that next sync.
 */
#pragma once

#include "base/event/workers.h"

#include <pthread.h>
#include <stdatomic.h>

/* One for each file, used by every shard. */
struct group_sync {
    /* Syncs the file, and returns 0 or an errno value. Unless calls `may_overlap`, whatever it does
     * about a failure is done before any later sync returns. */
    int (*sync)(struct group_sync *group, bool only_data);
    bool may_overlap;

    pthread_mutex_t lock;
    pthread_cond_t sync_ended;
    bool is_syncing;
    struct list callers; /* that wait for the next sync */
    atomic_uint_least64_t failure_count;
};

/* The caller fills in the first part, and keeps the structure until `done`. */
struct group_sync_request {
    bool only_data; /* fdatasync would do; it is used if that is true of the whole batch */
    /* For a durable write, where `sync` forgets a failure. Another sync may have been told of the
     * loss of this write's pages. So the request fails with EIO if group_sync_failure_count has
     * moved from `failures_before_write`, which the caller read before it wrote. */
    bool checks_failures;
    uint64_t failures_before_write;
    /* On the queue's loop, never from inside a function below. `code` is 0 or an errno value. The
     * last request's `done` may free the queue. */
    void (*done)(struct group_sync_request *request, int code);

    int code;
    struct list_node node;
};

/* One shard's requests for one file. It belongs to that shard's loop, and needs no clean-up. */
struct group_sync_queue {
    struct group_sync *group;
    struct work_queue *work_queue;
    struct loop *loop;
    /* May be NULL. It runs on the worker after a sync has succeeded, so it may block, and may fail
     * a request of the batch by setting its `code`. */
    void (*after_sync)(struct group_sync_queue *queue, struct list *batch);

    struct list waiting, running;
    struct job job;
};

void group_sync_init(struct group_sync *group, int (*sync)(struct group_sync *, bool only_data),
                     bool may_overlap);
void group_sync_destroy(struct group_sync *group);

/* Returns the result of a sync that began after this call did. Blocks. */
int group_sync_now(struct group_sync *group, bool only_data);

/* The result of a request whose sync returned `code`. See `checks_failures`. */
int group_sync_result(struct group_sync *group, const struct group_sync_request *request, int code);

static inline uint64_t group_sync_failure_count(struct group_sync *group) {
    return atomic_load(&group->failure_count);
}

void group_sync_queue_init(struct group_sync_queue *queue, struct group_sync *group,
                           struct work_queue *work_queue, struct loop *loop,
                           void (*after_sync)(struct group_sync_queue *, struct list *batch));

/* Add a request once the writes that it must cover have completed, and then call group_sync_start.
 * The two are separate so that requests which are ready together get one sync. */
void group_sync_add(struct group_sync_queue *queue, struct group_sync_request *request);
void group_sync_start(struct group_sync_queue *queue);

static inline struct group_sync_request *group_sync_request_at(struct list_node *node) {
    return container_of(node, struct group_sync_request, node);
}
