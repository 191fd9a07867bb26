/* The range of blocks in a CDB that is laid out as READ's, in any of its four lengths. */
#pragma once

#include "scsi/command/transfer.h"

struct cdb_blocks {
    uint64_t lba, count;
    unsigned count_byte; /* where the CDB has the count, for a field pointer */
};

static inline struct cdb_blocks blocks_in_cdb(const uint8_t *cdb) {
    switch (opcode_group(cdb[0])) {
    case OPCODE_GROUP_6: /* here a count of zero means 256 */
        return (struct cdb_blocks){get_be24(cdb + 1), cdb[4] ? cdb[4] : 256, 4};
    case OPCODE_GROUP_16:
        return (struct cdb_blocks){get_be64(cdb + 2), get_be32(cdb + 10), 10};
    case OPCODE_GROUP_12:
        return (struct cdb_blocks){get_be32(cdb + 2), get_be32(cdb + 6), 6};
    default:
        return (struct cdb_blocks){get_be32(cdb + 2), get_be16(cdb + 7), 7};
    }
}

/* Reads and checks the range, and sets the task's `start_bytes`. False if the task has ended. */
static inline bool blocks_check(struct block_task *task, struct cdb_blocks *blocks) {
    const uint8_t *cdb = cdb_of(task);
    *blocks = blocks_in_cdb(cdb);
    if (!path_has_blocks(task->path, blocks->lba, blocks->count))
        return task_fail_field(task, SENSE_LBA_OUT_OF_RANGE, true,
                               opcode_group(cdb[0]) == OPCODE_GROUP_6 ? 1 : 2);
    task->start_bytes = blocks->lba << task->path->medium.block_shift;
    return true;
}

/* The same, and declares a transfer of those blocks. A transfer of nothing finishes the task. */
bool blocks_plan_transfer(struct block_task *task, enum scsi_direction direction);

/* What the CDB alone says that the command may overwrite, unchecked. */
struct byte_range blocks_written_by(const struct block_task *task);
