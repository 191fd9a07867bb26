/* RPC over TCP, the server's end. TCP has no credits. So at the limit of calls, or when memory runs
 * out, the stream is paused, and the peer's further calls wait in the socket. */
#include "base/log.h"
#include "base/net/stream.h"
#include "base/text.h"
#include "rpc/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* A larger reply is a zero-copy send, and keeps its call's memory until it has been written. */
#define COPIED_REPLY_BYTES_MAX KIB

struct tcp_call {
    struct rpc_call_state state;
    struct stream_marker marker;
};

struct tcp_connection {
    struct rpc_connection base;
    struct stream *stream; /* NULL once closed */
    struct pool *long_replies;
    bool is_at_call_limit, waits_for_buffer; /* why the stream is paused */

    struct rpc_call_state *receiving;
    uint8_t *record; /* NULL until there is memory for it */
    size_t record_bytes;
    bool last_fragment;
};

static struct tcp_connection *tcp_of(struct rpc_connection *connection) {
    return container_of(connection, struct tcp_connection, base);
}

static void close_connection(struct rpc_connection *connection, int code, const char *reason) {
    if (!connection->reason[0])
        text_copy(connection->reason, sizeof connection->reason, reason);
    if (tcp_of(connection)->stream)
        stream_close(tcp_of(connection)->stream, code);
}

/* ---- Calls ---- */

static void fragment_received(void *owner) {
    struct tcp_connection *tcp = owner;
    if (!tcp->last_fragment)
        return;
    struct rpc_call_state *state = tcp->receiving;
    state->call.arguments = xdr_reader(tcp->record, tcp->record_bytes);
    tcp->base.counts.received_bytes += tcp->record_bytes;
    tcp->base.unfinished_since_ns = 0;
    tcp->receiving = NULL;
    tcp->record = NULL;
    tcp->record_bytes = 0;
    rpc_call_dispatch(state, RPC_INLINE_BYTES);
}

static void long_call_granted(struct pool_waiter *waiter, uint8_t *bytes) {
    struct rpc_call_state *state = container_of(waiter, struct rpc_call_state, long_call.waiter);
    struct tcp_connection *tcp = tcp_of(state->connection);
    tcp->record = state->long_call.bytes = bytes;
    if (tcp->waits_for_buffer) {
        tcp->waits_for_buffer = false;
        stream_resume(tcp->stream);
    }
}

/* Returns false if the record must wait. The length of a record in several fragments is unknown, so
 * it gets room for the largest message. */
static bool start_record(struct tcp_connection *tcp, size_t size_bytes) {
    tcp->receiving = rpc_call_allocate(&tcp->base);
    if (!tcp->receiving) {
        tcp->is_at_call_limit = true;
        return false;
    }
    if (size_bytes <= sizeof tcp->receiving->short_call)
        tcp->record = tcp->receiving->short_call;
    else if (rpc_connection_need_pool(&tcp->base, &tcp->base.long_calls))
        rpc_buffer_take(&tcp->receiving->long_call, tcp->base.long_calls, size_bytes,
                        long_call_granted);
    tcp->waits_for_buffer = !tcp->record;
    return tcp->record != NULL;
}

static size_t received(void *owner, const uint8_t *bytes, size_t length_bytes) {
    struct tcp_connection *tcp = owner;
    if (length_bytes < XDR_UNIT_BYTES)
        return 0;
    size_t fragment_bytes = get_be32(bytes) & ~RPC_LAST_FRAGMENT;
    tcp->last_fragment = (get_be32(bytes) & RPC_LAST_FRAGMENT) != 0;
    if (fragment_bytes > RPC_MESSAGE_BYTES_MAX - tcp->record_bytes) {
        close_connection(&tcp->base, EMSGSIZE, "a call is too long, or this is not RPC");
        return 0;
    }
    if (!tcp->receiving &&
        !start_record(tcp, tcp->last_fragment ? fragment_bytes : RPC_MESSAGE_BYTES_MAX)) {
        stream_pause(tcp->stream);
        return 0;
    }
    if (!tcp->base.unfinished_since_ns)
        tcp->base.unfinished_since_ns = max64(loop_now_ns(tcp->base.loop), 1);
    uint8_t *place = tcp->record + tcp->record_bytes;
    tcp->record_bytes += fragment_bytes;
    if (fragment_bytes)
        stream_place(tcp->stream, place, fragment_bytes);
    else
        fragment_received(tcp);
    return XDR_UNIT_BYTES;
}

static void refuse(struct rpc_call_state *state) {
    close_connection(state->connection, EPROTO, "the peer sent something other than an RPC call");
    rpc_call_free(state);
}

static void call_freed(struct rpc_connection *connection) {
    struct tcp_connection *tcp = tcp_of(connection);
    if (tcp->is_at_call_limit) {
        tcp->is_at_call_limit = false;
        stream_resume(tcp->stream);
    }
}

/* ---- Replies ---- */

static void long_reply_granted(struct pool_waiter *waiter, uint8_t *bytes) {
    struct rpc_call_state *state = container_of(waiter, struct rpc_call_state, bulk.waiter);
    state->bulk.bytes = bytes;
    rpc_call_move_results(state, bytes, waiter->size_bytes);
    state->granted(&state->call);
}

static void reserve(struct rpc_call_state *state, size_t results_bytes) {
    struct tcp_connection *tcp = tcp_of(state->connection);
    if (tcp->stream && rpc_connection_need_pool(&tcp->base, &tcp->long_replies))
        rpc_buffer_take(&state->bulk, tcp->long_replies,
                        RPC_RESULTS_OFFSET_BYTES + xdr_padded(results_bytes), long_reply_granted);
    else
        state->granted(&state->call); /* nobody will see the reply */
}

static void reply_written(struct stream_marker *marker, bool written UNUSED) {
    rpc_call_free(&container_of(marker, struct tcp_call, marker)->state);
}

static void send_reply(struct rpc_call_state *state, uint8_t *message, size_t length_bytes) {
    struct stream *stream = tcp_of(state->connection)->stream;
    if (!stream) {
        rpc_call_free(state);
        return;
    }
    uint8_t *record = message - XDR_UNIT_BYTES;
    put_be32(record, RPC_LAST_FRAGMENT | (uint32_t)length_bytes);
    state->connection->counts.sent_bytes += length_bytes;
    if (length_bytes <= COPIED_REPLY_BYTES_MAX) {
        stream_copy(stream, record, XDR_UNIT_BYTES + length_bytes);
        rpc_call_free(state);
        return;
    }
    struct stream_marker *marker = &container_of(state, struct tcp_call, state)->marker;
    marker->reached = reply_written;
    stream_send_zero_copy(stream, record, XDR_UNIT_BYTES + length_bytes);
    stream_mark(stream, marker);
}

/* ---- Lifetime ---- */

static void closed(void *owner, int code) {
    struct tcp_connection *tcp = owner;
    stream_destroy(tcp->stream);
    tcp->stream = NULL;
    tcp->is_at_call_limit = tcp->waits_for_buffer = false;
    rpc_connection_ended(&tcp->base, code ? errno_text(code) : "the peer hung up");
    if (tcp->receiving)
        rpc_call_free(tcp->receiving);
}

static void trim(struct rpc_connection *connection) {
    if (tcp_of(connection)->long_replies)
        pool_trim(tcp_of(connection)->long_replies);
}

static void destroy(struct rpc_connection *connection) {
    pool_destroy(tcp_of(connection)->long_replies);
    free(tcp_of(connection));
}

static const struct rpc_transport tcp_transport = {
    .name = "TCP",
    .state_bytes = sizeof(struct tcp_call),
    .reserve = reserve,
    .send = send_reply,
    .refuse = refuse,
    .call_freed = call_freed,
    .close = close_connection,
    .trim = trim,
    .destroy = destroy,
};

static const struct stream_handler handler = {
    .received = received,
    .placed = fragment_received,
    .closed = closed,
};

void rpc_serve_socket(const struct rpc_service *service, struct shard *shard, int fd,
                      const struct address *local, const struct address *remote) {
    struct tcp_connection *tcp = calloc(1, sizeof *tcp);
    if (tcp)
        tcp->stream = stream_create(shard->loop, fd, &handler, tcp);
    else
        close(fd);
    if (!tcp || !tcp->stream) {
        log_warning("%s: refused %s: out of memory", service->name, address_text(remote).text);
        free(tcp);
        return;
    }
    tcp->base.service = service;
    tcp->base.transport = &tcp_transport;
    tcp->base.origin = (struct rpc_origin){
        .shard = shard,
        .local = *local,
        .remote = *remote,
        .is_privileged = address_port(remote) < IPPORT_RESERVED,
        .transfer_bytes = RPC_PAYLOAD_BYTES_MAX,
        .calls_max = RPC_TCP_CALLS_MAX,
    };
    rpc_connection_start(&tcp->base);
}
