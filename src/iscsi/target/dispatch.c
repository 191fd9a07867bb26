/* Passes each PDU that is not part of a SCSI command to the file that handles it, and answers
 * NOP-Out itself. */
#include "iscsi/target/connection.h"

/* A NOP-Out with a task tag is a ping, whose data is echoed (RFC 7143 section 11.18). One without
 * may answer our own NOP-In. */
static void receive_nop(struct iscsi_connection *connection, const uint8_t *header,
                        const uint8_t *data, uint32_t data_bytes) {
    uint32_t tag = get_be32(header + ISCSI_TASK_TAG);
    if (tag != ISCSI_NO_TAG) {
        uint8_t reply[ISCSI_HEADER_BYTES];
        iscsi_start_header(reply, ISCSI_NOP_IN, ISCSI_FINAL, tag);
        put_be32(reply + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
        connection->mover->send(connection, reply, data,
                                min32(data_bytes, connection->parameters.send_segment_bytes));
    } else if (connection->ping_is_out && get_be32(header + ISCSI_TRANSFER_TAG) == ISCSI_PING_TAG) {
        connection->ping_is_out = false;
        if (connection->mover->ping_answered)
            connection->mover->ping_answered(connection);
    }
}

static void receive_in_full_feature(struct iscsi_connection *connection, const uint8_t *header,
                                    const uint8_t *data, uint32_t data_bytes) {
    enum iscsi_opcode opcode = iscsi_opcode(header);
    bool is_allowed = opcode == ISCSI_NOP_OUT || opcode == ISCSI_TEXT || opcode == ISCSI_LOGOUT ||
                      (opcode == ISCSI_MANAGEMENT && !connection->is_discovery);
    if (!is_allowed) {
        iscsi_connection_reject(connection, header,
                                opcode <= ISCSI_SNACK ? ISCSI_REJECT_PROTOCOL_ERROR
                                                      : ISCSI_REJECT_NOT_SUPPORTED);
        connection->closed_by_fault = true;
        iscsi_connection_finish(connection,
                                "it sent a kind of PDU that this session does not take");
        return;
    }
    iscsi_connection_note_activity(connection);
    if (!iscsi_accept_cmd_sn(connection, header))
        return;
    if (opcode == ISCSI_NOP_OUT)
        receive_nop(connection, header, data, data_bytes);
    else if (opcode == ISCSI_TEXT)
        iscsi_text_receive(connection, header, data, data_bytes);
    else if (opcode == ISCSI_LOGOUT)
        iscsi_logout_receive(connection, header);
    else
        iscsi_management_receive(connection, header);
}

void iscsi_connection_receive(struct iscsi_connection *connection, const uint8_t *header,
                              const uint8_t *data, uint32_t data_bytes) {
    if (connection->phase == PHASE_FULL_FEATURE)
        receive_in_full_feature(connection, header, data, data_bytes);
    else if (connection->phase == PHASE_LOGIN && iscsi_opcode(header) == ISCSI_LOGIN)
        iscsi_login_receive(connection, header, data, data_bytes);
    else if (connection->phase == PHASE_LOGIN && connection->login.request_count)
        iscsi_login_interrupt(connection);
    else if (connection->phase <= PHASE_REINSTATING)
        iscsi_connection_fail(connection, "it sent something other than an iSCSI login");
}
