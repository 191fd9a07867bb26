/* Writes and commits. Workers write as the caller, so that quotas hold and set-user-id bits clear.
 *
 * Linux reports a failed write-back once to each descriptor that was open at the time, and then
 * calls the pages clean. So all shards share one descriptor for a file, which stays open until it
 * has been synced, and a failure renews the verifier before any other sync of it can return. A
 * write takes the verifier before it starts, and a commit after its sync.
 */
#include "nfs/files/cache.h"

enum { BATCH_WRITES_MAX = 64 };
#define BATCH_BYTES_MAX MIB

static struct file_transfer *transfer_at(struct list_node *node) {
    return container_of(node, struct file_transfer, node);
}

static int write_data(struct file_transfer *transfer, int fd) {
    while (transfer->transferred_bytes < transfer->length_bytes) {
        uint32_t done_bytes = transfer->transferred_bytes;
        ssize_t result =
            pwrite(fd, transfer->buffer + done_bytes, transfer->length_bytes - done_bytes,
                   (off_t)(transfer->offset_bytes + done_bytes));
        if (result <= 0)
            return done_bytes ? 0 : result ? file_errno() : EIO;
        transfer->transferred_bytes += (uint32_t)result;
    }
    return 0;
}

/* Writes in a row from one user on one connection count as one change of the file. They share the
 * check of rights and the attributes, which cost as much as a small write does. */
static bool joins(const struct file_transfer *first, const struct file_transfer *next) {
    return next->action == FILE_WRITE && next->file->caller.origin == first->file->caller.origin &&
           file_users_equal(&next->file->user, &first->file->user);
}

static void write_run(struct open_file *file, struct list_node *first, struct list_node *end) {
    struct file_writer *writer = file->writer;
    const struct file *caller_file = transfer_at(first)->file;
    uint64_t verifier = file_layer_verifier(file->layer);
    uint64_t sync_failures = atomic_load(&writer->sync_failures);
    struct file_attributes before = {.fsid = writer->fsid, .fileid = writer->fileid};
    uint64_t activity_at_start = change_begin(file->layer, writer->fd, &before);
    int code = before.link_count ? act_as_caller(caller_file) : ESTALE;
    if (!code) {
        code = caller_may_transfer(caller_file, writer->fd, &before, true);
        for (struct list_node *node = first; !code && node != end; node = node->next)
            transfer_at(node)->code = write_data(transfer_at(node), writer->fd);
        act_as_server(caller_file);
        atomic_store(&writer->is_dirty, true);
    }
    struct file_attributes after = before;
    if (!change_end(file->layer, writer->fd, &after, activity_at_start))
        before.mode = 0;
    for (struct list_node *node = first; node != end; node = node->next) {
        struct file_transfer *transfer = transfer_at(node);
        transfer->code = code ? code : transfer->code;
        transfer->verifier = verifier;
        transfer->sync_failures = sync_failures;
        transfer->before = before;
        transfer->after = after;
    }
}

/* A commit passes through only to have its file opened. */
static void run_writes(struct job *job) {
    struct open_file *file = container_of(job, struct open_file, writes.job);
    struct list_node *ends = &file->writes.running.ends;
    for (struct list_node *node = ends->next, *end; node != ends; node = end) {
        struct file_transfer *transfer = transfer_at(node);
        end = node->next;
        if (monotonic_ns() >= file->write_trusted_until_ns)
            transfer->code = open_writer(file, transfer->file);
        if (transfer->code || transfer->action == FILE_COMMIT)
            continue;
        while (end != ends && joins(transfer, transfer_at(end)))
            end = end->next;
        write_run(file, node, end);
    }
}

static void run_syncs(struct job *job) {
    struct open_file *file = container_of(job, struct open_file, syncs.job);
    struct file_writer *writer = file->writer;
    bool only_data = true;
    list_each (node, &file->syncs.running) {
        const struct file_transfer *transfer = transfer_at(node);
        only_data &= transfer->action == FILE_WRITE && transfer->stability == FILE_DATA_SYNC;
    }
    int code = sync_writer(file->layer, writer, only_data);
    list_each (node, &file->syncs.running) {
        struct file_transfer *transfer = transfer_at(node);
        transfer->code = code;
        if (code)
            continue;
        if (transfer->action == FILE_COMMIT) {
            transfer->verifier = file_layer_verifier(file->layer);
            transfer->after.fsid = writer->fsid;
            transfer->code = attributes_refresh(file->layer, writer->fd, &transfer->after);
        } else if (transfer->sync_failures != atomic_load(&writer->sync_failures)) {
            transfer->code = EIO; /* another sync was told of a failure that may be this write's */
        }
    }
}

static void start_syncs(struct open_file *file);

static void syncs_done(struct job *job) {
    struct open_file *file = container_of(job, struct open_file, syncs.job);
    struct list finished;
    list_init(&finished);
    list_splice(&finished, &file->syncs.running);
    start_syncs(file);
    for (struct list_node *node; (node = list_pop(&finished));)
        file_transfer_finish(transfer_at(node), transfer_at(node)->code);
}

static void start_syncs(struct open_file *file) {
    struct transfer_batch *batch = &file->syncs;
    if (!list_is_empty(&batch->running) || list_is_empty(&batch->waiting))
        return;
    list_splice(&batch->running, &batch->waiting);
    batch->job = (struct job){.run = run_syncs, .done = syncs_done};
    job_submit(file->work_queue, file->shard->loop, &batch->job);
}

static void start_writes(struct deferred *deferred);

static void writes_done(struct job *job) {
    struct open_file *file = container_of(job, struct open_file, writes.job);
    struct list finished;
    list_init(&finished);
    for (struct list_node *node; (node = list_pop(&file->writes.running));) {
        const struct file_transfer *transfer = transfer_at(node);
        bool needs_sync = transfer->action == FILE_COMMIT || transfer->stability != FILE_UNSTABLE;
        list_append(needs_sync && !transfer->code ? &file->syncs.waiting : &finished, node);
    }
    start_syncs(file);
    start_writes(&file->start_writes);
    for (struct list_node *node; (node = list_pop(&finished));)
        file_transfer_finish(transfer_at(node), transfer_at(node)->code);
}

static void start_writes(struct deferred *deferred) {
    struct open_file *file = container_of(deferred, struct open_file, start_writes);
    struct transfer_batch *batch = &file->writes;
    if (!list_is_empty(&batch->running) || list_is_empty(&batch->waiting))
        return;
    size_t total_bytes = 0;
    for (unsigned count = 0; count < BATCH_WRITES_MAX && total_bytes < BATCH_BYTES_MAX; count++) {
        struct list_node *node = list_pop(&batch->waiting);
        if (!node)
            break;
        total_bytes += transfer_at(node)->length_bytes;
        list_append(&batch->running, node);
    }
    batch->job = (struct job){.run = run_writes, .done = writes_done};
    job_submit(file->work_queue, file->shard->loop, &batch->job);
}

void file_start_write_or_commit(struct file_transfer *transfer) {
    struct open_file *file = transfer->open_file;
    list_append(&file->writes.waiting, &transfer->node);
    file->start_writes.run = start_writes;
    loop_defer(file->shard->loop, &file->start_writes);
}
