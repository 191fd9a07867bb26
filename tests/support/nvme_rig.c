/* The target that nvme_rig.h describes. */
#include "support/nvme_rig.h"

#include "support/scratch.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

struct loop *nvme_loop;
struct nvme_rig *nvme_rig;

static struct list rigs, clients;

/* ---- Time ---- */

static bool turn(void) {
    bool has_worked = loop_turn(nvme_loop, 0);
    list_each (node, &clients) {
        struct nvme_rig_client *client = container_of(node, struct nvme_rig_client, node);
        has_worked |= client->poll(client);
    }
    return has_worked;
}

static bool stores_are_busy(void) {
    list_each (node, &rigs)
        for (size_t i = 0; i < NVME_RIG_DISKS; i++)
            if (container_of(node, struct nvme_rig, node)->stores[i].running_count)
                return true;
    return false;
}

void nvme_settle(void) {
    for (;;) {
        if (turn())
            continue;
        if (!stores_are_busy())
            return;
        usleep(20);
    }
}

void nvme_pass(uint64_t duration_ns) {
    uint64_t end_ns = loop_now_ns(nvme_loop) + duration_ns;
    for (nvme_settle(); loop_now_ns(nvme_loop) < end_ns; nvme_settle())
        loop_turn(nvme_loop, end_ns - loop_now_ns(nvme_loop));
}

void nvme_pause(void) {
    usleep(50);
    nvme_pass(MILLISECOND_NS / 10);
}

/* ---- Work on a shard's thread ---- */

struct shard_call {
    struct message message;
    void (*function)(struct shard_call *call);
    struct nvme_rig *rig;
    struct shard *shard;
    int number;
    const struct address *local, *remote;
    _Atomic bool is_done;
    sem_t has_run;
};

static void deliver(struct message *message) {
    struct shard_call *call = container_of(message, struct shard_call, message);
    call->function(call);
    sem_post(&call->has_run);
}

static void call_on_shard(struct shard_call *call, struct nvme_rig *rig, unsigned shard) {
    call->message.deliver = deliver;
    call->rig = rig;
    call->shard = &rig->shards[shard];
    sem_init(&call->has_run, 0, 0);
    if (rig->options.is_threaded)
        loop_post(call->shard->loop, &call->message);
    else
        deliver(&call->message);
    sem_wait(&call->has_run);
}

static void *run_shard(void *shard) {
    loop_run(((struct shard *)shard)->loop);
    return NULL;
}

static void stop_shard(struct shard_call *call) {
    loop_stop(call->shard->loop);
}

/* ---- The catalog ---- */

static void *copy_of(const void *from, size_t size_bytes) {
    void *to = malloc(size_bytes + 1);
    return size_bytes ? memcpy(to, from, size_bytes) : to;
}

#define replace_with_copy(array, count) ((array) = copy_of(array, (count) * sizeof *(array)))

static struct catalog *copy_catalog(const struct catalog *original) {
    struct catalog *catalog = copy_of(original, sizeof *original);
    replace_with_copy(catalog->targets, catalog->target_count);
    for (size_t i = 0; i < catalog->target_count; i++) {
        struct catalog_target *target = &catalog->targets[i];
        replace_with_copy(target->portals, target->portal_count);
        replace_with_copy(target->rules, target->rule_count);
        for (size_t j = 0; j < target->rule_count; j++)
            replace_with_copy(target->rules[j].map.entries, target->rules[j].map.count);
    }
    return catalog;
}

static void free_catalog(struct catalog *catalog) {
    for (size_t i = 0; i < catalog->target_count; i++) {
        struct catalog_target *target = &catalog->targets[i];
        for (size_t j = 0; j < target->rule_count; j++)
            free(target->rules[j].map.entries);
        free(target->rules);
        free(target->portals);
    }
    free(catalog->targets);
    free(catalog);
}

static void reconfigure(struct shard_call *call) {
    bool is_done = true;
    list_each (node, &call->shard->peers) {
        struct peer *peer = container_of(node, struct peer, node);
        is_done &= !peer->reconfigure || peer->reconfigure(peer);
    }
    call->is_done = is_done;
}

static bool has_reconfigured(struct nvme_rig *rig) {
    bool is_done = true;
    for (unsigned i = 0; i < NVME_RIG_SHARDS; i++) {
        struct shard_call call = {.function = reconfigure};
        call_on_shard(&call, rig, i);
        is_done &= call.is_done;
    }
    return is_done;
}

void nvme_rig_begin_apply(struct nvme_rig *rig) {
    rig->replaced = rig->applied;
    rig->applied = copy_catalog(&rig->catalog);
    nvme_service_set_catalog(rig->service, rig->applied);
    has_reconfigured(rig);
    nvme_settle();
}

void nvme_rig_finish_apply(struct nvme_rig *rig) {
    nvme_await(has_reconfigured(rig));
    free_catalog(rig->replaced);
    nvme_settle();
}

void nvme_rig_apply(struct nvme_rig *rig) {
    nvme_rig_begin_apply(rig);
    nvme_rig_finish_apply(rig);
}

static void describe_catalog(struct nvme_rig *rig) {
    static const char *anyone[] = {"*"};
    for (unsigned i = 0; i < NVME_RIG_PORTALS; i++) {
        rig->portals[i] =
            (struct catalog_portal){.protocols = PROTOCOL_NVME_TCP | PROTOCOL_NVME_RDMA,
                                    .tag = i + 1,
                                    .relative_port = i + 1,
                                    .port_group = i + 1};
        address_parse(&rig->portals[i].address, i ? "127.0.0.2" : "127.0.0.1", NVME_DEFAULT_PORT);
    }
    for (unsigned i = 0; i < NVME_RIG_DISKS; i++)
        rig->namespaces[i] = (struct disk_mapping){.number = i + 1, .disk = rig->disks[i]};
    rig->rules[0] = (struct host_rule){
        .names = anyone, .name_count = 1, .map = {rig->namespaces, NVME_RIG_DISKS}};
    rig->targets[0] = (struct catalog_target){.name = NVME_RIG_SUBSYSTEM,
                                              .settings = &rig->subsystem,
                                              .portals = rig->portals,
                                              .portal_count = NVME_RIG_PORTALS,
                                              .rules = rig->rules,
                                              .rule_count = 1};
    rig->catalog = (struct catalog){.targets = rig->targets, .target_count = 1};
}

/* ---- Disks ---- */

void nvme_rig_attach(struct nvme_rig *rig, unsigned disk) {
    struct error error;
    if (!block_disk_attach(rig->disks[disk], &rig->stores[disk].store, &error))
        fail_msg("%s", error.message);
}

static void detached(void *call, int code) {
    ((struct shard_call *)call)->is_done = true;
}

static void detach(struct shard_call *call) {
    assert_true(block_disk_detach(call->rig->disks[call->number], call->shard, detached, call));
}

void nvme_rig_detach(struct nvme_rig *rig, unsigned disk) {
    struct shard_call call = {.function = detach, .number = disk};
    call_on_shard(&call, rig, 0);
    nvme_await(call.is_done);
}

static void open_disk(struct nvme_rig *rig, unsigned index) {
    struct error error;
    char path[100];
    (void)snprintf(path, sizeof path, "%s/disk%u", rig->directory, index);
    watched_store_open(&rig->stores[index], rig->options.store,
                       &(struct file_store_options){.path = path,
                                                    .history = FILE_NEVER_SERVED,
                                                    .least_bytes = NVME_RIG_DISK_BYTES,
                                                    .may_create = true,
                                                    .block_bytes = 512,
                                                    .shard_count = NVME_RIG_SHARDS,
                                                    .io = rig->file_io,
                                                    .workers = rig->workers});
    struct block_disk_options options = {.name = "disk", .serial = "1", .naa = {0x60, index + 1}};
    if (rig->options.prepare_disk)
        rig->options.prepare_disk(rig, index, &options);
    rig->disks[index] = block_disk_create(rig->server, &options, &error);
    if (!rig->disks[index])
        fail_msg("%s", error.message);
    nvme_rig_attach(rig, index);
}

/* ---- Connections ---- */

static void incoming(void *context, struct queue_pair *pair) {
    struct nvme_rig *rig = context;
    nvme_serve_queue_pair(rig->service, &rig->shards[rig->incoming_shard], pair);
}

static void open_network(struct nvme_rig *rig) {
    struct error error;
    const char *profile = rig->options.profile ? rig->options.profile : "cxgb4";
    rig->network = loopback_provider_create(&rig->options.network);
    rig->strict = strict_provider_create(rig->network, strict_find_profile(profile));
    for (size_t i = 0; i < NVME_RIG_PORTALS; i++) {
        rig->listeners[i] = rig->strict->listen(rig->strict, nvme_loop, &rig->portals[i].address,
                                                incoming, rig, &error);
        assert_non_null(rig->listeners[i]);
    }
}

static void serve_socket(struct shard_call *call) {
    nvme_serve_socket(call->rig->service, call->shard, call->number, call->local, call->remote);
}

int nvme_rig_connect(struct nvme_rig *rig, unsigned shard, const struct address *local,
                     const struct address *remote) {
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    struct shard_call call = {
        .function = serve_socket, .number = fds[1], .local = local, .remote = remote};
    call_on_shard(&call, rig, shard);
    return fds[0];
}

void nvme_rig_add_client(struct nvme_rig_client *client) {
    list_append(&clients, &client->node);
}

size_t nvme_rig_peer_count(const struct nvme_rig *rig) {
    return rig->shards[0].peer_count + rig->shards[1].peer_count;
}

static void destroy_clients(struct nvme_rig *rig) {
    list_each (node, &clients) {
        struct nvme_rig_client *client = container_of(node, struct nvme_rig_client, node);
        if (client->rig == rig) {
            list_remove(node);
            client->destroy(client);
        }
    }
}

/* ---- The rig ---- */

struct nvme_rig *nvme_rig_open(const struct nvme_rig_options *options) {
    struct error error;
    struct nvme_rig *rig = calloc(1, sizeof *rig);
    struct shard *shards[] = {&rig->shards[0], &rig->shards[1]};
    if (!nvme_loop) {
        nvme_loop = loop_create_simulated();
        list_init(&rigs);
        list_init(&clients);
    }
    if (list_is_empty(&rigs))
        nvme_rig = rig;
    list_append(&rigs, &rig->node);
    if (options)
        rig->options = *options;
    assert_non_null(mkdtemp(strcpy(rig->directory, "/var/tmp/penstock-nvme.XXXXXX")));
    for (unsigned i = 0; i < NVME_RIG_SHARDS; i++)
        shard_init(shards[i], i, rig->options.is_threaded ? loop_create(&error) : nvme_loop);
    if (rig->options.memory_limit_bytes)
        rig->budget =
            memory_budget_create(shards, NVME_RIG_SHARDS, rig->options.memory_limit_bytes, 1000);
    rig->workers = workers_create(&error);
    rig->file_io = file_io_create(false, &error);
    rig->server = block_server_create(shards, NVME_RIG_SHARDS, rig->workers, &error);
    for (unsigned i = 0; i < NVME_RIG_DISKS; i++)
        open_disk(rig, i);
    describe_catalog(rig);
    open_network(rig);
    if (rig->options.prepare_catalog)
        rig->options.prepare_catalog(rig);
    rig->applied = copy_catalog(&rig->catalog);
    rig->service = nvme_service_create(rig->server, rig->applied, &error);
    assert_non_null(rig->service);
    for (unsigned i = 0; rig->options.is_threaded && i < NVME_RIG_SHARDS; i++)
        pthread_create(&rig->threads[i], NULL, run_shard, shards[i]);
    return rig;
}

static void end_connections(struct nvme_rig *rig) {
    destroy_clients(rig);
    for (unsigned i = 0; i < NVME_RIG_DISKS; i++) {
        rig->stores[i].failure = 0;
        watched_store_release(&rig->stores[i]);
    }
    nvme_pass(SECOND_NS);
    nvme_await(nvme_rig_peer_count(rig) == 0);
    for (size_t i = 0; i < NVME_RIG_PORTALS; i++)
        rig->listeners[i]->close(rig->listeners[i]);
    assert_int_equal(loopback_provider_pair_count(rig->network), 0);
    assert_int_equal(strict_counters(rig->strict)->violations, 0);
    rig->strict->destroy(rig->strict);
}

void nvme_rig_close(struct nvme_rig *rig) {
    end_connections(rig);
    for (unsigned i = 0; i < NVME_RIG_DISKS; i++)
        nvme_rig_detach(rig, i);
    for (unsigned i = 0; rig->options.is_threaded && i < NVME_RIG_SHARDS; i++) {
        call_on_shard(&(struct shard_call){.function = stop_shard}, rig, i);
        pthread_join(rig->threads[i], NULL);
    }
    nvme_service_destroy(rig->service);
    free_catalog(rig->applied);
    for (unsigned i = 0; i < NVME_RIG_DISKS; i++) {
        block_disk_destroy(rig->disks[i]);
        watched_store_close(&rig->stores[i]);
    }
    file_io_destroy(rig->file_io);
    workers_destroy(rig->workers);
    block_server_destroy(rig->server);
    if (rig->budget) {
        struct memory_report report = memory_budget_report(rig->budget);
        assert_int_equal(report.reserved_bytes + report.borrowed_bytes, 0);
        memory_budget_destroy(rig->budget);
    }
    for (unsigned i = 0; rig->options.is_threaded && i < NVME_RIG_SHARDS; i++)
        loop_destroy(rig->shards[i].loop);
    remove_directory(rig->directory);
    list_remove(&rig->node);
    free(rig);
}

int nvme_rig_set_up(void **state) {
    nvme_rig = nvme_rig_open(*state);
    return 0;
}

int nvme_rig_tear_down(void **state) {
    nvme_rig_close(nvme_rig);
    return 0;
}
