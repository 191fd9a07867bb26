/* The simulated server: the real targets and device server, over the simulated stores. */
#pragma once

#include "sim/world.h"

#define SIM_SUBSYSTEM_NAME "nqn.2026-12.invalid.penstock:simulated"

struct sim_server *sim_server_create(struct sim_world *world);

/* Closes every connection and takes the disks offline, as `serve` does before it exits. */
void sim_server_stop(struct sim_server *server);
bool sim_server_has_stopped(const struct sim_server *server);
void sim_server_destroy(struct sim_server *server);

struct address sim_server_address(enum transport transport, unsigned path);

struct sim_server_url {
    char text[128];
};
struct sim_server_url sim_server_url(enum transport transport, unsigned path, unsigned disk);

void sim_server_evict(struct sim_server *server, unsigned shard);
void sim_server_close_portal(struct sim_server *server, unsigned path, uint64_t duration_ns);
