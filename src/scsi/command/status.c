#include "scsi/command/status.h"

enum {
    FIXED_SENSE_BYTES = 18,
    DESCRIPTOR_SENSE_BYTES = 8,
    DESCRIPTOR_INFORMATION = 0x00,
    DESCRIPTOR_KEY_SPECIFIC = 0x02,
    VALID = 0x80, /* of the INFORMATION field */
    /* In the first byte of a field pointer. */
    SKSV = 0x80,
    POINTER_IN_CDB = 0x40, /* C/D */
    BPV = 0x08,
};

uint8_t sense_encode(uint8_t *sense, bool descriptor_format, enum scsi_sense_code code) {
    memset(sense, 0, FIXED_SENSE_BYTES);
    if (descriptor_format) {
        sense[0] = 0x72;
        put_be24(sense + 1, code);
        return DESCRIPTOR_SENSE_BYTES;
    }
    sense[0] = 0x70;
    sense[2] = (uint8_t)scsi_sense_key(code);
    sense[7] = FIXED_SENSE_BYTES - 8;
    put_be16(sense + 12, (uint16_t)code);
    return FIXED_SENSE_BYTES;
}

static uint8_t *add_descriptor(struct scsi_command *command, uint8_t type, uint8_t length_bytes) {
    uint8_t *descriptor = memset(command->sense + command->sense_bytes, 0, length_bytes);
    descriptor[0] = type;
    descriptor[1] = (uint8_t)(length_bytes - 2);
    command->sense[7] += length_bytes;
    command->sense_bytes += length_bytes;
    return descriptor;
}

/* Reset and mode-change unit attentions are always in fixed format, as SPC-4 asks, because those
 * events may have changed D_SENSE without the host's knowledge. */
static void set_sense(const struct block_task *task, enum scsi_sense_code code) {
    struct scsi_command *command = command_of(task);
    bool always_fixed = code >> 8 == SENSE_POWER_ON_OR_RESET >> 8 || code == SENSE_MODE_CHANGED;
    command->status = SCSI_STATUS_CHECK_CONDITION;
    command->sense_bytes =
        sense_encode(command->sense, task->path->settings.extended_errors && !always_fixed, code);
}

/* ---- Faults in a command ---- */

bool task_fail(struct block_task *task, enum scsi_sense_code code) {
    if (!task_is_ending(task))
        set_sense(task, code);
    return task_end(task, BLOCK_FRONT_END_ERROR);
}

static bool fail_at(struct block_task *task, enum scsi_sense_code code, unsigned flags,
                    size_t byte) {
    if (task_is_ending(task))
        return false;
    task_fail(task, code);
    uint8_t *pointer = command_of(task)->sense + 15;
    if (task->path->settings.extended_errors)
        pointer = add_descriptor(command_of(task), DESCRIPTOR_KEY_SPECIFIC, 8) + 4;
    pointer[0] = (uint8_t)(SKSV | flags);
    put_be16(pointer + 1, (uint16_t)byte);
    return false;
}

bool task_fail_field(struct block_task *task, enum scsi_sense_code code, bool in_cdb, size_t byte) {
    return fail_at(task, code, in_cdb ? POINTER_IN_CDB : 0, byte);
}

bool task_fail_cdb(struct block_task *task, unsigned byte) {
    return fail_at(task, SENSE_INVALID_CDB_FIELD, POINTER_IN_CDB, byte);
}

bool task_fail_cdb_bit(struct block_task *task, unsigned byte, unsigned bit) {
    return fail_at(task, SENSE_INVALID_CDB_FIELD, POINTER_IN_CDB | BPV | bit, byte);
}

bool task_fail_parameter(struct block_task *task, size_t byte) {
    return fail_at(task, SENSE_INVALID_PARAMETER, 0, byte);
}

/* ---- The block layer's results and events ---- */

/* It has no default, so that the compiler reports a result that is added and not translated. */
enum scsi_sense_code sense_of_result(enum block_result result) {
    switch (result) {
    case BLOCK_OK:
    case BLOCK_ABORTED:
    case BLOCK_BUSY:
    case BLOCK_QUEUE_FULL:
    case BLOCK_CONFLICT:
    case BLOCK_EVENT:
    case BLOCK_FRONT_END_STATUS:
    case BLOCK_FRONT_END_ERROR:
        break;
    case BLOCK_NO_SUCH_DISK:
        return SENSE_NO_SUCH_LUN;
    case BLOCK_UNSUPPORTED:
        return SENSE_INVALID_OPCODE;
    case BLOCK_PORT_TRANSITIONING:
        return SENSE_TRANSITIONING;
    case BLOCK_PORT_UNAVAILABLE:
        return SENSE_UNAVAILABLE;
    case BLOCK_PORT_STANDBY:
        return SENSE_STANDBY;
    case BLOCK_OFFLINE:
        return SENSE_OFFLINE;
    case BLOCK_NOT_READY:
        return SENSE_BECOMING_READY;
    case BLOCK_READ_ONLY:
        return SENSE_WRITE_PROTECTED;
    case BLOCK_WRITE_PROTECTED:
        return SENSE_SOFTWARE_WRITE_PROTECTED;
    case BLOCK_READ_FAILED:
        return SENSE_READ_ERROR;
    case BLOCK_WRITE_FAILED:
        return SENSE_WRITE_ERROR;
    case BLOCK_NO_SPACE:
        return SENSE_SPACE_ALLOCATION_FAILED;
    case BLOCK_DEVICE_UNREACHABLE:
        return SENSE_COMMUNICATION_FAILURE;
    case BLOCK_INTERNAL_ERROR:
        return SENSE_INTERNAL_FAILURE;
    case BLOCK_DATA_CORRUPT:
        return SENSE_DATA_CORRUPT;
    case BLOCK_MISCOMPARE:
        return SENSE_MISCOMPARE;
    case BLOCK_COPY_UNREACHABLE:
        return SENSE_COPY_TARGET_UNREACHABLE;
    case BLOCK_COPY_STOPPED:
        return SENSE_COPY_ABORTED;
    case BLOCK_TOKEN_UNKNOWN:
        return SENSE_TOKEN_UNKNOWN;
    case BLOCK_TOKEN_CORRUPT:
        return SENSE_TOKEN_CORRUPT;
    case BLOCK_TOKEN_REVOKED:
        return SENSE_TOKEN_REVOKED;
    case BLOCK_TOKEN_EXPIRED:
        return SENSE_TOKEN_EXPIRED;
    case BLOCK_TOKEN_DELETED:
        return SENSE_TOKEN_DELETED;
    }
    return SENSE_NONE;
}

/* Each event is a unit attention. */
enum scsi_sense_code sense_of_event(enum block_event event) {
    static const enum scsi_sense_code codes[] = {
        [EVENT_POWER_ON] = SENSE_POWER_ON_OR_RESET,
        [EVENT_DISK_RESET] = SENSE_LUN_RESET,
        [EVENT_NEXUS_LOSS] = SENSE_NEXUS_LOSS,
        [EVENT_BECAME_READY] = SENSE_BECAME_READY,
        [EVENT_CAPACITY_CHANGED] = SENSE_CAPACITY_CHANGED,
        [EVENT_PORT_STATE_CHANGED] = SENSE_ACCESS_STATE_CHANGED,
        [EVENT_REGISTRATIONS_PREEMPTED] = SENSE_REGISTRATIONS_PREEMPTED,
        [EVENT_RESERVATIONS_PREEMPTED] = SENSE_RESERVATIONS_PREEMPTED,
        [EVENT_RESERVATIONS_RELEASED] = SENSE_RESERVATIONS_RELEASED,
        [EVENT_SETTINGS_CHANGED] = SENSE_MODE_CHANGED,
        [EVENT_MAP_CHANGED] = SENSE_LUNS_CHANGED,
        [EVENT_NONE] = SENSE_NONE,
    };
    return codes[event];
}

static bool is_in_command(const struct block_task *task) {
    return task->result == BLOCK_FRONT_END_STATUS || task->result == BLOCK_FRONT_END_ERROR;
}

enum scsi_status status_of_task(const struct block_task *task) {
    switch (task->result) {
    case BLOCK_OK:
        return SCSI_STATUS_GOOD;
    case BLOCK_ABORTED:
        return SCSI_STATUS_TASK_ABORTED;
    case BLOCK_BUSY:
        return SCSI_STATUS_BUSY;
    case BLOCK_QUEUE_FULL:
        return SCSI_STATUS_TASK_SET_FULL;
    case BLOCK_CONFLICT:
        return SCSI_STATUS_RESERVATION_CONFLICT;
    default:
        return is_in_command(task) ? command_of(task)->status : SCSI_STATUS_CHECK_CONDITION;
    }
}

uint32_t sense_of_task(const struct block_task *task) {
    if (is_in_command(task))
        return scsi_sense_parse(command_of(task)->sense, command_of(task)->sense_bytes);
    if (task->result == BLOCK_EVENT)
        return sense_of_event(task->detail);
    return sense_of_result(task->result);
}

static void set_information(const struct block_task *task, uint32_t information) {
    struct scsi_command *command = command_of(task);
    if (task->path->settings.extended_errors) {
        uint8_t *descriptor = add_descriptor(command, DESCRIPTOR_INFORMATION, 12);
        descriptor[2] = VALID;
        put_be64(descriptor + 4, information);
    } else {
        command->sense[0] |= VALID;
        put_be32(command->sense + 3, information);
    }
}

void status_encode(const struct block_task *task) {
    struct scsi_command *command = command_of(task);
    if (is_in_command(task))
        return;
    command->status = (uint8_t)status_of_task(task);
    command->sense_bytes = 0;
    if (command->status == SCSI_STATUS_CHECK_CONDITION)
        set_sense(task, sense_of_task(task));
    if (task->result == BLOCK_MISCOMPARE)
        set_information(task, task->detail);
}
