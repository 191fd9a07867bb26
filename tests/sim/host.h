/* A host makes seeded requests within its own extent of a disk, and checks how each one ends. */
#pragma once

#include "sim/world.h"

enum { RECOVERY_REQUESTS = 2 };

struct sim_host *host_create(struct sim_world *world, unsigned number);
void host_destroy(struct sim_host *host); /* checks what the store holds in the end */

/* Each of these three begins a stage of the run, which is over when the host is quiet: it has
 * nothing in flight, and nothing more to start. */
void host_start(struct sim_host *host);
void host_prove_recovery(struct sim_host *host); /* a write and a read that must succeed */
void host_start_leaving(struct sim_host *host);
bool host_is_quiet(const struct sim_host *host);
