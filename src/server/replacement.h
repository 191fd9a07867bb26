/* Replaces a server's program, once `penstock restart` has found nothing against it.
 * docs/internals/restart.md gives the order of the steps, and the reasons for it. */
#pragma once

#include "server/instance/instance.h"

/* ---- The old program, whose `successor` is set ---- */

/* Stops accepting connections, and asks the hosts to come back at once. The server then stops. */
void replacement_dismiss_hosts(struct server *server);

/* After the stop. It returns only if neither the new program nor this one can be run. */
void replacement_execute(struct server *server, bool was_flushed);

/* ---- The new program. Without a hand-over these do nothing. ---- */

void replacement_restore_disks(struct server *server);   /* before they are opened */
void replacement_restore_exports(struct server *server); /* before any listener is opened */

/* Once it serves: answers `penstock restart`, and takes up the commands that were waiting. */
void replacement_finish(struct server *server);
