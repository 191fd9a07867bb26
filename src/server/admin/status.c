/* Builds the status in three steps. Each shard adds its connections and its counts. The main thread
 * samples the disks, and describes what is small. A worker describes the disks and targets and
 * writes the text, because with thousands of disks that would hold up logins and commands. */
#include "server/admin/status.h"

#include "base/bytes.h"
#include "base/login_failures.h"
#include "base/memory/budget.h"
#include "config/difference.h"
#include "server/admin/status_disks.h"
#include "server/admin/status_nfs.h"
#include "server/instance/exports.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

struct statistics {
    struct shard_iteration iteration;
    struct server *server;
    struct status_order order;
    /* The worker uses only the configurations, so that it keeps no generation from being freed. */
    const struct generation *generation;
    struct config *config, *base;
    struct job writing;
    json_t *status;
    char *text;
    size_t length_bytes;
    json_t *connections[SHARDS_MAX];
    struct nfs_statistics *nfs;
    pthread_mutex_t lock;       /* for what follows */
    struct disk_sample disks[]; /* in the order of the generation's disks */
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
    for (size_t index = 0; index < statistics->config->disks_count; index++) {
        const struct block_disk *disk = statistics->generation->disks[index]->block;
        struct disk_sample *totals = &statistics->disks[index];
        pthread_mutex_lock(&statistics->lock);
        block_disk_count(disk, shard, &totals->counts);
        totals->silence_ns = max64(totals->silence_ns, block_disk_silence_ns(disk, shard));
        pthread_mutex_unlock(&statistics->lock);
    }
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
    const struct config *config = statistics->config;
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
    add_list(status, "disks");
    add_list(status, "targets");
    add_list(status, "subsystems");
    json_object_set_new(status, "exports", nfs_statistics_exports(statistics->nfs));
    json_object_set_new(status, "nfs_clients", nfs_statistics_clients(statistics->nfs));
    listeners_each(server->listeners, add_listener, add_list(status, "listeners"));
    json_t *list = add_list(status, "connections");
    for (unsigned index = 0; index < shard_count; index++) {
        json_array_extend(list, statistics->connections[index]);
        json_decref(statistics->connections[index]);
    }
    return status;
}

static void describe_targets(json_t *list, const struct config_target *targets, size_t count) {
    for (size_t index = 0; index < count; index++)
        json_array_append_new(list, describe_target(&targets[index]));
}

static void complete_status(struct statistics *statistics) {
    const struct config *config = statistics->config;
    json_t *status = statistics->status, *disks = json_object_get(status, "disks");
    for (size_t index = 0; index < config->disks_count; index++)
        if (!statistics->disks[index].is_removed)
            json_array_append_new(
                disks, disk_sample_describe(&statistics->disks[index], &config->disks[index]));
    describe_targets(json_object_get(status, "targets"), config->targets, config->targets_count);
    describe_targets(json_object_get(status, "subsystems"), config->subsystems,
                     config->subsystems_count);
    uint8_t digest[CONFIG_DIGEST_BYTES];
    if (statistics->order.wants_digest && config_digest(statistics->base, digest))
        json_set_text(json_object_get(status, "configuration"), "digest",
                      hexadecimal_text(digest, sizeof digest).text);
}

static void write_text(struct job *job) {
    struct statistics *statistics = container_of(job, struct statistics, writing);
    complete_status(statistics);
    FILE *out = open_memstream(&statistics->text, &statistics->length_bytes);
    if (out) {
        statistics->order.write(out, statistics->status);
        bool has_failed = !statistics->status || ferror(out);
        if (fclose(out) != 0 || has_failed) {
            free(statistics->text);
            statistics->text = NULL;
        }
    }
    json_decref(statistics->status);
    if (statistics->length_bytes > MIB)
        malloc_trim(0);
}

static void finish_writing(struct job *job) {
    struct statistics *statistics = container_of(job, struct statistics, writing);
    statistics->order.done(statistics->order.context, statistics->text, statistics->length_bytes);
    statistics->server->status_job_count--;
    config_destroy(statistics->config);
    config_destroy(statistics->base);
    free(statistics);
}

static void finish_collecting(struct shard_iteration *iteration) {
    struct statistics *statistics = container_of(iteration, struct statistics, iteration);
    struct server *server = statistics->server;
    for (size_t index = 0; index < statistics->config->disks_count; index++)
        disk_sample_take(&statistics->disks[index], statistics->generation->disks[index]);
    statistics->status = describe_server(statistics);
    nfs_statistics_destroy(statistics->nfs);
    pthread_mutex_destroy(&statistics->lock);
    statistics->generation = NULL;
    server->report_count--;
    server->status_job_count++;
    job_submit(&server->status_queue, server->runtime.control, &statistics->writing);
}

bool status_collect(struct server *server, struct status_order order) {
    size_t disk_count = server->generation->config->disks_count;
    struct statistics *statistics =
        calloc(1, sizeof *statistics + disk_count * sizeof(struct disk_sample));
    if (!statistics || !(statistics->nfs = nfs_statistics_create(server->services.nfs))) {
        free(statistics);
        return false;
    }
    statistics->iteration.run = collect_from_shard;
    statistics->iteration.done = finish_collecting;
    statistics->writing = (struct job){.run = write_text, .done = finish_writing};
    statistics->server = server;
    statistics->order = order;
    statistics->generation = server->generation;
    statistics->config = config_retain(server->generation->config);
    statistics->base = config_retain(server->generation->base);
    pthread_mutex_init(&statistics->lock, NULL);
    server->report_count++;
    disks_check_soon(server->disks); /* for a later report, so that no report waits for a disk */
    exports_check_soon(server);
    reactors_for_each(server->runtime.reactors, &statistics->iteration);
    return true;
}

static void write_json(FILE *out, const json_t *status) {
    (void)json_dumpf(status, out, JSON_COMPACT);
}

static void send_status(void *request, char *text, size_t length_bytes) {
    if (text)
        control_request_send_text(request, text, length_bytes);
    free(text);
    control_request_finish(request, NULL);
}

void status_reply(struct server *server, struct control_request *request) {
    struct status_order order = {.write = write_json,
                                 .done = send_status,
                                 .context = request,
                                 .wants_digest =
                                     json_is_true(json_object_get(request->body, "digest"))};
    if (!status_collect(server, order))
        control_request_finish(request, NULL);
}
