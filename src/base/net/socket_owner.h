/* Which user of this machine is at the other end of a TCP connection over loopback. */
#pragma once

#include "base/error.h"

#include <sys/types.h>

/* The user who made the peer's socket, which is root for the kernel's own. Fails with ENOTCONN if
 * that socket has closed, or is not in this network namespace. */
bool socket_peer_owner(int fd, uid_t *owner, struct error *error);
