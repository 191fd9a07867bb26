/* A host makes seeded requests within its own extent of a disk, and checks how each one ends. */
#pragma once

#include "sim/world.h"

enum { RECOVERY_REQUESTS = 2 };

struct host *host_create(struct world *world, unsigned number);
void host_destroy(struct host *host); /* checks what the store holds in the end */

/* Each of these three begins a stage of the run, which is over when the host is quiet: it has
 * nothing in flight, and nothing more to start. */
void host_start(struct host *host);
void host_prove_recovery(struct host *host); /* a write and a read that must succeed */
void host_start_leaving(struct host *host);
bool host_is_quiet(const struct host *host);
