/* What a command's status means to a client. */
#pragma once

#include "base/error.h"
#include "scsi/initiator.h"

enum status_verdict {
    VERDICT_GOOD,
    VERDICT_ATTENTION,  /* it was not carried out, or was cut short: send it again */
    VERDICT_BUSY,       /* the same, after a pause */
    VERDICT_OTHER_PATH, /* another path may reach the disk */
    VERDICT_UNSUPPORTED,
    VERDICT_FAILED,
};

/* Unless it is good, `error` says why. */
enum status_verdict status_judge(const struct initiator_command *command, struct error *error);

/* Whether a sense code may mean that the LUN is no longer the disk that it was. */
bool sense_casts_doubt(uint32_t sense);

bool sense_is_power_on(uint32_t sense); /* so the write cache may be lost */

uint32_t status_sense(const struct initiator_command *command); /* 0 without CHECK CONDITION */
