/* Statuses and sense data. */
#include "block/task/task.h"

enum {
    FIXED_SENSE_BYTES = 18,
    DESCRIPTOR_SENSE_BYTES = 8,
    DESCRIPTOR_INFORMATION = 0x00,
    DESCRIPTOR_KEY_SPECIFIC = 0x02,
    FIELD_VALID = 0x80,
    POINTER_IN_CDB = 0x40,
    POINTER_HAS_BIT = 0x08,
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

void task_finish(struct block_task *task) {
    task->ending = true;
}

bool task_end(struct block_task *task, enum scsi_status status) {
    if (!task->ending) {
        task->command->status = (uint8_t)status;
        task->command->sense_bytes = 0;
    }
    task->ending = true;
    return false;
}

/* False if the task has its status already. */
static bool set_sense(struct block_task *task, enum scsi_sense_code code) {
    if (task->ending)
        return false;
    task_end(task, SCSI_STATUS_CHECK_CONDITION);
    /* SPC-4 wants resets and changed mode pages in fixed format, since either may change it. */
    bool always_fixed = code >> 8 == SENSE_POWER_ON_OR_RESET >> 8 || code == SENSE_MODE_CHANGED;
    task->command->sense_bytes = sense_encode(
        task->command->sense, task->path->settings.extended_errors && !always_fixed, code);
    return true;
}

bool task_fail(struct block_task *task, enum scsi_sense_code code) {
    set_sense(task, code);
    return false;
}

static bool fail_at(struct block_task *task, enum scsi_sense_code code, unsigned flags,
                    size_t byte) {
    if (!set_sense(task, code))
        return false;
    uint8_t *pointer = task->path->settings.extended_errors
                           ? add_descriptor(task->command, DESCRIPTOR_KEY_SPECIFIC, 8) + 4
                           : task->command->sense + 15;
    pointer[0] = (uint8_t)(FIELD_VALID | flags);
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
    return fail_at(task, SENSE_INVALID_CDB_FIELD, POINTER_IN_CDB | POINTER_HAS_BIT | bit, byte);
}

bool task_fail_parameter(struct block_task *task, size_t byte) {
    return fail_at(task, SENSE_INVALID_PARAMETER, 0, byte);
}

bool task_miscompare(struct block_task *task, uint32_t offset_bytes) {
    if (!set_sense(task, SENSE_MISCOMPARE))
        return false;
    if (task->path->settings.extended_errors) {
        uint8_t *descriptor = add_descriptor(task->command, DESCRIPTOR_INFORMATION, 12);
        descriptor[2] = FIELD_VALID;
        put_be64(descriptor + 4, offset_bytes);
    } else {
        task->command->sense[0] |= FIELD_VALID;
        put_be32(task->command->sense + 3, offset_bytes);
    }
    return false;
}

bool task_refuse(struct block_task *task, unsigned conditions) {
    enum scsi_sense_code code = condition_sense(conditions);
    return code ? task_fail(task, code) : task_end(task, SCSI_STATUS_RESERVATION_CONFLICT);
}

/* NOT READY for the far end of a copy would make the host give up a path that works. */
bool task_refuse_path(struct block_task *task, const struct path *path, unsigned conditions) {
    if (path != task->path && scsi_sense_key(condition_sense(conditions)) == SCSI_KEY_NOT_READY)
        return task_fail(task, SENSE_COPY_TARGET_UNREACHABLE);
    return task_refuse(task, conditions);
}
