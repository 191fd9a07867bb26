/* Task management requests (RFC 7143 section 11.5). */
#include "iscsi/target/connection.h"

#include <stdlib.h>

struct iscsi_management {
    struct scsi_management management;
    struct iscsi_connection *connection;
    struct list_node node;
    uint32_t tag;
    unsigned function;
};

static void respond(struct iscsi_connection *connection, uint32_t tag,
                    enum iscsi_function_result result) {
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_MANAGEMENT_RESPONSE, ISCSI_FINAL, tag);
    header[ISCSI_RESULT] = (uint8_t)result;
    connection->mover->send(connection, header, NULL, 0);
}

/* A cold reset ends every session of the target. Only a host that may write all its disks, and so
 * could disturb the others anyway, is allowed to end theirs. */
static void end_sessions(struct iscsi_connection *connection, unsigned function) {
    if (function == ISCSI_TARGET_COLD_RESET &&
        host_rule_writes_all(connection->host.access.target, connection->host.access.rule))
        host_evict_others(&connection->host, "another host reset the target");
    if (function == ISCSI_TARGET_COLD_RESET || function == ISCSI_NEXUS_RESET)
        iscsi_connection_finish(connection, "it asked for a reset that ends its session");
}

static void done(struct scsi_management *management, enum scsi_function_result result) {
    static const enum iscsi_function_result results[] = {
        [SCSI_FUNCTION_COMPLETE] = ISCSI_FUNCTION_COMPLETE,
        [SCSI_FUNCTION_SUCCEEDED] = ISCSI_FUNCTION_SUCCEEDED,
        [SCSI_FUNCTION_NO_SUCH_TASK] = ISCSI_FUNCTION_NO_SUCH_TASK,
        [SCSI_FUNCTION_NO_SUCH_LUN] = ISCSI_FUNCTION_NO_SUCH_LUN,
        [SCSI_FUNCTION_NOT_SUPPORTED] = ISCSI_FUNCTION_NOT_SUPPORTED,
        [SCSI_FUNCTION_REJECTED] = ISCSI_FUNCTION_REJECTED,
    };
    struct iscsi_management *request =
        container_of(management, struct iscsi_management, management);
    struct iscsi_connection *connection = request->connection;
    list_remove(&request->node);
    if (connection->phase == PHASE_FULL_FEATURE) {
        respond(connection, request->tag, results[result]);
        if (result == SCSI_FUNCTION_COMPLETE)
            end_sessions(connection, request->function);
    }
    free(request);
}

/* A host may abort a command that it numbered but never sent. Its CmdSN then counts as received, or
 * the gap would stop every later command. */
static bool abort_unsent_command(struct iscsi_connection *connection, const uint8_t *header) {
    uint32_t cmd_sn = get_be32(header + ISCSI_REF_CMD_SN);
    if (cmd_sn != connection->exp_cmd_sn ||
        !iscsi_serial_before(cmd_sn, get_be32(header + ISCSI_CMD_SN)))
        return false;
    connection->exp_cmd_sn++;
    return true;
}

static void start(struct iscsi_management *request, const uint8_t *header) {
    static const enum scsi_function functions[] = {
        [ISCSI_ABORT_TASK] = SCSI_ABORT_TASK,
        [ISCSI_ABORT_TASK_SET] = SCSI_ABORT_TASK_SET,
        [ISCSI_CLEAR_ACA] = SCSI_CLEAR_ACA,
        [ISCSI_CLEAR_TASK_SET] = SCSI_CLEAR_TASK_SET,
        [ISCSI_LUN_RESET] = SCSI_LUN_RESET,
        [ISCSI_TARGET_WARM_RESET] = SCSI_TARGET_RESET,
        [ISCSI_TARGET_COLD_RESET] = SCSI_TARGET_RESET,
        [ISCSI_QUERY_TASK] = SCSI_QUERY_TASK,
        [ISCSI_QUERY_TASK_SET] = SCSI_QUERY_TASK_SET,
        [ISCSI_NEXUS_RESET] = SCSI_NEXUS_RESET,
        [ISCSI_QUERY_ASYNCHRONOUS_EVENT] = SCSI_QUERY_ASYNCHRONOUS_EVENT,
    };
    struct iscsi_connection *connection = request->connection;
    struct scsi_management *management = &request->management;
    *management = (struct scsi_management){
        .function = functions[request->function],
        .lun = get_be64(header + ISCSI_LUN),
        .tag = get_be32(header + ISCSI_REFERENCED_TAG),
        .done = done,
    };
    list_append(&connection->managements, &request->node);
    connection->abort_count += request->function <= ISCSI_TARGET_COLD_RESET;
    bool dropped = iscsi_task_drop_held(connection, management);
    if (request->function == ISCSI_ABORT_TASK &&
        (dropped || abort_unsent_command(connection, header)))
        done(management, SCSI_FUNCTION_COMPLETE);
    else
        scsi_manage(connection->session, management);
}

/* A management request cannot itself be aborted (RFC 7143 section 11.5.1). */
static bool is_acceptable(const struct iscsi_connection *connection, unsigned function,
                          const uint8_t *header) {
    unsigned count = 0;
    list_each (node, &connection->managements) {
        const struct iscsi_management *request = container_of(node, struct iscsi_management, node);
        if (function == ISCSI_ABORT_TASK && request->tag == get_be32(header + ISCSI_REFERENCED_TAG))
            return false;
        count++;
    }
    return count < ISCSI_MANAGEMENTS_MAX;
}

void iscsi_management_receive(struct iscsi_connection *connection, const uint8_t *header) {
    unsigned function = header[ISCSI_FLAGS] & ISCSI_FUNCTION_MASK;
    uint32_t tag = get_be32(header + ISCSI_TASK_TAG);
    if (function == ISCSI_TASK_REASSIGN) {
        respond(connection, tag, ISCSI_FUNCTION_NO_REASSIGNMENT);
        return;
    }
    if (function < ISCSI_ABORT_TASK || function > ISCSI_QUERY_ASYNCHRONOUS_EVENT) {
        respond(connection, tag, ISCSI_FUNCTION_NOT_SUPPORTED);
        return;
    }
    struct iscsi_management *request =
        is_acceptable(connection, function, header) ? malloc(sizeof *request) : NULL;
    if (!request) {
        respond(connection, tag, ISCSI_FUNCTION_REJECTED);
        return;
    }
    *request =
        (struct iscsi_management){.connection = connection, .tag = tag, .function = function};
    start(request, header);
}
