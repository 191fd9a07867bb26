#include "block/io/copy.h"

#include "block/task/access.h"
#include "block/task/buffers.h"
#include "block/task/gate.h"
#include "block/task/late_writes.h"

struct copy *copy_create(struct block_task *task) {
    task->uses_other_paths = true;
    return task_work(task, sizeof(struct copy));
}

/* An event is left for a command that the host sends to that disk itself. */
static unsigned end_stops(bool writes) {
    return (writes ? STOPS_WRITE : STOPS_READ) & ~(unsigned)STOP_EVENT;
}

bool copy_open_end(struct block_task *task, struct path *path, bool writes,
                   struct extent_end *end) {
    if (!path)
        return task_end(task, BLOCK_BUSY);
    path_update(path);
    *end = (struct extent_end){.path = path, .medium_serial = path->medium.serial};
    unsigned conditions = path->conditions & end_stops(writes);
    return !conditions || task_refuse(task, path, conditions);
}

/* An extent whose destination starts inside its own source is copied from its end. Otherwise each
 * chunk would overwrite source blocks that have yet to be read. */
static bool goes_backwards(const struct copy_extent *extent) {
    return extent->from.path && extent->from.path->disk == extent->to.path->disk &&
           extent->to.offset_bytes - extent->from.offset_bytes < extent->length_bytes;
}

static struct byte_range chunk_at(const struct copy *copy, const struct extent_end *end) {
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    uint64_t offset_bytes = copy->extent_done_bytes;
    if (goes_backwards(extent))
        offset_bytes = extent->length_bytes - copy->extent_done_bytes - copy->chunk_bytes;
    return (struct byte_range){end->offset_bytes + offset_bytes, copy->chunk_bytes};
}

static void end_io(struct block_task *task, const struct extent_end *end, enum store_action action,
                   task_step *next) {
    task->stopped_by = end_stops(action_writes(action));
    task->medium_serial = end->medium_serial;
    task_io(task, end->path, action, chunk_at(task->work, end), task->buffer, next);
}

static task_step start_chunk;

static void finish_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    copy->extent_done_bytes += copy->chunk_bytes;
    if (copy->extent_done_bytes == copy->extents[copy->extent_index].length_bytes) {
        copy->extent_index++;
        copy->extent_done_bytes = 0;
    }
    bool must_stop = false;
    if (copy->progress) {
        server_lock(task->session->server);
        copy->progress->copied_bytes += copy->chunk_bytes;
        copy->progress->copied_extents = copy->extent_index;
        must_stop = copy->progress->was_stopped = copy->progress->must_stop;
        server_unlock(task->session->server);
    }
    if (must_stop)
        task_end(task, BLOCK_COPY_STOPPED);
    else
        task_then(task, start_chunk);
}

/* A write revokes a token before it changes anything. So if the token is still valid after the
 * read, the chunk is what the token stands for. */
static void write_chunk(struct block_task *task) {
    const struct copy *copy = task->work;
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    enum block_result refusal = BLOCK_OK;
    if (copy->has_token)
        refusal =
            token_use(extent->from.path->disk, &copy->token, session_now_ns(task->session), NULL);
    if (refusal)
        task_end(task, refusal);
    else
        end_io(task, &extent->to, STORE_WRITE, finish_chunk);
}

static void start_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    if (copy->extent_index == copy->extent_count) {
        task_then(task, copy->finished);
        return;
    }
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    copy->chunk_bytes = (uint32_t)min64(extent->length_bytes - copy->extent_done_bytes,
                                        extent->from.path ? CHUNK_BYTES : SLICE_BYTES);
    if (!copy->chunk_bytes) {
        finish_chunk(task);
    } else if (extent->from.path) {
        late_write_expect(task, extent->to.path->disk, chunk_at(copy, &extent->to));
        end_io(task, &extent->from, STORE_READ, write_chunk);
    } else {
        end_io(task, &extent->to, STORE_ZERO, finish_chunk);
    }
}

static bool writes_to(const struct block_task *task, const struct block_disk *disk,
                      struct byte_range range) {
    const struct copy *copy = task->work;
    for (size_t i = 0; i < copy->extent_count; i++) {
        const struct copy_extent *extent = &copy->extents[i];
        if (extent->to.path->disk == disk &&
            ranges_overlap((struct byte_range){extent->to.offset_bytes, extent->length_bytes},
                           range))
            return true;
    }
    return false;
}

void copy_run(struct block_task *task, task_step *finished) {
    task->writes_to = writes_to;
    ((struct copy *)task->work)->finished = finished;
    if (task_buffer(task, CHUNK_BYTES))
        start_chunk(task);
}
