/* Takes a new connection from the main thread to a shard, and hands it to its protocol there. */
#pragma once

#include "server/disks/disks.h"
#include "server/listeners/services.h"

/* One for each endpoint. It outlives the connections that it accepted. */
struct acceptor {
    struct reactors *reactors;
    struct disks *disks;
    const struct services *services;
    unsigned uses; /* bits of enum endpoint_use */
    /* It admits only the server's own user and root. Only the main thread uses this. */
    bool is_private;
    /* The services know what it is to serve. Only the main thread uses this. */
    bool has_catalog;
};

/* Both take the connection over. `builtin` is the built-in iWARP if that serves this port, or NULL.
 */
void acceptor_admit_socket(const struct acceptor *acceptor, const struct rdma_choice *builtin,
                           int fd);
void acceptor_admit_pair(void *acceptor, struct queue_pair *pair);
