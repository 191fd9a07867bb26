/* TCP, for the protocols that use a socket. It stands in for socket_connect at link time.
 *
 * Each end has a real socket of its own, and the simulator carries the bytes from one to the other.
 * The seed decides when, and in pieces of what size. */
#pragma once

#include "sim/world.h"

/* Takes the server's descriptor. */
typedef void tcp_accept_function(void *context, int fd, const struct address *local,
                                 const struct address *remote);

void tcp_start(struct sim_world *world);
void tcp_listen(tcp_accept_function *accept, void *context); /* on every address; NULL stops it */

/* Connections that either end still has, oldest first. The next two take an index below this. */
size_t tcp_connection_count(void);
void tcp_cut(size_t index);
void tcp_silence(size_t index);
void tcp_set_cut_rate(uint32_t cut_one_in);
