/* The time limit on zero-copy sends.
 *
 * A RAM disk's memory can go to the host with no copy. Until that send has ended, a barrier or a
 * range lock that covers those bytes must wait for it, or the host could get half of a change.
 * Bytes that are queued for sending cannot be taken back. So a host that keeps others waiting, and
 * reads nothing meanwhile, loses its connection. */
#pragma once

#include "block/task/session_state.h"

/* For a session with a zero-copy send that has begun to block a barrier or a lock. */
void zero_copy_set_deadline(struct block_session *session);
