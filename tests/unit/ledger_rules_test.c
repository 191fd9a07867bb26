/* The ledger's rules, on two bare channels. The simulator tests them under whole protocols; these
 * are the parts that it cannot see, because breaking them costs only time or needs a bad peer. */
#include "channel_rig.h"

#include <errno.h>
#include <string.h>

static void every_credit_has_a_receive_on_the_device(void **state) {
    connect_as("tiny");
    const struct channel_budget *budget = channel_budget(rig.client.channel);
    assert_non_null(budget->shortage);
    rig.client.holds_messages = true;
    for (uint32_t i = 0; i < min32(budget->credits, JOBS); i++)
        send_message(PRIORITY_ORDINARY);
    run_until_idle();
    expect_no_violation();
    assert_int_equal(rig.finished_count, budget->credits);
}

static void a_burst_waits_for_slots_and_reads(void **state) {
    connect_as(*state);
    const struct remote_segment *sink = register_buffers(&whole_area, PAGE_BYTES, true);
    const struct remote_segment *source = register_buffers(&whole_area, PAGE_BYTES, false);
    for (unsigned i = 0; i < JOBS; i++)
        move(i < JOBS - 40 ? TRANSFER_WRITE : TRANSFER_READ, i < JOBS - 40 ? sink : source, 512);
    run_until_idle();
    expect_no_violation();
    for (unsigned i = 0; i < JOBS; i++)
        assert_true(rig.jobs[i].was_complete);
}

static void a_long_run_of_writes_is_signalled_in_time(void **state) {
    connect_as("mlx4");
    const struct remote_segment *sink = register_buffers(&whole_area, PAGE_BYTES, true);
    for (unsigned i = 0; i < JOBS; i++)
        move(TRANSFER_WRITE, sink, 512);
    run_until_idle();
    expect_no_violation();
    assert_true(rig.jobs[JOBS - 1].was_complete);
}

static void a_reply_passes_large_writes(void **state) {
    connect_as("mlx5");
    const struct remote_segment *sink = register_buffers(&whole_area, AREA_BYTES, true);
    for (unsigned i = 0; i < 4; i++)
        move(TRANSFER_WRITE, sink, AREA_BYTES);
    loop_turn(rig.loop, 0);
    struct job *reply = send_message(PRIORITY_ORDINARY);
    run_until_idle();
    assert_int_equal(reply->finish_order, 1);
}

static void a_short_read_passes_a_long_one(void **state) {
    connect_as("tiny");
    const struct remote_segment *source = register_buffers(&whole_area, AREA_BYTES, false);
    move(TRANSFER_READ, source, AREA_BYTES);
    loop_turn(rig.loop, 0);
    struct job *short_read = move(TRANSFER_READ, source, PAGE_BYTES);
    run_until_idle();
    assert_int_equal(short_read->finish_order, 1);
}

static struct {
    struct queue_pair_operations operations;
    const struct queue_pair_operations *real;
    char posts[8]; /* 'r' for receives and 's' for sends */
} spy;

static void spy_on_sends(struct queue_pair *pair, const struct work_request *requests,
                         size_t count) {
    spy.posts[strlen(spy.posts)] = 's';
    spy.real->post_sends(pair, requests, count);
}

static void spy_on_receives(struct queue_pair *pair, const struct receive_request *requests,
                            size_t count) {
    spy.posts[strlen(spy.posts)] = 'r';
    spy.real->post_receives(pair, requests, count);
}

/* An adapter can send the reply, and take the next command, between two posts. */
static void a_receive_is_posted_again_before_its_reply(void **state) {
    connect_as("tiny");
    struct queue_pair *pair = (struct queue_pair *)channel_pair(rig.server.channel);
    rig.server.holds_messages = true;
    struct job *command = &rig.jobs[rig.job_count++];
    command->work = (struct channel_work){.compose = compose, .done = finished};
    channel_submit(rig.client.channel, &command->work);
    run_until_idle();
    spy.real = pair->operations;
    spy.operations = *spy.real;
    spy.operations.post_sends = spy_on_sends;
    spy.operations.post_receives = spy_on_receives;
    pair->operations = &spy.operations;
    rig.server.holds_messages = false;
    send_message(PRIORITY_ORDINARY);
    run_until_idle();
    assert_string_equal(spy.posts, "rs");
}

static size_t unlocked_bytes;

/* As the kernel does when other connections have most of the limit. */
static struct region *register_within_limit(struct queue_pair *pair, void *memory,
                                            size_t length_bytes, unsigned access) {
    errno = ENOMEM;
    return length_bytes > unlocked_bytes
               ? NULL
               : spy.real->register_memory(pair, memory, length_bytes, access);
}

static void limit_locked_memory(struct queue_pair *pair) {
    spy.real = pair->operations;
    spy.operations = *spy.real;
    spy.operations.register_memory = register_within_limit;
    pair->operations = &spy.operations;
}

static void with_little_locked_memory_left_a_connection_makes_do(void **state) {
    unlocked_bytes = CHANNEL_LOCKED_BYTES_MIN;
    rig_listen("mlx5");
    rig.before_adoption = limit_locked_memory;
    rig_dial();
    run_until_idle();
    assert_non_null(strstr(channel_budget(rig.server.channel)->shortage, "locked memory"));
    send_message(PRIORITY_ORDINARY);
    run_until_idle();
    assert_int_equal(rig.client.received, 1);
}

static void with_no_locked_memory_left_a_connection_is_refused(void **state) {
    unlocked_bytes = PAGE_BYTES;
    rig_listen("mlx5");
    rig.before_adoption = limit_locked_memory;
    rig_dial();
    run_until_idle();
    assert_null(rig.server.channel);
    assert_non_null(strstr(rig.refusal.message, "ulimit -l"));
}

static void unsolicited_messages_keep_to_their_budget(void **state) {
    connect_as("tiny");
    for (unsigned i = 0; i < 3; i++)
        send_message(PRIORITY_UNSOLICITED);
    for (unsigned expected = 1; expected <= 3; expected++) {
        run_until_idle();
        assert_int_equal(rig.client.received, expected);
        channel_unsolicited_answered(rig.server.channel);
    }
}

static void expect_registrations_to_take_turns(const struct iovec *vector, uint32_t length_bytes) {
    for (unsigned i = 0; i < REGISTRATIONS; i++)
        register_buffers(vector, length_bytes, true);
    unsigned first_waiting = 0;
    while (first_waiting < REGISTRATIONS && rig.is_ready[first_waiting])
        first_waiting++;
    assert_in_range(first_waiting, 1, REGISTRATIONS - 1);
    assert_int_equal(rig.registrations[first_waiting].segment_count, 0);
    for (unsigned i = 0; i < REGISTRATIONS; i++) {
        assert_true(rig.is_ready[i]);
        deregister_buffers(i);
        run_until_idle();
    }
}

static void registrations_wait_for_memory_windows(void **state) {
    connect_as("mlx5");
    expect_registrations_to_take_turns(&whole_area, PAGE_BYTES);
    expect_no_violation();
}

static void a_registration_takes_all_its_regions_or_none(void **state) {
    static struct iovec scattered[REGISTRATION_SEGMENTS_MAX];
    for (size_t i = 0; i < array_length(scattered); i++)
        scattered[i] = (struct iovec){area + 2 * i * PAGE_BYTES, PAGE_BYTES};
    connect_as(NULL);
    expect_registrations_to_take_turns(scattered, array_length(scattered) * PAGE_BYTES);
}

/* A memory window's key becomes invalid only when the adapter has carried out the invalidation. */
static void a_key_is_invalid_once_it_is_deregistered(void **state) {
    connect_as(*state);
    struct remote_segment stale = *register_buffers(&whole_area, PAGE_BYTES, true);
    uint64_t completions = *state ? strict_counters(rig.provider)->signalled_completions : 0;
    deregister_buffers(0);
    while (!rig.is_deregistered[0])
        assert_true(loop_turn(rig.loop, SECOND_NS));
    if (*state)
        assert_true(strict_counters(rig.provider)->signalled_completions > completions);
    struct job *write = move(TRANSFER_WRITE, &stale, PAGE_BYTES);
    run_until_idle();
    assert_false(write->was_complete);
}

/* With a key for the pool, as on cxgb4, the peer's transfers succeed but never meet the caller. */
static void a_deregistered_buffer_is_neither_written_nor_read(void **state) {
    for (int peer_writes = 0; peer_writes < 2; peer_writes++) {
        if (peer_writes)
            tear_down(state);
        connect_as(*state);
        uint8_t *peer = memset(pool_memory(channel_pool(rig.server.channel)), 'p', PAGE_BYTES);
        memset(area, 'a', PAGE_BYTES);
        struct remote_segment stale = *register_buffers(&whole_area, PAGE_BYTES, peer_writes);
        deregister_buffers(0);
        while (!rig.is_deregistered[0])
            assert_true(loop_turn(rig.loop, SECOND_NS));
        memset(area, 'c', PAGE_BYTES);
        move(peer_writes ? TRANSFER_WRITE : TRANSFER_READ, &stale, PAGE_BYTES);
        run_until_idle();
        assert_null(memchr(area, 'p', PAGE_BYTES));
        assert_null(memchr(peer, 'c', PAGE_BYTES));
    }
}

static void a_connection_starts_with_none_of_the_last_one_s_data(void **state) {
    for (int round = 0; round < 2; round++) {
        if (round)
            tear_down(state);
        connect_as("cxgb4");
        struct pool *pools[] = {channel_pool(rig.server.channel), channel_pool(rig.client.channel)};
        for (size_t i = 0; i < array_length(pools); i++) {
            assert_null(memchr(pool_memory(pools[i]), 's', pool_bytes(pools[i])));
            memset(pool_memory(pools[i]), 's', pool_bytes(pools[i]));
        }
    }
}

static void control_messages_and_the_marker_have_slots_of_their_own(void **state) {
    connect_as("tiny");
    loopback_provider_silence(rig.network, 0);
    for (unsigned i = 0; i < 64; i++)
        send_message(PRIORITY_ORDINARY);
    run_until_idle();
    assert_false(rig.jobs[63].was_composed);
    struct job *abort_answer = send_message(PRIORITY_CONTROL);
    for (unsigned i = 0; i < 8; i++)
        send_message(PRIORITY_CONTROL);
    run_until_idle();
    assert_true(abort_answer->was_composed);
    channel_close(rig.server.channel, ECANCELED, "closed while full");
    run_until_idle();
    assert_true(rig.server.has_closed);
    expect_no_violation();
}

static void work_fails_only_once_the_adapter_has_let_go(void **state) {
    connect_as("mlx5");
    const struct remote_segment *source = register_buffers(&whole_area, AREA_BYTES, false);
    loopback_provider_silence(rig.network, 0);
    struct job *read = move(TRANSFER_READ, source, AREA_BYTES);
    run_until_idle();
    channel_close(rig.server.channel, ECANCELED, "closed while reading");
    run_until_idle();
    assert_true(read->finish_order && !read->was_complete);
    assert_int_equal(read->pairs_at_finish, 1); /* the client's */
}

static void a_peer_that_vanishes_before_any_work_is_dropped(void **state) {
    connect_as("mlx5");
    loopback_provider_silence(rig.network, 0);
    uint64_t deadline_ns = loop_now_ns(rig.loop) + 3 * CHANNEL_STALL_NS;
    while (loop_now_ns(rig.loop) < deadline_ns)
        loop_turn(rig.loop, SECOND_NS);
    assert_true(rig.server.has_closed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_credit_has_a_receive_on_the_device),
        TEST_ON(a_burst_waits_for_slots_and_reads, "tiny"),
        TEST_ON(a_burst_waits_for_slots_and_reads, "cxgb4"),
        TEST(a_long_run_of_writes_is_signalled_in_time),
        TEST(a_reply_passes_large_writes),
        TEST(a_short_read_passes_a_long_one),
        TEST(a_receive_is_posted_again_before_its_reply),
        TEST(with_little_locked_memory_left_a_connection_makes_do),
        TEST(with_no_locked_memory_left_a_connection_is_refused),
        TEST(unsolicited_messages_keep_to_their_budget),
        TEST(registrations_wait_for_memory_windows),
        TEST(a_registration_takes_all_its_regions_or_none),
        TEST_ON(a_key_is_invalid_once_it_is_deregistered, "mlx5"),
        TEST_ON(a_key_is_invalid_once_it_is_deregistered, NULL),
        TEST_ON(a_deregistered_buffer_is_neither_written_nor_read, "mlx5"),
        TEST_ON(a_deregistered_buffer_is_neither_written_nor_read, "cxgb4"),
        TEST_ON(a_deregistered_buffer_is_neither_written_nor_read, NULL),
        TEST(a_connection_starts_with_none_of_the_last_one_s_data),
        TEST(control_messages_and_the_marker_have_slots_of_their_own),
        TEST(work_fails_only_once_the_adapter_has_let_go),
        TEST(a_peer_that_vanishes_before_any_work_is_dropped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
