/* Builds and stops the simulated server: its shards, disks, catalog and listeners. */
#include "sim/server.h"

#include "block/disk.h"
#include "iscsi/target/service.h"
#include "nvme/target/service.h"
#include "rpc/server.h"
#include "sim/medium.h"
#include "sim/rpc_program.h"
#include "sim/tcp.h"
#include "srp/target/service.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TARGET_NAME "iqn.2026-12.invalid.penstock:simulated"
#define TARGET_GUID UINT64_C(0x0002c90300a1b2c3)
enum { FIRST_PORT = 3260, PORTALS = PATHS_MAX * TRANSPORT_COUNT };

struct sim_server_acceptor {
    struct sim_server *server;
    enum transport transport;
    unsigned path;
    struct provider_listener *listener;
};

/* One target, which admits anyone at every portal. */
struct sim_server_catalog {
    struct host_rule rule;
    struct catalog_target target;
    struct catalog catalog;
};

struct sim_server {
    struct sim_world *world;
    struct shard shards[PLAN_SHARDS_MAX];
    struct block_server *block;
    struct iscsi_service *iscsi;
    struct srp_service *srp;
    struct nvme_service *nvme;
    struct rpc_program program;
    struct rpc_service rpc;

    struct disk_mapping luns[DISKS_MAX], namespaces[DISKS_MAX];
    struct catalog_portal portals[PORTALS];
    struct sim_server_catalog scsi_catalog, nvme_catalog;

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
    else if (transport_is_nvme(transport))
        (void)snprintf(url.text, sizeof url.text, "nvme+%s://%s/" SIM_SUBSYSTEM_NAME "/%u",
                       transport == TRANSPORT_NVME_TCP ? "tcp" : "rdma",
                       address_text(&address).text, disk + 1);
    else
        (void)snprintf(url.text, sizeof url.text, "iser://%s/" TARGET_NAME "/%u",
                       address_text(&address).text, disk);
    return url;
}

static struct shard *choose_shard(struct sim_server *server) {
    return &server->shards[seeded_below(&server->world->random, server->world->plan->shard_count)];
}

static void accept_socket(void *context, int fd, const struct address *local,
                          const struct address *remote) {
    struct sim_server *server = context;
    struct address first_path = sim_server_address(TRANSPORT_NVME_TCP, 0);
    unsigned path = !address_same_host(local, &first_path);
    if (world_now_ns(server->world) < server->closed_until_ns[path])
        close(fd);
    else
        nvme_serve_socket(server->nvme, choose_shard(server), fd, local, remote);
}

static void incoming(void *context, struct queue_pair *pair) {
    struct sim_server_acceptor *acceptor = context;
    struct sim_server *server = acceptor->server;
    struct sim_world *world = server->world;
    struct shard *shard = choose_shard(server);
    if (world_now_ns(world) < server->closed_until_ns[acceptor->path])
        pair->operations->destroy(pair);
    else if (acceptor->transport == TRANSPORT_RPC)
        rpc_serve_queue_pair(&server->rpc, shard, pair);
    else if (acceptor->transport == TRANSPORT_SRP)
        srp_serve_queue_pair(server->srp, shard, pair);
    else if (acceptor->transport == TRANSPORT_NVME_RDMA)
        nvme_serve_queue_pair(server->nvme, shard, pair);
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
    server->namespaces[number] = (struct disk_mapping){.number = number + 1, .disk = disk};
    server->attached_disks++;
}

static void add_portal(struct sim_server *server, unsigned index) {
    static const unsigned protocols[TRANSPORT_COUNT] = {PROTOCOL_ISER, PROTOCOL_SRP, 0,
                                                        PROTOCOL_NVME_RDMA, PROTOCOL_NVME_TCP};
    struct sim_server_acceptor *acceptor = &server->acceptors[index];
    *acceptor =
        (struct sim_server_acceptor){server, index % TRANSPORT_COUNT, index / TRANSPORT_COUNT};
    server->portals[index] = (struct catalog_portal){
        .address = sim_server_address(acceptor->transport, acceptor->path),
        .protocols = protocols[acceptor->transport],
        .tag = index + 1,
        .relative_port = index + 1,
    };
    if (acceptor->transport == TRANSPORT_NVME_TCP)
        return;
    struct provider *provider = server->world->server_provider;
    struct error error;
    acceptor->listener = provider->listen(
        provider, server->world->loop, &server->portals[index].address, incoming, acceptor, &error);
    check(acceptor->listener, "%s", error.message);
}

static void fill_catalog(struct sim_server *server, struct sim_server_catalog *own,
                         const char *name, struct disk_mapping *disks) {
    static const char *anyone[] = {"*"};
    own->rule = (struct host_rule){
        .names = anyone, .name_count = 1, .map = {disks, server->world->plan->disk_count}};
    own->target = (struct catalog_target){.name = name,
                                          .guid = TARGET_GUID,
                                          .portals = server->portals,
                                          .portal_count = PORTALS,
                                          .rules = &own->rule,
                                          .rule_count = 1};
    own->catalog = (struct catalog){.targets = &own->target, .target_count = 1};
}

struct sim_server *sim_server_create(struct sim_world *world) {
    static const struct nvme_subsystem subsystem = {0};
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
    fill_catalog(server, &server->scsi_catalog, TARGET_NAME, server->luns);
    fill_catalog(server, &server->nvme_catalog, SIM_SUBSYSTEM_NAME, server->namespaces);
    server->nvme_catalog.target.settings = &subsystem;
    server->iscsi = iscsi_service_create(server->block, &server->scsi_catalog.catalog, &error);
    server->srp = srp_service_create(server->block, &server->scsi_catalog.catalog, &error);
    server->nvme = nvme_service_create(server->block, &server->nvme_catalog.catalog, &error);
    check(server->iscsi && server->srp && server->nvme, "%s", error.message);
    tcp_listen(accept_socket, server);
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
    tcp_listen(NULL, NULL);
    for (unsigned i = 0; i < PORTALS; i++)
        if (server->acceptors[i].listener)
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
    nvme_service_destroy(server->nvme);
    for (unsigned i = 0; i < server->world->plan->disk_count; i++)
        block_disk_destroy(server->luns[i].disk);
    block_server_destroy(server->block);
    free(server);
}
