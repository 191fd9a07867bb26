/* A host with two controllers gives one up, unknown to the server, and at once resends its writes
 * through the other. */
#include "base/random.h"
#include "block/task/session_state.h"
#include "nvme/target/queue.h"
#include "support/nvme_host.h"

#define STORE (&nvme_rig->stores[0])

enum { OLD = 1, NEW = 2 };

static uint8_t old_data[RAW_BLOCK_BYTES] = {OLD}, new_data[RAW_BLOCK_BYTES] = {NEW};
static struct raw_queue *first, *first_admin, *second;

static void connect_first(void) {
    first = raw_host(NULL, &first_admin);
}

static void connect_second(void) {
    second = raw_host(RAW(.portal = 1, .shard = 1), NULL);
}

static struct raw_command *post_write(struct raw_queue *queue, uint64_t lba, uint8_t *data) {
    return raw_post(raw_io(queue, NVME_WRITE, 1, lba, data, RAW_BLOCK_BYTES));
}

/* The store keeps this one request, and serves those that follow. */
static void post_stuck(struct raw_command *command) {
    STORE->is_held = true;
    raw_post(command);
    nvme_await(STORE->held_count == 1);
    STORE->is_held = false;
}

/* Writes as the host would, for as long as the server answers, and then frees the first copy. */
static void expect_newer_data_to_survive(void (*free_first_copy)(void), uint64_t patience_ns) {
    struct raw_command *resent = post_write(second, 0, old_data), *newer = NULL;
    nvme_pass(patience_ns);
    if (!raw_is_pending(resent))
        raw_is_pending(newer = post_write(second, 0, new_data));
    free_first_copy();
    nvme_pass(250 * MILLISECOND_NS);
    assert_false(raw_is_pending(resent));
    expect_success(resent->status);
    expect_success(raw_finish(newer ? newer : post_write(second, 0, new_data)));
    nvme_pass(SECOND_NS);
    assert_int_equal(STORE->bytes[0], NEW);
}

static void release_store(void) {
    watched_store_release(STORE);
}

static void a_write_in_the_store_lands_before_its_second_copy(void **state) {
    connect_first();
    connect_second();
    post_stuck(raw_io(first, NVME_WRITE, 1, 0, old_data, RAW_BLOCK_BYTES));
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

static void write_zeroes_in_the_store_lands_before_newer_data(void **state) {
    connect_first();
    connect_second();
    post_stuck(raw_io(first, NVME_WRITE_ZEROES, 1, 0, NULL, RAW_BLOCK_BYTES));
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

static void deallocation_in_the_store_lands_before_newer_data(void **state) {
    static uint8_t range[16] = {[4] = 64};
    connect_first();
    connect_second();
    post_stuck(
        raw_dword(raw_command(first, NVME_DATASET_MANAGEMENT, 1, range, sizeof range), 11, 4));
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

static void a_write_from_before_the_second_controller_holds_up_only_its_blocks(void **state) {
    connect_first();
    post_stuck(raw_io(first, NVME_WRITE, 1, 0, old_data, RAW_BLOCK_BYTES));
    connect_second();
    struct raw_command *elsewhere = post_write(second, 9, new_data);
    nvme_pass(250 * MILLISECOND_NS);
    assert_false(raw_is_pending(elsewhere));
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

static void a_write_from_before_the_second_controller_lands_first(void **state) {
    connect_first();
    post_stuck(raw_io(first, NVME_WRITE, 1, 0, old_data, RAW_BLOCK_BYTES));
    connect_second();
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

/* As when memory is short. The queue's one task is a read that the store keeps. */
static struct raw_command *park_write_zeroes(uint64_t lba) {
    static uint8_t block[RAW_BLOCK_BYTES];
    if (!STORE->held_count) {
        list_each (node, &nvme_rig->shards[0].peers)
            container_of(node, struct nvme_queue, peer.node)->tasks_max = 1;
        post_stuck(raw_io(first, NVME_READ, 1, 99, block, sizeof block));
    }
    struct raw_command *zeroes = raw_io(first, NVME_WRITE_ZEROES, 1, lba, NULL, RAW_BLOCK_BYTES);
    assert_true(raw_is_pending(raw_post(zeroes)));
    return zeroes;
}

static void write_zeroes_that_waits_for_a_task_yields_to_newer_data(void **state) {
    connect_first();
    struct raw_command *overtaken = park_write_zeroes(0), *elsewhere = park_write_zeroes(1);
    connect_second();
    expect_newer_data_to_survive(release_store, 300 * MILLISECOND_NS);
    expect_status(overtaken->status, NVME_INTERNAL_PATH_ERROR);
    expect_success(elsewhere->status);

    park_write_zeroes(0);
    raw_close(first);
    expect_newer_data_to_survive(release_store, 10 * MILLISECOND_NS);
}

static struct raw_command *withheld;

static void post_without_data(void) {
    withheld = raw_describe(raw_io(first, NVME_WRITE, 1, 0, old_data, RAW_BLOCK_BYTES), false);
    withheld->withholds = true;
    assert_true(raw_is_pending(raw_post(withheld)));
}

static void deliver_data(void) {
    raw_answer(withheld);
}

static void a_write_whose_data_is_delayed_lands_before_its_second_copy(void **state) {
    connect_first();
    connect_second();
    post_without_data();
    expect_newer_data_to_survive(deliver_data, 10 * MILLISECOND_NS);
    expect_success(withheld->status);
}

static void a_write_whose_data_does_not_come_is_aborted_within_a_second(void **state) {
    connect_first();
    connect_second();
    post_without_data();
    struct raw_command *resent = post_write(second, 0, old_data);
    nvme_pass(SECOND_NS);
    assert_false(raw_is_pending(resent));
    expect_newer_data_to_survive(deliver_data, 0);
    assert_true(withheld->status != NVME_SUCCESS && withheld->may_retry);
}

/* A deallocation overlaps every write, so fstrim may do this to a slow path's write many times.
 * Linux fails a command after five tries, unless its status is a path's error. */
static void a_slow_write_that_gives_way_gets_a_path_error(void **state) {
    static uint8_t range[16] = {[4] = 1, [8] = 9};
    connect_first();
    connect_second();
    post_without_data();
    struct raw_command *deallocation = raw_post(
        raw_dword(raw_command(second, NVME_DATASET_MANAGEMENT, 1, range, sizeof range), 11, 4));
    nvme_pass(SECOND_NS);
    expect_success(raw_finish(deallocation));
    deliver_data();
    assert_int_equal(raw_finish(withheld), NVME_INTERNAL_PATH_ERROR);
    assert_true(withheld->may_retry);
}

static void a_slow_write_that_holds_up_nothing_is_left_alone(void **state) {
    connect_first();
    connect_second();
    post_without_data();
    expect_success(raw_write_block(second, 1, 1, NEW));
    expect_success(raw_write_block(second, 2, 0, NEW));
    nvme_pass(3 * SECOND_NS);
    deliver_data();
    expect_success(raw_finish(withheld));
}

static void other_hosts_and_queues_of_the_same_controller_do_not_wait(void **state) {
    connect_first();
    connect_second();
    post_stuck(raw_io(first, NVME_WRITE, 1, 0, old_data, RAW_BLOCK_BYTES));
    struct raw_queue *other_host = raw_host(RAW(.host = RAW_OTHER_HOST), NULL);
    assert_false(raw_is_pending(post_write(other_host, 0, new_data)));
    assert_false(raw_is_pending(post_write(raw_io_queue(first_admin, 2, 1), 0, new_data)));
}

static void a_sound_hosts_overlapping_writes_all_succeed(void **state) {
    enum { DEPTH = 100 };
    struct raw_command *writes[2 * DEPTH];
    struct seeded random = {4};
    connect_first();
    connect_second();
    STORE->is_held = true;
    for (size_t i = 0; i < array_length(writes); i++) {
        writes[i] = post_write(i % 2 ? second : first, seeded_below(&random, 2), new_data);
        nvme_settle();
    }
    for (unsigned turn = 0; turn < 2 * array_length(writes); turn++) {
        nvme_pass(10 * MILLISECOND_NS);
        if (STORE->held_count)
            watched_store_release_one(STORE, seeded_below(&random, STORE->held_count));
    }
    for (size_t i = 0; i < array_length(writes); i++)
        expect_success(writes[i]->status);
}

static void overlapping_writes_on_two_threads_all_succeed(void **state) {
    struct raw_command *writes[64];
    connect_first();
    for (unsigned round = 0; round < 10; round++) {
        for (size_t i = 0; i < array_length(writes); i++) {
            if (!round && i == array_length(writes) / 2)
                connect_second();
            bool has_second = round || i >= array_length(writes) / 2;
            writes[i] = post_write(has_second && i % 2 ? second : first, i % 5, new_data);
        }
        for (size_t i = 0; i < array_length(writes); i++)
            expect_success(raw_finish(writes[i]));
    }
}

static uint64_t listings(void) {
    return container_of(list_first(&nvme_rig->server->nexuses), struct nexus, node)->write_sequence;
}

static void writes_are_listed_only_with_two_controllers_and_a_store(void **state) {
    connect_first();
    expect_success(raw_write_block(first, 1, 0, NEW));
    assert_int_equal(listings(), 0);
    connect_second();
    nvme_pass(SECOND_NS);
    expect_success(raw_write_block(first, 1, 0, NEW));
    assert_int_equal(listings(), nvme_rig->options.store != WATCHED_RAM);
}

#define RAM_TEST(function) NVME_TEST_WITH(function, " on a RAM disk", .store = WATCHED_RAM)

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TEST(a_write_in_the_store_lands_before_its_second_copy),
        NVME_TEST(write_zeroes_in_the_store_lands_before_newer_data),
        NVME_TEST(deallocation_in_the_store_lands_before_newer_data),
        NVME_TEST(a_write_from_before_the_second_controller_holds_up_only_its_blocks),
        NVME_TEST(a_write_from_before_the_second_controller_lands_first),
        NVME_TEST(write_zeroes_that_waits_for_a_task_yields_to_newer_data),
        NVME_TEST(a_write_whose_data_is_delayed_lands_before_its_second_copy),
        RAM_TEST(a_write_whose_data_is_delayed_lands_before_its_second_copy),
        NVME_TEST(a_write_whose_data_does_not_come_is_aborted_within_a_second),
        NVME_TEST(a_slow_write_that_gives_way_gets_a_path_error),
        NVME_TEST(a_slow_write_that_holds_up_nothing_is_left_alone),
        NVME_TEST(other_hosts_and_queues_of_the_same_controller_do_not_wait),
        NVME_TEST(a_sound_hosts_overlapping_writes_all_succeed),
        NVME_TEST_WITH(overlapping_writes_on_two_threads_all_succeed, "", .is_threaded = true),
        NVME_TEST(writes_are_listed_only_with_two_controllers_and_a_store),
        RAM_TEST(writes_are_listed_only_with_two_controllers_and_a_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
