/* Finding the operation that a CDB names, checking the command, and serving it. */
#pragma once

#include "scsi/command/operation.h"

extern const struct operation_table scsi_operations;

void dispatch_init(void); /* before the first dispatch; may repeat, on any thread */
task_step dispatch_command;
