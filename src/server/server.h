/* Serves a configuration until SIGTERM or SIGINT. */
#pragma once

#include "config/config.h"
#include "server/instance/options.h"

enum server_outcome { SERVER_STOPPED, SERVER_MISCONFIGURED, SERVER_FAILED };

/* Call it once, on the only thread, with a validated configuration, which it takes over. It prints
 * the URLs and "ready" on standard output, and logs any failure. If a disk hangs while the server
 * stops, threads remain that nothing can end, so it exits the process instead of returning.
 * `config` is NULL if `options->config_error` is set.
 * With `options->embedding` it may run on any thread, and then never returns instead. */
enum server_outcome server_run(struct config *config, const struct server_options *options);
