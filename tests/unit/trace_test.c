/* A trace's limits, with stand-ins for its one shard and its client. Time is simulated. */
#include "block/observe.h"
#include "server/admin/trace.h"
#include "support/test.h"

static struct server server;
static struct control_request request;
static struct shard shard;
static block_tracer *tracer;
static void *tracer_context;
static size_t backlog_bytes, sent_count, dropped_count;

unsigned __wrap_reactors_count(const struct reactors *reactors) {
    return 1;
}

void __wrap_reactors_for_each(struct reactors *reactors, struct shard_iteration *iteration) {
    iteration->run(iteration, &shard);
    iteration->done(iteration);
}

void __wrap_block_trace(struct block_server *block, const struct shard *own, block_tracer *function,
                        void *context) {
    tracer = function;
    tracer_context = context;
}

void __wrap_block_list_commands(struct block_server *block, const struct shard *own,
                                block_tracer *function, void *context) {
}

size_t __wrap_control_request_backlog_bytes(const struct control_request *own) {
    return backlog_bytes;
}

void __wrap_control_request_send(struct control_request *own, json_t *line) {
    sent_count += json_array_size(json_object_get(line, "records"));
    dropped_count += json_integer_value(json_object_get(line, "dropped"));
    json_decref(line);
}

void __wrap_control_request_finish(struct control_request *own, json_t *last_line) {
    json_decref(last_line);
}

static int set_up(void **state) {
    backlog_bytes = sent_count = dropped_count = 0;
    server.runtime.control = loop_create_simulated();
    request.body = json_object();
    trace_start(&server, &request);
    return 0;
}

static int tear_down(void **state) {
    trace_stop(server.trace);
    json_decref(request.body);
    loop_destroy(server.runtime.control);
    return 0;
}

/* Returns once the client has been sent them all. */
static void end_commands(size_t count) {
    static const struct block_trace_record record = {
        .host = "host", .disk = "disk", .operation = "READ_10", .is_finished = true};
    size_t expected_count = sent_count + dropped_count + count;
    while (count--)
        tracer(tracer_context, &record);
    for (int turn = 0; turn < 10 && sent_count + dropped_count < expected_count; turn++)
        loop_turn(server.runtime.control, SECOND_NS);
    assert_int_equal(sent_count + dropped_count, expected_count);
}

static void commands_beyond_10000_a_second_are_counted(void **state) {
    uint64_t start_ns = loop_now_ns(server.runtime.control);
    while (loop_now_ns(server.runtime.control) - start_ns < SECOND_NS)
        end_commands(1000 + 1);
    assert_int_equal(sent_count, 10000);
    assert_int_equal(dropped_count, 10);
}

static void commands_beyond_4_mib_unread_are_counted(void **state) {
    backlog_bytes = 4 * MIB;
    end_commands(1);
    backlog_bytes++;
    end_commands(2);
    backlog_bytes = 0;
    end_commands(4);
    assert_int_equal(sent_count, 1 + 4);
    assert_int_equal(dropped_count, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(commands_beyond_10000_a_second_are_counted, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(commands_beyond_4_mib_unread_are_counted, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
