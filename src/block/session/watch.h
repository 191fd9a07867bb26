/* For a protocol that must tell its hosts of a change without being asked. */
#pragma once

#include "block/task/session_state.h"

/* Until the session begins to close, `changed` follows soon after any disk has changed, never from
 * inside a call. The front end finds out what has changed, if anything, from its paths. */
void session_watch(struct block_session *session, void (*changed)(struct block_session *session));

/* For a closing session. False while its shard's notice is on its way, since the block server may
 * be destroyed once its last session has closed. */
bool session_end_watch(struct block_session *session);
