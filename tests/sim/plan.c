/* Turns a seed, and any scenario that was asked for, into a plan. */
#include "sim/plan.h"

#include "adapters/adapters.h"
#include "base/random.h"
#include "sim/check.h"

#include <string.h>

static const char *const transport_names[TRANSPORT_COUNT] = {"iser", "srp", "rpc", "nvme-rdma",
                                                             "nvme-tcp"};

#define PICK(random, ...)                          \
    ((const uint64_t[]){__VA_ARGS__}[seeded_below( \
        random, sizeof((const uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))])

static bool one_in(struct seeded *random, uint32_t count) {
    return seeded_below(random, count) == 0;
}

/* No adapter's profile has fewer memory windows than a connection has commands, so this one does.
 */
static const struct strict_profile *find_profile(const char *name) {
    static struct strict_profile with_memory_windows;
    if (strcmp(name, "tiny-windows") != 0)
        return strict_find_profile(name);
    with_memory_windows = *strict_find_profile("tiny");
    with_memory_windows.name = "tiny-windows";
    with_memory_windows.has_memory_windows = true;
    return &with_memory_windows;
}

static const struct strict_profile *pick_profile(struct seeded *random) {
    static const char *const names[] = {"tiny", "tiny", "tiny-windows", "cxgb4",
                                        "mlx4", "mlx5", "x722",         "none"};
    return find_profile(names[seeded_below(random, array_length(names))]);
}

static void pick_network(struct plan *plan, struct seeded *random) {
    plan->network.seed = seeded_next(random);
    plan->network.delay_ns_max = PICK(random, 0, 2, 50, 50, 1000) * MICROSECOND_NS;
    uint64_t lag_ns = 10 * plan->network.delay_ns_max + MICROSECOND_NS;
    plan->network.dialler_lag_ns = one_in(random, 6) ? lag_ns : 0;
    plan->network.listener_lag_ns = one_in(random, 3) ? lag_ns : 0;
    plan->network.pins_memory = one_in(random, 3);
    plan->network.without_memory_windows = one_in(random, 2);
    plan->network.locked_bytes = PICK(random, 0, 0, 0, MIB, 4 * MIB);
    plan->server_profile = pick_profile(random);
    plan->client_profile = one_in(random, 2) ? plan->server_profile : pick_profile(random);
    plan->shard_count = 1 + seeded_below(random, PLAN_SHARDS_MAX);
}

/* Copying is what a seed costs, so large requests are rare and come in smaller numbers. */
static uint32_t requests_max(uint32_t request_bytes_max) {
    if (request_bytes_max <= 16 * KIB)
        return 300;
    return request_bytes_max < MIB ? 60 : 20;
}

static void pick_host(struct host_plan *host, struct seeded *random, uint32_t request_bytes_max) {
    host->driver = PICK(random, DRIVER_LIBRARY, DRIVER_LIBRARY, DRIVER_INITIATOR, DRIVER_RPC);
    host->path_count = host->driver == DRIVER_LIBRARY && one_in(random, 3) ? PATHS_MAX : 1;
    for (unsigned i = 0; i < PATHS_MAX; i++)
        host->transports[i] = PICK(random, TRANSPORT_ISER, TRANSPORT_SRP);
    host->depth = PICK(random, 1, 2, 8, 32, 64, 200);
    host->request_bytes_max = request_bytes_max;
    host->request_count = 4 + seeded_below(random, requests_max(request_bytes_max));
    host->abort_one_in = PICK(random, 0, 2, 5, 20);
    host->timeout_seconds = PICK(random, 10, 30, 120);
    host->leaves_early = one_in(random, 10);
}

static void pick_everything(struct plan *plan, struct seeded *random) {
    pick_network(plan, random);
    uint32_t request_bytes_max = one_in(random, 16) ? PICK(random, 1280, 1280, 2304, 5120) * KIB
                                                    : PICK(random, 4, 16, 16, 80, 320) * KIB;
    plan->extent_bytes = request_bytes_max * (request_bytes_max < MIB ? PICK(random, 1, 4, 8) : 1);
    plan->disk_count = 1 + seeded_below(random, DISKS_MAX);
    for (unsigned i = 0; i < plan->disk_count; i++) {
        struct disk_plan *disk = &plan->disks[i];
        disk->block_bytes = PICK(random, 512, 512, 4096);
        disk->delay_ns_max = PICK(random, 0, 20, 200, 5000) * MICROSECOND_NS;
        disk->is_ram = one_in(random, 4);
        uint32_t eighth = seeded_below(random, 8);
        if (eighth == 0)
            disk->write_cache = WRITE_CACHE_OFF;
        else if (eighth == 1)
            disk->write_cache = WRITE_CACHE_ON;
        else
            disk->write_cache = WRITE_CACHE_AFTER_FLUSH;
    }
    plan->host_count = PICK(random, 1, 1, 1, 1, 2, HOSTS_MAX);
    for (unsigned i = 0; i < plan->host_count; i++) {
        pick_host(&plan->hosts[i], random, request_bytes_max);
        plan->hosts[i].disk = seeded_below(random, plan->disk_count);
    }
    /* A few kinds at a time reach states that all of them together would cut short. */
    bool has_faults = !one_in(random, 5);
    for (unsigned fault = 0; has_faults && fault < FAULT_KINDS; fault++)
        plan->faults |= one_in(random, 3) << fault;
    plan->fault_one_in = 1 + plan->hosts[0].request_count / PICK(random, 1, 2, 5);
}

/* One host makes `depth` writes at once, and then reads them back. Nothing goes wrong. */
static void make_stream(struct plan *plan, unsigned depth, uint32_t request_bytes) {
    plan->network.without_memory_windows = false;
    plan->network.locked_bytes = 0;
    plan->faults = 0;
    plan->streams = true;
    plan->disk_count = plan->host_count = 1;
    plan->disks[0].is_ram = false;
    plan->extent_bytes = depth * request_bytes;
    plan->hosts[0] = (struct host_plan){.driver = DRIVER_LIBRARY,
                                        .transports = {plan->hosts[0].transports[0]},
                                        .path_count = 1,
                                        .depth = depth,
                                        .request_count = 2 * depth,
                                        .request_bytes_max = request_bytes,
                                        .timeout_seconds = 30};
}

/* The load under which Linux's SRP initiator ran out of regions. */
static void make_scattered(struct plan *plan) {
    make_stream(plan, 64, 4 * MIB);
    plan->stream_scatter = SCATTER_PAGES;
}

/* The load under which Linux's iSER target ran out of send slots. */
static void make_huge(struct plan *plan) {
    make_stream(plan, 2, 16 * MIB);
    plan->disks[1] = plan->disks[0];
    plan->hosts[1] = plan->hosts[0];
    plan->hosts[1].disk = 1;
    plan->disk_count = plan->host_count = 2;
}

/* Large replies wait for send slots, because the server polls late, while commands keep coming. */
static void make_backlog(struct plan *plan) {
    make_stream(plan, 64, 2 * MIB);
    plan->network.listener_lag_ns = 100 * plan->network.delay_ns_max + MILLISECOND_NS;
}

/* The load under which Linux's NFS client wrapped its send queue. */
static void make_deep(struct plan *plan) {
    make_stream(plan, 1024, 16 * KIB);
    plan->network.dialler_lag_ns = 100 * plan->network.delay_ns_max + MILLISECOND_NS;
}

/* All of a write's data follows its header in one message. The store checks its alignment. */
static void make_immediate(struct plan *plan) {
    make_stream(plan, 200, 4 * KIB);
}

static void make_estimated(struct plan *plan) {
    make_scattered(plan);
    plan->hosts[0].transports[0] = TRANSPORT_SRP;
    plan->estimates_regions = true;
}

static void make_estimated_whole(struct plan *plan) {
    make_estimated(plan);
    plan->stream_scatter = SCATTER_NONE;
}

/* Every other command is aborted, and nothing else goes wrong, so no connection may be lost. */
static void make_aborts(struct plan *plan) {
    plan->faults = 0;
    for (unsigned i = 0; i < plan->host_count; i++) {
        plan->hosts[i].driver = DRIVER_INITIATOR;
        plan->hosts[i].path_count = 1;
        plan->hosts[i].abort_one_in = 2;
    }
}

/* A large client fills every credit of a small server, which is slow to poll its completions. */
static void make_crowded(struct plan *plan) {
    plan->server_profile = find_profile("tiny");
    plan->client_profile = find_profile("mlx5");
    plan->network.listener_lag_ns = 100 * plan->network.delay_ns_max + MICROSECOND_NS;
    plan->network.locked_bytes = 0;
    for (unsigned i = 0; i < plan->host_count; i++) {
        struct host_plan *host = &plan->hosts[i];
        host->depth = host->request_count = 200;
        host->request_bytes_max = 4 * KIB;
    }
}

/* A path dies with writes that have arrived but that the server has yet to read. */
static void make_failover(struct plan *plan) {
    plan->server_profile = plan->client_profile = find_profile("mlx5");
    plan->network.delay_ns_max = 2 * MICROSECOND_NS;
    plan->network.dialler_lag_ns = plan->network.locked_bytes = 0;
    plan->network.listener_lag_ns = MILLISECOND_NS;
    plan->faults = 1 << FAULT_PORTAL;
    plan->fault_one_in = 30;
    plan->host_count = 1;
    struct host_plan *host = &plan->hosts[0];
    host->driver = DRIVER_LIBRARY;
    host->path_count = PATHS_MAX;
    host->depth = 200;
    host->request_count = 300;
    host->request_bytes_max = 4 * KIB;
}

/* Writes stick in the store, their path is cut or falls silent, and the host carries on elsewhere.
 */
static void make_multipath(struct plan *plan) {
    plan->server_profile = plan->client_profile = find_profile("mlx5");
    plan->network.locked_bytes = 0;
    plan->faults = 1 << FAULT_STALL | 1 << FAULT_CUT | 1 << FAULT_SILENCE | 1 << FAULT_EVICTION;
    plan->fault_one_in = 4;
    plan->host_count = 1;
    struct host_plan *host = &plan->hosts[0];
    plan->disks[host->disk].is_ram = false;
    plan->disks[host->disk].delay_ns_max = 2 * SECOND_NS;
    host->driver = DRIVER_INITIATOR;
    host->path_count = PATHS_MAX;
    host->depth = min32(host->depth, 8);
    host->abort_one_in = 0;
    host->timeout_seconds = 10;
}

/* The same, but the host is back while its lost writes are too young to be listed as late for their
 * age, and often before the server knows that their controller is lost. The server polls promptly:
 * it could not tell an old copy that it had yet to read from a new write. */
static void make_reconnect(struct plan *plan) {
    make_multipath(plan);
    plan->faults = 1 << FAULT_CUT | 1 << FAULT_SILENCE;
    plan->fault_one_in = 2;
    plan->network.delay_ns_max = 2 * MICROSECOND_NS;
    plan->network.listener_lag_ns = 0;
    struct host_plan *host = &plan->hosts[0];
    plan->disks[host->disk].delay_ns_max = 200 * MILLISECOND_NS;
    host->depth = 8;
    host->request_count = 100;
    host->unplug_one_in = 20;
    host->request_bytes_max = min32(host->request_bytes_max, 80 * KIB);
}

static bool apply_scenario(struct plan *plan, const char *name) {
    static const struct {
        const char *name;
        void (*apply)(struct plan *plan);
    } scenarios[] = {
        {"aborts", make_aborts},       {"crowded", make_crowded},
        {"failover", make_failover},   {"scattered", make_scattered},
        {"estimated", make_estimated}, {"estimated-whole", make_estimated_whole},
        {"multipath", make_multipath}, {"huge", make_huge},
        {"backlog", make_backlog},     {"deep", make_deep},
        {"immediate", make_immediate}, {"reconnect", make_reconnect},
    };
    for (size_t i = 0; i < array_length(scenarios); i++) {
        if (strcmp(name, scenarios[i].name) == 0) {
            scenarios[i].apply(plan);
            return true;
        }
    }
    return false;
}

static void move_to_nvme(struct host_plan *host, struct seeded *random) {
    if (host->driver == DRIVER_RPC)
        host->driver = DRIVER_LIBRARY;
    for (unsigned path = 0; path < PATHS_MAX; path++)
        host->transports[path] = PICK(random, TRANSPORT_NVME_RDMA, TRANSPORT_NVME_TCP);
}

/* Some hosts reach a disk as a namespace, while others may have it as a LUN. */
static void mix_in_nvme(struct plan *plan, struct seeded *random) {
    for (unsigned i = 0; i < plan->host_count; i++)
        if (plan->hosts[i].driver != DRIVER_RPC && one_in(random, 4))
            move_to_nvme(&plan->hosts[i], random);
}

static bool fix_transport(struct plan *plan, struct seeded *random, const char *name) {
    if (strcmp(name, "nvme") == 0) {
        for (unsigned i = 0; i < plan->host_count; i++)
            move_to_nvme(&plan->hosts[i], random);
        return true;
    }
    enum transport transport = 0;
    while (transport < TRANSPORT_COUNT && strcmp(name, transport_names[transport]) != 0)
        transport++;
    for (unsigned i = 0; i < plan->host_count; i++) {
        struct host_plan *host = &plan->hosts[i];
        if (transport == TRANSPORT_RPC)
            host->driver = DRIVER_RPC;
        else if (host->driver == DRIVER_RPC)
            host->driver = DRIVER_LIBRARY;
        for (unsigned path = 0; path < PATHS_MAX; path++)
            host->transports[path] = transport;
    }
    return transport < TRANSPORT_COUNT;
}

static bool uses_only_srp(const struct plan *plan) {
    for (unsigned i = 0; i < plan->host_count; i++)
        for (unsigned path = 0; path < plan->hosts[i].path_count; path++)
            if (plan->hosts[i].driver == DRIVER_RPC ||
                plan->hosts[i].transports[path] != TRANSPORT_SRP)
                return false;
    return true;
}

/* A scenario keeps the profiles that it chose, each of which is a model too. */
static const char *pick_adapter(struct seeded *random, const struct choices *choices,
                                const struct strict_profile *profile) {
    if (choices->profile)
        return choices->profile;
    if (profile && (choices->scenario || one_in(random, 3)))
        return profile->name;
    size_t count = 0;
    while (adapter_model_at(count))
        count++;
    return adapter_model_at(seeded_below(random, count))->name;
}

/* A server that is not told the host's READ limit assumes 4, which is more than `tiny` takes. */
static bool overruns_reads(const char *server_model, const char *client_model) {
    return adapter_find_model(server_model)->read_report == READS_OF_ADAPTER &&
           adapter_find_model(client_model)->reads_in < 4;
}

/* Both ends share the process's locked memory, so a limit is only for a single connection. */
static bool move_to_adapters(struct plan *plan, struct seeded *random,
                             const struct choices *choices) {
    plan->server_adapter = pick_adapter(random, choices, plan->server_profile);
    plan->client_adapter = plan->client_profile == plan->server_profile
                               ? plan->server_adapter
                               : pick_adapter(random, choices, plan->client_profile);
    if (!adapter_find_model(plan->server_adapter))
        return false;
    if (overruns_reads(plan->server_adapter, plan->client_adapter))
        plan->client_adapter = plan->server_adapter;
    plan->server_profile = plan->client_profile = NULL;
    bool is_single = plan->host_count == 1 && plan->hosts[0].path_count == 1 && !plan->faults;
    plan->network.locked_bytes *= is_single ? 4 : 0;
    return true;
}

bool plan_make(struct plan *plan, uint64_t seed, const struct choices *choices) {
    struct seeded random = {seed};
    random.state = seeded_next(&random);
    *plan = (struct plan){.seed = seed};
    pick_everything(plan, &random);
    if (choices->scenario && !apply_scenario(plan, choices->scenario))
        return false;
    if (choices->profile && !choices->is_on_adapters) {
        plan->server_profile = plan->client_profile = find_profile(choices->profile);
        if (!plan->server_profile && strcmp(choices->profile, "none") != 0)
            return false;
    }
    if (choices->transport && !fix_transport(plan, &random, choices->transport))
        return false;
    if (!choices->transport && !choices->scenario)
        mix_in_nvme(plan, &random);
    if (choices->is_on_adapters)
        return move_to_adapters(plan, &random, choices) && !plan->estimates_regions;
    if (!plan->streams && !plan->client_profile && uses_only_srp(plan))
        plan->estimates_regions = one_in(&random, 2);
    return uses_only_srp(plan) || !plan->estimates_regions;
}

static const char *adapter_name(const char *model, const struct strict_profile *profile) {
    if (model)
        return model;
    return profile ? profile->name : "none";
}

void plan_trace(const struct plan *plan) {
    static const char *const driver_names[] = {"library", "initiator", "RPC client"};
    static const char *const cache_names[] = {"after a flush", "on", "off"};
    const struct loopback_provider_options *network = &plan->network;
    trace("seed %lu: server %s with %u shards, client %s, faults %#x once in %u requests",
          plan->seed, adapter_name(plan->server_adapter, plan->server_profile), plan->shard_count,
          adapter_name(plan->client_adapter, plan->client_profile), plan->faults,
          plan->fault_one_in);
    if (plan->server_adapter)
        trace("simulated adapters: delays to %lu ns, %lu bytes may be locked",
              network->delay_ns_max, network->locked_bytes);
    else
        trace("network: delays to %lu ns, %s, %s, %lu bytes may be locked", network->delay_ns_max,
              network->pins_memory ? "pins memory" : "cheap regions",
              network->without_memory_windows ? "no memory windows" : "memory windows",
              network->locked_bytes);
    trace("lag: %lu ns at the client, %lu ns at the server", network->dialler_lag_ns,
          network->listener_lag_ns);
    if (plan->estimates_regions)
        trace("the client estimates its regions, and sends descriptor tables");
    for (unsigned i = 0; i < plan->disk_count; i++) {
        const struct disk_plan *disk = &plan->disks[i];
        trace("disk %u: %s, blocks of %u, delays to %lu ns, cache %s", i,
              disk->is_ram ? "RAM" : "store", disk->block_bytes, disk->delay_ns_max,
              cache_names[disk->write_cache]);
    }
    for (unsigned i = 0; i < plan->host_count; i++) {
        const struct host_plan *host = &plan->hosts[i];
        trace(
            "host %u: %s on disk %u over %s %s, %u requests to %u bytes at depth %u, timeout %u s",
            i, driver_names[host->driver], host->disk,
            transport_names[host->driver == DRIVER_RPC ? TRANSPORT_RPC : host->transports[0]],
            host->path_count > 1 ? transport_names[host->transports[1]] : "alone",
            host->request_count, host->request_bytes_max, host->depth, host->timeout_seconds);
    }
}
