/* REPORT SUPPORTED OPERATION CODES and REPORT SUPPORTED TASK MANAGEMENT FUNCTIONS. */
#include "scsi/command/operation.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"

enum {
    REPORT_ALL,
    REPORT_OPCODE,
    REPORT_ACTION,
    REPORT_EITHER,
    WITH_TIMEOUTS = 0x80, /* RCTD in the CDB, and CTDP in the reply */
    DESCRIPTOR_BYTES = 8,
    TIMEOUTS_BYTES = 12,
    NOT_SUPPORTED = 1,
    SUPPORTED = 3,
};

/* Both timeouts are left unspecified, since they are the store's. */
static size_t put_timeouts(uint8_t *descriptor) {
    put_be16(descriptor, TIMEOUTS_BYTES - 2);
    return TIMEOUTS_BYTES;
}

static size_t describe_all(const struct block_task *task, uint8_t *reply, bool with_timeouts) {
    const struct operation_table *table = operations_of(task->path);
    uint8_t *next = reply + 4;
    for (size_t i = 0; i < table->count; i++) {
        const uint8_t *usage = table->operations[i].usage;
        if (!operation_is_offered(&table->operations[i], task->path))
            continue;
        bool has_action = opcode_has_actions(usage[0]);
        next[0] = usage[0];
        next[3] = has_action ? usage[1] & SCSI_CDB_ACTION_MASK : 0;
        next[5] = (with_timeouts ? 0x02 : 0) | (has_action ? 0x01 : 0); /* CTDP and SERVACTV */
        next[7] = (uint8_t)opcode_cdb_bytes(usage[0]);
        next += DESCRIPTOR_BYTES;
        if (with_timeouts)
            next += put_timeouts(next);
    }
    put_be32(reply, (uint32_t)(next - reply - 4));
    return (size_t)(next - reply);
}

static size_t describe_one(const struct block_task *task, uint8_t *reply, bool with_timeouts) {
    const uint8_t *cdb = cdb_of(task);
    const struct operation *operation =
        operation_find(operations_of(task->path), cdb[3], get_be16(cdb + 4));
    if (!operation_is_offered(operation, task->path)) {
        reply[1] = NOT_SUPPORTED;
        return 4;
    }
    size_t cdb_bytes = opcode_cdb_bytes(cdb[3]);
    reply[1] = with_timeouts ? WITH_TIMEOUTS | SUPPORTED : SUPPORTED;
    reply[3] = (uint8_t)cdb_bytes;
    memcpy(reply + 4, operation->usage, cdb_bytes);
    return 4 + cdb_bytes + (with_timeouts ? put_timeouts(reply + 4 + cdb_bytes) : 0);
}

/* An unknown operation code suits every form, and is reported as not supported. */
static bool form_suits_opcode(const struct operation_table *table, unsigned form, uint8_t opcode) {
    if (form == REPORT_OPCODE)
        return !opcode_has_actions(opcode);
    if (form == REPORT_ACTION)
        return opcode_has_actions(opcode) || !operation_find(table, opcode, 0);
    return form <= REPORT_EITHER;
}

void serve_report_opcodes(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    const struct operation_table *table = operations_of(task->path);
    unsigned form = cdb[2] & 0x07;
    bool with_timeouts = cdb[2] & WITH_TIMEOUTS;
    if (!form_suits_opcode(table, form, cdb[3])) {
        task_fail_cdb_bit(task, 2, 2);
        return;
    }
    uint8_t *reply = task_buffer(task, 4 + table->count * (DESCRIPTOR_BYTES + TIMEOUTS_BYTES));
    if (reply)
        task_reply(task,
                   form == REPORT_ALL ? describe_all(task, reply, with_timeouts)
                                      : describe_one(task, reply, with_timeouts),
                   get_be32(cdb + 6));
}

void serve_report_functions(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    bool extended = cdb[2] & 0x80; /* REPD */
    if (get_be32(cdb + 6) < 4) {
        task_fail_cdb(task, 6);
        return;
    }
    uint8_t *reply = task_buffer(task, 16);
    if (!reply)
        return;
    reply[0] = 0xde; /* the aborts, CLEAR TASK SET, both resets and QUERY TASK; not CLEAR ACA */
    reply[1] = 0x07; /* the other two queries and I_T NEXUS RESET */
    reply[3] = extended ? 12 : 0;
    task_reply(task, extended ? 16 : 4, get_be32(cdb + 6));
}
