/* SendTargets (RFC 7143 appendix C), in a discovery session. */
#include "iscsi/initiator/session.h"

#include "base/text.h"

#include <errno.h>

#define TARGET_LIST_BYTES_MAX (4 * MIB)

static void send_text(struct iscsi_session *session, uint32_t transfer_tag, const char *text,
                      uint32_t text_bytes) {
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_TEXT | ISCSI_IMMEDIATE, ISCSI_FINAL,
                       CONTROL_TAG(CONTROL_SESSION));
    put_be32(header + ISCSI_TRANSFER_TAG, transfer_tag);
    session->mover->send_control(session, CONTROL_SESSION, header, text, text_bytes);
}

void iscsi_session_start_discovery(struct iscsi_session *session) {
    static const char request[] = "SendTargets=All";
    session->state = SESSION_DISCOVERY;
    send_text(session, ISCSI_NO_TAG, request, sizeof request);
}

static void report_targets(struct iscsi_session *session) {
    const struct keys_text *response = &session->login.response;
    void *owner = session->request.owner;
    const char *name = NULL;
    bool has_portal = true;
    struct iscsi_key key;
    for (size_t offset_bytes = 0;
         keys_next(response->bytes, response->length_bytes, &offset_bytes, &key);) {
        if (strcmp(key.name, "TargetName") == 0) {
            if (!has_portal)
                session->options.found(owner, name, NULL);
            name = key.value;
            has_portal = false;
        } else if (name && strcmp(key.name, "TargetAddress") == 0) {
            char portal[INITIATOR_PORTAL_BYTES];
            text_copy(portal, sizeof portal, key.value);
            portal[strcspn(portal, ",")] = '\0';
            session->options.found(owner, name, portal);
            has_portal = true;
        }
    }
    if (!has_portal)
        session->options.found(owner, name, NULL);
}

void iscsi_session_receive_text(struct iscsi_session *session, const uint8_t *header,
                                const uint8_t *data, uint32_t data_bytes) {
    struct keys_text *response = &session->login.response;
    keys_append(response, data, data_bytes);
    if (response->failed || response->length_bytes > TARGET_LIST_BYTES_MAX) {
        iscsi_session_fail(session, EMSGSIZE, "the list of targets is longer than 4 MiB");
    } else if (!(header[ISCSI_FLAGS] & ISCSI_FINAL)) {
        send_text(session, get_be32(header + ISCSI_TRANSFER_TAG), NULL, 0);
    } else if (!keys_are_well_formed(response->bytes, response->length_bytes)) {
        iscsi_session_fail_protocol(session, "a malformed list of targets");
    } else {
        session->state = SESSION_READY;
        report_targets(session);
        session->request.handler->ready(session->request.owner);
    }
}
