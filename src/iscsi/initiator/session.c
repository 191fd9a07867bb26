/* What every part of the initiator may do to a session: end it, and number a PDU. */
#include "iscsi/initiator/session.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void iscsi_session_fail(struct iscsi_session *session, int code, const char *format, ...) {
    if (session->state == SESSION_CLOSING)
        return;
    session->state = SESSION_CLOSING;
    session->error.code = code;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(session->error.message, sizeof session->error.message, format, arguments);
    va_end(arguments);
    session->mover->close(session);
}

void iscsi_session_fail_protocol(struct iscsi_session *session, const char *what) {
    iscsi_session_fail(session, EPROTO, "the target broke the protocol: it sent %s", what);
}

void iscsi_session_stamp(const struct iscsi_session *session, uint8_t *header) {
    put_be32(header + ISCSI_CMD_SN, session->cmd_sn);
    put_be32(header + ISCSI_EXP_STAT_SN, session->exp_stat_sn);
}
