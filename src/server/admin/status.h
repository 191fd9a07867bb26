/* What a running server is doing, as JSON. Scripts depend on its fields, so none may change. */
#pragma once

#include "block/peer_report.h"
#include "server/admin/control.h"
#include "server/instance/instance.h"

/* Collects statistics from every shard, and then calls `done`, which takes the status over. That is
 * NULL without memory. False, with no call, if it cannot start. */
bool status_collect(struct server *server, void (*done)(void *context, json_t *status),
                    void *context);

/* Serves `penstock status`. */
void status_reply(struct server *server, struct control_request *request);

/* status_connection.c: on the peer's shard. */
json_t *status_of_connection(const struct peer_report *peer, const struct shard *shard);
