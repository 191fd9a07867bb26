/* What the code for each SCSI command starts from. A command is served by a step of its block task,
 * which decodes the CDB, and either builds the reply itself or starts an operation of the block
 * layer. */
#pragma once

#include "block/task/buffers.h"
#include "scsi/transport.h"
#include "scsi/wire.h"

#define PARAMETER_BYTES_MAX (64 * KIB) /* of a parameter list */

/* The top three bits of an operation code give its group, and so the length of its CDB. */
enum { OPCODE_GROUP_6 = 0, OPCODE_GROUP_16 = 4, OPCODE_GROUP_12 = 5 };

static inline unsigned opcode_group(uint8_t opcode) {
    return opcode >> 5;
}

static inline unsigned opcode_cdb_bytes(uint8_t opcode) {
    static const uint8_t lengths[] = {6, 10, 10, 16, 16, 12, 16, 16};
    return lengths[opcode_group(opcode)];
}

static inline struct scsi_command *command_of(const struct block_task *task) {
    return task->command;
}

static inline const uint8_t *cdb_of(const struct block_task *task) {
    return command_of(task)->cdb;
}

/* An iSCSI initiator port is a name and an ISID, and an SRP one is an identifier alone. */
#define SCSI_ISCSI_KIND REGISTRANT_NAMED_HOST
#define SCSI_SRP_KIND REGISTRANT_UNIQUE_ID

static inline bool registrant_is_srp(const struct registrant *registrant) {
    return registrant->kind == SCSI_SRP_KIND;
}
