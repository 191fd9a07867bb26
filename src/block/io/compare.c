/* Commands that read blocks for the device server's own use: to check, compare or combine them.
 *
 * They work in chunks. The task's buffer holds a chunk from the host, and then one from the disk.
 */
#include "block/task/barrier.h"
#include "scsi/target/dispatch.h"

#define PREFETCH_BYTES_MAX (4 * MIB)

enum byte_check { CHECK_MEDIUM, CHECK_EACH_BLOCK, CHECK_RESERVED, CHECK_ONE_BLOCK };

struct walk {
    uint64_t done_bytes, length_bytes;
    uint32_t chunk_bytes;
    uint8_t *disk_bytes;
    bool receives;
    task_step *visit; /* does one chunk, and goes on to finish_chunk */
};

static enum byte_check byte_check_of(const struct block_task *task) {
    return task->command->cdb[1] >> 1 & 3;
}

static void start_chunk(struct block_task *task) {
    struct walk *walk = task->work;
    walk->chunk_bytes = (uint32_t)min64(walk->length_bytes - walk->done_bytes, CHUNK_BYTES);
    if (!walk->chunk_bytes)
        task_finish(task);
    else if (walk->receives)
        task_receive(task, walk->chunk_bytes, walk->visit);
    else
        task_then(task, walk->visit);
}

static void finish_chunk(struct block_task *task) {
    struct walk *walk = task->work;
    walk->done_bytes += walk->chunk_bytes;
    start_chunk(task);
}

/* NULL, with the task ended, without memory. */
static struct walk *plan_walk(struct block_task *task, uint64_t length_bytes, task_step *visit) {
    size_t half_bytes = round_up(max64(min64(length_bytes, CHUNK_BYTES), 1), PAGE_BYTES);
    struct walk *walk = task_work(task, sizeof *walk);
    if (!walk || !task_buffer(task, 2 * half_bytes))
        return NULL;
    *walk = (struct walk){
        .length_bytes = length_bytes, .disk_bytes = task->buffer + half_bytes, .visit = visit};
    return walk;
}

static void walk_medium(struct block_task *task, uint64_t length_bytes, task_step *visit) {
    if (plan_walk(task, length_bytes, visit))
        start_chunk(task);
}

static void walk_transfer(struct block_task *task, task_step *visit) {
    struct walk *walk =
        task_block_transfer(task, SCSI_DATA_OUT) ? plan_walk(task, task->total_bytes, visit) : NULL;
    if (!walk)
        return;
    walk->receives = true;
    start_chunk(task);
}

static void chunk_io(struct block_task *task, enum store_action action, task_step *next) {
    const struct walk *walk = task->work;
    task_io(task, task->path, action, task->start_bytes + walk->done_bytes, walk->chunk_bytes,
            action == STORE_READ ? walk->disk_bytes : task->buffer, next);
}

/* `offset_bytes` is where the host's bytes start in its transfer. */
static bool expect_equal(struct block_task *task, const uint8_t *disk_bytes, uint32_t length_bytes,
                         uint32_t offset_bytes) {
    if (memcmp(task->buffer, disk_bytes, length_bytes) == 0)
        return true;
    uint32_t first = 0;
    while (task->buffer[first] == disk_bytes[first])
        first++;
    return task_miscompare(task, offset_bytes + first);
}

static void read_chunk(struct block_task *task) {
    chunk_io(task, STORE_READ, finish_chunk);
}

static void compare_chunk(struct block_task *task) {
    const struct walk *walk = task->work;
    if (byte_check_of(task) == CHECK_ONE_BLOCK) {
        uint32_t block_bytes = path_block_bytes(task->path);
        for (uint32_t offset = 0; offset < walk->chunk_bytes; offset += block_bytes)
            if (!expect_equal(task, walk->disk_bytes + offset, block_bytes, 0))
                return;
    } else if (!expect_equal(task, walk->disk_bytes, walk->chunk_bytes,
                             (uint32_t)walk->done_bytes)) {
        return;
    }
    finish_chunk(task);
}

static void verify_chunk(struct block_task *task) {
    chunk_io(task, STORE_READ, byte_check_of(task) ? compare_chunk : finish_chunk);
}

static void verify_against_one_block(struct block_task *task, uint64_t length_bytes) {
    uint32_t block_bytes = length_bytes ? path_block_bytes(task->path) : 0;
    if (!task_want(task, SCSI_DATA_OUT, block_bytes))
        return;
    if (task->total_bytes < block_bytes)
        task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
    else if (plan_walk(task, length_bytes, verify_chunk))
        task_receive(task, block_bytes, start_chunk);
}

void serve_verify(struct block_task *task) {
    struct block_range range;
    if (!task_block_range(task, &range))
        return;
    uint64_t length_bytes = range.block_count << task->path->medium.block_shift;
    if (length_bytes > TRANSFER_BYTES_MAX)
        task_fail_cdb(task, range.count_byte);
    else if (byte_check_of(task) == CHECK_MEDIUM)
        walk_medium(task, length_bytes, read_chunk);
    else if (byte_check_of(task) == CHECK_EACH_BLOCK)
        walk_transfer(task, verify_chunk);
    else if (byte_check_of(task) == CHECK_ONE_BLOCK)
        verify_against_one_block(task, length_bytes);
    else
        task_fail_cdb_bit(task, 1, 2);
}

static void write_and_verify_chunk(struct block_task *task) {
    chunk_io(task, STORE_WRITE, verify_chunk);
}

void serve_write_and_verify(struct block_task *task) {
    task->durable = true;
    walk_transfer(task, write_and_verify_chunk);
}

/* Reading brings the blocks into whatever cache the store has. GOOD promises no more than that. */
void serve_prefetch(struct block_task *task) {
    enum { IMMEDIATE = 0x02 };
    const struct medium *medium = &task->path->medium;
    struct block_range range;
    if (!task_block_range(task, &range))
        return;
    uint64_t block_count = range.block_count ? range.block_count : medium->block_count - range.lba;
    if (medium->memory || task->command->cdb[1] & IMMEDIATE)
        task_finish(task);
    else
        walk_medium(task, min64(block_count << medium->block_shift, PREFETCH_BYTES_MAX),
                    read_chunk);
}

/* The default self-test reads the first block. */
void serve_send_diagnostic(struct block_task *task) {
    enum { SELF_TEST = 0x04 };
    walk_medium(task, task->command->cdb[1] & SELF_TEST ? path_block_bytes(task->path) : 0,
                read_chunk);
}

static void hold_chunk(struct block_task *task, task_step *next) {
    const struct walk *walk = task->work;
    uint64_t start_bytes = task->start_bytes + walk->done_bytes;
    task_enter_barrier(task, (struct hold){start_bytes, start_bytes + walk->chunk_bytes, true},
                       next);
}

static void release_chunk(struct block_task *task) {
    task_leave_barrier(task, finish_chunk);
}

static void write_combined(struct block_task *task) {
    const struct walk *walk = task->work;
    for (uint32_t i = 0; i < walk->chunk_bytes; i++)
        task->buffer[i] |= walk->disk_bytes[i];
    chunk_io(task, STORE_WRITE, release_chunk);
}

static void read_to_combine(struct block_task *task) {
    chunk_io(task, STORE_READ, write_combined);
}

static void combine_chunk(struct block_task *task) {
    hold_chunk(task, read_to_combine);
}

void serve_orwrite(struct block_task *task) {
    task->durable = task->command->cdb[1] & SCSI_CDB_FUA;
    walk_transfer(task, combine_chunk);
}

/* COMPARE AND WRITE is one chunk, and the host sends two. */

static void write_if_equal(struct block_task *task) {
    const struct walk *walk = task->work;
    if (!expect_equal(task, walk->disk_bytes, walk->chunk_bytes, 0))
        return;
    memcpy(task->buffer, task->buffer + walk->chunk_bytes, walk->chunk_bytes);
    chunk_io(task, STORE_WRITE, task_finish);
}

static void read_to_compare(struct block_task *task) {
    chunk_io(task, STORE_READ, write_if_equal);
}

static void compare_atomically(struct block_task *task) {
    if (task->path->disk->is_shared)
        chunk_io(task, STORE_COMPARE_AND_WRITE, task_finish);
    else
        hold_chunk(task, read_to_compare);
}

void serve_compare_and_write(struct block_task *task) {
    const uint8_t *cdb = task->command->cdb;
    struct block_range range;
    if (!task_block_range(task, &range))
        return;
    uint32_t length_bytes = (uint32_t)range.block_count << task->path->medium.block_shift;
    /* With any other length there is no telling where the host meant the second half to start. */
    if (range.block_count > compare_blocks_max(task->path) ||
        task->command->expected_bytes != 2 * length_bytes)
        task_fail_cdb(task, 13);
    else if (!length_bytes)
        task_finish(task);
    if (task->ending || !task_want(task, SCSI_DATA_OUT, 2 * length_bytes))
        return;
    struct walk *walk = plan_walk(task, 2 * length_bytes, NULL);
    if (!walk)
        return;
    walk->chunk_bytes = length_bytes;
    task->durable = cdb[1] & SCSI_CDB_FUA;
    task_receive(task, 2 * length_bytes, compare_atomically);
}
