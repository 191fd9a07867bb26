/* The two ways in which any part of the target may end a connection. */
#include "srp/target/connection.h"

#include <errno.h>

/* The device server may be on the stack, so the SCSI session is not closed here. That happens when
 * the channel reports that it has closed. */
void srp_connection_close(struct srp_connection *connection, const char *reason) {
    connection->is_closing = true;
    if (!connection->channel_has_closed)
        channel_close(connection->channel, ECONNABORTED, reason);
}

static uint32_t compose_logout(UNUSED struct channel_work *work, uint8_t *iu) {
    srp_start_iu(iu, SRP_HEADER_BYTES, SRP_T_LOGOUT, 0);
    return SRP_HEADER_BYTES;
}

static void logout_done(struct channel_work *work, UNUSED bool complete) {
    srp_connection_close(container_of(work, struct srp_connection, logout), "it was logged out");
}

/* The SRP_T_LOGOUT takes the receive that the host kept for the response to its faulty request. */
void srp_connection_fail(struct srp_connection *connection, const char *fault) {
    if (connection->is_closing)
        return;
    connection->is_closing = true;
    connection->logout = (struct channel_work){
        .priority = PRIORITY_CONTROL, .compose = compose_logout, .done = logout_done};
    channel_submit(connection->channel, &connection->logout);
    channel_finish(connection->channel, fault);
}
