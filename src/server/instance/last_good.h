/* The last good configuration: a copy of the administrator's, in the state directory, from which
 * `serve --fallback` starts if the file is invalid. It depends on no other file, because an
 * included file or a secret's file may be what is broken. */
#pragma once

#include "server/instance/instance.h"

/* Sets `server->generation` from `config`, which it takes over, or else from the copy. `config` is
 * NULL if it could not be loaded. The failure's code is EINVAL if the
 * configuration is to blame. */
bool server_create_first_generation(struct server *server, struct config *config,
                                    struct error *error);

/* Makes `config` the copy, durably, and ends a fallback. A copy that it cannot replace is removed,
 * because it may admit hosts that `config` does not. A failure is logged, and is kept in
 * `server->last_good_problem`. */
void server_save_last_good(struct server *server, const struct config *config);
