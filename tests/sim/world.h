/* One run: hosts, a network, a server and its stores, all on one loop with a simulated clock. */
#pragma once

#include "base/random.h"
#include "sim/check.h"
#include "sim/model.h"
#include "sim/plan.h"

/* What runs have done, so that a test can tell that they reached the hard cases. */
struct sim_statistics {
    uint64_t requests, failed_requests, sectors_checked, connections, tcp_connections;
    uint64_t aborted_commands, aborted_transfers; /* the second were cut off part-way */
    uint64_t lost_writes; /* that a bare NVMe host had sent when its controller ended */
    uint64_t faults[FAULT_KINDS];
    uint64_t adapter_reads, adapter_writes, adapter_binds; /* on simulated adapters */
    uint64_t violation;                                    /* the last that failed a seed */
    uint64_t fingerprint;                                  /* of when and how each request ended */
};

struct sim_world {
    const struct plan *plan;
    struct sim_statistics *statistics;
    struct seeded random;
    struct loop *loop;
    struct model *model;
    struct provider *server_provider, *client_provider;
    struct provider *loopback; /* NULL on simulated adapters */
    struct sim_medium *media[DISKS_MAX];
    struct sim_server *server;
    struct faults *faults;
    uint64_t progress_ns; /* when a request last ended */
};

void world_run(const struct plan *plan, struct sim_statistics *statistics, bool verbose);

static inline uint64_t world_now_ns(const struct sim_world *world) {
    return loop_now_ns(world->loop);
}

static inline bool world_one_in(struct sim_world *world, uint32_t count) {
    return count && seeded_below(&world->random, count) == 0;
}

/* Up to `limit`, with every order of magnitude about as likely as the next. */
static inline uint64_t world_spread(struct sim_world *world, uint64_t limit) {
    if (!limit)
        return 0;
    unsigned bits = 64 - __builtin_clzll(limit);
    uint64_t scale = limit >> seeded_below(&world->random, min32(bits, 12));
    return scale - seeded_next(&world->random) % (scale / 2 + 1);
}

/* About as long as a request takes, for things that should happen in the middle of one. */
uint64_t world_moment_ns(struct sim_world *world);

static inline uint32_t world_disk_sectors(const struct sim_world *world) {
    return world->plan->host_count * (world->plan->extent_bytes / SECTOR_BYTES);
}
