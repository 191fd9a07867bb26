#include "scsi/target/passthrough.h"

#include "block/task/access.h"
#include "block/task/counters.h"
#include "block/task/gate.h"
#include "scsi/command/transfer.h"
#include "scsi/sbc/blocks.h"
#include "store/sg_device.h"

#include <errno.h>

struct relay {
    struct sg_command call;
    uint8_t cdb[SCSI_CDB_BYTES], sense[SCSI_SENSE_BYTES_MAX];
};

static bool is_relayed(const struct block_task *task) {
    switch (cdb_of(task)[0]) {
    case SCSI_OP_REPORT_LUNS:
    case SCSI_OP_RESERVE_6:
    case SCSI_OP_RELEASE_6:
    case SCSI_OP_RESERVE_10:
    case SCSI_OP_RELEASE_10:
    case SCSI_OP_PERSISTENT_RESERVE_IN:
    case SCSI_OP_PERSISTENT_RESERVE_OUT:
    case SCSI_OP_COPY_OUT: /* refused: the device could reach disks that the host may not */
    case SCSI_OP_COPY_IN:
        return false;
    case SCSI_OP_REQUEST_SENSE:
        return !(task->path->conditions & (STOP_EVENT | STOP_OFFLINE));
    case SCSI_OP_INQUIRY:
        return !(task->path->conditions & STOP_OFFLINE);
    default:
        return true;
    }
}

static void limit_transfers(uint8_t *field, struct sg_limits *limits) {
    uint32_t block_bytes = atomic_load(&limits->block_bytes);
    uint32_t blocks_max = limits->transfer_bytes_max / (block_bytes ? block_bytes : 4096);
    if (!get_be32(field) || get_be32(field) > blocks_max)
        put_be32(field, blocks_max);
    put_be32(field + 4, min32(get_be32(field + 4), blocks_max));
}

/* Corrects what the device says of itself where that is not true for this host: it cannot copy, its
 * transfers are limited, and it may be read-only. Also notes the block size that it reports.
 * The buffer is at least a page long. */
static void amend_reply(struct block_task *task, uint32_t length_bytes) {
    enum { WP = 0x80 };
    const uint8_t *cdb = cdb_of(task);
    uint8_t *reply = task->buffer;
    struct sg_limits *limits = sg_device_limits(task->path->queue);
    if (cdb[0] == SCSI_OP_INQUIRY && !(cdb[1] & 1))
        reply[5] &= (uint8_t)~SCSI_INQUIRY_3PC;
    else if (cdb[0] == SCSI_OP_INQUIRY && cdb[2] == SCSI_VPD_BLOCK_LIMITS && !reply[0])
        limit_transfers(reply + 8, limits);
    else if (cdb[0] == SCSI_OP_MODE_SENSE_6 && task->path->read_only)
        reply[2] |= WP;
    else if (cdb[0] == SCSI_OP_MODE_SENSE_10 && task->path->read_only)
        reply[3] |= WP;
    else if (cdb[0] == SCSI_OP_READ_CAPACITY_10 && length_bytes >= 8)
        atomic_store(&limits->block_bytes, get_be32(reply + 4));
    else if (cdb[0] == SCSI_OP_SERVICE_ACTION_IN_16 && cdb[1] == SCSI_ACTION_READ_CAPACITY_16 &&
             length_bytes >= 12)
        atomic_store(&limits->block_bytes, get_be32(reply + 8));
}

/* The status is the device's, and is already in the command. The result is for the counters. */
static enum block_result result_of_status(const struct scsi_command *command) {
    if (command->status == SCSI_STATUS_GOOD)
        return BLOCK_OK;
    if (command->status == SCSI_STATUS_TASK_ABORTED)
        return BLOCK_ABORTED;
    uint32_t sense = scsi_sense_parse(command->sense, command->sense_bytes);
    bool is_error = command->sense_bytes && scsi_sense_key(sense) != SCSI_KEY_UNIT_ATTENTION;
    return is_error ? BLOCK_FRONT_END_ERROR : BLOCK_FRONT_END_STATUS;
}

/* Its other errors are answers to what the host asked. */
static bool has_device_failed(const struct scsi_command *command) {
    unsigned key = scsi_sense_key(scsi_sense_parse(command->sense, command->sense_bytes));
    return key == SCSI_KEY_MEDIUM_ERROR || key == SCSI_KEY_HARDWARE_ERROR;
}

static void answer(struct block_task *task) {
    const struct relay *relay = task->work;
    const struct sg_io_hdr *header = &relay->call.header;
    struct scsi_command *command = task->command;
    uint32_t length_bytes = header->dxfer_len - min32((uint32_t)header->resid, header->dxfer_len);
    command->status = header->status;
    command->sense_bytes = header->status == SCSI_STATUS_CHECK_CONDITION ? header->sb_len_wr : 0;
    memcpy(command->sense, relay->sense, command->sense_bytes);
    task->result = result_of_status(command);
    if (task->result == BLOCK_FRONT_END_ERROR && has_device_failed(command))
        count_store_failure(task->path->disk, EIO);
    if (command->direction != SCSI_DATA_IN) {
        command->wanted_bytes = length_bytes;
        task_finish(task);
        return;
    }
    if (header->status == SCSI_STATUS_GOOD && task->path->queue)
        amend_reply(task, length_bytes);
    task_reply(task, length_bytes, length_bytes);
}

static void call_device(struct block_task *task) {
    static const int directions[] = {[SCSI_NO_DATA] = SG_DXFER_NONE,
                                     [SCSI_DATA_IN] = SG_DXFER_FROM_DEV,
                                     [SCSI_DATA_OUT] = SG_DXFER_TO_DEV};
    const struct scsi_command *command = task->command;
    struct relay *relay = task_work(task, sizeof *relay);
    if (!relay)
        return;
    memcpy(relay->cdb, command->cdb, sizeof relay->cdb);
    relay->call.header = (struct sg_io_hdr){
        .interface_id = 'S',
        .dxfer_direction = command->expected_bytes ? directions[command->direction] : SG_DXFER_NONE,
        .cmd_len = (uint8_t)opcode_cdb_bytes(command->cdb[0]),
        .mx_sb_len = sizeof relay->sense,
        .dxfer_len = command->expected_bytes,
        .dxferp = task->buffer,
        .cmdp = relay->cdb,
        .sbp = relay->sense,
        .flags = SG_FLAG_LUN_INHIBIT,
    };
    task_io(task, task->path, command->direction == SCSI_DATA_IN ? STORE_READ : STORE_WRITE,
            blocks_written_by(task), (uint8_t *)&relay->call, answer);
}

static void serve_passthrough(struct block_task *task) {
    uint32_t length_bytes = command_of(task)->expected_bytes;
    if (length_bytes > sg_device_limits(task->path->queue)->transfer_bytes_max)
        task_fail(task, SENSE_INVALID_CDB_FIELD);
    else if (command_of(task)->direction == SCSI_DATA_OUT)
        task_receive_list(task, length_bytes, 0, call_device);
    else if (task_buffer(task, length_bytes))
        call_device(task);
}

/* A command that the table lacks, or that sends data, might change the medium. */
bool passthrough_dispatch(struct block_task *task, const struct operation *operation) {
    if (!is_relayed(task))
        return false;
    unsigned stopped_by = operation ? operation->stopped_by : STOPS_WRITE;
    if (command_of(task)->direction == SCSI_DATA_OUT)
        stopped_by |= STOP_READ_ONLY;
    if (task_admit(task, (stopped_by & ~(unsigned)STOPS_UNSUPPORTED) | STOP_OFFLINE))
        serve_passthrough(task);
    return true;
}
