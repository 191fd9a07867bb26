/* The descriptors that a server keeps open while it replaces its program: its listening sockets,
 * and those that stand for connections whose peers must not learn yet that they have ended.
 *
 * The old program keeps them instead of closing them. The new one takes a socket from here instead
 * of binding one, and closes the rest once it serves. Any thread may call these. */
#pragma once

#include "base/net/address.h"

void kept_begin(void); /* until the process ends, or runs another program */

/* Takes the descriptor over. Without memory it is closed. */
void kept_add(int fd);

/* Closes a listening TCP socket or a bound UDP socket or, after kept_begin, keeps it. */
void kept_add_or_close(int fd);

/* A duplicate of the kept socket of this type that is bound to `address`, or -1. The caller then
 * binds its own, so any kept socket that would be in the way of that is closed. */
int kept_duplicate(int type, const struct address *address);

void kept_each(void (*callback)(void *context, int fd), void *context);
void kept_close_all(void);
