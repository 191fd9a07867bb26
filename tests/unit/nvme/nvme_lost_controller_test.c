/* Linux sends no Abort. It drops a controller, connects again and repeats its writes, so no write
 * of the lost controller may land after one of the next. */
#include "support/nvme_host.h"

enum { BLOCK = RAW_BLOCK_BYTES, STALE = 1, FRESH = 2, KEEP_ALIVE_MS = 5000 };

#define STORE (&nvme_rig->stores[0])

static uint8_t stale[4 * MIB], fresh[BLOCK], connect_data[NVME_CONNECT_DATA_BYTES];

static struct raw_command *stale_write(struct raw_queue *io, uint32_t length_bytes) {
    return raw_io(io, NVME_WRITE, 1, 0, memset(stale, STALE, length_bytes), length_bytes);
}

static struct raw_command *post_fresh_write(struct raw_queue *io, uint64_t lba) {
    return raw_post(raw_io(io, NVME_WRITE, 1, lba, memset(fresh, FRESH, BLOCK), BLOCK));
}

/* The store serves the newest first, as a store may. */
static void release_in_reverse(void) {
    for (nvme_settle(); STORE->held_count; nvme_settle())
        watched_store_release_one(STORE, STORE->held_count - 1);
    STORE->is_held = false;
}

/* The host writes as soon as it can, which may be only once the store has gone on. */
static void write_again(const struct raw_options *options, uint64_t lba) {
    struct raw_queue *admin = raw_dial(options, 0);
    struct raw_command *connect = raw_post(raw_connect_command(admin, connect_data));
    if (raw_is_pending(connect))
        release_in_reverse();
    expect_success(raw_finish(connect));
    admin->controller_id = (uint16_t)connect->result;
    raw_enable(admin);
    struct raw_command *write = post_fresh_write(raw_io_queue(admin, 1, options->shard), lba);
    release_in_reverse();
    expect_success(raw_finish(write));
}

static void expect_fresh(uint64_t lba) {
    nvme_pass(2 * SECOND_NS);
    assert_memory_equal(STORE->bytes + lba * BLOCK, fresh, BLOCK);
}

static void a_write_in_the_store_lands_before_the_next_controllers(void **state) {
    for (unsigned shards = 0; shards < 8; shards++) {
        struct raw_queue *admin = raw_admin(RAW(.shard = shards & 1));
        struct raw_queue *io = raw_io_queue(admin, 1, shards >> 1 & 1);
        STORE->is_held = true;
        assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
        raw_close(io);
        raw_close(admin);
        write_again(RAW(.shard = shards >> 2, .portal = shards % 3 == 0), 0);
        expect_fresh(0);
    }
}

static void zeroing_in_the_store_lands_before_the_next_controllers_write(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(raw_io(io, NVME_WRITE_ZEROES, 1, 0, NULL, 8 * MIB))));
    raw_close(admin);
    write_again(RAW(.shard = 1), 4 * MIB / BLOCK);
    expect_fresh(4 * MIB / BLOCK);
}

static void the_rest_of_a_long_write_is_dropped(void **state) {
    enum { LAST_LBA = sizeof stale / BLOCK - 1 };
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(stale_write(io, sizeof stale))));
    unsigned submitted_count = STORE->counts[STORE_WRITE];
    raw_close(admin); /* the target never hears that the I/O queue has gone */
    write_again(RAW(), LAST_LBA);
    expect_fresh(LAST_LBA);
    assert_int_equal(STORE->counts[STORE_WRITE], submitted_count + 1);
}

static void another_path_may_get_the_write_at_once(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    struct raw_queue *other_path = raw_host(RAW(.portal = 1, .shard = 1), NULL);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
    raw_close(io);
    raw_close(admin);
    nvme_settle();
    struct raw_command *write = post_fresh_write(other_path, 0);
    release_in_reverse();
    expect_success(raw_finish(write));
    expect_fresh(0);
}

/* A stuck disk must not cost a host its other namespaces. */
static void a_write_that_is_stuck_does_not_keep_the_host_out(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
    raw_close(admin);
    io = raw_host(RAW(.shard = 1), NULL);
    expect_success(raw_write_block(io, 2, 0, FRESH));
    struct raw_command *write = post_fresh_write(io, 0);
    assert_true(raw_is_pending(write));
    assert_int_equal(STORE->held_count, 1);
    release_in_reverse();
    expect_success(raw_finish(write));
    expect_fresh(0);
}

static void data_that_answers_an_old_r2t_is_dropped(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *write = stale_write(io, 64 * KIB);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    raw_tcp_send_data(write, write->asked_bytes - 4);
    io->is_deaf = true;
    raw_close(admin);
    write_again(RAW(), 0);
    raw_answer(write);
    expect_fresh(0);
    assert_true(is_zeroed(STORE->bytes + BLOCK, 64 * KIB));
}

static void the_rest_of_a_capsule_is_dropped(void **state) {
    for (int turn_count = 1; turn_count < 4; turn_count++) {
        struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
        io->fragment_bytes = SIZE_MAX; /* it is only queued */
        raw_post(stale_write(io, 8 * KIB));
        io->output.end -= KIB;
        nvme_settle();
        raw_close(admin);
        for (int i = 0; i < turn_count; i++)
            loop_turn(nvme_loop, 0);
        io->fragment_bytes = 0;
        raw_tcp_send(io, stale, KIB);
        assert_true(raw_was_dropped(io));
        assert_true(is_zeroed(STORE->bytes, 8 * KIB));
    }
}

static void unread_input_of_a_closed_socket_is_dropped(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    for (int i = 0; i < 8; i++)
        raw_post(stale_write(io, 4 * KIB));
    raw_close(io);
    raw_close(admin);
    nvme_settle();
    assert_true(is_zeroed(STORE->bytes, 4 * KIB));
}

static void a_write_that_was_delayed_past_the_keep_alive_timeout_is_dropped(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.keep_alive_ms = KEEP_ALIVE_MS));
    struct raw_queue *io = raw_io_queue(admin, 1, 1);
    struct raw_queue *other_path = raw_host(RAW(.portal = 1), NULL);
    io->is_deaf = true;
    nvme_pass(KEEP_ALIVE_MS * MILLISECOND_NS + 1);
    expect_success(raw_finish(post_fresh_write(other_path, 0)));
    raw_post(stale_write(io, BLOCK));
    expect_fresh(0);
}

static void data_that_was_delayed_past_the_keep_alive_timeout_is_dropped(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.keep_alive_ms = KEEP_ALIVE_MS));
    struct raw_queue *io = raw_io_queue(admin, 1, 1);
    nvme_pass((KEEP_ALIVE_MS - 100) *
              MILLISECOND_NS); /* so that the write is too young to be late */
    struct raw_command *write = stale_write(io, 64 * KIB);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    io->is_deaf = true;
    nvme_pass(100 * MILLISECOND_NS + 1);
    raw_answer(write);
    nvme_settle();
    assert_true(is_zeroed(STORE->bytes, 64 * KIB));
}

static void a_write_in_the_store_when_keep_alive_expires_lands_first(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.keep_alive_ms = KEEP_ALIVE_MS));
    struct raw_queue *io = raw_io_queue(admin, 1, 1);
    nvme_pass((KEEP_ALIVE_MS - 1) * MILLISECOND_NS);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
    nvme_pass(2 * MILLISECOND_NS);
    write_again(RAW(), 0);
    expect_fresh(0);
}

static void a_write_from_before_a_reset_lands_first(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    STORE->is_held = true;
    assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
    expect_success(raw_set_property(admin, NVME_CC, 0));
    if (raw_get_property(admin, NVME_CSTS))
        release_in_reverse();
    raw_enable(admin);
    struct raw_command *write = post_fresh_write(raw_io_queue(admin, 1, 0), 0);
    release_in_reverse();
    expect_success(raw_finish(write));
    expect_fresh(0);
}

static void a_host_may_give_up_at_any_turn_of_its_next_connect(void **state) {
    for (int turn_count = 0; turn_count < 8; turn_count++) {
        struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
        struct raw_queue *next = raw_dial(NULL, 0), *late = raw_dial_io(admin, 2, 1);
        uint8_t late_data[NVME_CONNECT_DATA_BYTES];
        STORE->is_held = true;
        assert_true(raw_is_pending(raw_post(stale_write(io, BLOCK))));
        raw_post(raw_connect_command(late, late_data));
        raw_close(admin);
        raw_post(raw_connect_command(next, connect_data));
        for (int i = 0; i < turn_count; i++)
            loop_turn(nvme_loop, 0);
        raw_close(next);
        release_in_reverse();
        assert_true(late->last->status != NVME_SUCCESS || raw_was_dropped(late));
        raw_close(late);
        nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(a_write_in_the_store_lands_before_the_next_controllers),
        NVME_TESTS(zeroing_in_the_store_lands_before_the_next_controllers_write),
        NVME_TESTS(the_rest_of_a_long_write_is_dropped),
        NVME_TESTS(another_path_may_get_the_write_at_once),
        NVME_TESTS(a_write_that_is_stuck_does_not_keep_the_host_out),
        NVME_TEST(data_that_answers_an_old_r2t_is_dropped),
        NVME_TEST(the_rest_of_a_capsule_is_dropped),
        NVME_TEST(unread_input_of_a_closed_socket_is_dropped),
        NVME_TEST_WITH(unread_input_of_a_closed_socket_is_dropped, " on RAM", .store = WATCHED_RAM),
        NVME_TESTS(a_write_that_was_delayed_past_the_keep_alive_timeout_is_dropped),
        NVME_TEST(data_that_was_delayed_past_the_keep_alive_timeout_is_dropped),
        NVME_TESTS(a_write_in_the_store_when_keep_alive_expires_lands_first),
        NVME_TESTS(a_write_from_before_a_reset_lands_first),
        NVME_TESTS(a_host_may_give_up_at_any_turn_of_its_next_connect),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
