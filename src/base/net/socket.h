/* TCP sockets: non-blocking, closed on exec, and with Nagle's delay off. */
#pragma once

#include "base/event/loop.h"
#include "base/net/address.h"

/* Starts a connection and returns its descriptor, or -1. A refusal may also arrive later. */
int socket_connect(const struct address *address, const struct origin *origin, struct error *error);

/* The same from a port below 1024, if this process may have one and one is free. */
int socket_connect_privileged(const struct address *address, const struct origin *origin,
                              struct error *error);

/* For a client's connection that has failed. Otherwise the kernel would go on sending its queued
 * writes after the close, and they could land after those that are sent again on another path. */
void socket_reset_at_close(int fd);

/* Whether sent data has timed out, and is still not acknowledged. That is the network's doing: a
 * peer that has only stopped reading closes its window instead. */
bool socket_is_retransmitting(int fd);

bool socket_local_address(int fd, struct address *local);
bool socket_addresses(int fd, struct address *local, struct address *remote);

/* Accepts connections on an event loop. The caller sets `accepted`. */
struct tcp_listener {
    void (*accepted)(struct tcp_listener *listener, int fd); /* takes the descriptor */
    struct address address;                                  /* as bound: port 0 is filled in */
    struct loop *loop;
    struct watch watch;
    struct timer pause; /* while the process is out of descriptors */
};

/* An IPv6 wildcard takes IPv6 alone, so that an IPv4 one can stand beside it. Both calls follow
 * base/net/kept.h, so the socket may outlast the program. */
bool tcp_listener_open(struct tcp_listener *listener, struct loop *loop,
                       const struct address *address, struct error *error);
void tcp_listener_close(struct tcp_listener *listener);

/* For a connection that crosses no network. Where the machine's default is BBR, each segment would
 * otherwise wait for a timer, which takes up to a third of a large transfer's time. */
void socket_stop_pacing(int fd);
