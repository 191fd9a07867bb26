#include "client/scsi/status.h"

#include "scsi/wire.h"

#include <errno.h>

enum { EXACT = 0xffffff, ANY_QUALIFIER = 0xffff00, ANY_CODE = 0xff0000 };
#define KEY(key) ((uint32_t)(key) << 16)

/* The first row that matches applies. */
static const struct {
    uint32_t sense, mask;
    enum driver_status status;
    int code;
    const char *text;
} meanings[] = {
    {KEY(SCSI_KEY_RECOVERED_ERROR), ANY_CODE, DRIVER_GOOD, 0, ""},
    {KEY(SCSI_KEY_UNIT_ATTENTION), ANY_CODE, DRIVER_RETRY, EIO,
     "the disk keeps announcing changes"},
    {SENSE_BECOMING_READY, EXACT, DRIVER_BUSY, EBUSY, "the disk is still becoming ready"},
    {SENSE_TRANSITIONING, EXACT, DRIVER_BUSY, EBUSY, "the path is changing state"},
    {SENSE_STANDBY, EXACT, DRIVER_OTHER_PATH, ENODEV, "this path is on standby"},
    {SENSE_UNAVAILABLE, EXACT, DRIVER_OTHER_PATH, ENODEV, "this path is unavailable"},
    {KEY(SCSI_KEY_NOT_READY), ANY_CODE, DRIVER_OTHER_PATH, ENODEV, "the disk is offline"},
    {SENSE_NO_SUCH_LUN, ANY_QUALIFIER, DRIVER_FAILED, ENXIO, "the target has no such LUN"},
    {SENSE_LBA_OUT_OF_RANGE, ANY_QUALIFIER, DRIVER_FAILED, EINVAL, "it passes the end of the disk"},
    {SENSE_INVALID_OPCODE, EXACT, DRIVER_UNSUPPORTED, EOPNOTSUPP, "the disk lacks the command"},
    {KEY(SCSI_KEY_ILLEGAL_REQUEST), ANY_CODE, DRIVER_UNSUPPORTED, EINVAL,
     "the disk refused the command"},
    {SENSE_SPACE_ALLOCATION_FAILED, EXACT, DRIVER_FAILED, ENOSPC,
     "the storage behind the disk is full"},
    {KEY(SCSI_KEY_DATA_PROTECT), ANY_CODE, DRIVER_FAILED, EROFS, "the disk is write-protected"},
    {KEY(SCSI_KEY_MEDIUM_ERROR), ANY_CODE, DRIVER_FAILED, EIO, "the disk reported a medium error"},
    {KEY(SCSI_KEY_HARDWARE_ERROR), ANY_CODE, DRIVER_FAILED, EIO,
     "the disk reported a hardware error"},
    {KEY(SCSI_KEY_ABORTED_COMMAND), ANY_CODE, DRIVER_RETRY, EIO, "the target aborted the command"},
    {0, 0, DRIVER_FAILED, EIO, "the disk reported an error"},
};

static enum driver_status classify_sense(uint32_t sense, struct error *error) {
    size_t i = 0;
    while ((sense ^ meanings[i].sense) & meanings[i].mask)
        i++;
    fail(error, meanings[i].code, "%s (sense %x/%02x/%02x)", meanings[i].text, sense >> 16,
         sense >> 8 & 0xff, sense & 0xff);
    return meanings[i].status;
}

enum driver_status status_classify(const struct initiator_command *command, struct error *error) {
    switch (command->status) {
    case SCSI_STATUS_GOOD:
        return DRIVER_GOOD;
    case SCSI_STATUS_CHECK_CONDITION:
        return classify_sense(scsi_sense_parse(command->sense, command->sense_bytes), error);
    case SCSI_STATUS_BUSY:
    case SCSI_STATUS_TASK_SET_FULL:
        fail(error, EBUSY, "the disk stayed busy");
        return DRIVER_BUSY;
    case SCSI_STATUS_TASK_ABORTED:
        fail(error, EIO, "another host keeps aborting the command");
        return DRIVER_RETRY;
    case SCSI_STATUS_RESERVATION_CONFLICT:
        fail(error, EBADE, "another host has reserved the disk");
        return DRIVER_FAILED;
    default:
        fail(error, EIO, "the disk gave the unknown status %#x", command->status);
        return DRIVER_FAILED;
    }
}

uint32_t status_sense(const struct initiator_command *command) {
    return command->status == SCSI_STATUS_CHECK_CONDITION
               ? scsi_sense_parse(command->sense, command->sense_bytes)
               : 0;
}

/* Every unit attention may, except the few that are known to be about something else. */
bool sense_may_mean_other_disk(uint32_t sense) {
    enum { COMMANDS_CLEARED = 0x062f00 };
    if (sense >> 16 != SCSI_KEY_UNIT_ATTENTION)
        return (sense & ANY_QUALIFIER) == SENSE_NO_SUCH_LUN;
    return sense != SENSE_RESERVATIONS_PREEMPTED && sense != SENSE_RESERVATIONS_RELEASED &&
           sense != SENSE_REGISTRATIONS_PREEMPTED && sense != SENSE_ACCESS_STATE_CHANGED &&
           (sense & ANY_QUALIFIER) != COMMANDS_CLEARED;
}

bool sense_is_power_on(uint32_t sense) {
    enum { POWER_ON = 0x062901 };
    return sense == SENSE_POWER_ON_OR_RESET || sense == POWER_ON;
}
