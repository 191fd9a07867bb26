/* The simulated server: the real targets and device server, over the simulated stores. */
#pragma once

#include "sim/world.h"

struct site *site_create(struct world *world);

/* Closes every connection and takes the disks offline, as `serve` does before it exits. */
void site_stop(struct site *site);
bool site_has_stopped(const struct site *site);
void site_destroy(struct site *site);

struct address site_address(enum transport transport, unsigned path);

struct site_url {
    char text[128];
};
struct site_url site_url(enum transport transport, unsigned path, unsigned disk);

void site_evict(struct site *site, unsigned shard);
void site_close_portal(struct site *site, unsigned path, uint64_t duration_ns);
