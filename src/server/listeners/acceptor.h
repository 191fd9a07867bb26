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
    /* Only the main thread uses this, and only for NVMe: see acceptor_is_ready. */
    enum { ACCEPTOR_AWAITS_CATALOG, ACCEPTOR_AWAITS_DISKS, ACCEPTOR_READY } stage;
};

/* An NVMe host that reconnects gives up for good on a subsystem or a namespace that it does not
 * find, but dials again if it cannot connect. So a new NVMe endpoint turns connections away until
 * the catalog has its subsystems, and each namespace's disk has opened or has failed to. */
bool acceptor_is_ready(const struct acceptor *acceptor, struct error *why_not);

/* Both take the connection over. `builtin` is the built-in iWARP if that serves this port, or NULL.
 */
void acceptor_admit_socket(struct acceptor *acceptor, const struct rdma_choice *builtin, int fd);
void acceptor_admit_pair(void *acceptor, struct queue_pair *pair);
