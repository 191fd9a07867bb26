#include "server/admin/status_nfs.h"

#include "nfs/files/shard/offline.h"
#include "server/admin/status_counts.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

struct export_totals {
    const struct rpc_export *export; /* first, for compare_exports */
    struct rpc_counts counts;
    uint64_t call_count, oldest_call_ns;
    bool refuses_calls;
};

struct client_totals {
    struct address_text address;
    struct rpc_counts counts;
    uint64_t connection_count;
};

struct nfs_statistics {
    struct file_layer *layer;
    struct rpc_meter *meter;
    pthread_mutex_t lock; /* for the totals; taken for each, so that no shard waits long */
    struct client_totals *clients[RPC_HOSTS_MAX + 1];
    size_t export_count;
    struct export_totals exports[]; /* sorted, for totals_of */
};

static int compare_exports(const void *left, const void *right) {
    uint32_t a = (*(const struct rpc_export *const *)left)->number,
             b = (*(const struct rpc_export *const *)right)->number;
    return compare64(a, b);
}

/* NULL if an `apply` has added or removed the export meanwhile. */
static struct export_totals *totals_of(const struct nfs_statistics *statistics,
                                       const struct rpc_export *export) {
    return (struct export_totals *)bsearch((const void *)&export, statistics->exports,
                                           statistics->export_count, sizeof *statistics->exports,
                                           compare_exports);
}

struct nfs_statistics *nfs_statistics_create(struct nfs_server *nfs) {
    struct file_layer *layer = nfs ? nfs_server_files(nfs) : NULL;
    size_t count = 0;
    while (layer && file_layer_rpc_export(layer, count))
        count++;
    struct nfs_statistics *statistics =
        calloc(1, sizeof *statistics + count * sizeof *statistics->exports);
    if (!statistics)
        return NULL;
    statistics->layer = layer;
    statistics->meter = nfs ? nfs_server_service(nfs)->meter : NULL;
    pthread_mutex_init(&statistics->lock, NULL);
    for (size_t index = 0; index < count; index++) {
        const struct rpc_export *export = file_layer_rpc_export(layer, index);
        if (export)
            statistics->exports[statistics->export_count++].export = export;
    }
    qsort(statistics->exports, statistics->export_count, sizeof *statistics->exports,
          compare_exports);
    return statistics;
}

void nfs_statistics_destroy(struct nfs_statistics *statistics) {
    for (size_t number = 0; number <= RPC_HOSTS_MAX; number++)
        free(statistics->clients[number]);
    pthread_mutex_destroy(&statistics->lock);
    free(statistics);
}

/* ---- On a shard ---- */

static void add_call(void *context, const struct rpc_trace_record *record) {
    struct nfs_statistics *statistics = context;
    struct export_totals *totals = totals_of(statistics, record->report->export);
    if (!totals)
        return;
    if (record->held_ns >= RPC_STALL_NS) {
        uint64_t now_ns = monotonic_ns();
        stall_counter_note(&record->report->export->stalls, now_ns - record->held_ns, now_ns);
    }
    pthread_mutex_lock(&statistics->lock);
    totals->call_count++;
    totals->refuses_calls |= record->is_stalled;
    totals->oldest_call_ns = max64(totals->oldest_call_ns, record->held_ns);
    pthread_mutex_unlock(&statistics->lock);
}

static void add_host(void *context, size_t number, const struct address *host,
                     const struct rpc_counts *counts, uint32_t connection_count) {
    struct nfs_statistics *statistics = context;
    struct address_text address = host ? address_host_text(host) : (struct address_text){"other"};
    pthread_mutex_lock(&statistics->lock);
    if (!statistics->clients[number])
        statistics->clients[number] = calloc(1, sizeof(struct client_totals));
    struct client_totals *totals = statistics->clients[number];
    if (totals) {
        /* The number may have passed to another host since the last shard's turn. */
        if (strcmp(totals->address.text, address.text) != 0)
            *totals = (struct client_totals){.address = address};
        rpc_counts_add(&totals->counts, counts);
        totals->connection_count += connection_count;
    }
    pthread_mutex_unlock(&statistics->lock);
}

void nfs_statistics_collect(struct nfs_statistics *statistics, const struct shard *shard) {
    if (!statistics->meter)
        return;
    for (size_t index = 0; index < statistics->export_count; index++) {
        struct export_totals *totals = &statistics->exports[index];
        pthread_mutex_lock(&statistics->lock);
        rpc_counts_add(&totals->counts, totals->export->counts[shard->index]);
        pthread_mutex_unlock(&statistics->lock);
    }
    rpc_list_calls(statistics->meter, shard, add_call, statistics);
    rpc_list_hosts(statistics->meter, shard, add_host, statistics);
}

/* ---- Describing ---- */

static void add_counts(json_t *entry, const struct rpc_counts *counts) {
    status_add_rpc_traffic(entry, &counts->traffic);
    json_set_count(entry, "commands", counts->traffic.calls);
    status_add_latencies(entry, counts->latency_ns, counts->latencies);
}

/* One long call, such as a large COMMIT, is no stall while the export answers others. */
static bool is_stalled(const struct export_totals *totals) {
    return totals->oldest_call_ns >= RPC_STALL_NS &&
           (totals->refuses_calls || monotonic_ns() >= totals->counts.answered_ns + RPC_STALL_NS);
}

static void add_state(json_t *entry, struct file_layer *layer, size_t index,
                      const struct export_totals *totals) {
    enum export_state found = file_layer_export_state(layer, index);
    const char *state = found == EXPORT_OFFLINE ? "offline" : "online", *problem = NULL;
    struct error failure;
    if (found == EXPORT_READ_ONLY)
        problem = "it is read-only: " EXPORT_READ_ONLY_REASON;
    else if (found == EXPORT_OFFLINE && file_layer_export_failure(layer, index, &failure))
        problem = failure.message;
    int code = file_layer_export_path_code(layer, index);
    if (code) {
        fail(&failure, code, "no client can mount it: %s; put its directory back",
             errno_text(code));
        state = "offline";
        problem = failure.message;
    }
    if (totals->export->is_paused) {
        state = "offline";
        problem = "it was taken offline; 'penstock online' serves it again";
    }
    if (is_stalled(totals)) {
        fail(&failure, 0, "its file system has not answered a call for %" PRIu64 " s",
             totals->oldest_call_ns / SECOND_NS);
        state = "stalled";
        problem = failure.message;
    }
    json_set_text(entry, "state", state);
    json_set_text(entry, "problem", problem);
}

static void add_store_counts(json_t *entry, const struct export_totals *totals) {
    const struct rpc_counts *counts = &totals->counts;
    json_t *failures = json_object();
    json_set_count(failures, "io", counts->failures[RPC_FAILURE_IO]);
    json_set_count(failures, "no_space", counts->failures[RPC_FAILURE_SPACE]);
    json_set_count(failures, "quota", counts->failures[RPC_FAILURE_QUOTA]);
    json_object_set_new(entry, "store_failures", failures);
    json_set_count(entry, "stalls", totals->export->stalls.count);
    status_add_transfer_latencies(entry, &counts->read_latencies, &counts->write_latencies);
}

json_t *nfs_statistics_exports(const struct nfs_statistics *statistics) {
    json_t *list = json_array();
    const struct rpc_export *export;
    for (size_t index = 0;
         statistics->layer && (export = file_layer_rpc_export(statistics->layer, index)); index++) {
        const struct export_totals *totals = totals_of(statistics, export);
        if (!totals)
            continue;
        json_t *entry = json_object();
        const struct export_description *description = file_layer_export(statistics->layer, index);
        json_set_text(entry, "path", export->path);
        json_set_text(entry, "name", description ? description->name : NULL);
        add_state(entry, statistics->layer, index, totals);
        json_set_count(entry, "in_flight", totals->call_count);
        add_counts(entry, &totals->counts);
        add_store_counts(entry, totals);
        json_array_append_new(list, entry);
    }
    return list;
}

json_t *nfs_statistics_clients(const struct nfs_statistics *statistics) {
    json_t *list = json_array();
    for (size_t number = 0; number <= RPC_HOSTS_MAX; number++) {
        const struct client_totals *totals = statistics->clients[number];
        if (!totals)
            continue;
        json_t *entry = json_object(), *versions = json_array();
        for (unsigned version = 3; version <= 4; version++)
            if (totals->counts.nfs_versions & 1U << version)
                json_array_append_new(versions, json_integer(version));
        json_set_text(entry, "address", totals->address.text);
        json_object_set_new(entry, "versions", versions);
        json_set_count(entry, "connections", totals->connection_count);
        add_counts(entry, &totals->counts);
        json_array_append_new(list, entry);
    }
    return list;
}
