/* A connection's life, its sequence numbers, and the PDUs that concern no command. */
#include "iscsi/target/connection.h"

#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define TICK_NS (5 * SECOND_NS)
enum { PING_TAG = 1 };

/* ---- Ending ---- */

static void log_end(const struct iscsi_connection *connection) {
    if (connection->logged_in && !connection->is_discovery)
        log_info("%s from %s closed: %s; commands=%" PRIu64 " largest_command_bytes=%" PRIu32
                 " aborts=%" PRIu64,
                 connection->host.name, address_text(&connection->host.remote).text,
                 connection->close_reason, connection->command_count,
                 connection->largest_command_bytes, connection->abort_count);
    else if (connection->closed_by_fault)
        log_warning("dropped the connection from %s: %s",
                    address_text(&connection->host.remote).text, connection->close_reason);
}

static void free_connection(struct host_connection *host) {
    struct iscsi_connection *connection = iscsi_connection_of(host);
    log_end(connection);
    struct shard *shard = connection->shard;
    timer_cancel(shard->loop, &connection->timer);
    for (struct list_node *node; (node = list_pop(&connection->spare_tasks));)
        free(container_of(node, struct iscsi_task, node));
    keys_free(&connection->text_in);
    keys_free(&connection->text_out);
    shard_remove_peer(shard, &connection->peer);
    connection->mover->destroy(connection);
}

static void leave_host_table(struct deferred *deferred) {
    host_leave(&container_of(deferred, struct iscsi_connection, leave)->host);
}

/* Deferred, because the mover or the device server that has just closed is still on the stack. */
static void leave_once_closed(struct iscsi_connection *connection) {
    if (connection->mover_has_closed && !connection->session)
        loop_defer(connection->shard->loop, &connection->leave);
}

static void send_logout_response(struct iscsi_connection *connection, uint32_t tag,
                                 enum iscsi_logout_result result) {
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_LOGOUT_RESPONSE, ISCSI_FINAL, tag);
    header[ISCSI_RESULT] = (uint8_t)result;
    connection->mover->send(connection, header, NULL, 0);
}

static void finish_logout(struct iscsi_connection *connection) {
    send_logout_response(connection, connection->logout_tag, ISCSI_LOGOUT_OK);
    iscsi_connection_finish(connection, "it logged out");
}

static void session_closed(void *context) {
    struct iscsi_connection *connection = context;
    connection->session = NULL;
    if (connection->phase == PHASE_LOGGING_OUT)
        finish_logout(connection);
    leave_once_closed(connection);
}

static void close_session(struct iscsi_connection *connection) {
    if (!connection->session || connection->session_is_closing)
        return;
    connection->session_is_closing = true;
    iscsi_task_drop_held(connection, NULL);
    block_session_close(connection->session, session_closed, connection);
}

/* The caller may be deep inside the device server, so the session closes later, with the mover. */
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

void iscsi_connection_mover_closed(struct iscsi_connection *connection, int code,
                                   const char *reason) {
    connection->mover_has_closed = true;
    if (code == 0 || code == ECONNRESET)
        iscsi_connection_close(connection, reason);
    else
        iscsi_connection_fail(connection, reason);
    close_session(connection);
    leave_once_closed(connection);
}

static void close_peer(struct peer *peer, const char *reason) {
    iscsi_connection_close(container_of(peer, struct iscsi_connection, peer), reason);
}

/* ---- Time ---- */

void iscsi_connection_note_activity(struct iscsi_connection *connection) {
    connection->was_active = true;
    if (!connection->timer.running || (connection->is_discovery && connection->logged_in))
        timer_start(connection->shard->loop, &connection->timer,
                    connection->is_discovery ? ISCSI_DISCOVERY_IDLE_NS : TICK_NS);
}

/* A session's timer runs only while it is busy, so an idle one costs no wake-up. */
static void tick(struct iscsi_connection *connection) {
    struct loop *loop = connection->shard->loop;
    if (connection->data_deadline_ns && loop_now_ns(loop) >= connection->data_deadline_ns) {
        iscsi_connection_fail(connection, "it stopped sending the data of a write");
    } else if (connection->was_active || connection->data_deadline_ns) {
        connection->was_active = false;
        timer_start(loop, &connection->timer, TICK_NS);
    } else if (connection->session && !connection->session_is_closing) {
        block_session_trim(connection->session);
        if (connection->mover->trim)
            connection->mover->trim(connection);
    }
}

static void timer_expired(struct timer *timer) {
    struct iscsi_connection *connection = container_of(timer, struct iscsi_connection, timer);
    if (connection->phase == PHASE_LOGIN)
        iscsi_connection_fail(connection, "it did not finish logging in in time");
    else if (connection->phase == PHASE_REINSTATING)
        iscsi_connection_fail(connection, "its earlier session still has I/O on a stalled disk");
    else if (connection->is_discovery)
        iscsi_connection_close(connection, "the discovery session was idle");
    else if (connection->phase == PHASE_FULL_FEATURE)
        tick(connection);
}

static void resume_login(struct host_connection *host) {
    struct iscsi_connection *connection = iscsi_connection_of(host);
    if (connection->phase == PHASE_REINSTATING)
        iscsi_login_complete(connection);
}

static const struct host_operations host_operations = {
    .resume = resume_login,
    .left = free_connection,
    .is_same_port = iscsi_is_same_port,
    .recheck_account = iscsi_recheck_account,
};

void iscsi_connection_start(struct iscsi_connection *connection, const struct iscsi_mover *mover,
                            struct iscsi_service *service, struct shard *shard) {
    connection->mover = mover;
    connection->service = service;
    connection->shard = shard;
    connection->parameters = ISCSI_DEFAULT_PARAMETERS;
    connection->timer.expired = timer_expired;
    connection->leave.run = leave_host_table;
    connection->host.operations = &host_operations;
    connection->host.table = &service->hosts;
    connection->host.loop = shard->loop;
    connection->host.peer = &connection->peer;
    connection->host.protocol = mover->protocol;
    connection->peer.close = close_peer;
    connection->peer.describe = iscsi_connection_describe;
    connection->peer.reconfigure = iscsi_connection_reconfigure;
    list_init(&connection->spare_tasks);
    list_init(&connection->held_tasks);
    list_init(&connection->managements);
    shard_add_peer(shard, &connection->peer);
    timer_start(shard->loop, &connection->timer, ISCSI_LOGIN_TIMEOUT_NS);
}

/* ---- Sequence numbers ---- */

static uint32_t max_cmd_sn(const struct iscsi_connection *connection) {
    return connection->exp_cmd_sn - 1 + connection->command_window -
           connection->command_window_used;
}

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

/* ---- PDUs ---- */

void iscsi_connection_reject(struct iscsi_connection *connection, const uint8_t *header,
                             enum iscsi_reject_reason reason) {
    uint8_t reject[ISCSI_HEADER_BYTES];
    iscsi_start_header(reject, ISCSI_REJECT, ISCSI_FINAL, ISCSI_NO_TAG);
    reject[ISCSI_RESULT] = (uint8_t)reason;
    connection->mover->send(connection, reject, header, ISCSI_HEADER_BYTES);
}

/* The ping asks for an answer, which tells us that the host's receive is free again. */
void iscsi_announce_command_window(struct iscsi_connection *connection) {
    if (connection->phase != PHASE_FULL_FEATURE || connection->ping_is_out)
        return;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_IN, ISCSI_FINAL, ISCSI_NO_TAG);
    put_be32(header + ISCSI_TRANSFER_TAG, PING_TAG);
    connection->ping_is_out = true;
    connection->mover->send(connection, header, NULL, 0);
}

static void receive_nop(struct iscsi_connection *connection, const uint8_t *header,
                        const uint8_t *data, uint32_t data_bytes) {
    uint32_t tag = get_be32(header + ISCSI_TASK_TAG);
    if (tag != ISCSI_NO_TAG) {
        uint8_t reply[ISCSI_HEADER_BYTES];
        iscsi_start_header(reply, ISCSI_NOP_IN, ISCSI_FINAL, tag);
        put_be32(reply + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
        connection->mover->send(connection, reply, data,
                                min32(data_bytes, connection->parameters.send_segment_bytes));
    } else if (connection->ping_is_out && get_be32(header + ISCSI_TRANSFER_TAG) == PING_TAG) {
        connection->ping_is_out = false;
        if (connection->mover->ping_answered)
            connection->mover->ping_answered(connection);
    }
}

static void receive_logout(struct iscsi_connection *connection, const uint8_t *header) {
    unsigned reason = header[ISCSI_FLAGS] & ISCSI_FUNCTION_MASK;
    uint32_t tag = get_be32(header + ISCSI_TASK_TAG);
    if (reason > ISCSI_REMOVE_FOR_RECOVERY) {
        iscsi_connection_reject(connection, header, ISCSI_REJECT_INVALID_FIELD);
    } else if (reason == ISCSI_REMOVE_FOR_RECOVERY) {
        send_logout_response(connection, tag, ISCSI_LOGOUT_NO_RECOVERY);
    } else if (reason == ISCSI_CLOSE_CONNECTION &&
               get_be16(header + ISCSI_CID) != connection->cid) {
        send_logout_response(connection, tag, ISCSI_LOGOUT_NO_SUCH_CONNECTION);
    } else {
        connection->phase = PHASE_LOGGING_OUT;
        connection->logout_tag = tag;
        if (connection->session)
            close_session(connection);
        else
            finish_logout(connection);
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
        receive_logout(connection, header);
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

bool iscsi_connection_gather_text(struct iscsi_connection *connection, const uint8_t *header,
                                  const uint8_t *data, uint32_t data_bytes) {
    struct keys_text *text = &connection->text_in;
    if (text->length_bytes + data_bytes > ISCSI_TEXT_BYTES_MAX)
        return false;
    keys_append(text, data, data_bytes);
    return !text->failed && (header[ISCSI_FLAGS] & ISCSI_CONTINUE ||
                             keys_are_well_formed(text->bytes, text->length_bytes));
}
