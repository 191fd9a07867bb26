/* Keeps an NFS file open while it is wanted: it reconnects, and tries the file's paths in turn. */
#pragma once

#include "client/common/backend.h"
#include "nfs/client/client.h"

struct nfs_route_handler {
    void (*up)(void *owner);
    void (*hopeless)(void *owner); /* every path refused the file; `trouble` says why */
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
    struct error trouble;        /* the last, with code 0 while all is well */
    struct timer timer;          /* limits an opening or a goodbye, or else ends a pause */
    bool is_connected, is_open, was_up, is_wanted, is_closing;
};

/* `setup.handler->opened` follows, after the first `up` if there is one. */
bool nfs_route_start(struct nfs_route *route, const struct backend_setup *setup,
                     const struct nfs_route_handler *handler, void *owner, struct error *error);

void nfs_route_set_wanted(struct nfs_route *route, bool is_wanted);
void nfs_route_close(struct nfs_route *route);

/* How long one connection may be silent, so that there is time left to try every path. */
static inline uint64_t nfs_route_patience_ns(const struct nfs_route *route) {
    return backend_timeout_ns(&route->setup) / (route->setup.path_count + 1);
}
