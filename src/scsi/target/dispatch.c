#include "scsi/target/dispatch.h"

#include "block/control/cluster.h"
#include "block/task/gate.h"
#include "scsi/command/status.h"
#include "scsi/sbc/sbc.h"
#include "scsi/spc/spc.h"
#include "scsi/target/passthrough.h"

#define ANY16 0xff, 0xff
#define ANY32 ANY16, ANY16
#define ANY64 ANY32, ANY32

/* What follows byte 1 in a command that names blocks: address, count and group number. */
#define BLOCKS_10 ANY32, 0x3f, ANY16
#define BLOCKS_12 ANY32, ANY32, 0x3f
#define BLOCKS_16 ANY64, ANY32, 0x3f

#define RESERVE_IN(action) SCSI_OP_PERSISTENT_RESERVE_IN, action, 0, 0, 0, 0, 0, ANY16
#define RESERVE_OUT(action) SCSI_OP_PERSISTENT_RESERVE_OUT, action, 0xff, 0, 0, ANY32

enum {
    DPO_FUA = 0x1a, /* and the obsolete FUA_NV */
    /* For what a host asks while it finds a disk, which a standby port must answer too. */
    STOPS_PROBE = STOPS_PORT | STOP_OFFLINE,
    STOPS_SETTINGS = STOPS_PORT | STOP_RESERVED,
    CONTROL_REFUSED_BITS = 0x07, /* NACA, and the obsolete flag and link */
};

static const struct operation operations[] = {
    {task_finish, STOPS_MEDIUM, {SCSI_OP_TEST_UNIT_READY}},
    {serve_request_sense, 0, {SCSI_OP_REQUEST_SENSE, 0x01, 0, 0, 0xff}},
    {serve_read, STOPS_READ, {SCSI_OP_READ_6, 0x1f, ANY16, 0xff}},
    {serve_write, STOPS_WRITE, {SCSI_OP_WRITE_6, 0x1f, ANY16, 0xff}},
    {serve_inquiry, 0, {SCSI_OP_INQUIRY, 0x01, 0xff, ANY16}},
    {serve_mode_select,
     STOPS_SETTINGS | STOP_WRITE_EXCLUDED | STOP_READER,
     {SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 0xff}},
    {serve_reserve, STOPS_MEDIUM | STOP_READER, {SCSI_OP_RESERVE_6}},
    {serve_release, STOPS_PORT, {SCSI_OP_RELEASE_6}},
    {serve_mode_sense,
     STOPS_SETTINGS | STOP_ACCESS_EXCLUDED,
     {SCSI_OP_MODE_SENSE_6, 0x08, ANY16, 0xff}},
    {serve_start_stop_unit, STOPS_MEDIUM, {SCSI_OP_START_STOP_UNIT, 0x01, 0, 0, 0x05}},
    {serve_send_diagnostic, STOPS_CONTROL, {SCSI_OP_SEND_DIAGNOSTIC, 0x17}},
    {serve_prevent_allow, STOPS_PORT | STOP_STANDBY, {SCSI_OP_PREVENT_ALLOW, 0, 0, 0, 0x01}},
    {serve_read_capacity_10, STOPS_PROBE, {SCSI_OP_READ_CAPACITY_10, 0, ANY32, 0, 0, 0x01}},
    {serve_read, STOPS_READ, {SCSI_OP_READ_10, DPO_FUA, BLOCKS_10}},
    {serve_write, STOPS_WRITE, {SCSI_OP_WRITE_10, DPO_FUA, BLOCKS_10}},
    {serve_write_and_verify, STOPS_WRITE, {SCSI_OP_WRITE_AND_VERIFY_10, 0x12, BLOCKS_10}},
    {serve_verify, STOPS_READ, {SCSI_OP_VERIFY_10, 0x16, BLOCKS_10}},
    {serve_prefetch, STOPS_READ, {SCSI_OP_PREFETCH_10, 0x02, BLOCKS_10}},
    {serve_synchronize_cache, STOPS_CONTROL, {SCSI_OP_SYNCHRONIZE_CACHE_10, 0x06, BLOCKS_10}},
    {serve_read_defect_data, STOPS_READ, {SCSI_OP_READ_DEFECT_DATA_10, 0, 0x1f, 0, 0, 0, 0, ANY16}},
    {serve_write_same, STOPS_WRITE, {SCSI_OP_WRITE_SAME_10, 0x08, BLOCKS_10}},
    {serve_unmap, STOPS_WRITE | STOP_THICK, {SCSI_OP_UNMAP, 0, 0, 0, 0, 0, 0x3f, ANY16}},
    {serve_log_sense, STOPS_PORT, {SCSI_OP_LOG_SENSE, 0, ANY16, 0, ANY16, ANY16}},
    {serve_mode_select,
     STOPS_SETTINGS | STOP_WRITE_EXCLUDED | STOP_READER,
     {SCSI_OP_MODE_SELECT_10, 0x10, 0, 0, 0, 0, 0, ANY16}},
    {serve_reserve, STOPS_MEDIUM | STOP_READER, {SCSI_OP_RESERVE_10}},
    {serve_release, STOPS_PORT, {SCSI_OP_RELEASE_10}},
    {serve_mode_sense,
     STOPS_SETTINGS | STOP_ACCESS_EXCLUDED,
     {SCSI_OP_MODE_SENSE_10, 0x18, ANY16, 0, 0, 0, ANY16}},
    {serve_reserve_in, STOPS_PROBE, {RESERVE_IN(SCSI_ACTION_READ_KEYS)}},
    {serve_reserve_in, STOPS_PROBE, {RESERVE_IN(SCSI_ACTION_READ_RESERVATION)}},
    {serve_reserve_in, STOPS_PROBE, {RESERVE_IN(SCSI_ACTION_REPORT_CAPABILITIES)}},
    {serve_reserve_in, STOPS_PROBE, {RESERVE_IN(SCSI_ACTION_READ_FULL_STATUS)}},
    {serve_reserve_out, STOPS_PROBE, {RESERVE_OUT(SCSI_ACTION_REGISTER)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_RESERVE)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_RELEASE)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_CLEAR)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_PREEMPT)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_PREEMPT_AND_ABORT)}},
    {serve_reserve_out, STOPS_PROBE, {RESERVE_OUT(SCSI_ACTION_REGISTER_AND_IGNORE_KEY)}},
    {serve_reserve_out, STOPS_PROBE | STOP_READER, {RESERVE_OUT(SCSI_ACTION_REGISTER_AND_MOVE)}},
    {serve_extended_copy,
     STOPS_CONTROL | STOP_NO_COPIES,
     {SCSI_OP_COPY_OUT, SCSI_ACTION_EXTENDED_COPY, 0, 0, 0, 0, 0, 0, 0, 0, ANY32}},
    {serve_populate_token,
     STOPS_READ | STOP_SHARED | STOP_NO_COPIES,
     {SCSI_OP_COPY_OUT, SCSI_ACTION_POPULATE_TOKEN, 0, 0, 0, 0, ANY32, ANY32, 0x3f}},
    {serve_write_using_token,
     STOPS_WRITE | STOP_SHARED | STOP_NO_COPIES,
     {SCSI_OP_COPY_OUT, SCSI_ACTION_WRITE_USING_TOKEN, 0, 0, 0, 0, ANY32, ANY32, 0x3f}},
    {serve_abort_copy,
     STOPS_CONTROL | STOP_NO_COPIES,
     {SCSI_OP_COPY_OUT, SCSI_ACTION_COPY_OPERATION_ABORT, ANY32}},
    {serve_copy_status,
     STOPS_READ | STOP_NO_COPIES,
     {SCSI_OP_COPY_IN, SCSI_ACTION_COPY_STATUS_LID1, 0xff, 0, 0, 0, 0, 0, 0, 0, ANY32}},
    {serve_copy_parameters,
     STOPS_READ | STOP_NO_COPIES,
     {SCSI_OP_COPY_IN, SCSI_ACTION_COPY_OPERATING_PARAMETERS, ANY32, 0, 0, 0, 0, ANY32}},
    {serve_copy_status,
     STOPS_READ | STOP_NO_COPIES,
     {SCSI_OP_COPY_IN, SCSI_ACTION_COPY_STATUS_LID4, ANY32, 0, 0, 0, 0, ANY32}},
    {serve_copy_status,
     STOPS_READ | STOP_NO_COPIES,
     {SCSI_OP_COPY_IN, SCSI_ACTION_ROD_TOKEN_INFORMATION, ANY32, 0, 0, 0, 0, ANY32}},
    {serve_read, STOPS_READ, {SCSI_OP_READ_16, DPO_FUA, BLOCKS_16}},
    {serve_compare_and_write,
     STOPS_WRITE | STOP_NO_COMPARE,
     {SCSI_OP_COMPARE_AND_WRITE, DPO_FUA, ANY64, 0, 0, 0, 0xff, 0x3f}},
    {serve_write, STOPS_WRITE, {SCSI_OP_WRITE_16, DPO_FUA, BLOCKS_16}},
    {serve_orwrite, STOPS_WRITE | STOP_SHARED, {SCSI_OP_ORWRITE_16, DPO_FUA, BLOCKS_16}},
    {serve_write_and_verify, STOPS_WRITE, {SCSI_OP_WRITE_AND_VERIFY_16, 0x12, BLOCKS_16}},
    {serve_verify, STOPS_READ, {SCSI_OP_VERIFY_16, 0x16, BLOCKS_16}},
    {serve_prefetch, STOPS_READ, {SCSI_OP_PREFETCH_16, 0x02, BLOCKS_16}},
    {serve_synchronize_cache, STOPS_CONTROL, {SCSI_OP_SYNCHRONIZE_CACHE_16, 0x06, BLOCKS_16}},
    {serve_write_same, STOPS_WRITE, {SCSI_OP_WRITE_SAME_16, 0x09, BLOCKS_16}},
    {serve_read_capacity_16,
     STOPS_PROBE,
     {SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_READ_CAPACITY_16, ANY64, ANY32, 0x01}},
    {serve_get_lba_status,
     STOPS_READ,
     {SCSI_OP_SERVICE_ACTION_IN_16, SCSI_ACTION_GET_LBA_STATUS, ANY64, ANY32}},
    {serve_report_luns, 0, {SCSI_OP_REPORT_LUNS, 0, 0xff, 0, 0, 0, ANY32}},
    {serve_report_port_groups,
     STOPS_ALWAYS | STOP_NO_PORT_STATES,
     {SCSI_OP_MAINTENANCE_IN, 0x20 | SCSI_ACTION_PORT_GROUPS, 0, 0, 0, 0, ANY32}},
    {serve_report_opcodes,
     STOPS_PORT,
     {SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_REPORT_OPCODES, 0x87, 0xff, ANY16, ANY32}},
    {serve_report_functions,
     STOPS_PORT,
     {SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_REPORT_FUNCTIONS, 0x80, 0, 0, 0, ANY32}},
    {serve_set_port_groups,
     STOPS_ALWAYS | STOP_NO_EXPLICIT_TRANSITIONS | STOP_TRANSITIONING | STOP_RESERVED |
         STOP_WRITE_EXCLUDED,
     {SCSI_OP_MAINTENANCE_OUT, SCSI_ACTION_PORT_GROUPS, 0, 0, 0, 0, ANY32}},
    {serve_read, STOPS_READ, {SCSI_OP_READ_12, DPO_FUA, BLOCKS_12}},
    {serve_write, STOPS_WRITE, {SCSI_OP_WRITE_12, DPO_FUA, BLOCKS_12}},
    {serve_write_and_verify, STOPS_WRITE, {SCSI_OP_WRITE_AND_VERIFY_12, 0x12, BLOCKS_12}},
    {serve_verify, STOPS_READ, {SCSI_OP_VERIFY_12, 0x16, BLOCKS_12}},
    {serve_read_defect_data, STOPS_READ, {SCSI_OP_READ_DEFECT_DATA_12, 0x1f, ANY32, ANY32}},
};
const struct operation_table scsi_operations = {operations, array_length(operations)};

/* Derived from the table, once. */
static const struct operation *first_of_opcode[UINT8_MAX + 1];
static bool has_actions[UINT8_MAX + 1];
static uint8_t refused_bits[array_length(operations)][SCSI_CDB_BYTES];

static void index_operations(void) {
    for (size_t i = array_length(operations); i-- > 0;) {
        const uint8_t *usage = operations[i].usage;
        unsigned control_byte = opcode_cdb_bytes(usage[0]) - 1;
        first_of_opcode[usage[0]] = &operations[i];
        has_actions[usage[0]] = opcode_has_actions(usage[0]);
        for (unsigned byte = 1; byte < control_byte; byte++)
            refused_bits[i][byte] = (uint8_t)~usage[byte];
        refused_bits[i][control_byte] = CONTROL_REFUSED_BITS;
    }
}

void dispatch_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, index_operations);
}

static const struct operation *operation_of(const uint8_t *cdb) {
    if (has_actions[cdb[0]])
        return operation_find(&scsi_operations, cdb[0], cdb[1] & SCSI_CDB_ACTION_MASK);
    return first_of_opcode[cdb[0]];
}

static bool check_reserved_bits(struct block_task *task, const struct operation *operation) {
    const uint8_t *cdb = cdb_of(task), *refused = refused_bits[operation - operations];
    if (!((get_be64(cdb) & get_be64(refused)) | (get_be64(cdb + 8) & get_be64(refused + 8))))
        return true;
    unsigned byte = 1;
    while (!(cdb[byte] & refused[byte]))
        byte++;
    return task_fail_cdb_bit(task, byte, 31U - (unsigned)__builtin_clz(cdb[byte] & refused[byte]));
}

static void refuse_unknown(struct block_task *task) {
    if (!task_admit(task, STOPS_ALWAYS))
        return;
    if (first_of_opcode[cdb_of(task)[0]])
        task_fail_cdb_bit(task, 1, 4);
    else
        task_fail_field(task, SENSE_INVALID_OPCODE, true, 0);
}

static bool is_for_the_store(task_step *serve) {
    return serve == serve_read || serve == serve_write || serve == serve_write_same ||
           serve == serve_unmap || serve == serve_compare_and_write ||
           serve == serve_synchronize_cache;
}

/* A fenced gateway's store refuses reads and writes, so those need no check of the lease. */
static bool may_answer_for_cluster(struct block_task *task, const struct operation *operation) {
    bool is_refused = task->path->conditions & operation->stopped_by;
    if (is_for_the_store(operation->serve) && !is_refused)
        return true;
    bool is_always_answered = !operation->stopped_by; /* such as INQUIRY */
    return is_always_answered || cluster_confirm_task(task);
}

void dispatch_command(struct block_task *task) {
    const struct operation *operation = operation_of(cdb_of(task));
    if (task->path->passthrough && passthrough_dispatch(task, operation))
        return;
    if (!operation) {
        refuse_unknown(task);
        return;
    }
    if (task->path->cluster && !may_answer_for_cluster(task, operation))
        return;
    if (task_admit(task, operation->stopped_by) && check_reserved_bits(task, operation))
        operation->serve(task);
}
