/* Commands for a real SCSI device. To the device all hosts are one, so whatever tells hosts apart
 * is still served here: LUN lists, reservations and read-only flags. */
#pragma once

#include "scsi/command/operation.h"

/* False for a command that is not for the device. `operation` is NULL if the table lacks it. */
bool passthrough_dispatch(struct block_task *task, const struct operation *operation);
