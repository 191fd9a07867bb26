/* Command and status numbering: CmdSN, ExpCmdSN, MaxCmdSN and StatSN. */
#include "iscsi/target/connection.h"

static uint32_t max_cmd_sn(const struct iscsi_connection *connection) {
    return connection->exp_cmd_sn - 1 + connection->command_window -
           connection->command_window_used;
}

/* RFC 7143 section 4.2.2.1: an immediate PDU takes no number, and one outside the command window is
 * ignored in silence. */
bool iscsi_accept_cmd_sn(struct iscsi_connection *connection, const uint8_t *header) {
    if (header[ISCSI_OPCODE] & ISCSI_IMMEDIATE)
        return true;
    uint32_t ahead = get_be32(header + ISCSI_CMD_SN) - connection->exp_cmd_sn;
    if (ahead >= connection->command_window - connection->command_window_used)
        return false;
    /* With one connection and no recovery, nothing could ever fill the gap. */
    if (ahead) {
        iscsi_connection_fail(connection, "it skipped a command number");
        return false;
    }
    connection->exp_cmd_sn++;
    return true;
}

/* Whether the PDU uses up a StatSN. */
static bool carries_status(const uint8_t *header) {
    switch (iscsi_opcode(header)) {
    case ISCSI_DATA_IN:
        return header[ISCSI_FLAGS] & ISCSI_HAS_STATUS;
    case ISCSI_NOP_IN:
        return get_be32(header + ISCSI_TASK_TAG) != ISCSI_NO_TAG;
    default:
        return iscsi_opcode(header) != ISCSI_R2T;
    }
}

void iscsi_connection_stamp(struct iscsi_connection *connection, uint8_t *header) {
    if (carries_status(header))
        put_be32(header + ISCSI_STAT_SN, connection->stat_sn++);
    else if (iscsi_opcode(header) != ISCSI_DATA_IN)
        put_be32(header + ISCSI_STAT_SN, connection->stat_sn);
    put_be32(header + ISCSI_EXP_CMD_SN, connection->exp_cmd_sn);
    put_be32(header + ISCSI_MAX_CMD_SN, max_cmd_sn(connection));
}

/* The NOP-In has a Target Transfer Tag, so the host must answer it (RFC 7143 section 11.19). Over
 * iSER, that answer tells us that the receive which the NOP-In took is free again. */
void iscsi_announce_command_window(struct iscsi_connection *connection) {
    if (connection->phase != PHASE_FULL_FEATURE || connection->ping_is_out)
        return;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_IN, ISCSI_FINAL, ISCSI_NO_TAG);
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_PING_TAG);
    connection->ping_is_out = true;
    connection->mover->send(connection, header, NULL, 0);
}
