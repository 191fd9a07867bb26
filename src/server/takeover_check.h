/* The new program's half of the check that comes before a restart. */
#pragma once

#include "config/config.h"
#include "server/instance/options.h"

/* Whether this program could take over from the server that sent `options->handover`. It reads
 * every kind of record in that server's state directory, and changes nothing. */
bool takeover_check(struct config *config, const struct server_options *options,
                    struct error *error);

/* Tells that server, on standard output. `failure` is NULL for yes. Returns the exit status. */
int takeover_answer(const struct error *failure);
