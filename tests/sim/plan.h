/* Everything that a seed decides before the run begins. */
#pragma once

#include "block/disk.h"
#include "rdma/loopback/loopback.h"
#include "rdma/strict/strict.h"

enum { HOSTS_MAX = 3, DISKS_MAX = 2, PATHS_MAX = 2, PLAN_SHARDS_MAX = 3 };

enum transport {
    TRANSPORT_ISER,
    TRANSPORT_SRP,
    TRANSPORT_RPC,
    TRANSPORT_NVME_RDMA,
    TRANSPORT_NVME_TCP,
    TRANSPORT_COUNT,
};

static inline bool transport_is_nvme(enum transport transport) {
    return transport == TRANSPORT_NVME_RDMA || transport == TRANSPORT_NVME_TCP;
}

enum driver_kind {
    DRIVER_LIBRARY,   /* a handle of the client library */
    DRIVER_INITIATOR, /* a bare NVMe host, or a bare SCSI initiator that aborts at any moment */
    DRIVER_RPC,
};

enum scatter { SCATTER_NONE, SCATTER_FEW, SCATTER_PAGES, SCATTER_RAGGED, SCATTER_KINDS };

enum fault {
    FAULT_CUT,        /* a connection breaks */
    FAULT_FLAKY,      /* for a while any step may break one, even in a login */
    FAULT_SILENCE,    /* a connection carries nothing more, and nobody is told */
    FAULT_EVICTION,   /* the server closes a shard's connections */
    FAULT_PORTAL,     /* a portal refuses new connections for a while */
    FAULT_STALL,      /* a store answers nothing for a while */
    FAULT_STORE_FAIL, /* a store fails a request, part of the way through */
    FAULT_KINDS,
};

struct host_plan {
    enum driver_kind driver;
    enum transport transports[PATHS_MAX];
    unsigned path_count, disk;
    unsigned depth, request_count;
    uint32_t request_bytes_max, abort_one_in;
    unsigned timeout_seconds;
    /* A bare NVMe host, alone in its world, sees its link go down after one command in this many.
     * The server is not told. */
    uint32_t unplug_one_in;
    bool leaves_early; /* with requests still in flight */
};

struct disk_plan {
    uint32_t block_bytes;
    uint64_t delay_ns_max;
    bool is_ram;
    enum write_cache_mode write_cache;
};

struct plan {
    uint64_t seed;
    struct loopback_provider_options network;
    const struct strict_profile *server_profile, *client_profile; /* NULL for the bare network */
    /* Models of simulated adapters, or NULL. With them there are no profiles, and the network's
     * `locked_bytes` is the limit of the whole process. */
    const char *server_adapter, *client_adapter;
    unsigned shard_count, disk_count, host_count;
    uint32_t extent_bytes; /* each host has one, on its disk, to itself */
    unsigned faults;       /* a bit for each kind */
    uint32_t fault_one_in; /* of requests */
    /* Requests of the largest size, all scattered alike: first writes, then reads of them. */
    bool streams;
    enum scatter stream_scatter;
    bool estimates_regions; /* see estimate.h */
    struct disk_plan disks[DISKS_MAX];
    struct host_plan hosts[HOSTS_MAX];
};

/* What the person who runs the simulator may fix, in place of the seed. NULL leaves it open. */
struct choices {
    const char *scenario, *transport, *profile;
    bool is_on_adapters; /* `profile` then names a model */
};

/* False if a choice names nothing. */
bool plan_make(struct plan *plan, uint64_t seed, const struct choices *choices);
void plan_trace(const struct plan *plan);
