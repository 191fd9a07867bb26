/* What every part of the target may do to a connection: end it, note that it is busy, reject a PDU
 * and gather text. */
#include "iscsi/target/connection.h"

#include "base/text.h"

/* The device server may be on the stack, so the SCSI session is not closed here. That happens when
 * the mover reports that it has closed. */
static void end(struct iscsi_connection *connection, const char *reason, bool gracefully) {
    if (connection->phase != PHASE_CLOSING)
        text_copy(connection->close_reason, sizeof connection->close_reason, reason);
    connection->phase = PHASE_CLOSING;
    if (!connection->mover_has_closed)
        connection->mover->close(connection, gracefully);
}

void iscsi_connection_close(struct iscsi_connection *connection, const char *reason) {
    end(connection, reason, false);
}

void iscsi_connection_finish(struct iscsi_connection *connection, const char *reason) {
    end(connection, reason, true);
}

void iscsi_connection_fail(struct iscsi_connection *connection, const char *fault) {
    connection->closed_by_fault |= connection->phase != PHASE_CLOSING;
    iscsi_connection_close(connection, fault);
}

/* A normal session's timer runs only while it is busy. A discovery session's is an idle timeout, so
 * each PDU restarts it. */
void iscsi_connection_note_activity(struct iscsi_connection *connection) {
    connection->was_active = true;
    if (!connection->timer.running || (connection->is_discovery && connection->logged_in))
        timer_start(connection->shard->loop, &connection->timer,
                    connection->is_discovery ? ISCSI_DISCOVERY_IDLE_NS : ISCSI_TICK_NS);
}

void iscsi_connection_reject(struct iscsi_connection *connection, const uint8_t *header,
                             enum iscsi_reject_reason reason) {
    uint8_t reject[ISCSI_HEADER_BYTES];
    iscsi_start_header(reject, ISCSI_REJECT, ISCSI_FINAL, ISCSI_NO_TAG);
    reject[ISCSI_RESULT] = (uint8_t)reason;
    connection->mover->send(connection, reject, header, ISCSI_HEADER_BYTES);
}

bool iscsi_connection_gather_text(struct iscsi_connection *connection, const uint8_t *header,
                                  const uint8_t *data, uint32_t data_bytes) {
    struct keys_text *text = &connection->text_in;
    if (text->length_bytes + data_bytes > ISCSI_TEXT_BYTES_MAX)
        return false;
    keys_append(text, data, data_bytes);
    return !text->failed && (header[ISCSI_FLAGS] & ISCSI_CONTINUE ||
                             keys_are_well_formed(text->bytes, text->length_bytes));
}
