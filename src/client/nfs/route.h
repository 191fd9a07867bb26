/* Keeps an NFS file open while it is wanted: it reconnects, and tries the file's paths in turn. */
#pragma once

#include "client/common/backend.h"
#include "nfs/client/client.h"

struct nfs_route_handler {
    void (*up)(void *owner);
    void (*failed)(void *owner); /* every path refused the file; `last_error` says why */
    void (*closed)(void *owner);
};

struct nfs_route {
    struct backend_setup setup;
    const struct nfs_route_handler *handler;
    void *owner;
    struct nfs_client *client;
    struct url url;              /* of the path in use, with the port that answered */
    size_t index;                /* of the path in use */
    unsigned failures, refusals; /* in a row */
    struct error last_error;     /* its code is 0 once a call or an open has succeeded */
    struct timer timer;          /* limits an open or a close, or else ends a pause */
    bool is_connected;           /* from the client's `connect` to its `down` */
    bool was_up, has_listed;     /* on this connection */
    bool is_open, is_closing;
    bool is_wanted; /* the owner has requests */
};

/* `setup.handler->opened` follows, after the first `up` if there is one. */
bool nfs_route_start(struct nfs_route *route, const struct backend_setup *setup,
                     const struct nfs_route_handler *handler, void *owner, struct error *error);

void nfs_route_set_wanted(struct nfs_route *route, bool is_wanted);
void nfs_route_close(struct nfs_route *route);

/* How long one connection may be silent, so that there is time left to try every path. */
static inline uint64_t nfs_route_silence_limit_ns(const struct nfs_route *route) {
    return backend_timeout_ns(&route->setup) / (route->setup.path_count + 1);
}
