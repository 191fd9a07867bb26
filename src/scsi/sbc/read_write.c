/* READ, WRITE and SYNCHRONIZE CACHE. */
#include "block/io/read_write.h"

#include "block/task/access.h"
#include "scsi/sbc/blocks.h"
#include "scsi/sbc/sbc.h"

/* The 6-byte commands have no FUA bit. */
static bool forces_unit_access(const uint8_t *cdb) {
    return opcode_group(cdb[0]) != OPCODE_GROUP_6 && cdb[1] & SCSI_CDB_FUA;
}

void serve_read(struct block_task *task) {
    task->kind = TASK_READ;
    if (blocks_plan_transfer(task, SCSI_DATA_IN))
        task_read(task, forces_unit_access(cdb_of(task)));
}

void serve_write(struct block_task *task) {
    task->kind = TASK_WRITE;
    task->is_durable = forces_unit_access(cdb_of(task));
    if (blocks_plan_transfer(task, SCSI_DATA_OUT))
        task_write(task);
}

/* IMMED is ignored, so that a failure always reaches the host that asked. */
void serve_synchronize_cache(struct block_task *task) {
    struct cdb_blocks blocks;
    if (!blocks_check(task, &blocks))
        return;
    path_note_flush(task->path);
    task_flush(task, task_finish);
}
