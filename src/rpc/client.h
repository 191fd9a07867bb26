/* The client's end of one ONC RPC connection, over TCP or RDMA. It never resends and keeps no time.
 * No callback runs from inside one of these functions. */
#pragma once

#include "base/net/stream.h"
#include "base/vector.h"
#include "rdma/registration.h"
#include "rpc/message.h"

enum {
    RPC_CLIENT_CALLS_MAX = 64,
    RPC_CLIENT_REPLY_BYTES = 512, /* of a reply with a payload, all that `parse` can count on */
};

/* A call has at most one payload, which is the last thing in the call or in its reply. */
enum rpc_payload_direction { RPC_NO_PAYLOAD, RPC_SENDS_PAYLOAD, RPC_RECEIVES_PAYLOAD };

/* The caller fills in the first part and keeps the structure, zeroed at first, until `done`. */
struct rpc_request {
    struct iovec message; /* the whole call, up to and with the length of a payload that it sends */
    enum rpc_payload_direction direction;
    struct vector_cursor payload;
    uint32_t payload_bytes; /* to send, or the most to receive */
    /* Decodes the results, and only that: the call may still be lost afterwards. Returns the length
     * of the payload that follows where it stopped, or 0. */
    uint32_t (*parse)(struct rpc_request *request, struct xdr_reader *results);
    /* The peer can no longer reach the payload. Unless `is_lost`, `status` is set, and
     * RPC_MALFORMED if the results were cut short. */
    void (*done)(struct rpc_request *request, bool is_lost);
    enum rpc_status status;

    /* The transport's. */
    struct rpc_client *client;
    struct list_node node;
    struct stream_marker marker;
    struct channel_work work;
    struct memory_registration registration;
    enum { CHUNK_NONE, CHUNK_PAYLOAD, CHUNK_MESSAGE } chunk;
    bool is_registered, is_sending, is_posted, has_reply;
};

/* Once, after every request's `done`. The client is freed on return. */
typedef void rpc_closed_function(void *owner, struct rpc_client *client, const struct error *why);

struct rpc_client {
    /* Final once any call has been answered. */
    uint32_t payload_bytes_max;
    uint32_t reply_bytes_max; /* of a reply with no payload */
    uint16_t source_port;
    char transport[64]; /* "TCP", "RDMA on rxe0" */

    /* The transport's. */
    void (*send)(struct rpc_client *client, struct rpc_request *request);
    void (*close)(struct rpc_client *client);
    rpc_closed_function *closed;
    void *owner;
    struct address address;
    struct list sent;
    struct error why;
};

/* Over TCP if `provider` is NULL. Requests may be sent at once: they wait for the connection. */
struct rpc_client *rpc_client_dial(struct loop *loop, const struct address *address,
                                   struct provider *provider, rpc_closed_function *closed,
                                   void *owner, struct error *error);

static inline void rpc_client_send(struct rpc_client *client, struct rpc_request *request) {
    request->client = client;
    client->send(client, request);
}

/* May repeat; the first reason stands. */
void rpc_client_close(struct rpc_client *client, int code, const char *reason);
