/* Gathers queries into batches, and runs them. A shard has one batch at a time for each export. */
#include "nfs/files/shard/query.h"

#include "nfs/files/kept.h"
#include "nfs/files/shard/cache.h"

#include <stdlib.h>

enum { QUERY_BATCH_MAX = 32 };

/* A batch that takes this long is waiting for a disk, or has stalled. It is then split: each query
 * gets a worker of its own, and so do new ones until that batch and a pause have ended. */
#define BATCH_NS_MAX (2 * MILLISECOND_NS)
#define PAUSE_NS (20 * MILLISECOND_NS)

/* One shard's queries of one export. It is replaced after OPEN_FILE_TRUST_NS, which closes its kept
 * files. */
struct query_batch {
    struct file_keeper keeper;
    struct loop *loop;
    struct work_queue *work_queue;

    /* On the shard. */
    struct list waiting; /* for the next batch */
    struct deferred start;
    struct timer overdue;
    struct job job;
    bool is_running, is_split, has_expired;
    uint64_t paused_until_ns;

    /* The worker moves each query through these lists, from which a split takes them. The current
     * query is on none. */
    pthread_mutex_t lock; /* never held while blocking */
    struct list unopened, opened, answered;
    struct file_query *current;

    struct kept_files files; /* only on the worker */
};

static struct file_query *pop_query(struct list *list) {
    struct list_node *node = list_pop(list);
    return node ? container_of(node, struct file_query, node) : NULL;
}

/* ---- On the worker ---- */

/* Puts the current query on `to`, and takes the next one of `from`. Returns false, and does
 * neither, if there is none. */
static bool take_next(struct query_batch *batch, struct list *from, struct list *to) {
    pthread_mutex_lock(&batch->lock);
    struct file_query *next = pop_query(from);
    if (next) {
        list_append(to, &batch->current->node);
        batch->current = next;
    }
    pthread_mutex_unlock(&batch->lock);
    return next != NULL;
}

/* Opening a handle needs the server's rights, and checking a caller's needs that user's. So every
 * file is opened first, and then the thread changes user only where the caller changes. */
static void run_batch(struct job *job) {
    struct query_batch *batch = container_of(job, struct query_batch, job);
    do
        batch->current->opened = kept_files_open(&batch->files, batch->current->file);
    while (take_next(batch, &batch->unopened, &batch->opened));

    begin_query_batch();
    do {
        struct file_query *query = batch->current;
        /* A query without a file opens its own, and so learns why if that fails. */
        if (query->opened)
            kept_files_lend(&batch->files, query->opened, query->file);
        query->job.run(&query->job);
    } while (take_next(batch, &batch->opened, &batch->answered));
    end_query_batch(batch->files.layer);
    kept_files_end_batch(&batch->files);
}

static void close_files(struct job *job) {
    kept_files_close(&container_of(job, struct query_batch, job)->files);
}

/* ---- On the shard ---- */

static void submit_each(struct query_batch *batch, struct list *queries) {
    for (struct file_query *query; (query = pop_query(queries));)
        job_submit(batch->work_queue, batch->loop, &query->job);
}

static void finish_each(struct list *queries) {
    for (struct file_query *query; (query = pop_query(queries));)
        query->job.done(&query->job);
}

static void split(struct timer *timer) {
    struct query_batch *batch = container_of(timer, struct query_batch, overdue);
    struct list unanswered, answered;
    list_init(&unanswered);
    list_init(&answered);
    pthread_mutex_lock(&batch->lock);
    list_splice(&unanswered, &batch->opened);
    list_splice(&unanswered, &batch->unopened);
    list_splice(&answered, &batch->answered);
    pthread_mutex_unlock(&batch->lock);
    batch->is_split = true;
    submit_each(batch, &unanswered);
    submit_each(batch, &batch->waiting);
    finish_each(&answered);
}

static void closed(struct job *job) {
    struct query_batch *batch = container_of(job, struct query_batch, job);
    file_cache_release_keeper(&batch->keeper);
    pthread_mutex_destroy(&batch->lock);
    free(batch);
}

static void retire(struct query_batch *batch) {
    list_remove(&batch->keeper.node);
    deferred_cancel(&batch->start);
    submit_each(batch, &batch->waiting);
    batch->job = (struct job){.run = close_files, .done = closed};
    job_submit(batch->work_queue, batch->loop, &batch->job);
}

static void expire(struct timer *timer) {
    struct query_batch *batch = container_of(timer, struct query_batch, keeper.expiry);
    batch->has_expired = true;
    if (!batch->is_running)
        retire(batch);
}

static void batch_done(struct job *job) {
    struct query_batch *batch = container_of(job, struct query_batch, job);
    timer_cancel(batch->loop, &batch->overdue);
    if (batch->is_split)
        batch->paused_until_ns = loop_now_ns(batch->loop) + PAUSE_NS;
    batch->is_running = batch->is_split = false;
    if (batch->has_expired)
        retire(batch);
    else if (!list_is_empty(&batch->waiting))
        loop_defer(batch->loop, &batch->start);
    list_append(&batch->answered, &batch->current->node);
    finish_each(&batch->answered);
}

/* A query that is alone holds up no other, and so needs no timer until another arrives. */
static void start_batch(struct deferred *deferred) {
    struct query_batch *batch = container_of(deferred, struct query_batch, start);
    batch->current = pop_query(&batch->waiting);
    if (!list_is_empty(&batch->waiting))
        timer_start(batch->loop, &batch->overdue, BATCH_NS_MAX);
    for (size_t count = 1; count < QUERY_BATCH_MAX && !list_is_empty(&batch->waiting); count++)
        list_append(&batch->unopened, list_pop(&batch->waiting));
    batch->is_running = true;
    job_submit(batch->work_queue, batch->loop, &batch->job);
}

/* NULL without memory. */
static struct query_batch *batch_of(struct export_tree *tree, struct shard *shard) {
    struct file_keeper *keeper = file_cache_find_keeper(tree->layer, shard, tree);
    if (keeper)
        return container_of(keeper, struct query_batch, keeper);
    struct query_batch *batch = malloc(sizeof *batch);
    if (!batch)
        return NULL;
    *batch = (struct query_batch){.keeper = {.tree = tree, .expiry.expired = expire},
                                  .loop = shard->loop,
                                  .work_queue = &tree->query_queue,
                                  .start.run = start_batch,
                                  .overdue.expired = split,
                                  .job = {.run = run_batch, .done = batch_done},
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&batch->waiting);
    list_init(&batch->unopened);
    list_init(&batch->opened);
    list_init(&batch->answered);
    kept_files_init(&batch->files, tree->layer);
    if (file_cache_add_keeper(tree->layer, shard, &batch->keeper))
        return batch;
    free(batch);
    return NULL;
}

void file_submit_query(struct file_query *query, struct file *file) {
    struct shard *shard = file->caller.origin->shard;
    struct export_tree *tree = file->entry->tree;
    struct query_batch *batch = batch_of(tree, shard);
    if (!batch || batch->is_split || loop_now_ns(shard->loop) < batch->paused_until_ns) {
        job_submit(&tree->query_queue, shard->loop, &query->job);
        return;
    }
    query->file = file;
    list_append(&batch->waiting, &query->node);
    if (!batch->is_running)
        loop_defer(shard->loop, &batch->start);
    else if (!batch->overdue.running)
        timer_start(shard->loop, &batch->overdue, BATCH_NS_MAX);
}
