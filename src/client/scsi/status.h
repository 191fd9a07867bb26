/* What a SCSI command's status and sense data mean to a client. A sense code is the sense key, the
 * ASC and the ASCQ, as 0xKKAAQQ. */
#pragma once

#include "client/block/driver.h"
#include "scsi/initiator.h"

/* Of a command that was answered. Unless it is good, `error` says why. */
enum driver_status status_classify(const struct initiator_command *command, struct error *error);

uint32_t status_sense(const struct initiator_command *command); /* 0 without CHECK CONDITION */

/* Whether the LUN may no longer be the disk that it was. */
bool sense_may_mean_other_disk(uint32_t sense);

bool sense_is_power_on(uint32_t sense); /* so the write cache may be lost */
