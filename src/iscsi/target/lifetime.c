/* A connection from its accept until it is freed: its timeouts, its logout, and the order in which
 * its parts close. */
#include "iscsi/target/connection.h"

#include "base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#define DISMISSAL_NS (250 * MILLISECOND_NS) /* for a host to read that it should come back */

/* ---- Freeing ---- */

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

/* The reservation goes first, because a login that waits for this one may need it. */
static void leave_host_table(struct deferred *deferred) {
    struct iscsi_connection *connection = container_of(deferred, struct iscsi_connection, leave);
    struct error unused;
    if (connection->logged_in && !connection->is_discovery)
        memory_reserve(&connection->account, 0, &unused);
    host_leave(&connection->host);
}

/* Deferred, because the mover or the device server that has just closed is still on the stack. */
static void leave_once_closed(struct iscsi_connection *connection) {
    if (connection->mover_has_closed && !connection->session)
        loop_defer(connection->shard->loop, &connection->leave);
}

/* ---- Logging out and closing ---- */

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

/* A logout is answered only after this, when none of the session's writes can still land. */
static void close_session(struct iscsi_connection *connection) {
    if (!connection->session || connection->session_is_closing)
        return;
    connection->session_is_closing = true;
    iscsi_task_drop_held(connection, NULL);
    block_session_close(connection->session, session_closed, connection);
}

void iscsi_logout_receive(struct iscsi_connection *connection, const uint8_t *header) {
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

/* Linux would otherwise wait for its DefaultTime2Wait, which is 2 s, and a login cannot lower that.
 * The message's Time2Wait and Time2Retain are 0 (RFC 7143 section 11.9.1). Over iSER it takes one
 * of the receives that a host keeps for such messages. A ping then shows that the host has read it.
 */
static bool dismiss(struct peer *peer, uint64_t waited_ns) {
    enum { DROPPING_ALL_CONNECTIONS = 3 };
    struct iscsi_connection *connection = container_of(peer, struct iscsi_connection, peer);
    if (connection->phase != PHASE_FULL_FEATURE || connection->is_discovery)
        return true;
    if (!connection->is_dismissed) {
        uint8_t header[ISCSI_HEADER_BYTES];
        iscsi_start_header(header, ISCSI_ASYNC_MESSAGE, ISCSI_FINAL, ISCSI_NO_TAG);
        header[ISCSI_ASYNC_EVENT] = DROPPING_ALL_CONNECTIONS;
        connection->is_dismissed = true;
        connection->mover->send(connection, header, NULL, 0);
        return false;
    }
    if (!connection->ping_is_out && connection->was_pinged_since_dismissal)
        return true;
    connection->was_pinged_since_dismissal |= !connection->ping_is_out;
    iscsi_announce_command_window(connection);
    return waited_ns >= DISMISSAL_NS;
}

/* ---- Timeouts ---- */

/* A session's timer runs only while it is busy, so an idle one costs no wake-up. */
static void tick(struct iscsi_connection *connection) {
    struct loop *loop = connection->shard->loop;
    if (connection->data_deadline_ns && loop_now_ns(loop) >= connection->data_deadline_ns) {
        iscsi_connection_fail(connection, "it stopped sending the data of a write");
    } else if (connection->was_active || connection->data_deadline_ns) {
        connection->was_active = false;
        timer_start(loop, &connection->timer, ISCSI_TICK_NS);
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

/* ---- Starting ---- */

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
    connection->peer.dismiss = dismiss;
    connection->peer.describe = iscsi_connection_describe;
    connection->peer.reconfigure = iscsi_connection_reconfigure;
    list_init(&connection->spare_tasks);
    list_init(&connection->held_tasks);
    list_init(&connection->managements);
    shard_add_peer(shard, &connection->peer);
    timer_start(shard->loop, &connection->timer, ISCSI_LOGIN_TIMEOUT_NS);
}
