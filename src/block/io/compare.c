/* These operations work in chunks. The first half of the task's buffer holds a chunk from the host,
 * and the second half one from the disk. */
#include "block/io/compare.h"

#include "block/io/parameters.h"
#include "block/task/access.h"
#include "block/task/buffers.h"
#include "block/task/late_writes.h"
#include "block/task/task_barrier.h"

#include <string.h>

/* A task's `work`. */
struct chunks {
    uint64_t done_bytes, length_bytes;
    uint32_t chunk_bytes; /* of the present one */
    uint8_t *disk_bytes;
    bool receives;        /* the host sends each chunk */
    task_step *do_chunk;  /* does one chunk, and goes on to finish_chunk */
    task_step *when_read; /* for a chunk that is locked and read, and then written */
    unsigned stopped_by;  /* the task's, when that chunk was locked */
};

/* ---- Going through the chunks ---- */

static void start_chunk(struct block_task *task) {
    struct chunks *chunks = task->work;
    chunks->chunk_bytes = (uint32_t)min64(chunks->length_bytes - chunks->done_bytes, CHUNK_BYTES);
    if (!chunks->chunk_bytes)
        task_finish(task);
    else if (chunks->receives)
        task_receive(task, chunks->chunk_bytes, chunks->do_chunk);
    else
        task_then(task, chunks->do_chunk);
}

static void finish_chunk(struct block_task *task) {
    struct chunks *chunks = task->work;
    chunks->done_bytes += chunks->chunk_bytes;
    start_chunk(task);
}

/* NULL, with the task ended, without memory. */
static struct chunks *plan_chunks(struct block_task *task, uint64_t length_bytes,
                                  task_step *do_chunk) {
    size_t half_bytes = round_up(max64(min64(length_bytes, CHUNK_BYTES), 1), PAGE_BYTES);
    struct chunks *chunks = task_work(task, sizeof *chunks);
    if (!chunks || !task_buffer(task, 2 * half_bytes))
        return NULL;
    *chunks = (struct chunks){.length_bytes = length_bytes,
                              .disk_bytes = task->buffer + half_bytes,
                              .do_chunk = do_chunk};
    return chunks;
}

static void receive_chunks(struct block_task *task, task_step *do_chunk) {
    struct chunks *chunks = plan_chunks(task, task->total_bytes, do_chunk);
    if (!chunks)
        return;
    chunks->receives = true;
    start_chunk(task);
}

static bool writes_to(const struct block_task *task, UNUSED const struct block_disk *disk,
                      struct byte_range range) {
    const struct chunks *chunks = task->work;
    return ranges_overlap((struct byte_range){task->start_bytes, chunks->length_bytes}, range);
}

static void write_received_chunks(struct block_task *task, task_step *do_chunk) {
    receive_chunks(task, do_chunk);
    if (task_is_ending(task))
        return;
    task->writes_to = writes_to;
    late_writes_watch(task->session); /* it may stall in a read, before its first write */
}

static struct byte_range chunk_range(const struct block_task *task) {
    const struct chunks *chunks = task->work;
    return (struct byte_range){task->start_bytes + chunks->done_bytes, chunks->chunk_bytes};
}

static void read_chunk(struct block_task *task, task_step *next) {
    const struct chunks *chunks = task->work;
    task_io(task, task->path, STORE_READ, chunk_range(task), chunks->disk_bytes, next);
}

static void write_chunk(struct block_task *task, task_step *next) {
    task_io(task, task->path, STORE_WRITE, chunk_range(task), task->buffer, next);
}

/* Ends the task unless the host's bytes equal these. `offset_bytes` is where the host's bytes start
 * in its transfer. */
static bool expect_equal(struct block_task *task, const uint8_t *disk_bytes, uint32_t length_bytes,
                         uint32_t offset_bytes) {
    if (memcmp(task->buffer, disk_bytes, length_bytes) == 0)
        return true;
    uint32_t first = 0;
    while (task->buffer[first] == disk_bytes[first])
        first++;
    return task_end_with_detail(task, BLOCK_MISCOMPARE, offset_bytes + first);
}

/* ---- Checking and comparing ---- */

static void check_chunk(struct block_task *task) {
    read_chunk(task, finish_chunk);
}

void task_check_medium(struct block_task *task, uint64_t length_bytes) {
    if (plan_chunks(task, length_bytes, check_chunk))
        start_chunk(task);
}

static void compare_each_block(struct block_task *task) {
    const struct chunks *chunks = task->work;
    uint32_t block_bytes = path_block_bytes(task->path);
    for (uint32_t offset = 0; offset < chunks->chunk_bytes; offset += block_bytes)
        if (!expect_equal(task, chunks->disk_bytes + offset, block_bytes, 0))
            return;
    finish_chunk(task);
}

static void read_and_compare_each_block(struct block_task *task) {
    read_chunk(task, compare_each_block);
}

void task_compare_with_block(struct block_task *task, uint64_t length_bytes) {
    if (plan_chunks(task, length_bytes, read_and_compare_each_block))
        task_receive(task, length_bytes ? path_block_bytes(task->path) : 0, start_chunk);
}

static void compare_chunk(struct block_task *task) {
    const struct chunks *chunks = task->work;
    if (expect_equal(task, chunks->disk_bytes, chunks->chunk_bytes, (uint32_t)chunks->done_bytes))
        finish_chunk(task);
}

static void read_and_compare(struct block_task *task) {
    read_chunk(task, compare_chunk);
}

void task_compare(struct block_task *task) {
    receive_chunks(task, read_and_compare);
}

static void write_and_check(struct block_task *task) {
    write_chunk(task, check_chunk);
}

static void write_and_compare(struct block_task *task) {
    write_chunk(task, read_and_compare);
}

void task_write_and_read_back(struct block_task *task, bool compares) {
    task->is_durable = true;
    write_received_chunks(task, compares ? write_and_compare : write_and_check);
}

/* ---- Reading and writing a chunk atomically ---- */

static void await_lock(struct block_task *task) {
    struct chunks *chunks = task->work;
    if (!range_lock(task, chunk_range(task)))
        return;
    chunks->stopped_by = task->stopped_by;
    read_chunk(task, chunks->when_read);
}

static void tracking_started(struct block_task *task) {
    atomic_store(&task->path->disk->range_locks.are_ready, true);
    task_leave_barrier(task, await_lock);
}

static void lock_and_read_chunk(struct block_task *task, task_step *when_read) {
    struct range_locks *locks = &task->path->disk->range_locks;
    struct chunks *chunks = task->work;
    chunks->when_read = when_read;
    if (atomic_load(&locks->are_ready)) {
        task_then(task, await_lock);
        return;
    }
    atomic_store(&locks->are_wanted, true);
    task_enter_barrier(task, HOLD_NOTHING, tracking_started);
}

/* A barrier does not wait for a lock, so the host may have been fenced since the read. The read
 * changed nothing, and the write is checked as if it were the task's first access. */
static void write_locked_chunk(struct block_task *task, task_step *next) {
    const struct chunks *chunks = task->work;
    task->stopped_by = chunks->stopped_by;
    write_chunk(task, next);
}

static void unlock_chunk(struct block_task *task) {
    range_unlock(task);
    finish_chunk(task);
}

static void write_combined(struct block_task *task) {
    const struct chunks *chunks = task->work;
    for (uint32_t i = 0; i < chunks->chunk_bytes; i++)
        task->buffer[i] |= chunks->disk_bytes[i];
    write_locked_chunk(task, unlock_chunk);
}

static void combine_chunk(struct block_task *task) {
    lock_and_read_chunk(task, write_combined);
}

void task_or_write(struct block_task *task) {
    write_received_chunks(task, combine_chunk);
}

/* A compare and write is one chunk, and the host sends two: what it expects, and what to write. */

static void write_if_equal(struct block_task *task) {
    const struct chunks *chunks = task->work;
    if (!expect_equal(task, chunks->disk_bytes, chunks->chunk_bytes, 0))
        return;
    memcpy(task->buffer, task->buffer + chunks->chunk_bytes, chunks->chunk_bytes);
    task->store_state = STORE_STATE_COMMITTING;
    write_locked_chunk(task, task_finish);
}

static void compare_atomically(struct block_task *task) {
    if (task->path->disk->is_shared) /* a lock here would not keep other gateways out */
        task_io(task, task->path, STORE_COMPARE_AND_WRITE, chunk_range(task), task->buffer,
                task_finish);
    else
        lock_and_read_chunk(task, write_if_equal);
}

void task_compare_and_write(struct block_task *task, uint32_t length_bytes) {
    struct chunks *chunks = plan_chunks(task, 2 * (uint64_t)length_bytes, NULL);
    if (!chunks)
        return;
    chunks->chunk_bytes = length_bytes;
    task_receive(task, 2 * length_bytes, compare_atomically);
}
