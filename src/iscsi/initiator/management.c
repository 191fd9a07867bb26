/* Task management (RFC 7143 section 11.5): ABORT TASK and LOGICAL UNIT RESET, one at a time. */
#include "iscsi/initiator/session.h"

static void send_management(struct iscsi_session *session, enum iscsi_function function,
                            uint64_t lun, const struct iscsi_initiator_task *task) {
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_MANAGEMENT | ISCSI_IMMEDIATE, ISCSI_FINAL | function,
                       CONTROL_TAG(CONTROL_MANAGEMENT));
    put_be64(header + ISCSI_LUN, lun);
    put_be32(header + ISCSI_REFERENCED_TAG, task ? task->tag : ISCSI_NO_TAG);
    put_be32(header + ISCSI_REF_CMD_SN, task ? task->cmd_sn : 0);
    session->managing = true;
    session->mover->send_control(session, CONTROL_MANAGEMENT, header, NULL, 0);
}

static void end_management(struct iscsi_session *session, bool succeeded) {
    struct iscsi_initiator_task *task = iscsi_session_live_task(session, session->aborted_tag);
    session->managing = false;
    if (task && succeeded)
        iscsi_session_end_task(session, task, OUTCOME_ABORTED);
    session->request.handler->managed(session->request.owner, succeeded);
}

/* Runs deferred, because the owner gets no callback from inside an operation. A command that has
 * not been sent is simply withdrawn. */
void iscsi_session_start_abort(struct deferred *deferred) {
    struct iscsi_session *session = container_of(deferred, struct iscsi_session, local_abort);
    struct iscsi_initiator_task *task = iscsi_session_live_task(session, session->aborted_tag);
    if (session->state != SESSION_READY)
        return;
    if (task && task->state == TASK_SENT)
        send_management(session, ISCSI_ABORT_TASK, task->command->lun, task);
    else
        end_management(session, true);
    iscsi_session_start_waiting_tasks(session);
}

void iscsi_session_manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                          struct initiator_command *command) {
    struct iscsi_session *session = iscsi_session_of(initiator);
    if (session->state != SESSION_READY)
        return;
    if (function == SCSI_ABORT_TASK) {
        session->aborted_tag = ((struct iscsi_initiator_task *)command->task)->tag;
        loop_defer(session->request.loop, &session->local_abort);
    } else {
        session->aborted_tag = ISCSI_NO_TAG;
        send_management(session, ISCSI_LUN_RESET, lun, NULL);
    }
}

void iscsi_session_receive_management_response(struct iscsi_session *session,
                                               const uint8_t *header) {
    if (!session->managing ||
        get_be32(header + ISCSI_TASK_TAG) != CONTROL_TAG(CONTROL_MANAGEMENT)) {
        iscsi_session_fail_protocol(session, "an answer to no task management request");
        return;
    }
    bool was_abort = session->aborted_tag != ISCSI_NO_TAG;
    end_management(session, header[ISCSI_RESULT] == ISCSI_FUNCTION_COMPLETE ||
                                (was_abort && header[ISCSI_RESULT] == ISCSI_FUNCTION_NO_SUCH_TASK));
}
