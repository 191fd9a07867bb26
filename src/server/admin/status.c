/* Builds the status in two steps: each shard adds its connections and its counts for each disk, and
 * then the main thread describes the rest. */
#include "server/admin/status.h"

#include "base/bytes.h"
#include "base/login_failures.h"
#include "base/memory/budget.h"
#include "block/observe.h"
#include "config/difference.h"
#include "server/admin/status_counts.h"
#include "server/admin/status_nfs.h"
#include "store/cluster.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

struct disk_statistics {
    struct block_counts counts;
    uint64_t silence_ns;
};

struct statistics {
    struct shard_iteration iteration;
    struct server *server;
    const struct generation *generation;
    void (*done)(void *context, json_t *status);
    void *context;
    json_t *connections[SHARDS_MAX];
    struct nfs_statistics *nfs;
    pthread_mutex_t lock;                 /* for what follows */
    struct disk_statistics disk_totals[]; /* in the order of the generation's disks */
};

static void collect_from_shard(struct shard_iteration *iteration, struct shard *shard) {
    struct statistics *statistics = container_of(iteration, struct statistics, iteration);
    json_t *connections = statistics->connections[shard->index] = json_array();
    list_each (node, &shard->peers) {
        struct peer_report peer;
        if (peer_describe(container_of(node, struct peer, node), &peer))
            json_array_append_new(connections, status_of_connection(&peer, shard));
    }
    nfs_statistics_collect(statistics->nfs, shard);
    /* The lock is taken for each disk, so that no shard waits for another's whole list. */
    for (size_t index = 0; index < statistics->generation->config->disks_count; index++) {
        const struct block_disk *disk = statistics->generation->disks[index]->block;
        struct disk_statistics *totals = &statistics->disk_totals[index];
        pthread_mutex_lock(&statistics->lock);
        block_disk_count(disk, shard, &totals->counts);
        totals->silence_ns = max64(totals->silence_ns, block_disk_silence_ns(disk, shard));
        pthread_mutex_unlock(&statistics->lock);
    }
}

static void add_counts(json_t *disk, const struct block_counts *counts) {
    const struct block_traffic *traffic = &counts->traffic;
    json_set_count(disk, "commands", traffic->reads + traffic->writes + traffic->other_commands);
    json_set_count(disk, "reads", traffic->reads);
    json_set_count(disk, "writes", traffic->writes);
    json_set_count(disk, "read_bytes", traffic->read_bytes);
    json_set_count(disk, "written_bytes", traffic->written_bytes);
    json_set_count(disk, "errors", traffic->errors);
    json_set_count(disk, "aborts", traffic->aborts);
    json_set_count(disk, "limited_ns", counts->limited_ns);
    status_add_latencies(disk, counts->latency_ns, counts->latencies);
    status_add_transfer_latencies(disk, &counts->read_latencies, &counts->write_latencies);
}

static void add_block_report(json_t *disk, struct block_disk *block,
                             const struct config_disk *config) {
    static const char *const cache_words[] = {[WRITE_CACHE_AFTER_FLUSH] = "after-flush",
                                              [WRITE_CACHE_ON] = "on",
                                              [WRITE_CACHE_OFF] = "off"};
    struct block_disk_report *report = block_disk_describe(block);
    if (!report)
        return;
    json_set_count(disk, "size_bytes", report->size_bytes);
    json_set_count(disk, "block_bytes", report->block_bytes);
    json_object_set_new(disk, "read_only", json_boolean(report->is_read_only));
    json_set_text(disk, "write_cache",
                  config->kind == DISK_PASSTHROUGH ? NULL : cache_words[report->write_cache]);
    if (config->kind == DISK_RBD && config->subsystem)
        json_object_set_new(disk, "owner", json_boolean(report->is_owned_here));
    json_t *groups = json_array();
    for (size_t index = 0; index < report->port_group_count; index++) {
        const struct port_group_options *group = &report->port_groups[index];
        json_array_append_new(groups, json_pack("{sisssb}", "id", group->id, "state",
                                                choice_word(access_state_choices, group->state),
                                                "preferred", group->preferred));
    }
    json_object_set_new(disk, "port_groups", groups);
    json_object_set_new(disk, "store_failures",
                        json_pack("{sIsI}", "io", (json_int_t)report->io_failures, "no_space",
                                  (json_int_t)report->space_failures));
    json_set_count(disk, "stalls", report->stalls);
    free(report);
}

static json_t *describe_gateways(struct cluster *cluster) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    size_t count = cluster ? cluster->operations->gateways(cluster, gateways) : 0;
    json_t *list = json_array();
    for (size_t index = 0; index < count; index++)
        json_array_append_new(list, json_pack("{sisosbsb}", "slot", gateways[index].number, "name",
                                              json_text(gateways[index].name), "serving",
                                              gateways[index].is_serving, "self",
                                              gateways[index].number == cluster->gateway_number));
    return list;
}

static json_t *describe_disk(struct disk *disk, const struct disk_statistics *totals) {
    const struct config_disk *config = disk->config;
    const char *state = disk->is_online && !disk_has_fault(disk) ? "online" : "offline";
    const char *problem = disk->failure ? disk->failure->message : NULL;
    char silence[64];
    if (disk->cluster && !disk->cluster->operations->holds_lease(disk->cluster)) {
        state = "offline";
        problem = "this gateway is cut off from Ceph";
    }
    if (disk->desired_state == DISK_OFFLINE)
        problem = "it was taken offline; 'penstock online' serves it again";
    if (totals->silence_ns >= STORE_STALL_NS) {
        (void)snprintf(silence, sizeof silence, "its store has not answered for %" PRIu64 " s",
                       totals->silence_ns / SECOND_NS);
        state = "stalled";
        problem = silence;
    }
    json_t *entry = json_object();
    json_set_text(entry, "name", config->name.text);
    json_set_text(entry, "kind", disk_kind_word(disk));
    json_set_text(entry, "path", config->kind == DISK_RBD ? config->rbd.text : config->location);
    json_set_text(entry, "state", state);
    json_set_text(entry, "problem", problem);
    identity_add_to_json(entry, config, &disk->identity);
    if (config->kind == DISK_RBD)
        json_object_set_new(entry, "gateways", describe_gateways(disk->cluster));
    add_block_report(entry, disk->block, config);
    json_object_set_new(entry, "allocated_bytes",
                        disk->is_online && disk->allocated_bytes >= 0
                            ? json_integer(disk->allocated_bytes)
                            : json_null());
    add_counts(entry, &totals->counts);
    return entry;
}

static json_t *describe_target(const struct config_target *target) {
    const char *list_key = target->is_subsystem ? "namespaces" : "luns";
    const char *number_key = target->is_subsystem ? "nsid" : "lun";
    json_t *luns = json_array();
    for (size_t index = 0; index < target->luns_count; index++)
        json_array_append_new(luns, json_pack("{siso}", number_key, target->luns[index].number,
                                              "disk", json_text(target->luns[index].disk.text)));
    return json_pack("{ssso}", "name", target->name.text, list_key, luns);
}

static void add_listener(void *listeners, const struct listener_report *report) {
    static const struct choice uses[] = {{"iscsi", USE_ISCSI},       {"iser", USE_ISER},
                                         {"srp", USE_SRP},           {"nfs", USE_NFS_TCP},
                                         {"nfs-rdma", USE_NFS_RDMA}, {"nvme-rdma", USE_NVME_RDMA},
                                         {"nvme-tcp", USE_NVME_TCP}, {NULL, 0}};
    json_t *listener = json_object(), *protocols = json_array(), *providers = json_array();
    for (const struct choice *use = uses; use->word; use++)
        if (report->endpoint->uses & use->value)
            json_array_append_new(protocols, json_string(use->word));
    if (*report->adapter)
        json_array_append_new(providers, json_text(report->adapter));
    if (*report->builtin)
        json_array_append_new(providers, json_text(report->builtin));
    json_set_text(listener, "address", address_text(&report->endpoint->address).text);
    json_object_set_new(listener, "protocols", protocols);
    json_object_set_new(listener, "rdma", providers);
    json_set_text(listener, "state", report->problem ? "waiting" : "open");
    json_set_text(listener, "problem", report->problem);
    json_array_append_new(listeners, listener);
}

static json_t *describe_metrics(const struct metrics_listener *listener) {
    if (!listener->is_wanted)
        return json_null();
    json_t *metrics = json_object();
    json_set_text(metrics, "address", address_text(&listener->address).text);
    json_set_text(metrics, "state", listener->is_open ? "open" : "waiting");
    json_set_text(metrics, "problem", listener->is_open ? NULL : listener->problem.message);
    return metrics;
}

static json_t *describe_login_failures(void) {
    json_t *failures = json_object();
    for (enum login_protocol protocol = 0; protocol < LOGIN_PROTOCOLS; protocol++)
        json_set_count(failures, login_protocol_name(protocol), login_failure_count(protocol));
    return failures;
}

static json_t *describe_memory(struct memory_budget *budget) {
    struct memory_report report = memory_budget_report(budget);
    json_t *memory = json_object();
    json_set_count(memory, "limit_bytes", report.limit_bytes);
    json_set_count(memory, "used_bytes", report.reserved_bytes + report.borrowed_bytes);
    json_set_count(memory, "reserved_bytes", report.reserved_bytes);
    json_set_count(memory, "transfer_bytes", report.borrowed_bytes);
    json_set_count(memory, "high_water_bytes", report.most_used_bytes);
    json_set_count(memory, "waiting", report.waiting_requests);
    json_set_count(memory, "logins_in_progress", report.logins_in_progress);
    json_set_count(memory, "refused_logins", report.refused_logins);
    json_set_count(memory, "dropped_logins", report.dropped_logins);
    return memory;
}

static const char *message_if_any(const struct error *error) {
    return error->code ? error->message : NULL;
}

/* The client reads the file, and then corrects `differs` and `problem`. */
static json_t *describe_configuration(const struct statistics *statistics) {
    const struct server *server = statistics->server;
    json_t *configuration = json_object(), *record_problems = json_array();
    json_set_text(configuration, "file", server->options.config_path);
    json_object_set_new(configuration, "differs", json_boolean(server->was_changed));
    json_set_text(configuration, "problem", NULL);
    json_object_set_new(configuration, "fallback", json_boolean(server->fallback_reason.code));
    json_set_text(configuration, "fallback_reason", message_if_any(&server->fallback_reason));
    json_set_text(configuration, "last_good_problem", message_if_any(&server->last_good_problem));
    const struct config *config = statistics->generation->config;
    for (size_t index = 0; index < config->problem_count; index++)
        json_array_append_new(record_problems, json_text(config->problems[index]));
    json_object_set_new(configuration, "record_problems", record_problems);
    return configuration;
}

static json_t *add_list(json_t *status, const char *name) {
    json_object_set_new(status, name, json_array());
    return json_object_get(status, name);
}

static json_t *describe_server(const struct statistics *statistics) {
    const struct server *server = statistics->server;
    const struct config *config = statistics->generation->config;
    unsigned shard_count = reactors_count(server->runtime.reactors);
    json_t *status = json_object();
    json_set_text(status, "version", PENSTOCK_VERSION);
    json_set_count(status, "pid", (uint64_t)getpid());
    json_set_count(status, "threads", shard_count);
    json_set_count(status, "uptime_ms", (monotonic_ns() - server->start_ns) / MILLISECOND_NS);
    json_object_set_new(status, "configuration", describe_configuration(statistics));
    json_object_set_new(status, "memory", describe_memory(server->runtime.budget));
    json_object_set_new(status, "metrics", describe_metrics(&server->metrics_listener));
    json_object_set_new(status, "login_failures", describe_login_failures());
    json_t *list = add_list(status, "disks");
    for (size_t index = 0; index < config->disks_count; index++)
        json_array_append_new(list, describe_disk(statistics->generation->disks[index],
                                                  &statistics->disk_totals[index]));
    list = add_list(status, "targets");
    for (size_t index = 0; index < config->targets_count; index++)
        json_array_append_new(list, describe_target(&config->targets[index]));
    list = add_list(status, "subsystems");
    for (size_t index = 0; index < config->subsystems_count; index++)
        json_array_append_new(list, describe_target(&config->subsystems[index]));
    json_object_set_new(status, "exports", nfs_statistics_exports(statistics->nfs));
    json_object_set_new(status, "nfs_clients", nfs_statistics_clients(statistics->nfs));
    listeners_each(server->listeners, add_listener, add_list(status, "listeners"));
    list = add_list(status, "connections");
    for (unsigned index = 0; index < shard_count; index++) {
        json_array_extend(list, statistics->connections[index]);
        json_decref(statistics->connections[index]);
    }
    return status;
}

static void finish_collecting(struct shard_iteration *iteration) {
    struct statistics *statistics = container_of(iteration, struct statistics, iteration);
    statistics->done(statistics->context, describe_server(statistics));
    statistics->server->report_count--;
    nfs_statistics_destroy(statistics->nfs);
    pthread_mutex_destroy(&statistics->lock);
    free(statistics);
}

bool status_collect(struct server *server, void (*done)(void *context, json_t *status),
                    void *context) {
    size_t disk_count = server->generation->config->disks_count;
    struct statistics *statistics =
        calloc(1, sizeof *statistics + disk_count * sizeof(struct disk_statistics));
    if (!statistics || !(statistics->nfs = nfs_statistics_create(server->services.nfs))) {
        free(statistics);
        return false;
    }
    statistics->iteration.run = collect_from_shard;
    statistics->iteration.done = finish_collecting;
    statistics->server = server;
    statistics->generation = server->generation;
    statistics->done = done;
    statistics->context = context;
    pthread_mutex_init(&statistics->lock, NULL);
    server->report_count++;
    disks_check_soon(server->disks); /* for a later report, so that no report waits for a disk */
    reactors_for_each(server->runtime.reactors, &statistics->iteration);
    return true;
}

static void send_status(void *request, json_t *status) {
    json_t *digest = json_object_get(((struct control_request *)request)->body, "digest");
    if (json_is_string(digest))
        json_object_set(json_object_get(status, "configuration"), "digest", digest);
    control_request_finish(request, status);
}

/* With the digest a client can tell whether a file holds the running configuration. */
void status_reply(struct server *server, struct control_request *request) {
    uint8_t digest[CONFIG_DIGEST_BYTES];
    if (json_is_true(json_object_get(request->body, "digest")) &&
        config_digest(server->generation->base, digest))
        json_set_text(request->body, "digest", hexadecimal_text(digest, sizeof digest).text);
    if (!status_collect(server, send_status, request))
        control_request_finish(request, NULL);
}
