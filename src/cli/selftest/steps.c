#include "cli/selftest/steps.h"

#include "base/clock.h"
#include "cli/bench_load.h"
#include "cli/selftest/workload.h"

#include <unistd.h>

#define STEP_NS_MIN (10 * MILLISECOND_NS)
#define CLOSING_NS (5 * SECOND_NS)

static const struct speed_test {
    const char *description;
    size_t request_bytes;
    uint32_t depth;
    unsigned read_percent;
} speed_tests[] = {
    {"4 KiB reads, one at a time", 4 * KIB, 1, 100}, {"4 KiB reads, 32 at once", 4 * KIB, 32, 100},
    {"4 KiB writes, 32 at once", 4 * KIB, 32, 0},    {"1 MiB reads, 8 at once", MIB, 8, 100},
    {"1 MiB writes, 8 at once", MIB, 8, 0},
};

enum { STEP_COUNT = WORKLOAD_COUNT + array_length(speed_tests) };

struct protocol_test {
    const struct ram_server *server;
    struct test_client client;
    uint64_t deadline_ns;
    unsigned steps_left;
    json_t *entry;
    void (*step_done)(const json_t *step);
};

/* A step that overran, as on a slow machine, leaves less time for the others. */
static uint64_t take_time_share(struct protocol_test *test) {
    uint64_t left_ns = test->deadline_ns - min64(monotonic_ns(), test->deadline_ns);
    return max64(left_ns / test->steps_left--, STEP_NS_MIN);
}

static json_t *new_step(const char *name, const char *description) {
    return json_pack("{ssss}", "name", name, "description", description);
}

static void finish_step(struct protocol_test *test, json_t *step) {
    const struct test_client *client = &test->client;
    json_set_text(step, "error", client->has_failed ? client->error.message : NULL);
    test->step_done(step);
    json_array_append_new(json_object_get(test->entry, "steps"), step);
}

/* After each step, so that a failure leaves the last figures from before it. */
static void note_ledgers(struct protocol_test *test) {
    if (test->client.has_failed)
        return;
    json_t *connections = ram_server_connections(test->server), *connection;
    json_t *ledgers = json_object_get(test->entry, "ledgers");
    size_t index;
    if (!connections)
        test_client_fail(&test->client, "the server does not answer a request for its status");
    json_array_clear(ledgers);
    json_array_foreach(connections, index, connection) {
        if (json_is_object(json_object_get(connection, "ledger")))
            json_array_append(ledgers, json_object_get(connection, "ledger"));
    }
    json_decref(connections);
}

static void connect_to_luns(struct protocol_test *test, const struct tested_protocol *protocol) {
    json_t *step = new_step("connect", "a connection to each of two LUNs");
    test_client_open(&test->client, protocol, test->server);
    if (!test->client.has_failed)
        json_set_text(step, "transport", penstock_property(test->client.disks[0], "transport"));
    note_ledgers(test);
    finish_step(test, step);
}

static void run_workload(struct protocol_test *test, const struct workload *workload) {
    json_t *step = new_step(workload->name, workload->description);
    json_set_count(step, "verified_bytes",
                   workload_run(workload, &test->client, take_time_share(test)));
    note_ledgers(test);
    finish_step(test, step);
}

static void measure_speed(struct protocol_test *test, const struct speed_test *speed) {
    struct penstock *disk = test->client.disks[0];
    struct load_plan plan = {.is_random = true,
                             .read_percent = speed->read_percent,
                             .range_bytes = FIRST_LUN_BYTES,
                             .request_bytes = speed->request_bytes,
                             .depth = speed->depth,
                             .duration_ns = take_time_share(test)};
    struct load_result result;
    json_t *step = new_step("speed", speed->description);
    if (!load_run(disk, &plan, &result)) {
        test_client_fail(&test->client, "there is not enough memory for the load's buffers");
    } else if (result.errors) {
        test_client_fail(&test->client, "%s", penstock_error(disk));
    } else {
        double iops = (double)result.requests * SECOND_NS / (double)result.elapsed_ns;
        json_object_set_new(step, "iops", json_real(iops));
        json_object_set_new(step, "mib_per_s", json_real(iops * (double)plan.request_bytes / MIB));
        json_object_set_new(step, "p50_us", json_real((double)result.p50_ns / MICROSECOND_NS));
        json_object_set_new(step, "p99_us", json_real((double)result.p99_ns / MICROSECOND_NS));
    }
    finish_step(test, step);
}

/* The next load needs the locked memory of those that have closed, and the report their last lines
 * in the log. */
static void await_connection_count(const struct ram_server *server, size_t most) {
    for (uint64_t until_ns = monotonic_ns() + CLOSING_NS; monotonic_ns() < until_ns;) {
        json_t *connections = ram_server_connections(server);
        size_t count = json_array_size(connections);
        json_decref(connections);
        if (count <= most)
            return;
        usleep(10 * MILLISECOND_NS / MICROSECOND_NS);
    }
}

json_t *steps_run(const struct tested_protocol *protocol, const struct ram_server *server,
                  uint64_t duration_ns, void (*step_done)(const json_t *step)) {
    struct protocol_test test = {
        .server = server,
        .deadline_ns = monotonic_ns() + duration_ns,
        .steps_left = STEP_COUNT,
        .entry = json_pack("{sss[]s[]}", "name", protocol->name, "steps", "ledgers"),
        .step_done = step_done,
    };
    struct test_client *client = &test.client;
    connect_to_luns(&test, protocol);
    for (size_t index = 0; index < WORKLOAD_COUNT && !client->has_failed; index++)
        run_workload(&test, &workloads[index]);
    test_client_close(client, 1);
    await_connection_count(server,
                           protocol->service == SERVICE_NVME ? 2 : 1); /* it has two queues */
    for (size_t index = 0; index < array_length(speed_tests) && !client->has_failed; index++)
        measure_speed(&test, &speed_tests[index]);
    test_client_close(client, 0);
    await_connection_count(server, 0);
    json_object_set_new(test.entry, "passed", json_boolean(!client->has_failed));
    json_object_set_new(test.entry, "server_log", ram_server_take_log(client->has_failed));
    return test.entry;
}
