/* A SCSI command has two lengths: what its CDB wants moved, and what the host's transport expects.
 * The lesser is moved, and the residual tells the host of any difference. */
#pragma once

#include "scsi/command/status.h"

/* Declares how much the CDB wants moved, and sets the task's `total_bytes`. False, with the task
 * ended, if the host expects to receive what it must send. */
static inline bool task_want(struct block_task *task, enum scsi_direction direction,
                             uint64_t wanted_bytes) {
    struct scsi_command *command = command_of(task);
    /* A host that gave no room for a reply gets none, and a residual that says so. */
    if (direction == SCSI_DATA_IN && command->direction == SCSI_DATA_OUT)
        wanted_bytes = 0;
    command->wanted_bytes = wanted_bytes;
    task->total_bytes = (uint32_t)min64(wanted_bytes, command->expected_bytes);
    return command->direction == direction || !task->total_bytes ||
           task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
}

/* The same for data from the host, of which a part would be no use. */
bool task_want_all(struct block_task *task, uint32_t wanted_bytes);

/* Sends the start of the task's buffer, cut to the CDB's ALLOCATION LENGTH, and ends the task. */
void task_reply(struct block_task *task, size_t length_bytes, uint32_t allocation_bytes);

/* Receives a whole parameter list into a new buffer of at least `size_bytes`. */
void task_receive_list(struct block_task *task, uint32_t length_bytes, size_t size_bytes,
                       task_step *next);
