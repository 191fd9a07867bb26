/* Controllers that span shards with threads of their own, for ThreadSanitizer. */
#include "support/gate.h"
#include "support/nvme_host.h"

#include <sys/socket.h>
#include <unistd.h>

enum { BLOCK = RAW_BLOCK_BYTES, ROUNDS = 40 };

static uint8_t block[BLOCK];

static uint8_t first_byte(struct raw_queue *io) {
    expect_success(raw_run(raw_io(io, NVME_READ, 1, 0, block, BLOCK)));
    return block[0];
}

/* Returns once the admin queue's shard has seen the end, which the other may not have. */
static void lose_controller(struct raw_queue *admin) {
    shutdown(admin->fd, SHUT_WR);
    nvme_await(admin->has_ended);
    raw_close(raw_dial(&admin->options, 0));
}

static void no_write_of_a_lost_controller_lands_late(void **state) {
    static uint8_t stale[BLOCK];
    for (unsigned round = 0; round < ROUNDS; round++) {
        struct raw_queue *admin = raw_admin(RAW(.shard = round % 2));
        struct raw_queue *queues[] = {raw_io_queue(admin, 1, 0), raw_io_queue(admin, 2, 1)};
        for (int i = 0; i < 64; i++)
            raw_post(raw_io(queues[i % 2], NVME_WRITE, 1, 0, stale, BLOCK));
        usleep(round * 20);
        if (round % 4 < 2) {
            raw_close(queues[0]);
            raw_close(queues[1]);
        }
        lose_controller(admin);
        struct raw_queue *io = raw_host(RAW(.shard = round / 2 % 2), &admin);
        expect_success(raw_write_block(io, 1, 0, 1));
        nvme_await(nvme_rig_peer_count(nvme_rig) == 2);
        assert_int_equal(first_byte(io), 1);
        raw_close(admin);
    }
}

static void keep_alive_ends_a_busy_queue_of_another_shard(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    expect_success(raw_set_feature(admin, NVME_FEATURE_KEEP_ALIVE, 1000));
    uint64_t end_ns = monotonic_ns() + END_WAIT_NS;
    for (int i = 0; raw_write_block(io, 1, 0, 1) == NVME_SUCCESS; i++) {
        if (i < 20)
            raw_run(raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0));
        assert_true(monotonic_ns() < end_ns);
        usleep(1000);
    }
    nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
}

/* ---- A shard that stalls, as in a long page fault ---- */

static struct gate stall;

static void stall_here(struct message *message) {
    gate_pass(&stall);
}

static void stall_shard(unsigned index) {
    static struct message message = {stall_here};
    stall.arrived_count = 0;
    stall.is_open = false;
    loop_post(nvme_rig->shards[index].loop, &message);
    nvme_await(stall.arrived_count);
}

static int open_and_tear_down(void **state) {
    stall.is_open = true;
    return nvme_rig_tear_down(state);
}

static void the_keep_alive_timeout_holds_while_the_admin_queues_shard_stalls(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *long_write =
        raw_describe(raw_io(io, NVME_WRITE, 1, 1, memset(block, 1, BLOCK), BLOCK), false);
    struct raw_queue *second = raw_io_queue(admin, 2, 1);
    raw_post(long_write)->withholds = true;
    nvme_await(long_write->asked_bytes);
    expect_success(raw_set_feature(admin, NVME_FEATURE_KEEP_ALIVE, 300));
    stall_shard(0);
    struct raw_command *keep_alive = raw_post(raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0));
    usleep(310000);
    raw_answer(long_write);
    expect_status(raw_finish(long_write), RAW_UNANSWERED);
    expect_status(raw_write_block(second, 1, 0, 1), RAW_UNANSWERED);
    stall.is_open = true;
    raw_finish(keep_alive);
    nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
    assert_int_equal(nvme_rig->stores[0].counts[STORE_WRITE], 0);
}

static void the_next_connect_waits_for_a_stalled_shard(void **state) {
    uint8_t data[NVME_CONNECT_DATA_BYTES];
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    stall_shard(1);
    raw_post(raw_io(io, NVME_WRITE, 1, 0, memset(block, 1, BLOCK), BLOCK));
    raw_close(admin);
    nvme_await(nvme_rig_peer_count(nvme_rig) == 1);
    struct raw_command *connect = raw_post(raw_connect_command(raw_dial(NULL, 0), data));
    usleep(100000);
    assert_true(raw_is_pending(connect));
    stall.is_open = true;
    expect_success(raw_finish(connect));
    assert_int_equal(nvme_rig->stores[0].counts[STORE_WRITE], 0);
}

/* ---- Races ---- */

static void no_fused_increment_is_lost(void **state) {
    enum { RACERS = 4 };
    static uint8_t blocks[2][BLOCK];
    struct raw_queue *racers[RACERS];
    struct raw_command *writes[RACERS];
    for (unsigned i = 0; i < RACERS; i++)
        racers[i] = raw_host(RAW(.host = i / 2 ? RAW_OTHER_HOST : RAW_HOST, .shard = i % 2), NULL);
    for (uint8_t value = 0; value < 100; value++) {
        unsigned winner_count = 0;
        blocks[0][0] = value;
        blocks[1][0] = value + 1;
        for (unsigned i = 0; i < 2 * RACERS; i++) {
            struct raw_command *half = raw_io(racers[i / 2], i % 2 ? NVME_WRITE : NVME_COMPARE, 1,
                                              0, blocks[i % 2], BLOCK);
            half->entry[NVME_FLAGS] |= i % 2 ? NVME_FUSED_SECOND : NVME_FUSED_FIRST;
            writes[i / 2] = raw_post(half);
        }
        for (unsigned i = 0; i < RACERS; i++)
            winner_count += raw_finish(writes[i]) == NVME_SUCCESS;
        assert_int_equal(winner_count, 1);
    }
    assert_int_equal(first_byte(racers[0]), 100);
}

static void a_controller_is_changed_and_reset_while_its_queues_work(void **state) {
    static uint8_t page[4 * KIB], data[NVME_CONNECT_DATA_BYTES];
    struct raw_queue *admin = raw_admin(NULL);
    for (unsigned round = 0; round < ROUNDS / 2; round++) {
        struct raw_queue *io = raw_io_queue(admin, 1, 1), *joining = raw_dial_io(admin, 2, 1);
        expect_success(raw_set_feature(admin, NVME_FEATURE_EVENTS, NVME_EVENTS_NAMESPACES));
        struct raw_command *event = raw_post(raw_command(admin, NVME_EVENT_REQUEST, 0, NULL, 0));
        for (int i = 0; i < 60; i++)
            raw_post(raw_io(io, NVME_WRITE, 1 + i % 3, i, block, BLOCK));
        raw_set_feature(admin, NVME_FEATURE_WRITE_CACHE, round % 2);
        expect_success(raw_run(raw_log(admin, NVME_LOG_HEALTH, 0, page, 512)));
        nvme_rig->rules[0].map.count = 2 + round % 2;
        nvme_rig_apply(nvme_rig);
        expect_success(raw_finish(event));
        expect_success(raw_run(raw_log(admin, NVME_LOG_CHANGED_NAMESPACES, 0, page, sizeof page)));
        assert_int_equal(get_le32(page), 3);
        raw_post(raw_connect_command(joining, data));
        expect_success(raw_set_property(admin, NVME_CC, 0));
        nvme_await(io->has_ended && raw_get_property(admin, NVME_CSTS) == 0);
        raw_finish(joining->last);
        raw_close(joining);
        nvme_await(nvme_rig_peer_count(nvme_rig) == 1);
        raw_enable(admin);
    }
}

static struct nvme_rig_options threaded = {.store = WATCHED_FILE, .is_threaded = true};

#define THREADED(function) \
    { #function, function, nvme_rig_set_up, open_and_tear_down, &threaded }

int main(void) {
    const struct CMUnitTest tests[] = {
        THREADED(no_write_of_a_lost_controller_lands_late),
        THREADED(keep_alive_ends_a_busy_queue_of_another_shard),
        THREADED(the_keep_alive_timeout_holds_while_the_admin_queues_shard_stalls),
        THREADED(the_next_connect_waits_for_a_stalled_shard),
        THREADED(no_fused_increment_is_lost),
        THREADED(a_controller_is_changed_and_reset_while_its_queues_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
