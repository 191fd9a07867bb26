/* Loads a configuration from its YAML files. */
#pragma once

#include "config/config.h"

/* Reads and validates a YAML file and those that it includes. */
struct config *config_load(const char *path, struct error *error);

/* The same, for a path that two processes read, or one process twice. It therefore refuses a pipe.
 * Every file is read, but one that `earlier` had, byte for byte, is not parsed again. `earlier` may
 * be NULL. */
struct config *config_reload(const char *path, const struct config *earlier, struct error *error);
