/* Task management, and the pings that are made of it. */
#include "srp/initiator/session.h"

static void send_management(struct srp_session *session, enum srp_function function, uint64_t tag) {
    uint8_t *iu =
        srp_session_send_control(session, &session->management, SRP_TSK_MGMT, MANAGEMENT_TAG);
    put_be64(iu + SRP_LUN, session->lun);
    iu[SRP_MANAGEMENT_FUNCTION] = (uint8_t)function;
    put_be64(iu + SRP_MANAGEMENT_TASK_TAG, tag);
    session->credits--;
}

/* LIO reports a failure if it has already answered the task, so the abort of a task that is gone
 * counts as a success. */
void srp_session_end_function(struct srp_session *session, bool succeeded) {
    struct srp_initiator_task *task = srp_session_live_task(session, session->aborted_tag);
    if (!task && session->aborted_tag != NO_TASK_TAG)
        succeeded = true;
    if (task && succeeded)
        srp_session_end_task(session, task, OUTCOME_ABORTED);
    session->request.handler->managed(session->request.owner, succeeded);
}

void srp_session_start_function(struct deferred *deferred) {
    struct srp_session *session = container_of(deferred, struct srp_session, start_function);
    if (session->state != SESSION_READY)
        return;
    bool aborts = session->aborted_tag != NO_TASK_TAG;
    struct srp_initiator_task *task = srp_session_live_task(session, session->aborted_tag);
    if (aborts && (!task || task->state != TASK_SENT)) { /* the target does not have it */
        session->wants_function = false;
        srp_session_end_function(session, true);
        srp_session_start_waiting_tasks(session);
    } else if (session->pending_request == PENDING_NOTHING && session->credits) {
        session->wants_function = false;
        session->pending_request = PENDING_FUNCTION;
        if (aborts)
            session->lun = task->command->lun;
        send_management(session, aborts ? SRP_ABORT_TASK : SRP_LUN_RESET, aborts ? task->tag : 0);
    }
}

void srp_session_manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                        struct initiator_command *command) {
    struct srp_session *session = srp_session_of(initiator);
    session->aborted_tag = function == SCSI_ABORT_TASK
                               ? ((struct srp_initiator_task *)command->task)->tag
                               : NO_TASK_TAG;
    session->lun = lun;
    session->wants_function = true;
    if (session->state == SESSION_READY)
        loop_defer(session->request.loop, &session->start_function);
}

/* SRP has no ping, but any target answers the abort of a task that it does not have. */
void srp_session_ping(struct initiator *initiator) {
    struct srp_session *session = srp_session_of(initiator);
    if (session->state != SESSION_READY || session->pending_request != PENDING_NOTHING ||
        session->wants_function || !session->credits)
        return;
    session->pending_request = PENDING_PING;
    send_management(session, SRP_ABORT_TASK, NO_TASK_TAG);
}
