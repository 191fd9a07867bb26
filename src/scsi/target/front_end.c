/* SCSI as a front end of the block layer: what a transport calls, and what the block layer calls.
 */
#include "block/session/management.h"
#include "block/session/paths.h"
#include "block/task/lifecycle.h"
#include "scsi/command/status.h"
#include "scsi/sbc/blocks.h"
#include "scsi/target/dispatch.h"
#include "scsi/target/operation_names.h"

#include <errno.h>

/* These pass from one enum to the other on every command, so they have the same numbers. */
_Static_assert((int)SCSI_SIMPLE == ORDER_SIMPLE && (int)SCSI_ORDERED == ORDER_ORDERED &&
                   (int)SCSI_HEAD_OF_QUEUE == ORDER_HEAD_OF_QUEUE,
               "a task attribute is an order");
_Static_assert((int)SCSI_STEP_OK == STEP_OK && (int)SCSI_STEP_LOST == STEP_LOST &&
                   (int)SCSI_STEP_CORRUPT == STEP_CORRUPT,
               "a transport's result is a step's");

static const struct scsi_transport *transport_of(const struct block_session *session) {
    return session->context;
}

/* NULL without memory. */
static struct path *path_of_lun(struct block_session *session, uint64_t lun) {
    uint16_t number;
    return scsi_lun_decode(lun, &number) ? path_find(session, number) : &session->absent;
}

/* ---- Commands ---- */

void scsi_submit(struct block_session *session, struct scsi_command *command,
                 const uint8_t *first_data, uint32_t first_data_bytes) {
    struct block_task *task = task_create(session, command, first_data, first_data_bytes);
    command->task = task;
    command->status = SCSI_STATUS_GOOD;
    command->sense_bytes = 0;
    command->wanted_bytes = 0;
    task->tag = command->tag;
    task->path = path_of_lun(session, command->lun);
    if (!task->path) {
        task->path = &session->absent;
        task_end(task, BLOCK_BUSY);
    }
    if (command->first_data_is_corrupt) {
        command->first_data_is_corrupt = false;
        task_end(task, BLOCK_DATA_CORRUPT);
    }
    if (command->attribute == SCSI_ACA) { /* no command may set NACA, so there is never an ACA */
        path_update(task->path);
        task_fail(task, SENSE_INVALID_MESSAGE);
    } else {
        task->order = (enum task_order)command->attribute;
    }
    task_start(task);
}

void scsi_step_done(struct scsi_command *command, enum scsi_step_result result) {
    task_step_done(command->task, (enum step_result)result);
}

/* `length_bytes` is what the CDB wanted if the command succeeded, and otherwise what was moved. */
static void set_residual(struct scsi_command *command, uint64_t length_bytes) {
    uint32_t expected_bytes = command->expected_bytes;
    command->overflow = length_bytes > expected_bytes;
    if (command->overflow)
        command->residual_bytes = (uint32_t)min64(length_bytes - expected_bytes, UINT32_MAX);
    else
        command->residual_bytes = expected_bytes - (uint32_t)length_bytes;
}

static void receive_data(struct block_task *task, uint8_t *buffer, uint32_t offset_bytes,
                         uint32_t length_bytes) {
    transport_of(task->session)->receive(task->command, buffer, offset_bytes, length_bytes);
}

static void send_data(struct block_task *task, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    struct scsi_command *command = command_of(task);
    const struct scsi_transport *transport = transport_of(task->session);
    if (with_status)
        set_residual(command, command->wanted_bytes);
    transport->send(command, data, offset_bytes, length_bytes, with_status);
}

static void respond(struct block_task *task) {
    struct scsi_command *command = command_of(task);
    if (task->result == BLOCK_OK) {
        set_residual(command, command->wanted_bytes);
    } else {
        status_encode(task);
        set_residual(command, task->moved_bytes);
    }
    transport_of(task->session)->respond(command);
}

static bool cancel(struct block_task *task) {
    return transport_of(task->session)->cancel(task->command);
}

static bool allows_zero_copy(struct block_task *task, uint8_t *memory, uint64_t memory_bytes,
                             uint64_t offset_bytes, uint32_t length_bytes) {
    return transport_of(task->session)
        ->allows_zero_copy(task->command, memory, memory_bytes, offset_bytes, length_bytes);
}

static void release(struct block_session *session, void *released) {
    struct scsi_command *command = released;
    command->task = NULL;
    transport_of(session)->release(command);
}

static bool written_range(const struct block_task *task, struct byte_range *range) {
    *range = blocks_written_by(task);
    return command_of(task)->direction == SCSI_DATA_OUT;
}

static void describe(const struct block_task *task, struct block_trace_record *record) {
    const struct scsi_command *command = command_of(task);
    record->operation = operation_name(command->cdb[0]);
    scsi_lun_decode(command->lun, &record->disk_number);
    record->bytes = command->expected_bytes;
    record->status = (uint8_t)status_of_task(task);
    record->status_detail = sense_of_task(task);
}

/* ---- Task management (SAM-5 7) ---- */

void scsi_manage(struct block_session *session, struct scsi_management *management) {
    static const enum function_kind kinds[] = {
        [SCSI_ABORT_TASK] = FUNCTION_ABORT_TASK,
        [SCSI_ABORT_TASK_SET] = FUNCTION_ABORT_TASKS,
        [SCSI_CLEAR_ACA] = FUNCTION_OTHER,
        [SCSI_CLEAR_TASK_SET] = FUNCTION_ABORT_TASKS, /* each nexus has a task set of its own */
        [SCSI_LUN_RESET] = FUNCTION_RESET_DISK,
        [SCSI_TARGET_RESET] = FUNCTION_RESET_DISKS,
        [SCSI_NEXUS_RESET] = FUNCTION_RESET_NEXUS,
        [SCSI_QUERY_TASK] = FUNCTION_QUERY_TASK,
        [SCSI_QUERY_TASK_SET] = FUNCTION_QUERY_TASKS,
        [SCSI_QUERY_ASYNCHRONOUS_EVENT] = FUNCTION_QUERY_EVENT,
    };
    enum function_kind kind = kinds[management->function];
    struct path *path =
        function_is_for_all_disks(kind) ? NULL : path_of_lun(session, management->lun);
    function_start(session, kind, path, management->tag, management);
}

static void function_done(void *request, enum function_result result) {
    static const enum scsi_function_result results[] = {
        [FUNCTION_COMPLETE] = SCSI_FUNCTION_COMPLETE,
        [FUNCTION_FOUND] = SCSI_FUNCTION_SUCCEEDED,
        [FUNCTION_NO_SUCH_TASK] = SCSI_FUNCTION_NO_SUCH_TASK,
        [FUNCTION_NO_SUCH_DISK] = SCSI_FUNCTION_NO_SUCH_LUN,
        [FUNCTION_NOT_SUPPORTED] = SCSI_FUNCTION_NOT_SUPPORTED,
        [FUNCTION_FAILED] = SCSI_FUNCTION_REJECTED,
    };
    struct scsi_management *management = request;
    management->done(management, results[result]);
}

/* ---- Sessions ---- */

static const struct scsi_front_end front_end = {
    .block = {.dispatch = dispatch_command,
              .receive = receive_data,
              .send = send_data,
              .respond = respond,
              .cancel = cancel,
              .allows_zero_copy = allows_zero_copy,
              .release = release,
              .written_range = written_range,
              .describe = describe,
              .function_done = function_done,
              .reasons = {.other_disk = "one of its LUNs now leads to another disk",
                          .other_file = "one of its LUNs now leads to another file or device",
                          .no_memory_for_map = "there is no memory for its new LUNs"}},
    .table = &scsi_operations,
};

struct block_session *scsi_session_open(struct block_server *server,
                                        const struct scsi_session_options *options,
                                        struct error *error) {
    bool is_srp = options->protocol == PROTOCOL_SRP;
    struct block_session_options block_options = {
        .front_end = &front_end.block,
        .context = options->transport,
        .shard = options->shard,
        .peer = options->peer,
        .pool = options->pool,
        .account = options->account,
        .commands_max = options->commands_max,
        .first_data_bytes_max = options->first_data_bytes_max,
        .target = options->target,
        .portal = options->portal,
        .map = options->luns,
        .host_kind = is_srp ? SCSI_SRP_KIND : SCSI_ISCSI_KIND,
        .host_name = options->host_name,
    };
    memcpy(block_options.host_id, options->host_port_id,
           is_srp ? SCSI_PORT_ID_BYTES : SCSI_ISID_BYTES);
    dispatch_init();
    struct block_session *session = block_session_open(server, &block_options);
    if (!session)
        fail(error, ENOMEM, "no memory for another SCSI session");
    return session;
}
