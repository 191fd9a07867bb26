/* Checks each PDU from the target, and passes it to the file that handles it. */
#include "iscsi/initiator/session.h"

#include <errno.h>

/* AsyncEvent (RFC 7143 section 11.9.1): 1 to 3 end the connection, and 4 asks to negotiate again,
 * which the next login does. */
enum { ASYNC_LAST_DISCONNECTING_EVENT = 4 };

/* A NOP-In with a Target Transfer Tag must be answered (RFC 7143 section 11.19). */
static void receive_nop(struct iscsi_session *session, const uint8_t *nop) {
    if (get_be32(nop + ISCSI_TASK_TAG) == CONTROL_TAG(CONTROL_PING))
        session->pinging = false;
    if (get_be32(nop + ISCSI_TRANSFER_TAG) == ISCSI_NO_TAG)
        return;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL, ISCSI_NO_TAG);
    put_be64(header + ISCSI_LUN, get_be64(nop + ISCSI_LUN));
    put_be32(header + ISCSI_TRANSFER_TAG, get_be32(nop + ISCSI_TRANSFER_TAG));
    session->mover->send_control(session, CONTROL_PING_REPLY, header, NULL, 0);
}

bool iscsi_session_accept_header(struct iscsi_session *session, const uint8_t *header) {
    if (session->state == SESSION_CLOSING)
        return false;
    if ((session->state == SESSION_LOGIN) != (iscsi_opcode(header) == ISCSI_LOGIN_RESPONSE)) {
        iscsi_session_fail_protocol(session, session->state == SESSION_LOGIN
                                                 ? "something other than an iSCSI login response"
                                                 : "a login response after the login");
        return false;
    }
    session->initiator.messages_received++;
    /* MaxCmdSN never goes back, and is ignored if below ExpCmdSN - 1 (RFC 7143 section 4.2.2.1). */
    uint32_t max_cmd_sn = get_be32(header + ISCSI_MAX_CMD_SN);
    if (iscsi_serial_before(session->max_cmd_sn, max_cmd_sn) &&
        !iscsi_serial_before(max_cmd_sn + 1, get_be32(header + ISCSI_EXP_CMD_SN))) {
        session->max_cmd_sn = max_cmd_sn;
        iscsi_session_start_waiting_tasks(session);
    }
    return true;
}

void iscsi_session_receive(struct iscsi_session *session, const uint8_t *header,
                           const uint8_t *data, uint32_t data_bytes) {
    enum iscsi_opcode opcode = iscsi_opcode(header);
    if (opcode != ISCSI_NOP_IN || get_be32(header + ISCSI_TASK_TAG) != ISCSI_NO_TAG)
        session->exp_stat_sn = get_be32(header + ISCSI_STAT_SN) + 1;
    if (opcode == ISCSI_RESPONSE) {
        iscsi_session_receive_response(session, header, data, data_bytes);
    } else if (opcode == ISCSI_NOP_IN) {
        receive_nop(session, header);
    } else if (opcode == ISCSI_MANAGEMENT_RESPONSE) {
        iscsi_session_receive_management_response(session, header);
    } else if (opcode == ISCSI_LOGIN_RESPONSE) {
        iscsi_session_receive_login(session, header, data, data_bytes);
    } else if (opcode == ISCSI_TEXT_RESPONSE && session->state == SESSION_DISCOVERY) {
        iscsi_session_receive_text(session, header, data, data_bytes);
    } else if (opcode == ISCSI_LOGOUT_RESPONSE && session->state == SESSION_LOGOUT) {
        iscsi_session_fail(session, 0, "logged out");
    } else if (opcode == ISCSI_ASYNC_MESSAGE) {
        uint8_t event = header[ISCSI_ASYNC_EVENT];
        if (event && event <= ASYNC_LAST_DISCONNECTING_EVENT)
            iscsi_session_fail(session, ECONNRESET, "the target asked for the connection to end");
    } else if (opcode == ISCSI_REJECT) {
        iscsi_session_fail(session,
                           header[ISCSI_RESULT] == ISCSI_REJECT_DATA_DIGEST ? EBADMSG : EPROTO,
                           "the target rejected a PDU (reason %#x)", header[ISCSI_RESULT]);
    } else {
        iscsi_session_fail_protocol(session, "a PDU of an unexpected kind");
    }
}
