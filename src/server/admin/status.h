/* What a running server is doing, as JSON. Scripts depend on its fields, so none may change. */
#pragma once

#include "block/peer_report.h"
#include "server/admin/control.h"
#include "server/instance/instance.h"

struct status_order {
    void (*write)(FILE *out, const json_t *status); /* on a worker */
    /* On the main thread. It takes the text over, which is NULL without memory. */
    void (*done)(void *context, char *text, size_t length_bytes);
    void *context;
    bool wants_digest; /* with which a client can tell whether a file holds the configuration */
};

/* Collects statistics from every shard, and writes them. False, with no call, if it cannot start.
 */
bool status_collect(struct server *server, struct status_order order);

/* Serves `penstock status`. */
void status_reply(struct server *server, struct control_request *request);

/* status_connection.c: on the peer's shard. */
json_t *status_of_connection(const struct peer_report *peer, const struct shard *shard);
