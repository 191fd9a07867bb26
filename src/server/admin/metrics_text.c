/* Writes a status in Prometheus's text format. Scripts and dashboards depend on these names and
 * labels, so none may change. */
#include "server/admin/metrics.h"

#include "base/latency.h"

#include <stdlib.h>
#include <string.h>

/* The bounds of a histogram are powers of two, in nanoseconds. */
struct histogram_form {
    unsigned first_shift, shift_step, bound_count;
};

static const struct histogram_form fine_form = {14, 2, 11}, /* from 16 us to 17 s */
    coarse_form = {COARSE_FIRST_OCTAVE, COARSE_OCTAVES_PER_BUCKET, COARSE_BUCKETS - 1};

/* A list of the status, and the labels that tell its entries apart. Without labels it is one object
 * instead, and without a name the status itself. */
struct metric_source {
    const char *list;
    struct {
        const char *label, *field;
    } labels[4];
};

static const struct metric_source whole = {0}, memory = {.list = "memory"},
                                  configuration = {.list = "configuration"};
static const struct metric_source disks = {"disks", {{"disk", "name"}}},
                                  exports = {"exports", {{"export", "path"}}},
                                  nfs_clients = {"nfs_clients", {{"client", "address"}}},
                                  listeners = {"listeners", {{"address", "address"}}},
                                  connections = {"connections",
                                                 {{"host", "host"},
                                                  {"address", "address"},
                                                  {"portal", "portal"},
                                                  {"protocol", "protocol"}}};

struct metric;
typedef void sample_writer(FILE *out, const struct metric *metric, const json_t *entry);

struct metric {
    const char *name, *type, *help;
    const struct metric_source *source;
    sample_writer *write;
    const char *field;
};

static void write_label(FILE *out, const char *separator, const char *label, const char *text) {
    char escaped[4096];
    text_escape(escaped, sizeof escaped, text);
    (void)fprintf(out, "%s%s=\"", separator, label);
    for (const char *character = escaped; *character; character++) {
        if (*character == '"' || *character == '\\')
            (void)fputc('\\', out);
        (void)fputc(*character, out);
    }
    (void)fputc('"', out);
}

/* Writes a sample's name and labels, up to its value. `label` is one more label, or NULL. */
static void start_sample(FILE *out, const struct metric *metric, const json_t *entry,
                         const char *suffix, const char *label, const char *text) {
    const struct metric_source *source = metric->source;
    (void)fprintf(out, "penstock_%s%s", metric->name, suffix);
    size_t count = 0;
    for (; count < array_length(source->labels) && source->labels[count].label; count++)
        write_label(out, count ? "," : "{", source->labels[count].label,
                    json_text_at(entry, source->labels[count].field));
    if (label)
        write_label(out, count ? "," : "{", label, text);
    (void)fputs(count || label ? "} " : " ", out);
}

static void write_integer(FILE *out, const struct metric *metric, const json_t *entry,
                          json_int_t value) {
    start_sample(out, metric, entry, "", NULL, NULL);
    (void)fprintf(out, "%lld\n", value);
}

/* A field that is null has no sample. */
static void write_number(FILE *out, const struct metric *metric, const json_t *entry) {
    if (!json_is_null(json_object_get(entry, metric->field)))
        write_integer(out, metric, entry, json_integer_at(entry, metric->field));
}

static void write_seconds(FILE *out, const struct metric *metric, const json_t *entry) {
    start_sample(out, metric, entry, "", NULL, NULL);
    (void)fprintf(out, "%.3f\n", (double)json_integer_at(entry, metric->field) / SECOND_NS);
}

static void write_length(FILE *out, const struct metric *metric, const json_t *entry) {
    write_integer(out, metric, entry,
                  (json_int_t)json_array_size(json_object_get(entry, metric->field)));
}

static void write_is_set(FILE *out, const struct metric *metric, const json_t *entry) {
    write_integer(out, metric, entry, json_is_string(json_object_get(entry, metric->field)));
}

static void write_uptime(FILE *out, const struct metric *metric, const json_t *status) {
    write_integer(out, metric, status, json_integer_at(status, "uptime_ms") / 1000);
}

static void write_version(FILE *out, const struct metric *metric, const json_t *status) {
    start_sample(out, metric, status, "", "version", json_text_at(status, "version"));
    (void)fputs("1\n", out);
}

static void write_state(FILE *out, const struct metric *metric, const json_t *entry) {
    write_integer(out, metric, entry, strcmp(json_text_at(entry, "state"), metric->field) == 0);
}

static void write_histogram(FILE *out, const struct metric *metric, const json_t *entry,
                            json_t *histogram, const struct histogram_form *form) {
    if (!histogram)
        return;
    void *bucket = json_object_iter(histogram);
    json_int_t count = 0;
    for (unsigned index = 0; index <= form->bound_count; index++) {
        unsigned shift = form->first_shift + index * form->shift_step;
        uint64_t bound_ns = index == form->bound_count ? UINT64_MAX : UINT64_C(1) << shift;
        char bound[32] = "+Inf";
        for (; bucket && strtoull(json_object_iter_key(bucket), NULL, 10) <= bound_ns;
             bucket = json_object_iter_next(histogram, bucket))
            count += json_integer_value(json_object_iter_value(bucket));
        if (bound_ns != UINT64_MAX)
            (void)snprintf(bound, sizeof bound, "%.9f", (double)bound_ns / SECOND_NS);
        start_sample(out, metric, entry, "_bucket", "le", bound);
        (void)fprintf(out, "%lld\n", count);
    }
    start_sample(out, metric, entry, "_sum", NULL, NULL);
    (void)fprintf(out, "%.9f\n", (double)json_integer_at(entry, metric->field) / SECOND_NS);
    start_sample(out, metric, entry, "_count", NULL, NULL);
    (void)fprintf(out, "%lld\n", count);
}

static void write_latency(FILE *out, const struct metric *metric, const json_t *entry) {
    write_histogram(out, metric, entry, json_object_get(entry, "histogram"), &fine_form);
}

static void write_read_latency(FILE *out, const struct metric *metric, const json_t *entry) {
    write_histogram(out, metric, entry, json_object_get(entry, "read_histogram"), &coarse_form);
}

static void write_write_latency(FILE *out, const struct metric *metric, const json_t *entry) {
    write_histogram(out, metric, entry, json_object_get(entry, "write_histogram"), &coarse_form);
}

/* One sample for each member of `counts`, whose key becomes the value of `label`. */
static void write_each(FILE *out, const struct metric *metric, const json_t *entry,
                       const char *label, json_t *counts) {
    const char *key;
    json_t *count;
    json_object_foreach(counts, key, count) {
        start_sample(out, metric, entry, "", label, key);
        (void)fprintf(out, "%lld\n", json_integer_value(count));
    }
}

static void write_waiting(FILE *out, const struct metric *metric, const json_t *connection) {
    const json_t *owner = metric->field ? json_object_get(connection, metric->field) : connection;
    write_each(out, metric, connection, "for", json_object_get(owner, "waiting"));
}

static void write_causes(FILE *out, const struct metric *metric, const json_t *entry) {
    write_each(out, metric, entry, "cause", json_object_get(entry, metric->field));
}

static void write_protocols(FILE *out, const struct metric *metric, const json_t *status) {
    write_each(out, metric, status, "protocol", json_object_get(status, metric->field));
}

static void write_ledger(FILE *out, const struct metric *metric, const json_t *connection) {
    const char *resource;
    json_t *gauge;
    json_object_foreach(json_object_get(connection, "ledger"), resource, gauge) {
        if (!json_object_get(gauge, "limit"))
            continue;
        start_sample(out, metric, connection, "", "resource", resource);
        (void)fprintf(out, "%lld\n", json_integer_at(gauge, metric->field));
    }
}

static const struct metric metrics[] = {
    {"build_info", "gauge", "Always 1, with the server's version.", &whole, write_version, NULL},
    {"uptime_seconds", "gauge", "The time since the server started.", &whole, write_uptime, NULL},
    {"configuration_fallback", "gauge",
     "1 if the last good configuration runs in place of the file.", &configuration, write_is_set,
     "fallback_reason"},
    {"configuration_unsaved", "gauge", "1 if the last good configuration could not be saved.",
     &configuration, write_is_set, "last_good_problem"},
    {"configuration_record_problems", "gauge", "Provisioned records that are not served.",
     &configuration, write_length, "record_problems"},
    {"connections", "gauge", "Connections that have logged in.", &whole, write_length,
     "connections"},
    {"login_failures_total", "counter", "Logins and NFS calls that were refused.", &whole,
     write_protocols, "login_failures"},
    {"memory_limit_bytes", "gauge", "The most that connections may use.", &memory, write_number,
     "limit_bytes"},
    {"memory_used_bytes", "gauge", "Memory counted against connections.", &memory, write_number,
     "used_bytes"},
    {"memory_reserved_bytes", "gauge", "The part that they keep until they end.", &memory,
     write_number, "reserved_bytes"},
    {"memory_high_water_bytes", "gauge", "The most that was counted at once.", &memory,
     write_number, "high_water_bytes"},
    {"memory_waiting", "gauge", "Pools that wait to grow.", &memory, write_number, "waiting"},
    {"logins_in_progress", "gauge", "Connections that have not logged in.", &memory, write_number,
     "logins_in_progress"},
    {"logins_refused_total", "counter", "Logins refused for lack of memory or descriptors.",
     &memory, write_number, "refused_logins"},
    {"logins_dropped_total", "counter", "Unfinished logins that made way for newer ones.", &memory,
     write_number, "dropped_logins"},
    {"disk_online", "gauge", "1 if the disk is served.", &disks, write_state, "online"},
    {"disk_size_bytes", "gauge", "The disk's size.", &disks, write_number, "size_bytes"},
    {"disk_commands_total", "counter", "Commands of every kind.", &disks, write_number, "commands"},
    {"disk_reads_total", "counter", "Read commands.", &disks, write_number, "reads"},
    {"disk_writes_total", "counter", "Write commands.", &disks, write_number, "writes"},
    {"disk_read_bytes_total", "counter", "Bytes read.", &disks, write_number, "read_bytes"},
    {"disk_written_bytes_total", "counter", "Bytes written.", &disks, write_number,
     "written_bytes"},
    {"disk_errors_total", "counter", "Commands that failed.", &disks, write_number, "errors"},
    {"disk_latency_seconds", "histogram", "From a command's arrival to its end.", &disks,
     write_latency, "latency_sum_ns"},
    {"disk_read_latency_seconds", "histogram", "From a read's arrival to its end.", &disks,
     write_read_latency, "read_latency_sum_ns"},
    {"disk_write_latency_seconds", "histogram", "From a write's arrival to its end.", &disks,
     write_write_latency, "write_latency_sum_ns"},
    {"disk_store_failures_total", "counter", "Requests that the disk's store failed.", &disks,
     write_causes, "store_failures"},
    {"disk_stalled", "gauge", "1 if the store has not answered for 5 s.", &disks, write_state,
     "stalled"},
    {"disk_stalls_total", "counter", "Times that the store gave no answer for 5 s.", &disks,
     write_number, "stalls"},
    {"disk_limited_seconds_total", "counter",
     "The sum of the commands' waits for the disk's limits.", &disks, write_seconds, "limited_ns"},
    {"disk_allocated_bytes", "gauge", "The space that the disk's file takes.", &disks, write_number,
     "allocated_bytes"},
    {"export_online", "gauge", "1 if the export is served.", &exports, write_state, "online"},
    {"export_in_flight", "gauge", "Calls in progress.", &exports, write_number, "in_flight"},
    {"export_commands_total", "counter", "Calls of every kind.", &exports, write_number,
     "commands"},
    {"export_reads_total", "counter", "READ operations.", &exports, write_number, "reads"},
    {"export_writes_total", "counter", "WRITE operations.", &exports, write_number, "writes"},
    {"export_read_bytes_total", "counter", "Bytes read.", &exports, write_number, "read_bytes"},
    {"export_written_bytes_total", "counter", "Bytes written.", &exports, write_number,
     "written_bytes"},
    {"export_errors_total", "counter", "Calls that failed through a fault or a lack of space.",
     &exports, write_number, "errors"},
    {"export_delays_total", "counter", "Calls that were told to try again later.", &exports,
     write_number, "delays"},
    {"export_latency_seconds", "histogram", "From a call's arrival to its reply.", &exports,
     write_latency, "latency_sum_ns"},
    {"export_read_latency_seconds", "histogram", "From a READ's arrival to its reply.", &exports,
     write_read_latency, "read_latency_sum_ns"},
    {"export_write_latency_seconds", "histogram", "From a WRITE's arrival to its reply.", &exports,
     write_write_latency, "write_latency_sum_ns"},
    {"export_store_failures_total", "counter", "Calls that the export's file system failed.",
     &exports, write_causes, "store_failures"},
    {"export_stalled", "gauge", "1 if the file system has stopped answering.", &exports,
     write_state, "stalled"},
    {"export_stalls_total", "counter", "Times that the file system kept a call for 5 s.", &exports,
     write_number, "stalls"},
    {"nfs_client_connections", "gauge", "The client's connections.", &nfs_clients, write_number,
     "connections"},
    {"nfs_client_commands_total", "counter", "Calls of every kind.", &nfs_clients, write_number,
     "commands"},
    {"nfs_client_reads_total", "counter", "READ operations.", &nfs_clients, write_number, "reads"},
    {"nfs_client_writes_total", "counter", "WRITE operations.", &nfs_clients, write_number,
     "writes"},
    {"nfs_client_read_bytes_total", "counter", "Bytes read.", &nfs_clients, write_number,
     "read_bytes"},
    {"nfs_client_written_bytes_total", "counter", "Bytes written.", &nfs_clients, write_number,
     "written_bytes"},
    {"nfs_client_errors_total", "counter", "Calls that failed through a fault or a lack of space.",
     &nfs_clients, write_number, "errors"},
    {"nfs_client_delays_total", "counter", "Calls that were told to try again later.", &nfs_clients,
     write_number, "delays"},
    {"nfs_client_latency_seconds", "histogram", "From a call's arrival to its reply.", &nfs_clients,
     write_latency, "latency_sum_ns"},
    {"listener_open", "gauge", "1 if the address is served.", &listeners, write_state, "open"},
    {"connection_commands_total", "counter", "Commands or calls.", &connections, write_number,
     "commands"},
    {"connection_in_flight", "gauge", "Commands or calls in progress.", &connections, write_number,
     "in_flight"},
    {"connection_memory_bytes", "gauge", "Memory counted against the connection.", &connections,
     write_number, "memory_bytes"},
    {"connection_waiting", "gauge", "Commands, by what they wait for.", &connections, write_waiting,
     NULL},
    {"ledger_used", "gauge", "An RDMA resource in use.", &connections, write_ledger, "used"},
    {"ledger_high_water", "gauge", "The most that was in use at once.", &connections, write_ledger,
     "high_water"},
    {"ledger_limit", "gauge", "How much the connection has.", &connections, write_ledger, "limit"},
    {"ledger_waiting", "gauge", "RDMA work, by what it waits for.", &connections, write_waiting,
     "ledger"},
};

void metrics_write(FILE *out, const json_t *status) {
    for (const struct metric *metric = metrics; metric < metrics + array_length(metrics);
         metric++) {
        const json_t *source =
            metric->source->list ? json_object_get(status, metric->source->list) : status;
        (void)fprintf(out, "# HELP penstock_%s %s\n# TYPE penstock_%s %s\n", metric->name,
                      metric->help, metric->name, metric->type);
        if (json_is_object(source))
            metric->write(out, metric, source);
        for (size_t index = 0; index < json_array_size(source); index++)
            metric->write(out, metric, json_array_get(source, index));
    }
}
