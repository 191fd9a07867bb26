/* Thin provisioning: UNMAP, WRITE SAME and GET LBA STATUS. */
#include "scsi/target/dispatch.h"

enum {
    HEADER_BYTES = 8,
    DESCRIPTOR_BYTES = 16,
    STATUS_DESCRIPTORS_MAX = 255,
    NO_DATA_OUT = 0x01,
};

struct fill {
    enum store_action action;
    uint64_t offset_bytes, end_bytes;
    size_t next_descriptor, descriptor_count; /* of UNMAP */
};

static const uint8_t *descriptor_at(const struct block_task *task, size_t index) {
    return task->buffer + HEADER_BYTES + index * DESCRIPTOR_BYTES;
}

static void fill_next_slice(struct block_task *task) {
    struct fill *fill = task->work;
    unsigned shift = task->path->medium.block_shift;
    while (fill->offset_bytes == fill->end_bytes) {
        if (fill->next_descriptor == fill->descriptor_count) {
            task_finish(task);
            return;
        }
        const uint8_t *descriptor = descriptor_at(task, fill->next_descriptor++);
        fill->offset_bytes = get_be64(descriptor) << shift;
        fill->end_bytes = fill->offset_bytes + ((uint64_t)get_be32(descriptor + 8) << shift);
    }
    /* Slices end on their own boundaries, so that none splits a unit of allocation. */
    uint64_t slice_bytes = fill->action == STORE_WRITE ? CHUNK_BYTES : SLICE_BYTES;
    uint64_t offset_bytes = fill->offset_bytes;
    fill->offset_bytes = min64(fill->end_bytes, (offset_bytes | (slice_bytes - 1)) + 1);
    task_io(task, task->path, fill->action, offset_bytes, fill->offset_bytes - offset_bytes,
            task->buffer, fill_next_slice);
}

static bool check_unmap_descriptors(struct block_task *task, size_t count) {
    uint64_t blocks_left = UNMAP_BYTES_MAX >> task->path->medium.block_shift;
    if (count > UNMAP_DESCRIPTORS_MAX)
        return task_fail_parameter(task, 2);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *descriptor = descriptor_at(task, i);
        size_t offset = (size_t)(descriptor - task->buffer);
        uint32_t block_count = get_be32(descriptor + 8);
        if (!path_has_blocks(task->path, get_be64(descriptor), block_count))
            return task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, false, offset);
        if (block_count > blocks_left)
            return task_fail_parameter(task, offset + 8);
        blocks_left -= block_count;
    }
    return true;
}

/* An incomplete last descriptor is ignored, as SBC-3 asks. */
static void start_unmap(struct block_task *task) {
    size_t descriptors_bytes = get_be16(task->buffer + 2);
    if (HEADER_BYTES + descriptors_bytes > task->total_bytes) {
        task_fail_parameter(task, 2);
        return;
    }
    size_t count = descriptors_bytes / DESCRIPTOR_BYTES;
    struct fill *fill = check_unmap_descriptors(task, count) ? task_work(task, sizeof *fill) : NULL;
    if (!fill)
        return;
    *fill = (struct fill){.action = STORE_DISCARD, .descriptor_count = count};
    fill_next_slice(task);
}

void serve_unmap(struct block_task *task) {
    uint32_t length_bytes = get_be16(task->command->cdb + 7);
    if (!length_bytes)
        task_finish(task);
    else if (length_bytes < HEADER_BYTES)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 7);
    else
        task_receive_list(task, length_bytes, 0, start_unmap);
}

static size_t pattern_bytes(const struct block_task *task) {
    const struct fill *fill = task->work;
    return max_size(min64(fill->end_bytes - fill->offset_bytes, CHUNK_BYTES),
                    path_block_bytes(task->path));
}

/* Unmapped blocks read as zeros, so any other pattern is written even if the host asks to unmap. */
static void start_write_same(struct block_task *task) {
    struct fill *fill = task->work;
    size_t block_bytes = path_block_bytes(task->path);
    uint8_t *block = task->buffer;
    if (!block[0] && memcmp(block, block + 1, block_bytes - 1) == 0) {
        bool may_discard =
            task->command->cdb[1] & SCSI_CDB_UNMAP && !task->path->medium.layout.discard_is_a_hint;
        fill->action = may_discard ? STORE_DISCARD : STORE_ZERO;
    } else if (task->path->disk->is_shared) {
        fill->action = STORE_WRITE_SAME;
        task->access.request.pattern_bytes = (uint32_t)block_bytes;
    } else {
        fill->action = STORE_WRITE;
        for (size_t offset = block_bytes; offset < pattern_bytes(task); offset += block_bytes)
            memcpy(block + offset, block, block_bytes);
    }
    fill_next_slice(task);
}

void serve_write_same(struct block_task *task) {
    const struct scsi_command *command = task->command;
    const struct medium *medium = &task->path->medium;
    uint32_t data_bytes = command->cdb[1] & NO_DATA_OUT ? 0 : path_block_bytes(task->path);
    struct block_range range;
    if (!task_block_range(task, &range))
        return;
    bool is_too_long = task->path->disk->is_shared &&
                       range.block_count > SHARED_WRITE_SAME_BYTES_MAX >> medium->block_shift;
    /* A count of zero could mean the rest of the disk: too much to risk. */
    if (!range.block_count || is_too_long)
        task_fail_cdb(task, range.count_byte);
    else if (command->cdb[1] & SCSI_CDB_UNMAP && !medium->is_thin)
        task_fail_cdb_bit(task, 1, 3);
    else if (command->expected_bytes != data_bytes)
        task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
    struct fill *fill = task->ending ? NULL : task_work(task, sizeof *fill);
    if (!fill)
        return;
    fill->offset_bytes = task->start_bytes;
    fill->end_bytes = (range.lba + range.block_count) << medium->block_shift;
    task_receive_list(task, data_bytes, pattern_bytes(task), start_write_same);
}

struct survey {
    uint64_t lba, end_lba;
    size_t count, count_max;
};

static task_step record_extent;

static void ask_for_extent(struct block_task *task) {
    const struct survey *survey = task->work;
    unsigned shift = task->path->medium.block_shift;
    task_io(task, task->path, STORE_MAP_EXTENT, survey->lba << shift,
            min64(survey->end_lba - survey->lba, UINT32_C(1) << 31) << shift, NULL, record_extent);
}

static void record_extent(struct block_task *task) {
    enum { MAPPED, DEALLOCATED };
    struct survey *survey = task->work;
    const struct store_request *answer = &task->access.request;
    uint32_t block_count = (uint32_t)(answer->extent_bytes >> task->path->medium.block_shift);
    uint8_t *descriptor = task->buffer + HEADER_BYTES + survey->count++ * DESCRIPTOR_BYTES;
    descriptor[12] = answer->extent_is_mapped || !block_count ? MAPPED : DEALLOCATED;
    block_count = max32(block_count, 1);
    put_be64(descriptor, survey->lba);
    put_be32(descriptor + 8, block_count);
    survey->lba += block_count;
    if (survey->lba < survey->end_lba && survey->count < survey->count_max) {
        ask_for_extent(task);
        return;
    }
    size_t length_bytes = HEADER_BYTES + survey->count * DESCRIPTOR_BYTES;
    put_be32(task->buffer, (uint32_t)length_bytes - 4);
    task_reply(task, length_bytes, get_be32(task->command->cdb + 10));
}

void serve_get_lba_status(struct block_task *task) {
    const uint8_t *cdb = task->command->cdb;
    if (!path_has_blocks(task->path, get_be64(cdb + 2), 1)) {
        task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, true, 2);
        return;
    }
    struct survey *survey = task_work(task, sizeof *survey);
    if (!survey || !task_buffer(task, HEADER_BYTES + STATUS_DESCRIPTORS_MAX * DESCRIPTOR_BYTES))
        return;
    size_t room_bytes = max32(get_be32(cdb + 10), HEADER_BYTES) - HEADER_BYTES;
    *survey = (struct survey){
        .lba = get_be64(cdb + 2),
        .end_lba = task->path->medium.block_count,
        .count_max = min_size(room_bytes / DESCRIPTOR_BYTES, STATUS_DESCRIPTORS_MAX),
    };
    ask_for_extent(task);
}
