/* This runs on a worker. It reads through the store's queue like a host, so it serves every kind of
 * store, and is told of the same faults. */
#include "server/disks/copier.h"

#include "block/snapshot.h"
#include "server/disks/disks.h"
#include "store/file.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

/* A host's write may wait for one step, as well as for its own blocks. */
#define READING_STEP_BYTES STORE_REQUEST_BYTES_MAX
#define SHARING_STEP_BYTES (32 * MIB)

struct copier {
    struct disk_copy *copy;
    struct error *error;
    struct block_snapshot *snapshot;
    uint8_t *buffer;
    bool shares;
    struct byte_range mapped; /* the latest extent that was found to hold data */

    /* One call at a time is on the shard. */
    struct message message;
    struct store_request request;
    int code;
    sem_t answered;
};

/* ---- On the shard ---- */

static void answer(void *context, int code) {
    struct copier *copier = context;
    copier->code = code;
    sem_post(&copier->answered);
}

static void answer_request(struct store_request *request, int code) {
    answer(container_of(request, struct copier, request), code);
}

static void submit_request(struct message *message) {
    struct copier *copier = container_of(message, struct copier, message);
    struct store *store = copier->copy->store;
    struct store_queue *queue = store->operations->queue(store, copier->copy->shard);
    queue->submit(queue, &copier->request);
}

static void begin_snapshot(struct message *message) {
    struct copier *copier = container_of(message, struct copier, message);
    const struct disk_copy *copy = copier->copy;
    copier->snapshot =
        block_snapshot_begin(copy->disk, copy->shard, copy->size_bytes, answer, copier);
    if (!copier->snapshot)
        answer(copier, ENOMEM);
}

static void end_snapshot(struct message *message) {
    struct copier *copier = container_of(message, struct copier, message);
    block_snapshot_end(copier->snapshot, answer, copier);
}

/* ---- On the worker ---- */

static bool call_shard(struct copier *copier, void (*run)(struct message *)) {
    copier->message.deliver = run;
    loop_post(copier->copy->shard->loop, &copier->message);
    while (sem_wait(&copier->answered) != 0) {
    }
    return copier->code == 0 ||
           fail(copier->error, copier->code, "cannot read the disk '%s': %s",
                block_disk_name(copier->copy->disk), flush_failure_text(copier->code));
}

static bool ask_store(struct copier *copier, enum store_action action, struct byte_range range) {
    copier->request = (struct store_request){.action = action,
                                             .offset_bytes = range.offset_bytes,
                                             .length_bytes = range.length_bytes,
                                             .buffer = copier->buffer,
                                             .done = answer_request};
    return call_shard(copier, submit_request);
}

static bool flush(struct copier *copier) {
    return ask_store(copier, STORE_FLUSH, (struct byte_range){0});
}

static bool read_and_write(struct copier *copier, struct byte_range range) {
    const struct disk_copy *copy = copier->copy;
    const uint8_t *memory = copy->store->memory;
    for (uint64_t end_bytes = range_end_bytes(range); range.offset_bytes < end_bytes;
         range.offset_bytes += range.length_bytes) {
        range.length_bytes = min64(end_bytes - range.offset_bytes, READING_STEP_BYTES);
        if ((!memory && !ask_store(copier, STORE_READ, range)) ||
            !clone_file_write(copy->file, memory ? memory + range.offset_bytes : copier->buffer,
                              range.offset_bytes, range.length_bytes, copier->error))
            return false;
    }
    return true;
}

/* If the range starts a hole that covers all of it, the range becomes that hole. What hosts have
 * written since the snapshot can only be in parts that are copied already. */
static bool find_hole(struct copier *copier, struct byte_range *range, bool *is_hole) {
    const struct disk_copy *copy = copier->copy;
    *is_hole = false;
    if (!copy->store->is_thin || ranges_overlap(copier->mapped, *range))
        return true;
    struct byte_range rest = {range->offset_bytes, copy->size_bytes - range->offset_bytes};
    if (!ask_store(copier, STORE_MAP_EXTENT, rest))
        return false;
    rest.length_bytes = copier->request.extent_bytes;
    if (copier->request.extent_is_mapped)
        copier->mapped = rest;
    *is_hole = !copier->request.extent_is_mapped && rest.length_bytes >= range->length_bytes;
    if (*is_hole)
        *range = rest;
    return true;
}

/* Once the file system has refused to share, the range is left for the shorter steps of reading. */
static bool copy_range(struct copier *copier, struct byte_range range, bool is_wanted) {
    struct disk_copy *copy = copier->copy;
    bool is_hole = false;
    if (!is_wanted && !find_hole(copier, &range, &is_hole))
        return false;
    uint64_t shared_bytes = 0;
    if (!is_hole && copier->shares)
        shared_bytes = range.length_bytes - range.length_bytes % copy->store->sharing.unit_bytes;
    if (shared_bytes &&
        file_store_share_with(copy->store, copy->file->fd, range.offset_bytes, shared_bytes) != 0) {
        copier->shares = false;
        return true;
    }
    copy->shared_bytes += shared_bytes;
    if (!is_hole && !read_and_write(copier, (struct byte_range){range.offset_bytes + shared_bytes,
                                                                range.length_bytes - shared_bytes}))
        return false;
    block_snapshot_release(copier->snapshot, range);
    return true;
}

static bool copy_snapshot(struct copier *copier) {
    for (;;) {
        bool is_wanted;
        struct byte_range range = block_snapshot_next(
            copier->snapshot, copier->shares ? SHARING_STEP_BYTES : READING_STEP_BYTES, &is_wanted);
        if (copier->copy->must_stop)
            return fail(copier->error, ECANCELED, "it was stopped");
        if (block_snapshot_is_abandoned(copier->snapshot))
            return fail(copier->error, ETIMEDOUT,
                        "the copy stalled for %u s while hosts waited to write, and was given up; "
                        "check the devices of the disk and of %.200s",
                        (unsigned)(SNAPSHOT_PATIENCE_NS / SECOND_NS), copier->copy->file->path);
        if (!range.length_bytes)
            return true;
        if (!copy_range(copier, range, is_wanted))
            return false;
    }
}

/* Sharing writes the cache back first, so a flush beforehand keeps the steps short. Only the flush
 * afterwards is sure to learn that a write-back has failed, and left stale blocks to be copied. */
static bool copy_disk(struct copier *copier) {
    if ((copier->shares && !flush(copier)) || !call_shard(copier, begin_snapshot))
        return false;
    bool is_copied = copy_snapshot(copier);
    call_shard(copier, end_snapshot);
    return is_copied && flush(copier);
}

bool disk_copy_run(struct disk_copy *copy, struct error *error) {
    struct copier copier = {.copy = copy,
                            .error = error,
                            .buffer = aligned_alloc(PAGE_BYTES, READING_STEP_BYTES),
                            .shares = copy->store->sharing.unit_bytes != 0};
    if (!copier.buffer)
        return fail(error, ENOMEM, "there is not enough memory");
    sem_init(&copier.answered, 0, 0);
    bool is_copied = copy_disk(&copier);
    sem_destroy(&copier.answered);
    free(copier.buffer);
    return is_copied;
}
