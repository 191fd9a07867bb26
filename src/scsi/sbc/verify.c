/* The commands that have the target read blocks for itself: VERIFY, WRITE AND VERIFY, PRE-FETCH,
 * ORWRITE and COMPARE AND WRITE. */
#include "block/io/compare.h"
#include "scsi/sbc/blocks.h"
#include "scsi/sbc/sbc.h"

#define PREFETCH_BYTES_MAX (4 * MIB)

/* What the host sends to be compared: nothing, every block, or one block for all. */
enum bytchk { BYTCHK_NONE, BYTCHK_EACH_BLOCK, BYTCHK_RESERVED, BYTCHK_ONE_BLOCK };

static enum bytchk bytchk_of(const struct block_task *task) {
    return cdb_of(task)[1] >> 1 & 3;
}

void serve_verify(struct block_task *task) {
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return;
    uint64_t length_bytes = blocks.count << task->path->medium.block_shift;
    if (length_bytes > TRANSFER_BYTES_MAX) {
        task_fail_cdb(task, blocks.count_byte);
        return;
    }
    switch (bytchk_of(task)) {
    case BYTCHK_NONE:
        task_check_medium(task, length_bytes);
        break;
    case BYTCHK_EACH_BLOCK:
        if (blocks_plan_transfer(task, SCSI_DATA_OUT))
            task_compare(task);
        break;
    case BYTCHK_ONE_BLOCK:
        if (task_want_all(task, length_bytes ? path_block_bytes(task->path) : 0))
            task_compare_with_block(task, length_bytes);
        break;
    default:
        task_fail_cdb_bit(task, 1, 2);
    }
}

void serve_write_and_verify(struct block_task *task) {
    if (blocks_plan_transfer(task, SCSI_DATA_OUT))
        task_write_and_read_back(task, bytchk_of(task) != BYTCHK_NONE);
}

/* Reading brings the blocks into whatever cache the store has. The status is GOOD, and never
 * CONDITION MET, which would promise that they are all there. */
void serve_prefetch(struct block_task *task) {
    enum { IMMED = 0x02 };
    const struct medium *medium = &task->path->medium;
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return;
    uint64_t block_count = blocks.count ? blocks.count : medium->block_count - blocks.lba;
    if (medium->memory || cdb_of(task)[1] & IMMED)
        task_finish(task);
    else
        task_check_medium(task, min64(block_count << medium->block_shift, PREFETCH_BYTES_MAX));
}

void serve_orwrite(struct block_task *task) {
    task->is_durable = cdb_of(task)[1] & SCSI_CDB_FUA;
    if (blocks_plan_transfer(task, SCSI_DATA_OUT))
        task_or_write(task);
}

void serve_compare_and_write(struct block_task *task) {
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return;
    uint32_t length_bytes = (uint32_t)blocks.count << task->path->medium.block_shift;
    task->is_durable = cdb_of(task)[1] & SCSI_CDB_FUA;
    /* With any other length there is no telling where the host meant the second half to start. */
    if (blocks.count > compare_blocks_max(task->path) ||
        command_of(task)->expected_bytes != 2 * length_bytes)
        task_fail_cdb(task, 13);
    else if (!length_bytes)
        task_finish(task);
    else if (task_want_all(task, 2 * length_bytes))
        task_compare_and_write(task, length_bytes);
}
