/* A channel on a device that is too small, refuses memory or falls silent. */
#include "channel_rig.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

/* Stands between a channel and its pair. */
static struct device {
    struct queue_pair_operations operations;
    const struct queue_pair_operations *real;
    size_t lockable_bytes;
    unsigned registration_count;
} device;

static struct region *register_within_limit(struct queue_pair *pair, void *memory,
                                            size_t length_bytes, unsigned access) {
    device.registration_count++;
    errno = ENOMEM;
    return length_bytes > device.lockable_bytes
               ? NULL
               : device.real->register_memory(pair, memory, length_bytes, access);
}

static struct memory_window *refuse_memory_window(struct queue_pair *pair) {
    errno = ENOMEM;
    return NULL;
}

static void ignore_offer(struct queue_pair *pair, const struct connection_offer *offer) {
}

static void ignore_sends(struct queue_pair *pair, const struct work_request *requests,
                         size_t count) {
}

static void intervene(struct queue_pair *pair) {
    device.real = pair->operations;
    device.operations = *device.real;
    device.operations.register_memory = register_within_limit;
    pair->operations = &device.operations;
}

static struct queue_pair *intervene_at(const struct end *end, size_t lockable_bytes) {
    struct queue_pair *pair = (struct queue_pair *)channel_pair(end->channel);
    device = (struct device){.lockable_bytes = lockable_bytes};
    intervene(pair);
    return pair;
}

static void connect_through(void (*before_adoption)(struct queue_pair *pair)) {
    rig_listen(NULL);
    rig.before_adoption = before_adoption;
    rig_dial();
    run_until_idle();
}

static void expect_messages_to_pass(void) {
    send_message(PRIORITY_ORDINARY);
    run_until_idle();
    assert_int_equal(rig.client.received, 1);
}

static void expect_refusal(int code, const char *words) {
    assert_null(rig.server.channel);
    assert_int_equal(rig.refusal.code, code);
    assert_non_null(strstr(rig.refusal.message, words));
    assert_int_equal(rig.client.close_code, ECONNREFUSED);
}

static void expect_closed(const struct end *end, int code, uint64_t start_ns, uint64_t after_ms) {
    pass_time(60 * SECOND_NS);
    assert_true(end->has_closed);
    assert_int_equal(end->close_code, code);
    assert_int_equal((end->closed_ns - start_ns) / MILLISECOND_NS, after_ms);
}

/* ---- Setting up ---- */

static struct device_limits small_limits;

static void shrink_device(struct queue_pair *pair) {
    pair->limits.send_slots = small_limits.send_slots;
    pair->limits.receive_slots = small_limits.receive_slots;
    pair->limits.regions = small_limits.regions;
}

static void a_device_below_the_smallest_is_refused(void **state) {
    const struct device_limits smallest = {.send_slots = 8, .receive_slots = 2, .regions = 3};
    uint32_t *counts[] = {&small_limits.send_slots, &small_limits.receive_slots,
                          &small_limits.regions};
    for (size_t i = 0; i < array_length(counts); i++) {
        small_limits = smallest;
        --*counts[i];
        connect_through(shrink_device);
        expect_refusal(ENOTSUP, "too small");
        tear_down(state);
    }
    small_limits = smallest;
    connect_through(shrink_device);
    expect_messages_to_pass();
}

static void refused_memory_shrinks_a_connection_and_at_last_refuses_it(void **state) {
    device = (struct device){.lockable_bytes = POOL_BYTES_MIN - 1};
    connect_through(intervene);
    expect_refusal(ENOMEM, "ulimit -l");
    tear_down(state);

    device = (struct device){.lockable_bytes = POOL_BYTES_MIN};
    connect_through(intervene);
    const struct channel_budget *budget = channel_budget(rig.server.channel);
    assert_in_range(budget->credits, 2, WANTED_CREDITS / 2);
    assert_non_null(strstr(budget->shortage, "locked memory"));
    expect_messages_to_pass();
}

static void a_client_without_memory_closes(void **state) {
    rig_listen(NULL);
    rig_dial();
    intervene_at(&rig.client, 0);
    run_until_idle();
    assert_int_equal(rig.client.close_code, ENOMEM);
    assert_null(rig.server.channel);
}

/* ---- Time ---- */

static void never_accept(struct queue_pair *pair) {
    device = (struct device){.lockable_bytes = SIZE_MAX};
    intervene(pair);
    device.operations.accept = ignore_offer;
}

static void a_connection_that_is_not_made_in_15_seconds_ends(void **state) {
    rig_listen(NULL);
    rig.before_adoption = never_accept;
    rig_dial();
    expect_closed(&rig.client, ETIMEDOUT, loop_now_ns(rig.loop), 15000);
    assert_true(rig.server.has_closed);
}

static void work_with_no_completion_for_20_seconds_ends_the_connection(void **state) {
    connect_as(NULL);
    loopback_provider_silence(rig.network, 0);
    struct job *job = send_message(PRIORITY_ORDINARY);
    expect_closed(&rig.server, ETIMEDOUT, loop_now_ns(rig.loop), 20000);
    assert_false(job->was_complete);
}

static void a_marker_that_never_completes_is_given_up(void **state) {
    connect_as(NULL);
    intervene_at(&rig.server, SIZE_MAX);
    device.operations.post_sends = ignore_sends;
    struct job *job = send_message(PRIORITY_ORDINARY);
    run_until_idle();
    channel_close(rig.server.channel, ECANCELED, "closed with work out");
    expect_closed(&rig.server, ECANCELED, loop_now_ns(rig.loop), 500);
    assert_true(job->finish_order && !job->was_complete);
}

static void finishing_does_not_wait_for_an_unsolicited_message(void **state) {
    connect_as("tiny");
    send_message(PRIORITY_UNSOLICITED);
    struct job *waiting = send_message(PRIORITY_UNSOLICITED),
               *reply = send_message(PRIORITY_ORDINARY);
    channel_finish(rig.server.channel, "logged out");
    channel_finish(rig.server.channel, "again");
    run_until_idle();
    assert_true(rig.server.has_closed && reply->was_complete);
    assert_false(waiting->was_composed);
}

/* ---- Keys ---- */

static void a_refused_key_ends_the_connection(void **state) {
    connect_as(*state);
    intervene_at(&rig.client, 0);
    device.operations.create_memory_window = refuse_memory_window;
    register_buffers(&whole_area, PAGE_BYTES, true);
    assert_false(rig.is_ready[0]);
    assert_int_equal(rig.client.close_code, ENOMEM);
}

static void a_second_region_that_is_refused_leaves_nothing_out(void **state) {
    const struct iovec scattered[] = {{area, PAGE_BYTES}, {area + MIB, 2 * PAGE_BYTES}};
    connect_as(NULL);
    intervene_at(&rig.client, PAGE_BYTES);
    register_buffers(scattered, 3 * PAGE_BYTES, true);
    assert_false(rig.is_ready[0]);
    assert_int_equal(rig.client.close_code, ENOMEM);
}

static void a_cancelled_wait_for_the_pool_lets_the_next_go_first(void **state) {
    connect_as("mlx5");
    unsigned waiting = 0;
    for (register_buffers(&whole_area, AREA_BYTES, true); rig.is_ready[waiting]; waiting++)
        register_buffers(&whole_area, AREA_BYTES, true);
    deregister_buffers(waiting);
    register_buffers(&whole_area, PAGE_BYTES, true);
    assert_false(rig.is_ready[waiting]);
    assert_true(rig.is_ready[waiting + 1]);
}

/* ---- Zero-copy sends ---- */

#define EXTENT_BYTES (16 * MIB)

static void zero_copy_registers_an_extent_at_a_time_until_one_is_refused(void **state) {
    uint8_t *mapping =
        mmap(NULL, 4 * EXTENT_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *disk = mapping + -(uintptr_t)mapping % EXTENT_BYTES;
    const size_t disk_bytes = 3 * EXTENT_BYTES;
    connect_as("mlx5");
    struct channel *channel = rig.server.channel;
    intervene_at(&rig.server, EXTENT_BYTES);
    assert_true(channel_allows_zero_copy(channel, disk, disk_bytes, 0, PAGE_BYTES));
    assert_false(channel_allows_zero_copy(channel, disk, disk_bytes, EXTENT_BYTES - 512, 513));
    device.lockable_bytes = 0;
    assert_false(channel_allows_zero_copy(channel, disk, disk_bytes, EXTENT_BYTES, 512));
    assert_false(channel_allows_zero_copy(channel, disk, disk_bytes, 2 * EXTENT_BYTES, 512));
    assert_int_equal(device.registration_count, 2);

    assert_true(channel_allows_zero_copy(channel, disk, disk_bytes, EXTENT_BYTES - 512, 512));
    struct job *write =
        submit((struct channel_work){.transfer = TRANSFER_WRITE,
                                     .local = memset(disk + EXTENT_BYTES - 512, 7, 512),
                                     .length_bytes = 512,
                                     .segments = register_buffers(&whole_area, 512, true)});
    run_until_idle();
    rig.is_deregistered[0] = channel_deregister(&rig.registrations[0], 512);
    run_until_idle();
    expect_no_violation();
    assert_true(write->was_complete && area[0] == 7 && area[511] == 7);
    channel_close(channel, 0, "the disk is about to go");
    run_until_idle();
    assert_false(channel_allows_zero_copy(channel, disk, disk_bytes, 0, PAGE_BYTES));
    munmap(mapping, 4 * EXTENT_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_device_below_the_smallest_is_refused),
        TEST(refused_memory_shrinks_a_connection_and_at_last_refuses_it),
        TEST(a_client_without_memory_closes),
        TEST(a_connection_that_is_not_made_in_15_seconds_ends),
        TEST(work_with_no_completion_for_20_seconds_ends_the_connection),
        TEST(a_marker_that_never_completes_is_given_up),
        TEST(finishing_does_not_wait_for_an_unsolicited_message),
        TEST_ON(a_refused_key_ends_the_connection, "mlx5"),
        TEST_ON(a_refused_key_ends_the_connection, NULL),
        TEST(a_second_region_that_is_refused_leaves_nothing_out),
        TEST(a_cancelled_wait_for_the_pool_lets_the_next_go_first),
        TEST(zero_copy_registers_an_extent_at_a_time_until_one_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
