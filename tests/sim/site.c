/* Builds and stops the simulated server: its shards, disks, catalog and listeners. */
#include "sim/site.h"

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

struct site_acceptor {
    struct site *site;
    enum transport transport;
    unsigned path;
    struct provider_listener *listener;
};

struct site {
    struct world *world;
    struct shard shards[PLAN_SHARDS_MAX];
    struct block_server *server;
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct rpc_program program;
    struct rpc_service rpc;

    struct disk_mapping luns[DISKS_MAX];
    struct catalog_portal portals[PORTALS];
    struct host_rule rule;
    struct catalog_target target;
    struct catalog catalog;

    struct site_acceptor acceptors[PORTALS];
    uint64_t closed_until_ns[PATHS_MAX];
    struct timer stopping;
    unsigned attached_disks;
};

struct address site_address(enum transport transport, unsigned path) {
    struct address address;
    address_parse(&address, path ? "127.0.0.2" : "127.0.0.1", FIRST_PORT + transport);
    return address;
}

struct site_url site_url(enum transport transport, unsigned path, unsigned disk) {
    struct address address = site_address(transport, path);
    struct site_url url;
    if (transport == TRANSPORT_SRP)
        (void)snprintf(url.text, sizeof url.text, "srp://%s/%016lx/%u", address_text(&address).text,
                       TARGET_GUID, disk);
    else
        (void)snprintf(url.text, sizeof url.text, "iser://%s/" TARGET_NAME "/%u",
                       address_text(&address).text, disk);
    return url;
}

static void incoming(void *context, struct queue_pair *pair) {
    struct site_acceptor *acceptor = context;
    struct site *site = acceptor->site;
    struct world *world = site->world;
    struct shard *shard = &site->shards[seeded_below(&world->random, world->plan->shard_count)];
    if (world_now_ns(world) < site->closed_until_ns[acceptor->path])
        pair->operations->destroy(pair);
    else if (acceptor->transport == TRANSPORT_RPC)
        rpc_serve_queue_pair(&site->rpc, shard, pair);
    else if (acceptor->transport == TRANSPORT_SRP)
        srp_serve_queue_pair(site->srp, shard, pair);
    else
        iscsi_serve_queue_pair(site->iscsi, shard, pair);
}

static void add_disk(struct site *site, unsigned number) {
    char serial[32];
    (void)snprintf(serial, sizeof serial, "simulated-%u", number);
    struct block_disk_options options = {
        .name = serial,
        .serial = serial,
        .naa = {0x30, [7] = number},
        .write_cache = site->world->plan->disks[number].write_cache,
    };
    struct error error;
    struct block_disk *disk = block_disk_create(site->server, &options, &error);
    check(disk && block_disk_attach(disk, medium_store(site->world->media[number]), &error), "%s",
          error.message);
    site->luns[number] = (struct disk_mapping){.number = number, .disk = disk};
    site->attached_disks++;
}

static void add_portal(struct site *site, unsigned index) {
    static const unsigned protocols[TRANSPORT_COUNT] = {PROTOCOL_ISER, PROTOCOL_SRP};
    struct site_acceptor *acceptor = &site->acceptors[index];
    *acceptor = (struct site_acceptor){site, index % TRANSPORT_COUNT, index / TRANSPORT_COUNT};
    site->portals[index] = (struct catalog_portal){
        .address = site_address(acceptor->transport, acceptor->path),
        .protocols = protocols[acceptor->transport],
        .tag = index + 1,
        .relative_port = index + 1,
    };
    struct provider *provider = site->world->server_provider;
    struct error error;
    acceptor->listener = provider->listen(
        provider, site->world->loop, &site->portals[index].address, incoming, acceptor, &error);
    check(acceptor->listener, "%s", error.message);
}

struct site *site_create(struct world *world) {
    static const char *anyone[] = {"*"};
    const struct plan *plan = world->plan;
    struct site *site = allocate(1, sizeof *site);
    site->world = world;
    struct shard *shards[PLAN_SHARDS_MAX];
    for (unsigned i = 0; i < plan->shard_count; i++)
        shard_init(shards[i] = &site->shards[i], i, world->loop);
    struct error error;
    site->server = block_server_create(shards, plan->shard_count, NULL, &error);
    check(site->server, "%s", error.message);
    for (unsigned i = 0; i < plan->disk_count; i++)
        add_disk(site, i);
    for (unsigned i = 0; i < PORTALS; i++)
        add_portal(site, i);
    site->rule =
        (struct host_rule){.names = anyone, .name_count = 1, .map = {site->luns, plan->disk_count}};
    site->target =
        (struct catalog_target){TARGET_NAME, TARGET_GUID, site->portals, PORTALS, &site->rule, 1};
    site->catalog = (struct catalog){.targets = &site->target, .target_count = 1};
    site->iscsi = iscsi_service_create(site->server, &site->catalog, &error);
    site->srp = srp_service_create(site->server, &site->catalog, &error);
    check(site->iscsi && site->srp, "%s", error.message);
    site->program = simulated_program(world);
    site->rpc = (struct rpc_service){"RPC", &site->program, 1};
    return site;
}

void site_evict(struct site *site, unsigned shard) {
    shard_close_peers(&site->shards[shard], "the simulator closed it", NULL);
}

void site_close_portal(struct site *site, unsigned path, uint64_t duration_ns) {
    site->closed_until_ns[path] = world_now_ns(site->world) + duration_ns;
}

static void detached(void *context, int code) {
    ((struct site *)context)->attached_disks--;
}

static void detach_once_empty(struct timer *timer) {
    struct site *site = container_of(timer, struct site, stopping);
    for (unsigned i = 0; i < site->world->plan->shard_count; i++) {
        if (site->shards[i].peer_count) {
            timer_start(site->world->loop, timer, 100 * MILLISECOND_NS);
            return;
        }
    }
    for (unsigned i = 0; i < site->world->plan->disk_count; i++)
        check(block_disk_detach(site->luns[i].disk, &site->shards[0], detached, site), "no memory");
}

void site_stop(struct site *site) {
    for (unsigned i = 0; i < PORTALS; i++)
        site->acceptors[i].listener->close(site->acceptors[i].listener);
    for (unsigned i = 0; i < site->world->plan->shard_count; i++)
        site_evict(site, i);
    site->stopping.expired = detach_once_empty;
    detach_once_empty(&site->stopping);
}

bool site_has_stopped(const struct site *site) {
    return !site->attached_disks;
}

void site_destroy(struct site *site) {
    iscsi_service_destroy(site->iscsi);
    srp_service_destroy(site->srp);
    for (unsigned i = 0; i < site->world->plan->disk_count; i++)
        block_disk_destroy(site->luns[i].disk);
    block_server_destroy(site->server);
    free(site);
}
