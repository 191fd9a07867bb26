#include "block/io/copy.h"

#include "base/bytes.h"
#include "block/task/access.h"
#include "block/task/buffers.h"
#include "block/task/gate.h"
#include "block/task/late_writes.h"
#include "block/task/throttle.h"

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

/* Sets what the task's next access is checked against. */
static void turn_to(struct block_task *task, const struct extent_end *end, bool writes) {
    task->stopped_by = end_stops(writes);
    task->medium_serial = end->medium_serial;
}

static void end_io(struct block_task *task, const struct extent_end *end, enum store_action action,
                   task_step *next) {
    turn_to(task, end, action_writes(action));
    task_io(task, end->path, action, chunk_at(task->work, end), task->buffer, next);
}

static task_step start_chunk;

static void finish_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    copy->is_source_flushed = false;
    copy->admitted_ends = 0;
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

/* ---- Reading and writing ---- */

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
    else if (extent->to.path->medium.is_sparse && is_all_zero(task->buffer, copy->chunk_bytes))
        end_io(task, &extent->to, STORE_DISCARD, finish_chunk);
    else
        end_io(task, &extent->to, STORE_WRITE, finish_chunk);
}

static void read_chunk(struct block_task *task, uint64_t limit_bytes) {
    struct copy *copy = task->work;
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    copy->chunk_bytes = (uint32_t)min64(limit_bytes, CHUNK_BYTES);
    late_write_expect(task, extent->to.path->disk, chunk_at(copy, &extent->to));
    end_io(task, &extent->from, STORE_READ, write_chunk);
}

/* ---- Sharing blocks ---- */

/* The unit in which an extent's blocks can be shared, or 0 if they cannot be. */
static uint32_t sharing_unit_bytes(const struct copy_extent *extent) {
    const struct extent_end *from = &extent->from, *to = &extent->to;
    struct store_sharing source = from->path->medium.sharing, own = to->path->medium.sharing;
    if (!to->path->medium.is_sparse || !own.unit_bytes || source.unit_bytes != own.unit_bytes ||
        source.file_system_id != own.file_system_id)
        return 0;
    bool overlaps = from->path->disk == to->path->disk &&
                    ranges_overlap((struct byte_range){from->offset_bytes, extent->length_bytes},
                                   (struct byte_range){to->offset_bytes, extent->length_bytes});
    bool is_aligned = from->offset_bytes % own.unit_bytes == to->offset_bytes % own.unit_bytes;
    return is_aligned && !overlaps ? own.unit_bytes : 0;
}

static void finish_sharing(struct block_task *task) {
    struct copy *copy = task->work;
    copy->store_has_refused = !task_io_request(task)->was_shared;
    task_then(task, copy->store_has_refused ? start_chunk : finish_chunk);
}

static bool pin_token(struct block_task *task, const struct extent_end *from) {
    struct copy *copy = task->work;
    if (!copy->has_token)
        return true;
    copy->pin.range = chunk_at(copy, from);
    enum block_result refusal =
        token_pin(from->path->disk, &copy->token, session_now_ns(task->session), &copy->pin);
    if (refusal)
        return task_end(task, refusal);
    task->pin = &copy->pin;
    return true;
}

/* Shared blocks count as read at one disk and as written at the other. */
static bool is_within_limits(struct block_task *task, const struct copy_extent *extent) {
    struct copy *copy = task->work;
    for (; copy->admitted_ends < 2; copy->admitted_ends++) {
        const struct extent_end *end = copy->admitted_ends ? &extent->to : &extent->from;
        if ((end->path->is_limited || task->ticket.path) &&
            !throttle_admit(task, end->path, copy->admitted_ends ? STORE_SHARE : STORE_READ,
                            chunk_at(copy, end)))
            return false;
    }
    return true;
}

/* If the task must wait for either end, it starts the chunk afresh when it is woken. */
static void share_chunk(struct block_task *task, uint64_t limit_bytes) {
    struct copy *copy = task->work;
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    const struct extent_end *from = &extent->from, *to = &extent->to;
    copy->chunk_bytes = (uint32_t)min64(limit_bytes, SLICE_BYTES);
    late_write_expect(task, to->path->disk, chunk_at(copy, to));
    if (!is_within_limits(task, extent))
        return;
    if (!copy->is_source_flushed) {
        copy->is_source_flushed = true;
        end_io(task, from, STORE_FLUSH, start_chunk);
        return;
    }
    turn_to(task, from, false);
    if (!access_admit_source(task, from->path, chunk_at(copy, from)))
        return;
    turn_to(task, to, true);
    struct access *access = pin_token(task, from)
                                ? access_admit(task, to->path, STORE_SHARE, chunk_at(copy, to))
                                : NULL;
    if (access) {
        task_share(task, access, finish_sharing);
        return;
    }
    access_end_source(task);
    /* A task has one place among the range locks, and would give it up to admit the source again.
     * A write keeps its place, so a stream of locks cannot starve it. */
    if (task->claim.state != CLAIM_NONE) {
        range_unlock(task);
        read_chunk(task, limit_bytes);
    }
}

/* ---- The copy as a whole ---- */

static void copy_chunk(struct block_task *task, uint64_t left_bytes) {
    const struct copy *copy = task->work;
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    uint32_t unit_bytes = copy->store_has_refused ? 0 : sharing_unit_bytes(extent);
    uint64_t offset_bytes = extent->to.offset_bytes + copy->extent_done_bytes;
    uint64_t head_bytes = unit_bytes ? round_up(offset_bytes, unit_bytes) - offset_bytes : 0;
    if (!unit_bytes || left_bytes < head_bytes + unit_bytes)
        read_chunk(task, left_bytes);
    else if (head_bytes)
        read_chunk(task, head_bytes);
    else
        share_chunk(task, left_bytes - left_bytes % unit_bytes);
}

static void start_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    if (copy->extent_index == copy->extent_count) {
        task_then(task, copy->finished);
        return;
    }
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    uint64_t left_bytes = extent->length_bytes - copy->extent_done_bytes;
    copy->chunk_bytes = (uint32_t)min64(left_bytes, SLICE_BYTES);
    if (!left_bytes)
        finish_chunk(task);
    else if (extent->from.path)
        copy_chunk(task, left_bytes);
    else
        end_io(task, &extent->to, STORE_ZERO, finish_chunk);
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
        task_then(task, start_chunk);
}
