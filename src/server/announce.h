/* What `serve` prints before "ready": how to reach everything that it serves. */
#pragma once

#include "config/config.h"

#include <stdio.h>

void announce_targets(FILE *out, const struct catalog *catalog);
void announce_exports(FILE *out, const struct config *config);
