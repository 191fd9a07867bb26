/* The commands about the medium as a whole: its capacity, its defects, and starting and stopping.
 */
#include "block/task/access.h"
#include "scsi/command/transfer.h"
#include "scsi/sbc/sbc.h"

void serve_read_capacity_10(struct block_task *task) {
    uint8_t *reply = task_buffer(task, 8);
    if (!reply)
        return;
    put_be32(reply, (uint32_t)min64(task->path->medium.block_count - 1, UINT32_MAX));
    put_be32(reply + 4, path_block_bytes(task->path));
    task_reply(task, 8, 8);
}

void serve_read_capacity_16(struct block_task *task) {
    enum { LBPME = 0x80, LBPRZ = 0x40, ALIGNED_LBA_MAX = 0x3fff };
    const struct medium *medium = &task->path->medium;
    uint8_t *reply = task_buffer(task, 32);
    if (!reply)
        return;
    put_be64(reply, medium->block_count - 1);
    put_be32(reply + 8, path_block_bytes(task->path));
    reply[13] = (uint8_t)(__builtin_ctz(medium->physical_block_bytes) - medium->block_shift);
    uint32_t aligned_lba =
        medium->layout.alignment_bytes % medium->physical_block_bytes >> medium->block_shift;
    put_be16(reply + 14, aligned_lba <= ALIGNED_LBA_MAX ? (uint16_t)aligned_lba : 0);
    if (medium->is_thin)
        reply[14] |= medium->layout.discard_is_a_hint ? LBPME : LBPME | LBPRZ;
    task_reply(task, 32, get_be32(cdb_of(task) + 10));
}

/* Other hosts may be using the disk, so stopping it only flushes it. */
void serve_start_stop_unit(struct block_task *task) {
    enum { START = 0x01, NO_FLUSH = 0x04 };
    unsigned flags = cdb_of(task)[4];
    if (!(flags & START) && task->path->conditions & STOP_WRITE_EXCLUDED)
        task_end(task, BLOCK_CONFLICT);
    else if (flags & (START | NO_FLUSH))
        task_finish(task);
    else
        task_flush(task, task_finish);
}

/* The medium cannot be removed in any case, so only the check of reservations is left to do. */
void serve_prevent_allow(struct block_task *task) {
    if (cdb_of(task)[4] && task->path->conditions & (STOP_RESERVED | STOP_WRITE_EXCLUDED))
        task_end(task, BLOCK_CONFLICT);
    else
        task_finish(task);
}

/* Both lists are empty, in whichever format is asked for. */
void serve_read_defect_data(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    bool is_long = cdb[0] == SCSI_OP_READ_DEFECT_DATA_12;
    uint8_t *reply = task_buffer(task, 8);
    if (!reply)
        return;
    reply[1] = is_long ? cdb[1] : cdb[2];
    task_reply(task, is_long ? 8 : 4, is_long ? get_be32(cdb + 6) : get_be16(cdb + 7));
}
