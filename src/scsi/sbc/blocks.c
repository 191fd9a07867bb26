#include "scsi/sbc/blocks.h"

bool blocks_plan_transfer(struct block_task *task, enum scsi_direction direction) {
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return false;
    uint64_t length_bytes = blocks.count << task->path->medium.block_shift;
    if (length_bytes > TRANSFER_BYTES_MAX)
        return task_fail_cdb(task, blocks.count_byte);
    if (!task_want(task, direction, length_bytes))
        return false;
    /* If the host cuts a write short, only whole blocks are written. The residual tells it so. */
    if (direction == SCSI_DATA_OUT)
        task->total_bytes &= ~(path_block_bytes(task->path) - 1);
    if (!task->total_bytes)
        task_finish(task);
    return task->total_bytes != 0;
}

struct byte_range blocks_written_by(const struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    struct cdb_blocks blocks = blocks_in_cdb(cdb);
    unsigned shift = task->path->medium.block_shift;
    switch (cdb[0]) {
    case SCSI_OP_WRITE_6:
    case SCSI_OP_WRITE_10:
    case SCSI_OP_WRITE_12:
    case SCSI_OP_WRITE_16:
    case SCSI_OP_WRITE_AND_VERIFY_10:
    case SCSI_OP_WRITE_AND_VERIFY_12:
    case SCSI_OP_WRITE_AND_VERIFY_16:
    case SCSI_OP_WRITE_SAME_10:
    case SCSI_OP_WRITE_SAME_16:
    case SCSI_OP_ORWRITE_16:
    case SCSI_OP_COMPARE_AND_WRITE:
        return (struct byte_range){blocks.lba << shift, blocks.count << shift};
    case SCSI_OP_UNMAP: /* its ranges are in its data, so it could be anywhere */
        return (struct byte_range){0, INT64_MAX};
    default:
        return (struct byte_range){0, 0};
    }
}
