#include "rpc/connection.h"

#include <pthread.h>
#include <stdlib.h>

struct rpc_host {
    struct address address;
    uint32_t connection_count;
    uint64_t departure; /* higher for a host that left later */
    /* Only that shard uses one, unless the host is replaced. */
    struct host_counts {
        struct rpc_counts counts;
        uint32_t connection_count;
    } * shards[SHARDS_MAX];
};

struct rpc_meter {
    struct {
        _Alignas(CACHE_LINE_BYTES) struct list connections;
        rpc_tracer *tracer;
        void *context;
    } shards[SHARDS_MAX];
    pthread_mutex_t lock; /* for what follows */
    uint64_t departure_count;
    struct rpc_host *hosts[RPC_HOSTS_MAX + 1]; /* filled from the start */
};

struct rpc_meter *rpc_meter_create(void) {
    struct rpc_meter *meter = aligned_alloc(CACHE_LINE_BYTES, sizeof *meter);
    if (!meter)
        return NULL;
    memset(meter, 0, sizeof *meter);
    pthread_mutex_init(&meter->lock, NULL);
    for (size_t index = 0; index < SHARDS_MAX; index++)
        list_init(&meter->shards[index].connections);
    return meter;
}

static void free_host(struct rpc_host *host) {
    for (size_t index = 0; host && index < SHARDS_MAX; index++)
        free(host->shards[index]);
    free(host);
}

void rpc_meter_destroy(struct rpc_meter *meter) {
    if (!meter)
        return;
    for (size_t number = 0; number <= RPC_HOSTS_MAX; number++)
        free_host(meter->hosts[number]);
    pthread_mutex_destroy(&meter->lock);
    free(meter);
}

void rpc_export_free_counts(struct rpc_export *export) {
    for (size_t index = 0; index < SHARDS_MAX; index++)
        free(export->counts[index]);
}

/* ---- Hosts ---- */

/* The host's place in the table, or the place that it is to take. */
static struct rpc_host **place_of(struct rpc_meter *meter, const struct address *address) {
    struct rpc_host **absent = NULL;
    for (struct rpc_host **place = meter->hosts; place < meter->hosts + RPC_HOSTS_MAX; place++) {
        if (!*place || address_same_host(&(*place)->address, address))
            return place;
        if (!(*place)->connection_count && (!absent || (*place)->departure < (*absent)->departure))
            absent = place;
    }
    if (!absent)
        return &meter->hosts[RPC_HOSTS_MAX];
    free_host(*absent);
    *absent = NULL;
    return absent;
}

/* Without memory the connection has no host, and its next call tries again. */
static void join_host(struct rpc_meter *meter, struct rpc_connection *connection) {
    unsigned index = connection->origin.shard->index;
    pthread_mutex_lock(&meter->lock);
    struct rpc_host **place = place_of(meter, &connection->origin.remote);
    if (!*place && (*place = calloc(1, sizeof **place)))
        (*place)->address = connection->origin.remote;
    struct rpc_host *host = *place;
    if (host && !host->shards[index])
        host->shards[index] = calloc(1, sizeof *host->shards[index]);
    if (host && host->shards[index]) {
        host->connection_count++;
        host->shards[index]->connection_count++;
        connection->meter.host = host;
    }
    pthread_mutex_unlock(&meter->lock);
}

void rpc_meter_start(struct rpc_connection *connection) {
    struct rpc_meter *meter = connection->service->meter;
    if (meter)
        list_append(&meter->shards[connection->origin.shard->index].connections,
                    &connection->meter.node);
}

void rpc_meter_stop(struct rpc_connection *connection) {
    struct rpc_meter *meter = connection->service->meter;
    struct rpc_host *host = connection->meter.host;
    list_remove(&connection->meter.node);
    if (!host)
        return;
    pthread_mutex_lock(&meter->lock);
    host->connection_count--;
    host->shards[connection->origin.shard->index]->connection_count--;
    host->departure = ++meter->departure_count;
    pthread_mutex_unlock(&meter->lock);
}

/* The lock is taken for each host, so that no shard waits for another's whole list. */
void rpc_list_hosts(struct rpc_meter *meter, const struct shard *shard, rpc_host_callback *add,
                    void *context) {
    const struct rpc_host *host;
    size_t number = 0;
    do {
        pthread_mutex_lock(&meter->lock);
        host = meter->hosts[number];
        const struct host_counts *own = host ? host->shards[shard->index] : NULL;
        if (own)
            add(context, number, number < RPC_HOSTS_MAX ? &host->address : NULL, &own->counts,
                own->connection_count);
        pthread_mutex_unlock(&meter->lock);
    } while (host && ++number <= RPC_HOSTS_MAX);
}

/* ---- Counting ---- */

static void add_traffic(struct rpc_traffic *sum, const struct rpc_traffic *traffic) {
    sum->calls += traffic->calls;
    sum->reads += traffic->reads;
    sum->writes += traffic->writes;
    sum->read_bytes += traffic->read_bytes;
    sum->written_bytes += traffic->written_bytes;
    sum->errors += traffic->errors;
    sum->delays += traffic->delays;
}

void rpc_counts_add(struct rpc_counts *sum, const struct rpc_counts *counts) {
    if (!counts)
        return;
    add_traffic(&sum->traffic, &counts->traffic);
    sum->latency_ns += counts->latency_ns;
    coarse_latencies_add(&sum->read_latencies, &counts->read_latencies);
    coarse_latencies_add(&sum->write_latencies, &counts->write_latencies);
    for (size_t failure = 0; failure < RPC_FAILURES; failure++)
        sum->failures[failure] += counts->failures[failure];
    sum->nfs_versions |= counts->nfs_versions;
    sum->answered_ns = max64(sum->answered_ns, counts->answered_ns);
    for (size_t bucket = 0; bucket < LATENCY_BUCKETS; bucket++)
        sum->latencies[bucket] += counts->latencies[bucket];
}

static uint64_t recent_ns(struct rpc_connection *connection) {
    struct rpc_connection_meter *own = &connection->meter;
    if (own->clock_ns < loop_now_ns(connection->loop) ||
        ++own->clock_uses % LATENCY_REQUESTS_PER_CLOCK_READING == 0)
        own->clock_ns = loop_read_clock_ns(connection->loop);
    return own->clock_ns;
}

static void report_call(const struct rpc_call_state *state, uint64_t now_ns, bool is_finished,
                        rpc_tracer *tracer, void *context) {
    struct rpc_trace_record record = {.remote = &state->connection->origin.remote,
                                      .header = &state->call.header,
                                      .report = &state->call.report,
                                      .is_finished = is_finished,
                                      .is_running = rpc_call_is_in_export(state),
                                      .is_stalled = rpc_quota_is_stalled(state),
                                      .stage = state->stage,
                                      .held_ns = rpc_quota_held_ns(state),
                                      .total_ns = now_ns - state->arrival_ns};
    memcpy(record.stage_ns, state->stage_ns, sizeof record.stage_ns);
    record.stage_ns[state->stage] += now_ns - state->stage_since_ns;
    tracer(context, &record);
}

static void count_call(struct rpc_counts *counts, const struct rpc_traffic *traffic,
                       const struct rpc_call_state *state, uint64_t now_ns) {
    uint64_t arrival_ns = state->arrival_ns;
    counts->nfs_versions |= 1U << state->call.report.nfs_version;
    add_traffic(&counts->traffic, traffic);
    counts->latency_ns += now_ns - arrival_ns;
    counts->latencies[latency_bucket(now_ns - arrival_ns)]++;
    if (traffic->reads)
        coarse_latencies_count(&counts->read_latencies, now_ns - arrival_ns);
    if (traffic->writes)
        coarse_latencies_count(&counts->write_latencies, now_ns - arrival_ns);
    if (state->call.report.failure)
        counts->failures[state->call.report.failure]++;
    if (!traffic->delays)
        counts->answered_ns = now_ns;
}

/* A peer that no export admits gets no place among the hosts, so it cannot push a client out. */
void rpc_meter_count(struct rpc_call_state *state) {
    struct rpc_connection *connection = state->connection;
    struct rpc_meter *meter = connection->service->meter;
    const struct rpc_call_report *report = &state->call.report;
    unsigned index = connection->origin.shard->index;
    if (!meter)
        return;
    uint64_t now_ns = recent_ns(connection);
    struct rpc_traffic traffic = {1,
                                  report->read_count,
                                  report->write_count,
                                  report->read_bytes,
                                  report->written_bytes,
                                  report->outcome == RPC_OUTCOME_ERROR,
                                  report->outcome == RPC_OUTCOME_DELAYED};
    add_traffic(&connection->meter.traffic, &traffic);
    if (!connection->meter.host && connection->account.is_logged_in)
        join_host(meter, connection);
    if (connection->meter.host)
        count_call(&connection->meter.host->shards[index]->counts, &traffic, state, now_ns);
    struct rpc_counts **counts = report->export ? &report->export->counts[index] : NULL;
    if (counts && (*counts || (*counts = calloc(1, sizeof **counts))))
        count_call(*counts, &traffic, state, now_ns);
    if (meter->shards[index].tracer)
        report_call(state, now_ns, true, meter->shards[index].tracer, meter->shards[index].context);
}

void rpc_trace(struct rpc_meter *meter, const struct shard *shard, rpc_tracer *tracer,
               void *context) {
    meter->shards[shard->index].tracer = tracer;
    meter->shards[shard->index].context = context;
}

void rpc_list_calls(struct rpc_meter *meter, const struct shard *shard, rpc_tracer *tracer,
                    void *context) {
    list_each (node, &meter->shards[shard->index].connections) {
        struct rpc_connection *connection = container_of(node, struct rpc_connection, meter.node);
        list_each (call_node, &connection->active_calls) {
            const struct rpc_call_state *state =
                container_of(call_node, struct rpc_call_state, node);
            if (state->call.report.export)
                report_call(state, loop_now_ns(shard->loop), false, tracer, context);
        }
    }
}
