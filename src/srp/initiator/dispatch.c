/* Checks each IU from the target, counts its credits, and passes it to the file that handles it. */
#include "srp/initiator/session.h"

#include "srp/initiator/command.h"

#include <errno.h>

static void receive_response(struct srp_session *session, uint64_t tag,
                             const struct srp_response *response) {
    struct srp_initiator_task *task = srp_session_live_task(session, tag);
    if (tag == MANAGEMENT_TAG && session->pending_request != PENDING_NOTHING) {
        bool was_function = session->pending_request == PENDING_FUNCTION;
        session->pending_request = PENDING_NOTHING;
        if (was_function)
            srp_session_end_function(session, response->result == SRP_FUNCTION_COMPLETE &&
                                                  !response->status);
    } else if (!task || task->state != TASK_SENT) {
        srp_session_fail_protocol(session, "a response to no command");
    } else if (response->result) {
        srp_session_fail_protocol(session, "a refusal of a well-formed command");
    } else if (!srp_store_response(task->command, response)) {
        srp_session_fail_protocol(session, "a residual larger than the command's data");
    } else {
        srp_session_end_task(session, task, OUTCOME_ANSWERED);
    }
}

static void receive_iu(struct srp_session *session, const uint8_t *iu, uint32_t iu_bytes) {
    uint64_t tag = get_be64(iu + SRP_TAG);
    uint32_t added_credits = get_be32(iu + SRP_REQUEST_LIMIT_DELTA);
    struct srp_response response;
    if (iu[SRP_OPCODE] == SRP_T_LOGOUT) {
        struct error error;
        fail(&error, ECONNRESET, "the target logged out (reason %#x)", get_be32(iu + SRP_REASON));
        srp_session_close(&session->initiator, error.code, error.message);
    } else if ((uint64_t)added_credits + session->credits > INT32_MAX) {
        srp_session_fail_protocol(session, "an impossible number of credits");
    } else if (iu[SRP_OPCODE] == SRP_CRED_REQ) {
        session->credits += added_credits;
        srp_session_send_control(session, &session->credit_response, SRP_CRED_RSP, tag);
    } else if (iu[SRP_OPCODE] == SRP_RSP && srp_read_response(&response, iu, iu_bytes)) {
        session->credits += added_credits;
        receive_response(session, tag, &response);
    } else {
        srp_session_fail_protocol(session, "a unit that is malformed or of an unexpected kind");
    }
}

bool srp_session_receive(void *owner, const struct channel_message *message) {
    struct srp_session *session = owner;
    if (session->state != SESSION_READY)
        return true;
    session->initiator.messages_received++;
    if (message->length_bytes < SRP_HEADER_BYTES || message->invalidated)
        srp_session_fail_protocol(session, "a unit that is too short, or that invalidates a key");
    else
        receive_iu(session, message->bytes, message->length_bytes);
    if (session->wants_function)
        loop_defer(session->request.loop, &session->start_function);
    srp_session_start_waiting_tasks(session);
    return true;
}
