/* Statuses and sense data (SPC-4 4.5). */
#pragma once

#include "scsi/command/command.h"

/* Each of these ends the task with CHECK CONDITION, unless it is ending already, and returns false.
 * They are for faults that only SCSI can name. The block layer's own results go through task_end.
 */

bool task_fail(struct block_task *task, enum scsi_sense_code code);

/* These add a field pointer, to a byte of the CDB or of the parameter list. */
bool task_fail_field(struct block_task *task, enum scsi_sense_code code, bool in_cdb, size_t byte);
bool task_fail_cdb(struct block_task *task, unsigned byte); /* INVALID FIELD IN CDB */
bool task_fail_cdb_bit(struct block_task *task, unsigned byte, unsigned bit);
bool task_fail_parameter(struct block_task *task, size_t byte); /* ... IN PARAMETER LIST */

/* The status and the sense code that the task's result stands for. */
enum scsi_status status_of_task(const struct block_task *task);
uint32_t sense_of_task(const struct block_task *task);

/* Puts both into the task's command. It may be repeated. */
void status_encode(const struct block_task *task);

/* SENSE_NONE for a result that has a status of its own, and for EVENT_NONE. */
enum scsi_sense_code sense_of_result(enum block_result result);
enum scsi_sense_code sense_of_event(enum block_event event);

/* Writes sense data with no further fields, and returns its length. */
uint8_t sense_encode(uint8_t *sense, bool descriptor_format, enum scsi_sense_code code);
