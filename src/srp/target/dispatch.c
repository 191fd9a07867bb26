/* Checks each IU that a host sends, and passes it to the file that handles it. */
#include "srp/target/connection.h"

/* The timer runs only while the connection is busy, so an idle one costs no wake-up. */
static void note_activity(struct srp_connection *connection) {
    connection->was_active = true;
    if (!connection->idle_timer.running)
        timer_start(connection->shard->loop, &connection->idle_timer, SRP_IDLE_NS);
}

static bool receive_request(struct srp_connection *connection, const uint8_t *iu,
                            uint32_t length_bytes) {
    bool is_command = iu[SRP_OPCODE] == SRP_CMD;
    if (length_bytes < (is_command ? SRP_COMMAND_BYTES : SRP_MANAGEMENT_BYTES)) {
        srp_connection_fail(connection, "it sent a truncated request");
        return true;
    }
    if (!connection->host_credits) {
        srp_connection_fail(connection, "it sent more requests than it had credits for");
        return true;
    }
    /* The request waits if the login still waits for older channels, or if every task is in use
     * until the Send of its response completes. */
    if (!connection->session || (is_command && !srp_task_is_available(connection)))
        return false;
    connection->host_credits--;
    note_activity(connection);
    if (is_command)
        srp_receive_command(connection, iu, length_bytes);
    else
        srp_receive_management(connection, iu);
    return true;
}

bool srp_receive_iu(void *owner, const struct channel_message *message) {
    struct srp_connection *connection = owner;
    const uint8_t *iu = message->bytes;
    if (message->length_bytes < SRP_HEADER_BYTES)
        srp_connection_fail(connection, "it sent a truncated information unit");
    else if (iu[SRP_OPCODE] == SRP_CMD || iu[SRP_OPCODE] == SRP_TSK_MGMT)
        return receive_request(connection, iu, message->length_bytes);
    else if (iu[SRP_OPCODE] == SRP_CRED_RSP)
        srp_receive_credit_response(connection);
    else if (iu[SRP_OPCODE] == SRP_I_LOGOUT)
        srp_connection_close(connection, "it logged out");
    else
        srp_connection_fail(connection, "it sent an unknown kind of information unit");
    return true;
}
