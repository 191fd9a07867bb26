/* `penstock disk freeze`. */
#pragma once

#include "cli/cli.h"

int run_freeze(const struct command *command, int argc, char **argv);
