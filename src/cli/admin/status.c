/* `penstock status`: prints a running server's report, as text or JSON. */
#include "base/text.h"
#include "cli/admin/control.h"
#include "cli/admin/status_check.h"
#include "cli/admin/status_file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { OPTION_JSON = OPTION_FIRST_CONTROL, OPTION_CHECK };
enum { SAMPLE_US = 250000, CHECK_LIMIT_S = 10 };

static void print_problem(const json_t *entry) {
    if (*json_text_at(entry, "problem"))
        print_line("    %s", json_text_at(entry, "problem"));
}

static void print_configuration(const json_t *configuration) {
    const char *path = json_text_at(configuration, "file");
    bool differs = json_is_true(json_object_get(configuration, "differs"));
    if (*path)
        print_line("configuration: %s%s", differs ? "differs from the start-up file " : "", path);
    else
        print_line("configuration: %s the command line", differs ? "differs from" : "from");
    print_problem(configuration);
    if (json_is_true(json_object_get(configuration, "fallback")))
        print_line(
            "    FALLBACK: the server runs its last good configuration, because at its start: %s",
            json_text_at(configuration, "fallback_reason"));
    if (*json_text_at(configuration, "last_good_problem"))
        print_line("    %s", json_text_at(configuration, "last_good_problem"));
    size_t index;
    json_t *text;
    json_array_foreach(json_object_get(configuration, "record_problems"), index, text)
        print_line("    a provisioned record is not served: %s", json_string_value(text));
}

static void print_rates(const json_t *entry) {
    print_text("    %lld commands, %.0f a second", json_integer_at(entry, "commands"),
               json_number_at(entry, "iops"));
    if (json_object_get(entry, "read_bytes"))
        print_text("; read %s, %.1f MiB/s; written %s, %.1f MiB/s",
                   size_at(entry, "read_bytes").text, json_number_at(entry, "read_mib_per_s"),
                   size_at(entry, "written_bytes").text, json_number_at(entry, "write_mib_per_s"));
    putchar('\n');
}

static void print_traffic(const json_t *entry) {
    if (json_integer_at(entry, "commands") == 0)
        return;
    print_rates(entry);
    print_text("    latency p50 %s, p99 %s, p99.9 %s; %lld errors",
               duration_text(json_number_at(entry, "p50_us")).text,
               duration_text(json_number_at(entry, "p99_us")).text,
               duration_text(json_number_at(entry, "p999_us")).text,
               json_integer_at(entry, "errors"));
    if (json_integer_at(entry, "delays") > 0)
        print_text(", %lld calls told to wait", json_integer_at(entry, "delays"));
    putchar('\n');
}

static struct duration_text mean_latency(const json_t *entry, const char *sum_key,
                                         const char *count_key) {
    double count = json_number_at(entry, count_key);
    return duration_text(count > 0 ? json_number_at(entry, sum_key) / count / 1000 : 0);
}

/* Of a disk or an export. */
static void print_store(const json_t *entry) {
    struct counts_text failures = counts_text(json_object_get(entry, "store_failures"));
    if (json_integer_at(entry, "read_latency_sum_ns") ||
        json_integer_at(entry, "write_latency_sum_ns"))
        print_line("    mean latency of reads %s, of writes %s",
                   mean_latency(entry, "read_latency_sum_ns", "reads").text,
                   mean_latency(entry, "write_latency_sum_ns", "writes").text);
    if (*failures.text)
        print_line("    store failures: %s", failures.text);
    if (json_integer_at(entry, "stalls") > 0)
        print_line("    stalls: %lld", json_integer_at(entry, "stalls"));
}

static const char *cache_text(const json_t *entry) {
    const char *word = json_text_at(entry, "write_cache");
    if (strcmp(word, "after-flush") == 0)
        return "writes are durable until their session's first flush";
    return strcmp(word, "on") == 0 ? "writes are cached until a flush" : "writes are durable";
}

static void print_disk(const json_t *disk) {
    size_t index;
    json_t *group, *gateway;
    print_line("  %s: %s, %s, %s %s", json_text_at(disk, "name"), json_text_at(disk, "state"),
               size_at(disk, "size_bytes").text, json_text_at(disk, "kind"),
               json_text_at(disk, "path"));
    print_problem(disk);
    if (json_is_integer(json_object_get(disk, "allocated_bytes")))
        print_line("    %s allocated", size_at(disk, "allocated_bytes").text);
    if (*json_text_at(disk, "write_cache"))
        print_line("    write cache %s: %s", json_text_at(disk, "write_cache"), cache_text(disk));
    json_array_foreach(json_object_get(disk, "port_groups"), index, group) print_line(
        "    port group %lld: %s", json_integer_at(group, "id"), json_text_at(group, "state"));
    json_array_foreach(json_object_get(disk, "gateways"), index, gateway)
        print_line("    gateway %lld: %s, %s%s", json_integer_at(gateway, "slot"),
                   json_text_at(gateway, "name"),
                   json_is_true(json_object_get(gateway, "serving")) ? "serving" : "away",
                   json_is_true(json_object_get(gateway, "self")) ? " (this one)" : "");
    if (json_is_true(json_object_get(disk, "owner")))
        print_line("    this gateway is the owner, through which NVMe hosts use the disk");
    print_traffic(disk);
    print_store(disk);
}

static void print_target(const json_t *target) {
    size_t index;
    json_t *lun;
    print_line("  %s", json_text_at(target, "name"));
    json_array_foreach(json_object_get(target, "luns"), index, lun)
        print_line("    LUN %lld: %s", json_integer_at(lun, "lun"), json_text_at(lun, "disk"));
}

static void print_subsystem(const json_t *subsystem) {
    size_t index;
    json_t *entry;
    print_line("  %s", json_text_at(subsystem, "name"));
    json_array_foreach(json_object_get(subsystem, "namespaces"), index, entry) print_line(
        "    namespace %lld: %s", json_integer_at(entry, "nsid"), json_text_at(entry, "disk"));
}

static void print_export(const json_t *export) {
    const char *path = json_text_at(export, "path"), *name = json_text_at(export, "name");
    print_line("  %s: %s", path, json_text_at(export, "state"));
    if (*name && strcmp(name, path) != 0)
        print_line("    clients mount it as %s", name);
    print_problem(export);
    print_traffic(export);
    print_store(export);
}

static void print_nfs_client(const json_t *client) {
    json_int_t count = json_integer_at(client, "connections");
    print_line("  %s: %lld connection%s", json_text_at(client, "address"), count,
               count == 1 ? "" : "s");
    print_traffic(client);
}

static void print_listener(const json_t *listener) {
    size_t index;
    json_t *word;
    print_text("  %s:", json_text_at(listener, "address"));
    json_array_foreach(json_object_get(listener, "protocols"), index, word)
        print_text(" %s", json_string_value(word));
    json_array_foreach(json_object_get(listener, "rdma"), index, word)
        print_text(", %s", json_string_value(word));
    putchar('\n');
    print_problem(listener);
}

static void print_ledger(json_t *ledger, const json_t *queue) {
    const char *name;
    json_t *gauge;
    print_text("    ledger");
    if (queue)
        print_text(" of queue %lld", json_integer_value(queue));
    print_line(" on %s: %lld credits%s%s", json_text_at(ledger, "device"),
               json_integer_at(ledger, "credits"),
               *json_text_at(ledger, "limited_by") ? ", limited by " : "",
               json_text_at(ledger, "limited_by"));
    json_object_foreach(ledger, name, gauge) if (json_object_get(gauge, "limit")) print_line(
        "      %-10s %lld of %lld, high-water mark %lld", name, json_integer_at(gauge, "used"),
        json_integer_at(gauge, "limit"), json_integer_at(gauge, "high_water"));
    struct counts_text waiting = counts_text(json_object_get(ledger, "waiting"));
    print_line("      waiting for: %s", *waiting.text ? waiting.text : "nothing");
}

static void print_connection(const json_t *connection) {
    size_t index;
    json_t *disk;
    const char *host = json_text_at(connection, "host"),
               *target = json_text_at(connection, "target");
    struct counts_text waiting = counts_text(json_object_get(connection, "waiting"));
    print_line("  %s%s%s, %s to %s %s", host, *host ? " from " : "",
               json_text_at(connection, "address"), json_text_at(connection, "protocol"),
               json_text_at(connection, "portal"), target);
    json_int_t queue_count = json_integer_at(connection, "queues");
    if (queue_count > 0)
        print_line("    controller %lld, with %lld queue%s",
                   json_integer_at(connection, "controller"), queue_count,
                   queue_count == 1 ? "" : "s");
    print_rates(connection);
    print_line("    %lld in flight%s%s", json_integer_at(connection, "in_flight"),
               *waiting.text ? ", waiting for: " : "", waiting.text);
    json_array_foreach(json_object_get(connection, "disks"), index, disk)
        print_line("    %s: %s", json_text_at(disk, "name"), cache_text(disk));
    if (json_is_object(json_object_get(connection, "ledger")))
        print_ledger(json_object_get(connection, "ledger"), json_object_get(connection, "queue"));
}

static void print_list(const json_t *status, const char *name, void (*print)(const json_t *)) {
    json_t *list = json_object_get(status, name), *entry;
    size_t index;
    print_line("%s:%s", strcmp(name, "nfs_clients") == 0 ? "NFS clients" : name,
               json_array_size(list) ? "" : " none");
    json_array_foreach(list, index, entry) print(entry);
}

static void print_memory(const json_t *memory) {
    print_line("memory: %s of %s, with %s in transfer buffers; at most %s",
               size_at(memory, "used_bytes").text, size_at(memory, "limit_bytes").text,
               size_at(memory, "transfer_bytes").text, size_at(memory, "high_water_bytes").text);
    json_int_t waiting = json_integer_at(memory, "waiting"),
               refused = json_integer_at(memory, "refused_logins"),
               dropped = json_integer_at(memory, "dropped_logins");
    if (waiting || refused || dropped)
        print_line("  %lld pools wait to grow; %lld logins refused, %lld unfinished ones dropped",
                   waiting, refused, dropped);
}

static void print_tree(const json_t *status) {
    print_line("penstock %s, process %lld, %lld threads, up %lld s",
               json_text_at(status, "version"), json_integer_at(status, "pid"),
               json_integer_at(status, "threads"), json_integer_at(status, "uptime_ms") / 1000);
    print_configuration(json_object_get(status, "configuration"));
    if (json_object_get(status, "memory"))
        print_memory(json_object_get(status, "memory"));
    struct counts_text refused = counts_text(json_object_get(status, "login_failures"));
    if (*refused.text)
        print_line("refused logins: %s", refused.text);
    const json_t *metrics = json_object_get(status, "metrics");
    if (json_is_object(metrics))
        print_line("metrics: %s", json_text_at(metrics, "address"));
    print_problem(metrics);
    print_list(status, "disks", print_disk);
    print_list(status, "targets", print_target);
    if (json_array_size(json_object_get(status, "subsystems")) > 0)
        print_list(status, "subsystems", print_subsystem);
    print_list(status, "exports", print_export);
    if (json_array_size(json_object_get(status, "nfs_clients")) > 0)
        print_list(status, "nfs_clients", print_nfs_client);
    print_list(status, "listeners", print_listener);
    print_list(status, "connections", print_connection);
}

static json_t *ask(bool is_check, struct error *error) {
    json_t *request = json_pack("{sssb}", "command", "status", "digest", true);
    json_t *status = control_call_within(request, is_check ? CHECK_LIMIT_S : 0, error);
    if (!status || json_object_get(status, "disks"))
        return status;
    fail(error, EIO, "%s", json_text_at(status, "error"));
    json_decref(status);
    return NULL;
}

/* Rates need two reports. So does a check, because it is the first that makes an idle server look
 * at its disks' files and its exports' directories. */
static json_t *get_status(bool is_check, struct error *error) {
    json_t *earlier = ask(is_check, error);
    if (!earlier)
        return NULL;
    bool asks_again = is_check || json_array_size(json_object_get(earlier, "connections")) > 0;
    if (asks_again)
        usleep(SAMPLE_US);
    json_t *status = asks_again ? ask(is_check, error) : json_incref(earlier);
    if (status) {
        status_add_figures(status, earlier, false);
        status_drop_histograms(status);
        status_compare_with_file(json_object_get(status, "configuration"));
    }
    json_decref(earlier);
    return status;
}

static void print_json(const json_t *status) {
    json_dumpf(status, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12));
    putchar('\n');
}

static void print_verdict(const json_t *status) {
    const json_t *problems = json_object_get(status, "problems"), *problem;
    size_t index;
    json_array_foreach(problems, index, problem) print_line("%s", json_text_at(problem, "message"));
    if (json_array_size(problems) > 0)
        return;
    bool differs =
        json_is_true(json_object_get(json_object_get(status, "configuration"), "differs"));
    print_line("ok: everything is being served%s",
               differs ? ", though a restart would change the configuration" : "");
}

static int check(bool as_json) {
    struct error error;
    json_t *status = get_status(true, &error);
    json_t *problems = status ? status_problems(status) : status_problems_without_server(&error);
    bool is_healthy = problems && json_array_size(problems) == 0;
    if (!status)
        status = json_object();
    json_object_set_new(status, "problems", problems);
    if (as_json)
        print_json(status);
    else
        print_verdict(status);
    json_decref(status);
    return is_healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int show(bool as_json) {
    struct error error;
    json_t *status = get_status(false, &error);
    if (!status)
        return report_failure(EXIT_FAILURE, "%s", error.message);
    if (as_json) {
        print_json(status);
    } else {
        status_join_queues(status);
        print_tree(status);
    }
    json_decref(status);
    return EXIT_SUCCESS;
}

static int run(int argc, char **argv) {
    static const struct option options[] = {{"json", no_argument, NULL, OPTION_JSON},
                                            {"check", no_argument, NULL, OPTION_CHECK},
                                            STATE_OPTION,
                                            LAST_OPTIONS};
    bool as_json = false, is_check = false;
    for (int option;
         (option = next_control_option(&status_command, argc, argv, options)) != OPTION_END;) {
        as_json |= option == OPTION_JSON;
        is_check |= option == OPTION_CHECK;
    }
    control_operand(&status_command, argc, argv, NULL);
    return is_check ? check(as_json) : show(as_json);
}

const struct command status_command = {
    .name = "status",
    .summary = "show a running server's disks, exports and connections",
    .help =
        "Usage: penstock status [--check] [--json] [--state DIR]\n"
        "Shows disks, exports, NFS clients and connections, with their rates and latency, each\n"
        "RDMA connection's ledger, and whether the running configuration differs from the\n"
        "start-up file.\n\n"
        "  --check                    print only what is wrong, and exit 1 if anything that is\n"
        "                             configured is not being served, the start-up file is\n"
        "                             invalid, or no server answers within 10 s\n"
        "  --json                     print JSON\n" STATE_OPTION_HELP,
    .run = run,
};
