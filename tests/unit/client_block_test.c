/* The client's block engine over a small protocol that is not SCSI. The driver below is all of that
 * protocol: a disk in memory with two paths, which answers each command after a millisecond. */
#include "base/text.h"
#include "client/block/remote_disk.h"
#include "support/test.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK = 4096, DISK_BYTES = 64 * BLOCK, DEPTH = 4, PATHS = 2 };
#define TIMEOUT_NS (8 * SECOND_NS)

/* ---- The protocol ---- */

enum toy_event { EVENT_NONE, EVENT_LOGIN, EVENT_IDENTIFY, EVENT_FENCE, EVENT_ABORT, EVENT_END };

struct toy_path {
    bool is_dead; /* it takes commands, and nothing comes back */
    const char *identity;
    uint32_t transfer_bytes_max;
};

/* A write that a dead path has taken, and that lands when the path comes back. */
struct stranded_write {
    uint64_t offset_bytes;
    uint8_t data[BLOCK];
};

static struct toy {
    struct driver driver;
    struct loop *loop;
    struct timer timer;
    struct toy_path paths[PATHS], *path;
    enum toy_event event;
    struct error end_reason;
    struct driver_command *in_flight[DRIVER_COMMANDS_MAX], *aborting;
    size_t in_flight_count, in_flight_peak;
    uint64_t messages;
    bool is_destroyed;

    uint8_t content[DISK_BYTES];
    struct stranded_write stranded[DEPTH];
    size_t stranded_count;

    /* What a test may change. */
    bool refuses_fence, honours_fua, stalls_a_command, next_identify_kills_path;
    uint32_t zero_blocks_max;
    struct driver_result next_result; /* for the next command, unless its error is NULL */

    char journal[1024]; /* each word ends in its path's number: "write1 login2 fence2 " */
} toy;

static void note(const char *word) {
    size_t used_bytes = strlen(toy.journal);
    (void)snprintf(toy.journal + used_bytes, sizeof toy.journal - used_bytes, "%s%d ", word,
                   (int)(toy.path - toy.paths) + 1);
}

static void schedule(enum toy_event event) {
    if (event != EVENT_NONE && toy.event != EVENT_END)
        toy.event = event;
    if (!toy.timer.running)
        timer_start(toy.loop, &toy.timer, MILLISECOND_NS);
}

static struct driver_command *take_oldest(void) {
    struct driver_command *command = toy.in_flight[0];
    memmove(toy.in_flight, toy.in_flight + 1, --toy.in_flight_count * sizeof *toy.in_flight);
    return command;
}

static void answer(struct driver_command *command) {
    struct driver_result result = toy.next_result;
    uint8_t *place = toy.content + command->offset_bytes;
    struct vector_cursor data = command->data;
    toy.next_result = (struct driver_result){0};
    if (!result.error && command->action == DRIVER_READ)
        vector_scatter(&data, place, command->length_bytes);
    else if (!result.error && command->action == DRIVER_WRITE)
        vector_gather(place, &data, command->length_bytes);
    else if (!result.error && command->action == DRIVER_ZERO)
        memset(place, 0, command->length_bytes);
    command->done(command, &result);
}

static void end_connection(void) {
    while (toy.in_flight_count) {
        struct driver_command *command = take_oldest();
        if (command->action == DRIVER_WRITE) {
            struct stranded_write *write = &toy.stranded[toy.stranded_count++];
            struct vector_cursor data = command->data;
            write->offset_bytes = command->offset_bytes;
            vector_gather(write->data, &data, BLOCK);
        }
        command->done(command, &(struct driver_result){.status = DRIVER_LOST});
    }
    toy.driver.handler->disconnected(toy.driver.owner, &toy.end_reason);
}

static void describe_disk(void) {
    struct driver_description description = {
        .facts = {.size_bytes = DISK_BYTES,
                  .block_bytes = BLOCK,
                  .transfer_bytes_max = toy.path->transfer_bytes_max},
        .honours_fua = toy.honours_fua,
        .zero_blocks_max = toy.zero_blocks_max,
    };
    text_copy(description.facts.identity, sizeof description.facts.identity, toy.path->identity);
    toy.driver.handler->identified(toy.driver.owner, &description, NULL, false);
}

static void deliver(struct timer *timer) {
    const struct driver_handler *handler = toy.driver.handler;
    enum toy_event event = toy.event;
    toy.event = EVENT_NONE;
    if (event == EVENT_END) {
        end_connection();
        return;
    }
    if (toy.path->is_dead)
        return;
    toy.messages++;
    if (event == EVENT_LOGIN) {
        toy.driver.transfer_bytes_max = toy.path->transfer_bytes_max;
        handler->logged_in(toy.driver.owner);
    } else if (event == EVENT_IDENTIFY) {
        describe_disk();
    } else if (event == EVENT_FENCE) {
        if (!toy.refuses_fence)
            toy.stranded_count = 0;
        handler->fenced(toy.driver.owner, !toy.refuses_fence);
    } else if (event == EVENT_ABORT) {
        toy.stalls_a_command = false;
        assert_ptr_equal(take_oldest(), toy.aborting);
        toy.aborting->done(toy.aborting, &(struct driver_result){.status = DRIVER_ABORTED});
        handler->aborted(toy.driver.owner, true);
    }
    while (toy.in_flight_count && !toy.stalls_a_command && toy.event != EVENT_END)
        answer(take_oldest());
}

static bool toy_connect(struct driver *driver, size_t path_index, struct error *error) {
    toy.path = &toy.paths[path_index];
    note("login");
    schedule(EVENT_LOGIN);
    return true;
}

static bool toy_release(struct driver *driver, struct error *error) {
    return false;
}

static void toy_identify(struct driver *driver) {
    assert_int_equal(toy.in_flight_count, 0);
    note("identify");
    toy.path->is_dead |= toy.next_identify_kills_path;
    toy.next_identify_kills_path = false;
    schedule(EVENT_IDENTIFY);
}

static void toy_submit(struct driver *driver, struct driver_command *command) {
    static const char *const words[] = {[DRIVER_READ] = "read",
                                        [DRIVER_WRITE] = "write",
                                        [DRIVER_FLUSH] = "flush",
                                        [DRIVER_ZERO] = "zero"};
    for (size_t i = 0; i < toy.in_flight_count; i++)
        assert_int_not_equal(toy.in_flight[i]->tag, command->tag);
    if (command->action != DRIVER_ZERO)
        assert_in_range(command->length_bytes, 0, toy.path->transfer_bytes_max);
    note(command->action == DRIVER_WRITE && command->is_fua ? "fua" : words[command->action]);
    toy.in_flight[toy.in_flight_count++] = command;
    toy.in_flight_peak = max_size(toy.in_flight_peak, toy.in_flight_count);
    schedule(EVENT_NONE);
}

static void toy_abort(struct driver *driver, struct driver_command *command) {
    note("abort");
    toy.aborting = command;
    schedule(EVENT_ABORT);
}

static void toy_fence(struct driver *driver) {
    note("fence");
    schedule(EVENT_FENCE);
}

static void toy_ping(struct driver *driver) {
    schedule(EVENT_NONE);
}

static void toy_disconnect(struct driver *driver, const struct error *why) {
    if (toy.event != EVENT_END)
        toy.end_reason = *why;
    schedule(EVENT_END);
}

static void toy_logout(struct driver *driver) {
    toy_disconnect(driver, &(struct error){0});
}

static uint64_t toy_messages_received(const struct driver *driver) {
    return toy.messages;
}

static void toy_destroy(struct driver *driver) {
    toy.is_destroyed = true;
}

static const struct driver_operations toy_operations = {
    .connect = toy_connect,
    .release = toy_release,
    .identify = toy_identify,
    .submit = toy_submit,
    .abort = toy_abort,
    .fence = toy_fence,
    .fence_refusal = "the toy would not revoke it",
    .ping = toy_ping,
    .logout = toy_logout,
    .disconnect = toy_disconnect,
    .messages_received = toy_messages_received,
    .destroy = toy_destroy,
};

static void land_stranded_writes(void) {
    for (size_t i = 0; i < toy.stranded_count; i++)
        memcpy(toy.content + toy.stranded[i].offset_bytes, toy.stranded[i].data, BLOCK);
    toy.stranded_count = 0;
}

/* ---- The engine's owner ---- */

static struct owner {
    struct backend *backend;
    struct backend_path paths[PATHS];
    bool has_ended;
    struct error error;
} owner;

static void opened(void *context, const struct error *error) {
    owner.error = error ? *error : (struct error){0};
    owner.has_ended = true;
}

static void notice(void *context, const char *text) {
}

static void closed(void *context) {
    owner.has_ended = true;
}

static void request_ended(struct client_request *request) {
    fail(&owner.error, request->failure_code, "%s",
         request->failure_text ? request->failure_text : "");
    owner.error.code = request->failure_code;
    free(request->failure_text);
    owner.has_ended = true;
}

static int await_end(void) {
    uint64_t deadline_ns = loop_now_ns(toy.loop) + TIMEOUT_NS;
    for (owner.has_ended = false; !owner.has_ended;) {
        loop_turn(toy.loop, SECOND_NS);
        assert_true(loop_now_ns(toy.loop) <= deadline_ns);
    }
    return owner.error.code;
}

static int open_paths(size_t path_count) {
    static const struct backend_handler handler = {
        .opened = opened, .notice = notice, .closed = closed};
    struct backend_setup setup = {toy.loop, owner.paths, path_count, &handler};
    owner.backend = remote_disk_open(&setup, &toy.driver, &owner.error);
    int code = await_end();
    toy.journal[0] = '\0';
    return code;
}

static int perform(struct client_request request) {
    request.end = request_ended;
    owner.backend->operations->submit(owner.backend, &request);
    return await_end();
}

static int write_block(uint8_t fill, uint64_t block_number, unsigned flags) {
    uint8_t block[BLOCK];
    struct iovec vector = {memset(block, fill, sizeof block), sizeof block};
    return perform(
        (struct client_request){OPERATION_WRITE, flags, block_number * BLOCK, BLOCK, &vector});
}

static int zero_blocks(uint64_t block_count) {
    memset(toy.content, 1, sizeof toy.content);
    int code = perform(
        (struct client_request){OPERATION_ZERO, 0, BLOCK, block_count * BLOCK, &(struct iovec){0}});
    for (size_t i = 0; i < DISK_BYTES; i++)
        assert_int_equal(toy.content[i], i < BLOCK || i >= (block_count + 1) * BLOCK);
    return code;
}

static int set_up(void **state) {
    toy = (struct toy){
        .driver = {.operations = &toy_operations, .commands_max = DEPTH, .transport = "toy"},
        .loop = loop_create_simulated(),
        .timer.expired = deliver,
        .paths = {{false, "one", 4 * BLOCK}, {false, "one", 2 * BLOCK}},
    };
    owner = (struct owner){0};
    owner.paths[0].url.options.timeout_ns = TIMEOUT_NS;
    return 0;
}

static int tear_down(void **state) {
    owner.backend->operations->close(owner.backend);
    await_end();
    assert_true(toy.is_destroyed);
    timer_cancel(toy.loop, &toy.timer);
    loop_destroy(toy.loop);
    return 0;
}

/* ---- Splitting ---- */

static void a_request_is_split_to_the_limits_of_the_protocol(void **state) {
    static uint8_t written[DISK_BYTES], read[DISK_BYTES];
    for (size_t i = 0; i < DISK_BYTES; i++)
        written[i] = (uint8_t)(i % 251);
    struct iovec scattered[] = {{written, 5}, {written + 5, 0}, {written + 5, DISK_BYTES - 5}};
    assert_int_equal(open_paths(1), 0);
    assert_int_equal(perform((struct client_request){OPERATION_WRITE, 0, 0, DISK_BYTES, scattered}),
                     0);
    assert_memory_equal(toy.content, written, DISK_BYTES);
    assert_int_equal(strlen(toy.journal), 16 * strlen("write1 "));
    assert_int_equal(toy.in_flight_peak, DEPTH);
    assert_int_equal(perform((struct client_request){OPERATION_READ, 0, 0, DISK_BYTES,
                                                     &(struct iovec){read, sizeof read}}),
                     0);
    assert_memory_equal(read, written, DISK_BYTES);
}

static void a_child_is_split_again_for_a_path_with_a_lower_limit(void **state) {
    static uint8_t read[4 * BLOCK];
    assert_int_equal(open_paths(2), 0);
    for (size_t i = 0; i < sizeof read; i++)
        toy.content[i] = (uint8_t)(i % 251);
    toy.paths[0].is_dead = true;
    assert_int_equal(perform((struct client_request){OPERATION_READ, 0, 0, sizeof read,
                                                     &(struct iovec){read, sizeof read}}),
                     0);
    assert_string_equal(toy.journal, "read1 login2 identify2 read2 read2 ");
    assert_memory_equal(read, toy.content, sizeof read);
}

static void zeros_are_written_where_the_protocol_has_no_command_for_them(void **state) {
    assert_int_equal(open_paths(1), 0);
    assert_int_equal(zero_blocks(5), 0);
    assert_string_equal(toy.journal, "write1 write1 ");
}

static void zeros_are_written_once_the_command_for_them_is_refused(void **state) {
    toy.zero_blocks_max = 8;
    assert_int_equal(open_paths(1), 0);
    assert_int_equal(zero_blocks(9), 0);
    assert_string_equal(toy.journal, "zero1 zero1 ");
    toy.next_result = (struct driver_result){DRIVER_UNSUPPORTED,
                                             .error = &(struct error){EOPNOTSUPP, "no such thing"}};
    assert_int_equal(zero_blocks(8), 0);
    assert_string_equal(toy.journal, "zero1 zero1 zero1 write1 write1 ");
}

static void a_durable_write_uses_fua_or_else_a_flush(void **state) {
    toy.honours_fua = true;
    assert_int_equal(open_paths(2), 0);
    assert_int_equal(write_block(1, 0, PENSTOCK_DURABLE), 0);
    toy.honours_fua = false;
    toy.next_result =
        (struct driver_result){DRIVER_OTHER_PATH, .error = &(struct error){ENODEV, "not here"}};
    assert_int_equal(write_block(2, 0, PENSTOCK_DURABLE), 0);
    assert_string_equal(toy.journal, "fua1 fua1 login2 identify2 write2 flush2 ");
}

/* ---- Failover and fencing ---- */

static void paths_to_different_disks_are_refused(void **state) {
    toy.paths[1].identity = "two";
    assert_int_equal(open_paths(2), ESTALE);
}

static void a_lost_write_is_fenced_so_that_it_cannot_undo_a_later_one(void **state) {
    assert_int_equal(open_paths(2), 0);
    toy.paths[0].is_dead = true;
    assert_int_equal(write_block(1, 3, 0), 0);
    assert_int_equal(write_block(2, 3, 0), 0);
    land_stranded_writes();
    assert_int_equal(toy.content[3 * BLOCK], 2);
    assert_string_equal(toy.journal, "write1 login2 identify2 fence2 write2 write2 ");
}

static void an_unfenced_range_takes_no_write_but_its_neighbours_do(void **state) {
    assert_int_equal(open_paths(2), 0);
    toy.paths[0].is_dead = toy.refuses_fence = true;
    assert_int_equal(write_block(1, 3, 0), EIO);
    assert_int_equal(write_block(2, 3, 0), EIO);
    assert_non_null(
        strstr(owner.error.message, "still land here, and the toy would not revoke it"));
    assert_int_equal(write_block(3, 2, 0), 0);
    assert_int_equal(write_block(4, 4, 0), 0);
    assert_string_equal(toy.journal, "write1 login2 identify2 fence2 write2 write2 ");
}

static void a_stalled_command_is_aborted_and_sent_again(void **state) {
    assert_int_equal(open_paths(2), 0);
    toy.stalls_a_command = true;
    assert_int_equal(write_block(1, 0, 0), 0);
    assert_string_equal(toy.journal, "write1 abort1 write1 ");
}

static void a_disk_that_may_differ_is_identified_before_the_next_write(void **state) {
    assert_int_equal(open_paths(1), 0);
    toy.paths[0].identity = "two";
    toy.next_result = (struct driver_result){DRIVER_RETRY, .disk_may_differ = true,
                                             .error = &(struct error){EIO, "something changed"}};
    assert_int_equal(write_block(1, 0, 0), ESTALE);
    assert_string_equal(toy.journal, "write1 identify1 ");
    assert_int_equal(toy.content[0], 0);
}

static void a_request_times_out_when_every_path_is_dead(void **state) {
    assert_int_equal(open_paths(2), 0);
    toy.paths[0].is_dead = toy.paths[1].is_dead = true;
    assert_int_equal(write_block(1, 0, 0), ETIMEDOUT);
    assert_non_null(strstr(toy.journal, "write1 login2 login1 "));
}

static void a_write_whose_leading_flush_has_ended_may_wait_for_a_path(void **state) {
    uint8_t block[BLOCK];
    struct iovec vector = {block, sizeof block};
    assert_int_equal(open_paths(2), 0);
    assert_int_equal(perform((struct client_request){.operation = OPERATION_FLUSH}), 0);
    toy.next_result = (struct driver_result){DRIVER_RETRY, .error = &(struct error){EIO, "reset"}};
    assert_int_equal(perform((struct client_request){OPERATION_READ, 0, 0, BLOCK, &vector}), 0);
    toy.next_result = (struct driver_result){DRIVER_GOOD, .disk_may_differ = true};
    toy.next_identify_kills_path = true;
    assert_int_equal(write_block(1, 0, 0), 0);
    assert_non_null(strstr(toy.journal, "read1 flush1 identify1 login2 "));
    assert_int_equal(toy.content[0], 1);
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_request_is_split_to_the_limits_of_the_protocol),
        TEST(a_child_is_split_again_for_a_path_with_a_lower_limit),
        TEST(zeros_are_written_where_the_protocol_has_no_command_for_them),
        TEST(zeros_are_written_once_the_command_for_them_is_refused),
        TEST(a_durable_write_uses_fua_or_else_a_flush),
        TEST(paths_to_different_disks_are_refused),
        TEST(a_lost_write_is_fenced_so_that_it_cannot_undo_a_later_one),
        TEST(an_unfenced_range_takes_no_write_but_its_neighbours_do),
        TEST(a_stalled_command_is_aborted_and_sent_again),
        TEST(a_disk_that_may_differ_is_identified_before_the_next_write),
        TEST(a_request_times_out_when_every_path_is_dead),
        TEST(a_write_whose_leading_flush_has_ended_may_wait_for_a_path),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
