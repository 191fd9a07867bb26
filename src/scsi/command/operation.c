#include "scsi/command/operation.h"

bool opcode_has_actions(uint8_t opcode) {
    switch (opcode) {
    case SCSI_OP_PERSISTENT_RESERVE_IN:
    case SCSI_OP_PERSISTENT_RESERVE_OUT:
    case SCSI_OP_COPY_OUT:
    case SCSI_OP_COPY_IN:
    case SCSI_OP_SERVICE_ACTION_IN_16:
    case SCSI_OP_MAINTENANCE_IN:
    case SCSI_OP_MAINTENANCE_OUT:
        return true;
    default:
        return false;
    }
}

const struct operation *operation_find(const struct operation_table *table, uint8_t opcode,
                                       unsigned action) {
    bool has_actions = opcode_has_actions(opcode);
    for (size_t i = 0; i < table->count; i++) {
        const uint8_t *usage = table->operations[i].usage;
        if (usage[0] == opcode && (!has_actions || (usage[1] & SCSI_CDB_ACTION_MASK) == action))
            return &table->operations[i];
    }
    return NULL;
}
