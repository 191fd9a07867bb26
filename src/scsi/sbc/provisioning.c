/* Logical block provisioning (SBC-3 4.7): UNMAP, WRITE SAME and GET LBA STATUS. */
#include "block/io/fill.h"
#include "block/task/access.h"
#include "scsi/sbc/blocks.h"
#include "scsi/sbc/sbc.h"

/* UNMAP's parameter list and GET LBA STATUS's reply have a header and descriptors of these sizes.
 */
enum { HEADER_BYTES = 8, DESCRIPTOR_BYTES = 16 };

enum { STATUS_DESCRIPTORS_MAX = 255 };

/* ---- UNMAP ---- */

static bool read_unmap_descriptors(struct block_task *task, struct byte_range *ranges,
                                   size_t count) {
    unsigned shift = task->path->medium.block_shift;
    uint64_t blocks_left = UNMAP_BYTES_MAX >> shift;
    for (size_t i = 0; i < count; i++) {
        size_t offset = HEADER_BYTES + i * DESCRIPTOR_BYTES;
        uint64_t lba = get_be64(task->buffer + offset);
        uint64_t block_count = get_be32(task->buffer + offset + 8);
        if (!path_has_blocks(task->path, lba, block_count))
            return task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, false, offset);
        if (block_count > blocks_left)
            return task_fail_parameter(task, offset + 8);
        blocks_left -= block_count;
        ranges[i] = (struct byte_range){lba << shift, block_count << shift};
    }
    return true;
}

/* An incomplete last descriptor is ignored, as SBC-3 asks. */
static void start_unmap(struct block_task *task) {
    size_t descriptors_bytes = get_be16(task->buffer + 2);
    size_t count = descriptors_bytes / DESCRIPTOR_BYTES;
    if (HEADER_BYTES + descriptors_bytes > task->total_bytes || count > UNMAP_DESCRIPTORS_MAX) {
        task_fail_parameter(task, 2);
        return;
    }
    struct byte_range *ranges = task_plan_discard(task, count);
    if (ranges && read_unmap_descriptors(task, ranges, count))
        task_discard(task);
}

void serve_unmap(struct block_task *task) {
    uint32_t length_bytes = get_be16(cdb_of(task) + 7);
    if (!length_bytes)
        task_finish(task);
    else if (length_bytes < HEADER_BYTES)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 7);
    else
        task_receive_list(task, length_bytes, 0, start_unmap);
}

/* ---- WRITE SAME ---- */

void serve_write_same(struct block_task *task) {
    enum { NDOB = 0x01 }; /* no data comes, and the block is zeros */
    const struct scsi_command *command = command_of(task);
    const struct medium *medium = &task->path->medium;
    bool has_block = !(command->cdb[1] & NDOB), may_unmap = command->cdb[1] & SCSI_CDB_UNMAP;
    uint32_t data_bytes = has_block ? path_block_bytes(task->path) : 0;
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return;
    uint64_t length_bytes = blocks.count << medium->block_shift;
    bool is_too_long = task->path->disk->is_shared && length_bytes > SHARED_WRITE_SAME_BYTES_MAX;
    /* A count of zero would mean the rest of the disk. That is too much to risk, so we set WSNZ. */
    if (!blocks.count || is_too_long)
        task_fail_cdb(task, blocks.count_byte);
    else if (may_unmap && !medium->is_thin)
        task_fail_cdb_bit(task, 1, 3);
    else if (command->expected_bytes != data_bytes)
        task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
    else if (task_want_all(task, data_bytes))
        task_write_same(task, length_bytes, has_block, may_unmap);
}

/* ---- GET LBA STATUS ---- */

/* A task's `work`. */
struct lba_status {
    uint64_t lba, end_lba;
    size_t count, count_max;
};

static task_step record_extent;

static void ask_for_extent(struct block_task *task) {
    const struct lba_status *status = task->work;
    unsigned shift = task->path->medium.block_shift;
    /* A descriptor counts its blocks in 32 bits. */
    uint64_t block_count = min64(status->end_lba - status->lba, UINT32_C(1) << 31);
    task_io(task, task->path, STORE_MAP_EXTENT,
            (struct byte_range){status->lba << shift, block_count << shift}, NULL, record_extent);
}

static void record_extent(struct block_task *task) {
    enum { MAPPED, DEALLOCATED };
    struct lba_status *status = task->work;
    const struct store_request *answer = task_io_request(task);
    uint32_t block_count = (uint32_t)(answer->extent_bytes >> task->path->medium.block_shift);
    uint8_t *descriptor = task->buffer + HEADER_BYTES + status->count++ * DESCRIPTOR_BYTES;
    /* An extent shorter than a block is reported as one mapped block, which is always safe. */
    descriptor[12] = answer->extent_is_mapped || !block_count ? MAPPED : DEALLOCATED;
    block_count = max32(block_count, 1);
    put_be64(descriptor, status->lba);
    put_be32(descriptor + 8, block_count);
    status->lba += block_count;
    if (status->lba < status->end_lba && status->count < status->count_max) {
        ask_for_extent(task);
        return;
    }
    size_t length_bytes = HEADER_BYTES + status->count * DESCRIPTOR_BYTES;
    put_be32(task->buffer, (uint32_t)length_bytes - 4);
    task_reply(task, length_bytes, get_be32(cdb_of(task) + 10));
}

void serve_get_lba_status(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    if (!path_has_blocks(task->path, get_be64(cdb + 2), 1)) {
        task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, true, 2);
        return;
    }
    struct lba_status *status = task_work(task, sizeof *status);
    if (!status || !task_buffer(task, HEADER_BYTES + STATUS_DESCRIPTORS_MAX * DESCRIPTOR_BYTES))
        return;
    size_t room_bytes = max32(get_be32(cdb + 10), HEADER_BYTES) - HEADER_BYTES;
    *status = (struct lba_status){
        .lba = get_be64(cdb + 2),
        .end_lba = task->path->medium.block_count,
        .count_max = min_size(room_bytes / DESCRIPTOR_BYTES, STATUS_DESCRIPTORS_MAX),
    };
    ask_for_extent(task);
}
