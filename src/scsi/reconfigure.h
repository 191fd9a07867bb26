/* What every SCSI transport does with a connection after a change of configuration. */
#pragma once

#include "block/host.h"
#include "scsi/transport.h"

/* Moves an admitted connection to the newest catalog, or closes it if that no longer admits it as
 * it is. `session` is NULL until the login has opened one. The result is that of a peer's
 * `reconfigure`. */
static inline bool scsi_reconfigure_connection(struct host_connection *connection,
                                               struct block_session *session) {
    const struct host_access *access = &connection->access;
    const char *refusal = host_readmit(connection);
    if (!refusal && session)
        refusal = block_session_check_map(session, &access->rule->map);
    if (refusal) {
        connection->peer->close(connection->peer, refusal);
        return false;
    }
    return !session ||
           block_session_remap(session, access->target, access->portal, &access->rule->map);
}
