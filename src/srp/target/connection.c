/* A connection's life, its credits, and the sorting of what its host sends. */
#include "srp/target/connection.h"

#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

enum { SPARE_RECEIVES = 2 }; /* a credit response and a logout */
#define POOL_BYTES (8 * MIB)
#define IDLE_NS (5 * SECOND_NS)

/* ---- Ending ---- */

static void log_end(const struct srp_connection *connection) {
    log_info("%s from %s closed: %s; commands=%" PRIu64 " largest_command_bytes=%" PRIu32
             " aborts=%" PRIu64 " largest_descriptor_count=%" PRIu32 " fetched_tables=%" PRIu64,
             connection->host.name, address_text(&connection->host.remote).text,
             connection->close_reason, connection->command_count, connection->largest_command_bytes,
             connection->abort_count, connection->largest_descriptor_count,
             connection->fetched_table_count);
}

static void free_connection(struct host_connection *host) {
    struct srp_connection *connection = container_of(host, struct srp_connection, host);
    if (connection->channel)
        log_end(connection);
    timer_cancel(connection->shard->loop, &connection->idle_timer);
    srp_free_spare_tasks(connection);
    channel_destroy(connection->channel);
    shard_remove_peer(connection->shard, &connection->peer);
    free(connection);
}

static void leave_host_table(struct deferred *deferred) {
    host_leave(&container_of(deferred, struct srp_connection, leave)->host);
}

/* Deferred, because the channel or the device server that has just closed is still on the stack. */
static void leave_once_closed(struct srp_connection *connection) {
    if (connection->channel_has_closed && !connection->session)
        loop_defer(connection->shard->loop, &connection->leave);
}

static void session_closed(void *context) {
    struct srp_connection *connection = context;
    connection->session = NULL;
    leave_once_closed(connection);
}

/* The caller may be deep inside the device server, so the session closes later, with the channel.
 */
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

/* The logout takes the receive that the host kept for an answer to its faulty request. */
void srp_connection_fail(struct srp_connection *connection, const char *fault) {
    if (connection->is_closing)
        return;
    connection->is_closing = true;
    connection->logout = (struct channel_work){
        .priority = PRIORITY_CONTROL, .compose = compose_logout, .done = logout_done};
    channel_submit(connection->channel, &connection->logout);
    channel_finish(connection->channel, fault);
}

static void closed(void *owner, UNUSED int code, const char *reason) {
    struct srp_connection *connection = owner;
    connection->is_closing = connection->channel_has_closed = true;
    text_copy(connection->close_reason, sizeof connection->close_reason, reason);
    pool_give(channel_pool(connection->channel), connection->table_buffer, SRP_TABLE_BUFFER_BYTES);
    if (connection->session)
        block_session_close(connection->session, session_closed, connection);
    leave_once_closed(connection);
}

static void close_peer(struct peer *peer, const char *reason) {
    srp_connection_close(container_of(peer, struct srp_connection, peer), reason);
}

/* ---- Credits ---- */

static void give_owed_credits(struct srp_connection *connection, uint8_t *iu) {
    put_be32(iu + SRP_REQUEST_LIMIT_DELTA, connection->owed_credits);
    connection->host_credits += connection->owed_credits;
    connection->owed_credits = 0;
}

void srp_start_response(struct srp_connection *connection, uint8_t *iu, uint64_t tag) {
    srp_start_iu(iu, SRP_RESPONSE_BYTES, SRP_RSP, tag);
    connection->owed_credits++;
    give_owed_credits(connection, iu);
}

/* A reset on another channel can abort all the commands of this one. No response would then ever
 * bring their credits back. */
static void offer_owed_credits(struct srp_connection *connection) {
    if (!connection->owed_credits || connection->management_count || connection->is_closing ||
        connection->credit_request_is_active)
        return;
    connection->credit_request_is_active = true;
    channel_submit(connection->channel, &connection->credit_request);
}

static uint32_t compose_credit_request(struct channel_work *work, uint8_t *iu) {
    struct srp_connection *connection = container_of(work, struct srp_connection, credit_request);
    srp_start_iu(iu, SRP_HEADER_BYTES, SRP_CRED_REQ, 0);
    give_owed_credits(connection, iu);
    connection->awaits_credit_response = true;
    return SRP_HEADER_BYTES;
}

static void credit_request_done(struct channel_work *work, bool complete) {
    struct srp_connection *connection = container_of(work, struct srp_connection, credit_request);
    connection->credit_request_is_active = false;
    if (complete)
        offer_owed_credits(connection);
}

void srp_owe_credit(struct srp_connection *connection) {
    connection->owed_credits++;
    offer_owed_credits(connection);
}

static void receive_credit_response(struct srp_connection *connection) {
    if (!connection->awaits_credit_response) {
        srp_connection_fail(connection, "it answered a request that was not made");
        return;
    }
    connection->awaits_credit_response = false;
    channel_unsolicited_answered(connection->channel);
}

/* ---- Receiving ---- */

/* The timer runs only while the connection is busy, so an idle one costs no wake-up. */
static void note_activity(struct srp_connection *connection) {
    connection->was_active = true;
    if (!connection->idle_timer.running)
        timer_start(connection->shard->loop, &connection->idle_timer, IDLE_NS);
}

static void check_idleness(struct timer *timer) {
    struct srp_connection *connection = container_of(timer, struct srp_connection, idle_timer);
    if (connection->was_active) {
        connection->was_active = false;
        timer_start(connection->shard->loop, timer, IDLE_NS);
    } else if (!connection->is_closing) {
        block_session_trim(connection->session);
        srp_free_spare_tasks(connection);
    }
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
    /* Answered tasks may still await the completions of their responses. */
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

static bool received(void *owner, const struct channel_message *message) {
    struct srp_connection *connection = owner;
    const uint8_t *iu = message->bytes;
    if (message->length_bytes < SRP_HEADER_BYTES)
        srp_connection_fail(connection, "it sent a truncated information unit");
    else if (iu[SRP_OPCODE] == SRP_CMD || iu[SRP_OPCODE] == SRP_TSK_MGMT)
        return receive_request(connection, iu, message->length_bytes);
    else if (iu[SRP_OPCODE] == SRP_CRED_RSP)
        receive_credit_response(connection);
    else if (iu[SRP_OPCODE] == SRP_I_LOGOUT)
        srp_connection_close(connection, "it logged out");
    else
        srp_connection_fail(connection, "it sent an unknown kind of information unit");
    return true;
}

/* ---- Starting ---- */

static void resume_login(struct host_connection *host) {
    srp_connection_open_session(container_of(host, struct srp_connection, host));
}

void srp_connection_init(struct srp_connection *connection, struct srp_service *service,
                         struct shard *shard, const struct queue_pair *pair) {
    static const struct host_operations host_operations = {
        .resume = resume_login, .left = free_connection, .is_same_port = srp_is_same_port};
    connection->service = service;
    connection->shard = shard;
    connection->host = (struct host_connection){
        .operations = &host_operations,
        .table = &service->hosts,
        .loop = shard->loop,
        .peer = &connection->peer,
        .protocol = PROTOCOL_SRP,
        .cannot_authenticate = scsi_cannot_authenticate(PROTOCOL_SRP),
        .local = pair->local,
        .remote = pair->remote,
    };
    connection->idle_timer.expired = check_idleness;
    connection->leave.run = leave_host_table;
    connection->peer.close = close_peer;
    connection->peer.describe = srp_connection_describe;
    connection->peer.reconfigure = srp_connection_reconfigure;
    connection->credit_request = (struct channel_work){.priority = PRIORITY_UNSOLICITED,
                                                       .compose = compose_credit_request,
                                                       .done = credit_request_done};
    list_init(&connection->spare_tasks);
    list_init(&connection->table_waiters);
}

bool srp_connection_adopt(struct srp_connection *connection, struct queue_pair *pair,
                          struct error *error) {
    static const struct channel_handler handler = {.received = received, .closed = closed};
    struct channel_demand demand = {
        .credits = SRP_CREDITS_MAX,
        .spare_receives = SPARE_RECEIVES,
        .unsolicited_sends = 1,
        .receive_bytes = connection->iu_bytes,
        .send_bytes = SRP_TARGET_IU_BYTES,
        .pool_bytes = POOL_BYTES,
    };
    shard_add_peer(connection->shard, &connection->peer);
    connection->channel =
        channel_adopt(connection->shard->loop, pair, &demand, &handler, connection, error);
    if (!connection->channel) {
        connection->is_closing = connection->channel_has_closed = true;
        leave_once_closed(connection);
        return false;
    }
    connection->credits = connection->host_credits = channel_budget(connection->channel)->credits;
    connection->table_buffer =
        pool_take(channel_pool(connection->channel), SRP_TABLE_BUFFER_BYTES, NULL);
    return true;
}

void srp_connection_open_session(struct srp_connection *connection) {
    if (connection->is_closing)
        return;
    struct error error;
    struct scsi_session_options options = {
        .shard = connection->shard,
        .peer = &connection->peer,
        .transport = &srp_transport,
        .pool = channel_pool(connection->channel),
        .commands_max = connection->credits,
        .first_data_bytes_max = connection->iu_bytes,
        .target = connection->host.access.target,
        .portal = connection->host.access.portal,
        .luns = &connection->host.access.rule->map,
        .protocol = PROTOCOL_SRP,
        .host_name = connection->host.name,
    };
    memcpy(options.host_port_id, connection->host.port_id, SRP_PORT_ID_BYTES);
    connection->session = scsi_session_open(connection->service->server, &options, &error);
    if (connection->session)
        channel_resume(connection->channel);
    else
        srp_connection_close(connection, error.message);
}
