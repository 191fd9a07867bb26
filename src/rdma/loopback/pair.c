/* Ends a loopback queue pair, and tells the other end. */
#include "rdma/loopback/pair.h"

void loopback_leave_peer(struct loopback_pair *pair, int code, const char *reason) {
    struct loopback_pair *peer = pair->peer;
    if (!peer)
        return;
    pair->peer = peer->peer = NULL;
    if (!pair->is_silent)
        queued_end(&peer->queued, code, "%s", reason);
}

void loopback_pair_fail(struct loopback_pair *pair, int code, const char *reason) {
    queued_end(&pair->queued, code, "%s", reason);
    loopback_leave_peer(pair, ECONNRESET, "the peer's queue pair failed");
}
