/* What every part of the initiator may do to a session: end it, and send an IU that is no command.
 */
#include "srp/initiator/session.h"

#include <errno.h>

void srp_session_close(struct initiator *initiator, int code, const char *reason) {
    struct srp_session *session = srp_session_of(initiator);
    if (session->state != SESSION_CLOSING)
        fail(&session->error, code, "%s", reason);
    session->state = SESSION_CLOSING;
    channel_close(session->channel, code, reason);
}

void srp_session_fail_protocol(struct srp_session *session, const char *what) {
    struct error error;
    fail(&error, EPROTO, "the target broke the protocol: it sent %s", what);
    srp_session_close(&session->initiator, error.code, error.message);
}

static uint32_t compose_control(struct channel_work *work, uint8_t *message) {
    struct srp_control_iu *control = container_of(work, struct srp_control_iu, work);
    control->is_wanted = false;
    memcpy(message, control->iu, control->length_bytes);
    return control->length_bytes;
}

static void control_sent(struct channel_work *work, bool complete) {
    struct srp_control_iu *control = container_of(work, struct srp_control_iu, work);
    control->is_sending = complete && control->is_wanted;
    if (control->is_sending)
        channel_submit(control->session->channel, work);
}

uint8_t *srp_session_send_control(struct srp_session *session, struct srp_control_iu *control,
                                  enum srp_opcode opcode, uint64_t tag) {
    control->length_bytes = opcode == SRP_TSK_MGMT ? SRP_MANAGEMENT_BYTES : SRP_HEADER_BYTES;
    srp_start_iu(control->iu, control->length_bytes, opcode, tag);
    control->is_wanted = true;
    if (!control->is_sending) {
        control->is_sending = true;
        control->session = session;
        control->work = (struct channel_work){
            .priority = PRIORITY_CONTROL, .compose = compose_control, .done = control_sent};
        channel_submit(session->channel, &control->work);
    }
    return control->iu;
}
