#include "block/io/fill.h"

#include "base/bytes.h"
#include "block/io/parameters.h"
#include "block/task/access.h"
#include "block/task/buffers.h"

#include <string.h>

/* A task's `work`. */
struct fill {
    enum store_action action;
    bool may_discard;
    size_t range_index, range_count;
    uint64_t done_bytes; /* of the range at that index */
    struct byte_range ranges[];
};

static void fill_next_slice(struct block_task *task) {
    struct fill *fill = task->work;
    while (fill->range_index < fill->range_count &&
           fill->done_bytes == fill->ranges[fill->range_index].length_bytes) {
        fill->range_index++;
        fill->done_bytes = 0;
    }
    if (fill->range_index == fill->range_count) {
        task_finish(task);
        return;
    }
    /* Slices end at multiples of their size, so that none splits a unit of allocation. */
    struct byte_range range = fill->ranges[fill->range_index];
    uint64_t slice_bytes = fill->action == STORE_WRITE ? CHUNK_BYTES : SLICE_BYTES;
    uint64_t offset_bytes = range.offset_bytes + fill->done_bytes;
    uint64_t length_bytes =
        min64(range.length_bytes - fill->done_bytes, slice_bytes - offset_bytes % slice_bytes);
    fill->done_bytes += length_bytes;
    task_io(task, task->path, fill->action, (struct byte_range){offset_bytes, length_bytes},
            task->buffer, fill_next_slice);
}

static bool writes_to(const struct block_task *task, UNUSED const struct block_disk *disk,
                      struct byte_range range) {
    const struct fill *fill = task->work;
    for (size_t i = 0; i < fill->range_count; i++)
        if (ranges_overlap(fill->ranges[i], range))
            return true;
    return false;
}

static void start_filling(struct block_task *task) {
    task->writes_to = writes_to;
    fill_next_slice(task);
}

static struct fill *plan_fill(struct block_task *task, size_t range_count) {
    struct fill *fill = task_work(task, sizeof *fill + range_count * sizeof fill->ranges[0]);
    if (fill)
        fill->range_count = range_count;
    return fill;
}

struct byte_range *task_plan_discard(struct block_task *task, size_t range_count) {
    struct fill *fill = plan_fill(task, range_count);
    return fill ? fill->ranges : NULL;
}

void task_discard(struct block_task *task) {
    struct fill *fill = task->work;
    fill->action = STORE_DISCARD;
    start_filling(task);
}

/* The buffer holds as many copies of the block as one write can use. */
static size_t pattern_bytes(const struct fill *fill) {
    return min64(fill->ranges[0].length_bytes, CHUNK_BYTES);
}

/* Discarded blocks read as zeros, so any other block is written even if it may be discarded. */
static void repeat_block(struct block_task *task) {
    struct fill *fill = task->work;
    size_t block_bytes = path_block_bytes(task->path);
    uint8_t *block = task->buffer;
    if (is_all_zero(block, block_bytes)) {
        bool discards = fill->may_discard && !task->path->medium.layout.discard_is_a_hint;
        fill->action = discards ? STORE_DISCARD : STORE_ZERO;
    } else if (task->path->disk->is_shared) {
        fill->action = STORE_WRITE_SAME;
        task_io_request(task)->pattern_bytes = (uint32_t)block_bytes;
    } else {
        fill->action = STORE_WRITE;
        for (size_t offset = block_bytes; offset < pattern_bytes(fill); offset += block_bytes)
            memcpy(block + offset, block, block_bytes);
    }
    start_filling(task);
}

void task_write_same(struct block_task *task, uint64_t length_bytes, bool has_block,
                     bool may_discard) {
    struct fill *fill = plan_fill(task, 1);
    if (!fill)
        return;
    fill->may_discard = may_discard;
    fill->ranges[0] = (struct byte_range){task->start_bytes, length_bytes};
    if (task_buffer(task, pattern_bytes(fill)))
        task_receive(task, has_block ? path_block_bytes(task->path) : 0, repeat_block);
}
