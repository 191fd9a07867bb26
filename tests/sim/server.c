/* Builds and stops the simulated server: its shards, disks, catalog and listeners. */
#include "sim/server.h"

#include "block/disk.h"
#include "iscsi/target/service.h"
#include "rpc/server.h"
#include "sim/medium.h"
#include "sim/rpc_program.h"
#include "srp/target/service.h"

#include <stdio.h>
#include <stdlib.h>

#define TARGET_NAME "iqn.2026-12.invalid.penstock:simulated"
#define TARGET_GUID UINT64_C(0x0002c90300a1b2c3)
enum { FIRST_PORT = 3260, PORTALS = PATHS_MAX * TRANSPORT_COUNT };

struct sim_server_acceptor {
    struct sim_server *server;
    enum transport transport;
    unsigned path;
    struct provider_listener *listener;
};

struct sim_server {
    struct sim_world *world;
    struct shard shards[PLAN_SHARDS_MAX];
    struct block_server *block;
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct rpc_program program;
    struct rpc_service rpc;

    struct disk_mapping luns[DISKS_MAX];
    struct catalog_portal portals[PORTALS];
    struct host_rule rule;
    struct catalog_target target;
    struct catalog catalog;

    struct sim_server_acceptor acceptors[PORTALS];
    uint64_t closed_until_ns[PATHS_MAX];
    struct timer stopping;
    unsigned attached_disks;
};

struct address sim_server_address(enum transport transport, unsigned path) {
    struct address address;
    address_parse(&address, path ? "127.0.0.2" : "127.0.0.1", FIRST_PORT + transport);
    return address;
}

struct sim_server_url sim_server_url(enum transport transport, unsigned path, unsigned disk) {
    struct address address = sim_server_address(transport, path);
    struct sim_server_url url;
    if (transport == TRANSPORT_SRP)
        (void)snprintf(url.text, sizeof url.text, "srp://%s/%016lx/%u", address_text(&address).text,
                       TARGET_GUID, disk);
    else
        (void)snprintf(url.text, sizeof url.text, "iser://%s/" TARGET_NAME "/%u",
                       address_text(&address).text, disk);
    return url;
}

static void incoming(void *context, struct queue_pair *pair) {
    struct sim_server_acceptor *acceptor = context;
    struct sim_server *server = acceptor->server;
    struct sim_world *world = server->world;
    struct shard *shard = &server->shards[seeded_below(&world->random, world->plan->shard_count)];
    if (world_now_ns(world) < server->closed_until_ns[acceptor->path])
        pair->operations->destroy(pair);
    else if (acceptor->transport == TRANSPORT_RPC)
        rpc_serve_queue_pair(&server->rpc, shard, pair);
    else if (acceptor->transport == TRANSPORT_SRP)
        srp_serve_queue_pair(server->srp, shard, pair);
    else
        iscsi_serve_queue_pair(server->iscsi, shard, pair);
}

static void add_disk(struct sim_server *server, unsigned number) {
    char serial[32];
    (void)snprintf(serial, sizeof serial, "simulated-%u", number);
    struct block_disk_options options = {
        .name = serial,
        .serial = serial,
        .naa = {0x30, [7] = number},
        .write_cache = server->world->plan->disks[number].write_cache,
    };
    struct error error;
    struct block_disk *disk = block_disk_create(server->block, &options, &error);
    check(disk && block_disk_attach(disk, medium_store(server->world->media[number]), &error), "%s",
          error.message);
    server->luns[number] = (struct disk_mapping){.number = number, .disk = disk};
    server->attached_disks++;
}

static void add_portal(struct sim_server *server, unsigned index) {
    static const unsigned protocols[TRANSPORT_COUNT] = {PROTOCOL_ISER, PROTOCOL_SRP};
    struct sim_server_acceptor *acceptor = &server->acceptors[index];
    *acceptor =
        (struct sim_server_acceptor){server, index % TRANSPORT_COUNT, index / TRANSPORT_COUNT};
    server->portals[index] = (struct catalog_portal){
        .address = sim_server_address(acceptor->transport, acceptor->path),
        .protocols = protocols[acceptor->transport],
        .tag = index + 1,
        .relative_port = index + 1,
    };
    struct provider *provider = server->world->server_provider;
    struct error error;
    acceptor->listener = provider->listen(
        provider, server->world->loop, &server->portals[index].address, incoming, acceptor, &error);
    check(acceptor->listener, "%s", error.message);
}

struct sim_server *sim_server_create(struct sim_world *world) {
    static const char *anyone[] = {"*"};
    const struct plan *plan = world->plan;
    struct sim_server *server = allocate(1, sizeof *server);
    server->world = world;
    struct shard *shards[PLAN_SHARDS_MAX];
    for (unsigned i = 0; i < plan->shard_count; i++)
        shard_init(shards[i] = &server->shards[i], i, world->loop);
    struct error error;
    server->block = block_server_create(shards, plan->shard_count, NULL, &error);
    check(server->block, "%s", error.message);
    for (unsigned i = 0; i < plan->disk_count; i++)
        add_disk(server, i);
    for (unsigned i = 0; i < PORTALS; i++)
        add_portal(server, i);
    server->rule = (struct host_rule){
        .names = anyone, .name_count = 1, .map = {server->luns, plan->disk_count}};
    server->target = (struct catalog_target){.name = TARGET_NAME,
                                             .guid = TARGET_GUID,
                                             .portals = server->portals,
                                             .portal_count = PORTALS,
                                             .rules = &server->rule,
                                             .rule_count = 1};
    server->catalog = (struct catalog){.targets = &server->target, .target_count = 1};
    server->iscsi = iscsi_service_create(server->block, &server->catalog, &error);
    server->srp = srp_service_create(server->block, &server->catalog, &error);
    check(server->iscsi && server->srp, "%s", error.message);
    server->program = simulated_program(world);
    server->rpc = (struct rpc_service){"RPC", &server->program, 1};
    return server;
}

void sim_server_evict(struct sim_server *server, unsigned shard) {
    shard_close_peers(&server->shards[shard], "the simulator closed it", NULL);
}

void sim_server_close_portal(struct sim_server *server, unsigned path, uint64_t duration_ns) {
    server->closed_until_ns[path] = world_now_ns(server->world) + duration_ns;
}

static void detached(void *context, int code) {
    ((struct sim_server *)context)->attached_disks--;
}

static void detach_once_empty(struct timer *timer) {
    struct sim_server *server = container_of(timer, struct sim_server, stopping);
    for (unsigned i = 0; i < server->world->plan->shard_count; i++) {
        if (server->shards[i].peer_count) {
            timer_start(server->world->loop, timer, 100 * MILLISECOND_NS);
            return;
        }
    }
    for (unsigned i = 0; i < server->world->plan->disk_count; i++)
        check(block_disk_detach(server->luns[i].disk, &server->shards[0], detached, server),
              "no memory");
}

void sim_server_stop(struct sim_server *server) {
    for (unsigned i = 0; i < PORTALS; i++)
        server->acceptors[i].listener->close(server->acceptors[i].listener);
    for (unsigned i = 0; i < server->world->plan->shard_count; i++)
        sim_server_evict(server, i);
    server->stopping.expired = detach_once_empty;
    detach_once_empty(&server->stopping);
}

bool sim_server_has_stopped(const struct sim_server *server) {
    return !server->attached_disks;
}

void sim_server_destroy(struct sim_server *server) {
    iscsi_service_destroy(server->iscsi);
    srp_service_destroy(server->srp);
    for (unsigned i = 0; i < server->world->plan->disk_count; i++)
        block_disk_destroy(server->luns[i].disk);
    block_server_destroy(server->block);
    free(server);
}
