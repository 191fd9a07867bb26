/* Runs seeds in a child process, so that a crash or a sanitiser's report names its seed too. */
#pragma once

#include "sim/world.h"

/* Adds to `statistics`, prints a replay command for each failure, and returns how many seeds
 * failed. It stops early after FAILURES_MAX. */
unsigned run_seeds(uint64_t first_seed, uint64_t count, const struct choices *choices, bool verbose,
                   struct sim_statistics *statistics);
enum { FAILURES_MAX = 20 };
