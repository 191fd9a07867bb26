/* Small commands about the logical unit as a whole. */
#include "block/io/compare.h"
#include "block/task/gate.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"

/* Sense data always goes with its status, so none is ever kept. What is left to report is a unit
 * attention, or why the disk is not ready. */
static enum scsi_sense_code pending_sense(struct block_task *task) {
    const struct path *path = task->path;
    enum block_event event = path->conditions & STOP_EVENT ? task_take_event(task) : EVENT_NONE;
    if (event != EVENT_NONE)
        return sense_of_event(event);
    unsigned not_ready = STOPS_MEDIUM & ~(STOP_EVENT | STOP_RESERVED);
    return sense_of_result(condition_result(path->conditions & not_ready));
}

void serve_request_sense(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    uint8_t *reply = task_buffer(task, SCSI_SENSE_BYTES_MAX);
    if (reply)
        task_reply(task, sense_encode(reply, cdb[1] & 1, pending_sense(task)), cdb[4]);
}

void serve_report_luns(struct block_task *task) {
    enum { SELECT_WELL_KNOWN = 1, SELECT_ALL = 2 };
    const uint8_t *cdb = cdb_of(task);
    const struct disk_map *map = &task->session->map;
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

/* The default self-test reads the first block. */
void serve_send_diagnostic(struct block_task *task) {
    enum { SELFTEST = 0x04 };
    task_check_medium(task, cdb_of(task)[1] & SELFTEST ? path_block_bytes(task->path) : 0);
}
