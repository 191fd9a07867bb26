/* Task management (SRP_TSK_MGMT). Linux frees a command's buffers on any response to its abort, so
 * the response waits until the command's transfers have ended. It also returns the command's
 * credit. */
#include "srp/target/connection.h"

#include <stdlib.h>

struct srp_management {
    struct scsi_management management;
    struct channel_work work;
    struct srp_connection *connection;
    uint64_t tag;
    enum srp_result result;
};

static uint32_t compose_response(struct channel_work *work, uint8_t *iu) {
    struct srp_management *request = container_of(work, struct srp_management, work);
    request->connection->management_count--;
    srp_start_response(request->connection, iu, request->tag);
    iu[SRP_RESPONSE_FLAGS] = SRP_HAS_RESULT;
    put_be32(iu + SRP_RESPONSE_RESULT_LENGTH, SRP_RESULT_BYTES);
    put_be32(iu + SRP_RESPONSE_BYTES, request->result);
    return SRP_RESPONSE_BYTES + SRP_RESULT_BYTES;
}

static void response_sent(struct channel_work *work, UNUSED bool complete) {
    free(container_of(work, struct srp_management, work));
}

static void respond(struct scsi_management *management, enum scsi_function_result result) {
    static const enum srp_result results[] = {
        [SCSI_FUNCTION_COMPLETE] = SRP_FUNCTION_COMPLETE,
        [SCSI_FUNCTION_SUCCEEDED] = SRP_FUNCTION_COMPLETE,
        [SCSI_FUNCTION_NO_SUCH_TASK] = SRP_FUNCTION_COMPLETE,
        [SCSI_FUNCTION_NO_SUCH_LUN] = SRP_FUNCTION_FAILED,
        [SCSI_FUNCTION_NOT_SUPPORTED] = SRP_FUNCTION_NOT_SUPPORTED,
        [SCSI_FUNCTION_REJECTED] = SRP_FUNCTION_FAILED,
    };
    struct srp_management *request = container_of(management, struct srp_management, management);
    request->result = results[result];
    if (request->connection->is_closing)
        free(request);
    else
        channel_submit(request->connection->channel, &request->work);
}

static bool find_function(unsigned code, enum scsi_function *function) {
    static const struct {
        enum srp_function code;
        enum scsi_function function;
    } functions[] = {
        {SRP_ABORT_TASK, SCSI_ABORT_TASK},         {SRP_ABORT_TASK_SET, SCSI_ABORT_TASK_SET},
        {SRP_CLEAR_TASK_SET, SCSI_CLEAR_TASK_SET}, {SRP_LUN_RESET, SCSI_LUN_RESET},
        {SRP_CLEAR_ACA, SCSI_CLEAR_ACA},
    };
    for (size_t i = 0; i < array_length(functions); i++)
        if (functions[i].code == code) {
            *function = functions[i].function;
            return true;
        }
    return false;
}

void srp_receive_management(struct srp_connection *connection, const uint8_t *iu) {
    struct srp_management *request = malloc(sizeof *request);
    if (!request) {
        srp_connection_close(connection, "the server is out of memory");
        return;
    }
    *request = (struct srp_management){
        .management = {.lun = get_be64(iu + SRP_LUN),
                       .tag = get_be64(iu + SRP_MANAGEMENT_TASK_TAG),
                       .done = respond},
        .work = {.priority = PRIORITY_CONTROL, .compose = compose_response, .done = response_sent},
        .connection = connection,
        .tag = get_be64(iu + SRP_TAG),
    };
    connection->management_count++;
    if (find_function(iu[SRP_MANAGEMENT_FUNCTION], &request->management.function)) {
        connection->abort_count++;
        scsi_manage(connection->session, &request->management);
    } else {
        respond(&request->management, SCSI_FUNCTION_NOT_SUPPORTED);
    }
}
