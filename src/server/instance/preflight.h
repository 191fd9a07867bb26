/* Finds the mistakes that show only once a configuration meets a state directory. */
#pragma once

#include "config/config.h"
#include "server/runtime/state.h"

/* Whether a server would start on this validated configuration, and serve all that commands have
 * provisioned. It changes nothing, opens no disk or port, and needs no lock. It blocks. */
bool server_would_start(struct config *config, const struct state *state, struct error *error);
