/* Small commands about the logical unit as a whole. */
#include "block/session/session.h"
#include "scsi/target/dispatch.h"

static enum scsi_sense_code pending_sense(struct block_task *task) {
    const struct path *path = task->path;
    enum scsi_sense_code code = path->conditions & STOP_EVENT ? task_take_event(task) : SENSE_NONE;
    unsigned unready = STOPS_MEDIUM & ~(STOP_EVENT | STOP_RESERVED);
    return code ? code : condition_sense(path->conditions & unready);
}

void serve_request_sense(struct block_task *task) {
    const uint8_t *cdb = task->command->cdb;
    uint8_t *reply = task_buffer(task, SCSI_SENSE_BYTES_MAX);
    if (reply)
        task_reply(task, sense_encode(reply, cdb[1] & 1, pending_sense(task)), cdb[4]);
}

void serve_report_luns(struct block_task *task) {
    enum { SELECT_WELL_KNOWN = 1, SELECT_ALL = 2 };
    const uint8_t *cdb = task->command->cdb;
    const struct disk_map *map = &task->session->luns;
    if (cdb[2] > SELECT_ALL) {
        task_fail_cdb(task, 2);
        return;
    }
    size_t count = cdb[2] == SELECT_WELL_KNOWN ? 0 : map->count;
    uint8_t *reply = task_buffer(task, 8 + 8 * count);
    if (!reply)
        return;
    task->session->map_changed = false;
    put_be32(reply, (uint32_t)(8 * count));
    for (size_t i = 0; i < count; i++)
        put_be64(reply + 8 + 8 * i, scsi_lun_encode(map->entries[i].number));
    task_reply(task, 8 + 8 * count, get_be32(cdb + 6));
}

void serve_read_capacity_10(struct block_task *task) {
    uint8_t *reply = task_buffer(task, 8);
    if (!reply)
        return;
    put_be32(reply, (uint32_t)min64(task->path->medium.block_count - 1, UINT32_MAX));
    put_be32(reply + 4, path_block_bytes(task->path));
    task_reply(task, 8, 8);
}

void serve_read_capacity_16(struct block_task *task) {
    enum { UNMAPS = 0x80, LEAVES_ZEROS = 0x40, ALIGNED_LBA_MAX = 0x3fff };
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
        reply[14] |= medium->layout.discard_is_a_hint ? UNMAPS : UNMAPS | LEAVES_ZEROS;
    task_reply(task, 32, get_be32(task->command->cdb + 10));
}

/* Other hosts may be using the disk, so stopping it only flushes it. */
void serve_start_stop_unit(struct block_task *task) {
    enum { START = 0x01, NO_FLUSH = 0x04 };
    unsigned flags = task->command->cdb[4];
    if (!(flags & START) && task->path->conditions & STOP_WRITE_EXCLUDED)
        task_end(task, SCSI_STATUS_RESERVATION_CONFLICT);
    else if (flags & (START | NO_FLUSH))
        task_finish(task);
    else
        task_flush(task, task_finish);
}

/* The medium cannot be removed in any case. */
void serve_prevent_allow(struct block_task *task) {
    if (task->command->cdb[4] && task->path->conditions & (STOP_RESERVED | STOP_WRITE_EXCLUDED))
        task_end(task, SCSI_STATUS_RESERVATION_CONFLICT);
    else
        task_finish(task);
}

/* Both lists are empty, in whichever format is asked for. */
void serve_read_defect_data(struct block_task *task) {
    const uint8_t *cdb = task->command->cdb;
    bool is_long = cdb[0] == SCSI_OP_READ_DEFECT_DATA_12;
    uint8_t *reply = task_buffer(task, 8);
    if (!reply)
        return;
    reply[1] = is_long ? cdb[1] : cdb[2];
    task_reply(task, is_long ? 8 : 4, is_long ? get_be32(cdb + 6) : get_be16(cdb + 7));
}
