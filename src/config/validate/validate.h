/* Checks the settings of a configuration, and fills in from them what the server reads. */
#pragma once

#include "config/config.h"

/* Call it once. It reads secret files, but touches no disk and no address. Warnings go to the log.
 */
bool config_validate(struct config *config, struct error *error);
