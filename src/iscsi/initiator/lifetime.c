/* A session from its creation to its end, with the owner's operations that concern no command. */
#include "iscsi/initiator/session.h"

#include <errno.h>

static void ping(struct initiator *initiator) {
    struct iscsi_session *session = iscsi_session_of(initiator);
    if (session->pinging || session->state != SESSION_READY)
        return;
    session->pinging = true;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL,
                       CONTROL_TAG(CONTROL_PING));
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
    session->mover->send_control(session, CONTROL_PING, header, NULL, 0);
}

static void logout(struct initiator *initiator) {
    struct iscsi_session *session = iscsi_session_of(initiator);
    if (session->state != SESSION_READY)
        return;
    session->state = SESSION_LOGOUT;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_LOGOUT | ISCSI_IMMEDIATE, ISCSI_FINAL | ISCSI_CLOSE_SESSION,
                       CONTROL_TAG(CONTROL_SESSION));
    session->mover->send_control(session, CONTROL_SESSION, header, NULL, 0);
}

void iscsi_session_closed(struct iscsi_session *session, int code, const char *reason) {
    if (session->state != SESSION_CLOSING) {
        if (session->state == SESSION_LOGOUT)
            code = 0;
        else if (!code)
            code = ECONNRESET;
        fail(&session->error, code, "%s", reason);
        session->state = SESSION_CLOSING;
    }
    deferred_cancel(&session->local_abort);
    iscsi_session_end_all_tasks(session);
    struct error error = session->error;
    session->request.handler->closed(session->request.owner, &error);
}

static void close_session(struct initiator *initiator, int code, const char *reason) {
    iscsi_session_fail(iscsi_session_of(initiator), code, "%s", reason);
}

static void destroy(struct initiator *initiator) {
    struct iscsi_session *session = iscsi_session_of(initiator);
    keys_free(&session->login.request);
    keys_free(&session->login.response);
    session->mover->destroy(session);
}

void iscsi_session_init(struct iscsi_session *session, const struct iscsi_initiator_mover *mover,
                        const struct initiator_request *request,
                        const struct iscsi_initiator_options *options) {
    static const struct initiator_operations operations = {
        iscsi_session_submit, iscsi_session_manage, ping, logout, close_session, destroy};
    session->initiator.operations = &operations;
    session->mover = mover;
    session->request = *request;
    session->options = *options;
    session->parameters = ISCSI_DEFAULT_PARAMETERS;
    session->cmd_sn = session->reserved_cmd_sn = 1;
    session->local_abort.run = iscsi_session_start_abort;
    list_init(&session->free_tasks);
    list_init(&session->waiting_tasks);
    for (uint32_t i = 0; i < INITIATOR_COMMANDS_MAX; i++) {
        session->tasks[i].index = session->tasks[i].tag = i;
        list_append(&session->free_tasks, &session->tasks[i].node);
    }
}
