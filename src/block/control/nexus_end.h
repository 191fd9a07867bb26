/* Ending nexuses, and with them their transient reservations. On a shared disk that starts a
 * cluster update, which `waiter` counts unless it is NULL. */
#pragma once

#include "block/task/session_state.h"

/* For a session that has ended. The nexus ends with its last one. It takes the lock. */
void nexus_leave(struct block_server *server, struct nexus *nexus, struct update_waiter *waiter);

/* These need the lock. The first ends the nexus's transient reservation, if it has one. */
void itl_release(struct itl_nexus *itl, struct update_waiter *waiter);
void itl_destroy(struct itl_nexus *itl, struct update_waiter *waiter);
