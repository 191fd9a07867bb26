/* Listens for scrapes on the main thread, at an address that the configuration may change. */
#pragma once

#include "base/net/socket.h"
#include "server/runtime/runtime.h"

/* Its owner zeroes it, and sets `runtime` and `tcp_listener.accepted`. */
struct metrics_listener {
    const struct runtime *runtime;
    struct tcp_listener tcp_listener;
    bool is_wanted, is_open;
    struct address address; /* if it is wanted */
    struct error problem;   /* if it is wanted, and not open */
    struct timer retry;
};

/* Stops listening, unless it is at `address` already, which may be NULL. That frees the port for a
 * portal. */
void metrics_listener_close_unless_at(struct metrics_listener *listener,
                                      const struct address *address);

/* Listens at `address`, or with NULL nowhere. A missing address is retried, if the runtime says so.
 * After any other failure, set the earlier address again. */
bool metrics_listener_set(struct metrics_listener *listener, const struct address *address,
                          struct error *error);

/* Whether a connection came to an address at which metrics are still served. */
bool metrics_listener_covers(const struct metrics_listener *listener, int fd);
