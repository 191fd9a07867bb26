/* Builds a run's network, and passes faults and checks on to whichever kind it is. */
#include "sim/network.h"

#include "adapters/adapters.h"
#include "rdma/verbs/verbs.h"
#include "sim/tcp.h"

#include <stdlib.h>

/* ---- Two strict devices on the loopback provider ---- */

/* A strict provider destroys the provider that it wraps, and both ends use one network. So each
 * wraps one of these, which only passes calls on. */
struct network_handle {
    struct provider provider;
    struct provider *network;
};

static struct provider *network_behind(struct provider *provider) {
    return container_of(provider, struct network_handle, provider)->network;
}

static struct provider_listener *handle_listen(struct provider *provider, struct loop *loop,
                                               const struct address *address,
                                               incoming_function *incoming, void *context,
                                               struct error *error) {
    struct provider *network = network_behind(provider);
    return network->listen(network, loop, address, incoming, context, error);
}

static struct queue_pair *handle_dial(struct provider *provider, struct loop *loop,
                                      const struct address *address, const struct origin *origin,
                                      const struct queue_pair_handler *handler, void *owner,
                                      struct error *error) {
    struct provider *network = network_behind(provider);
    return network->dial(network, loop, address, origin, handler, owner, error);
}

static void handle_destroy(struct provider *provider) {
    free(container_of(provider, struct network_handle, provider));
}

static struct provider *attach_strict_device(struct provider *network,
                                             const struct strict_profile *profile) {
    struct network_handle *handle = allocate(1, sizeof *handle);
    *handle =
        (struct network_handle){{"loopback", handle_listen, handle_dial, handle_destroy}, network};
    return profile ? strict_provider_create(&handle->provider, profile) : &handle->provider;
}

static void check_strict_device(struct sim_world *world, struct provider *provider,
                                const struct strict_profile *profile) {
    if (!profile || !strict_counters(provider)->first_violation)
        return;
    world->statistics->violation = strict_counters(provider)->first_violation;
    check_failed("violation on the %s's adapter: %s",
                 provider == world->server_provider ? "server" : "client",
                 strict_violation_name(world->statistics->violation));
}

/* ---- Simulated adapters ---- */

static void start_adapters(struct sim_world *world) {
    const struct plan *plan = world->plan;
    adapters_start(&(struct adapters_options){.loop = world->loop,
                                              .seed = plan->network.seed,
                                              .delay_ns_max = plan->network.delay_ns_max,
                                              .locked_bytes_max = plan->network.locked_bytes});
    adapter_add(&(struct adapter_options){.model = plan->server_adapter,
                                          .addresses = {"127.0.0.1", "127.0.0.2"},
                                          .lag_ns = plan->network.listener_lag_ns});
    adapter_add(&(struct adapter_options){.model = plan->client_adapter,
                                          .addresses = {"127.0.0.3"},
                                          .is_default_route = true,
                                          .lag_ns = plan->network.dialler_lag_ns});
    world->server_provider = world->client_provider = verbs_provider();
}

static void stop_adapters(struct sim_world *world) {
    struct adapter_usage usage = adapter_usage(NULL);
    world->statistics->adapter_reads += usage.reads;
    world->statistics->adapter_writes += usage.writes;
    world->statistics->adapter_binds += usage.binds;
    check(adapters_stop(), "something on an adapter outlived its channel");
}

/* ---- Either ---- */

void network_create(struct sim_world *world) {
    const struct plan *plan = world->plan;
    tcp_start(world);
    if (plan->server_adapter) {
        start_adapters(world);
        return;
    }
    world->loopback = loopback_provider_create(&plan->network);
    world->server_provider = attach_strict_device(world->loopback, plan->server_profile);
    world->client_provider = attach_strict_device(world->loopback, plan->client_profile);
}

void network_destroy(struct sim_world *world) {
    if (!world->loopback) {
        stop_adapters(world);
        return;
    }
    check(!loopback_provider_pair_count(world->loopback), "a queue pair outlived its channel");
    world->server_provider->destroy(world->server_provider);
    world->client_provider->destroy(world->client_provider);
    world->loopback->destroy(world->loopback);
}

void network_check_rules(struct sim_world *world) {
    check(world->loopback || !adapters_violation(), "violation on an adapter: %s",
          adapters_violation());
    check_strict_device(world, world->server_provider, world->plan->server_profile);
    check_strict_device(world, world->client_provider, world->plan->client_profile);
}

bool network_pins_server_memory(const struct sim_world *world) {
    return !world->loopback || world->plan->server_profile || world->plan->network.pins_memory;
}

static size_t rdma_connection_count(const struct sim_world *world) {
    return world->loopback ? loopback_provider_connection_count(world->loopback)
                           : adapters_connection_count();
}

size_t network_connection_count(const struct sim_world *world) {
    return tcp_connection_count() + rdma_connection_count(world);
}

void network_cut(struct sim_world *world, size_t index) {
    size_t tcp_count = tcp_connection_count();
    if (index < tcp_count)
        tcp_cut(index);
    else if (world->loopback)
        loopback_provider_cut(world->loopback, index - tcp_count);
    else
        adapters_cut(index - tcp_count);
}

void network_silence(struct sim_world *world, size_t index) {
    size_t tcp_count = tcp_connection_count();
    if (index < tcp_count)
        tcp_silence(index);
    else if (world->loopback)
        loopback_provider_silence(world->loopback, index - tcp_count);
    else
        adapters_silence(index - tcp_count);
}

void network_set_cut_rate(struct sim_world *world, uint32_t cut_one_in) {
    tcp_set_cut_rate(cut_one_in);
    if (world->loopback)
        loopback_provider_set_cut_rate(world->loopback, cut_one_in);
    else
        adapters_set_cut_rate(cut_one_in);
}
