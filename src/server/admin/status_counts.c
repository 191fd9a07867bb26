#include "server/admin/status_counts.h"

#include "base/bytes.h"

#include <inttypes.h>

static void add_bucket(json_t *histogram, uint64_t limit_ns, uint64_t count) {
    char bound[24];
    if (count == 0)
        return;
    (void)snprintf(bound, sizeof bound, "%" PRIu64, limit_ns);
    json_set_count(histogram, bound, count);
}

void status_add_latencies(json_t *entry, uint64_t sum_ns, const uint64_t counts[LATENCY_BUCKETS]) {
    json_set_count(entry, "latency_sum_ns", sum_ns);
    json_t *histogram = json_object();
    for (unsigned bucket = 0; bucket < LATENCY_BUCKETS - 1; bucket++)
        add_bucket(histogram, latency_limit_ns(bucket), counts[bucket]);
    /* The last bucket has no bound, and is reported with twice the one before it. */
    add_bucket(histogram, 2 * latency_limit_ns(LATENCY_BUCKETS - 2), counts[LATENCY_BUCKETS - 1]);
    json_object_set_new(entry, "histogram", histogram);
}

/* One that would be empty is left out, which keeps the report of many idle disks short. */
static void add_coarse_histogram(json_t *entry, const char *key,
                                 const struct coarse_latencies *latencies) {
    if (is_all_zero((const uint8_t *)latencies->counts, sizeof latencies->counts))
        return;
    json_t *histogram = json_object();
    for (unsigned bucket = 0; bucket < COARSE_BUCKETS; bucket++)
        add_bucket(histogram, coarse_limit_ns(bucket), latencies->counts[bucket]);
    json_object_set_new(entry, key, histogram);
}

void status_add_transfer_latencies(json_t *entry, const struct coarse_latencies *reads,
                                   const struct coarse_latencies *writes) {
    json_set_count(entry, "read_latency_sum_ns", reads->sum_ns);
    json_set_count(entry, "write_latency_sum_ns", writes->sum_ns);
    add_coarse_histogram(entry, "read_histogram", reads);
    add_coarse_histogram(entry, "write_histogram", writes);
}

void status_add_rpc_traffic(json_t *entry, const struct rpc_traffic *traffic) {
    json_set_count(entry, "reads", traffic->reads);
    json_set_count(entry, "writes", traffic->writes);
    json_set_count(entry, "read_bytes", traffic->read_bytes);
    json_set_count(entry, "written_bytes", traffic->written_bytes);
    json_set_count(entry, "errors", traffic->errors);
    json_set_count(entry, "delays", traffic->delays);
}
