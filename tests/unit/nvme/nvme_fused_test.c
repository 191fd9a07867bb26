/* Fused Compare and Write. */
#include "support/nvme_host.h"

#include <errno.h>

enum { BLOCK = RAW_BLOCK_BYTES };

#define STORE (&nvme_rig->stores[0])

struct fused_pair {
    struct raw_command *compare, *write;
    uint8_t expected[BLOCK], wanted[BLOCK];
};

static void make_pair(struct fused_pair *pair, struct raw_queue *io, uint8_t expected,
                      uint8_t wanted) {
    pair->compare = raw_io(io, NVME_COMPARE, 1, 0, memset(pair->expected, expected, BLOCK), BLOCK);
    pair->write = raw_io(io, NVME_WRITE, 1, 0, memset(pair->wanted, wanted, BLOCK), BLOCK);
    pair->compare->entry[NVME_FLAGS] |= NVME_FUSED_FIRST;
    pair->write->entry[NVME_FLAGS] |= NVME_FUSED_SECOND;
}

static void post_pair(struct fused_pair *pair) {
    raw_post(pair->compare);
    raw_post(pair->write);
}

static void expect_pair(struct fused_pair *pair, uint16_t compare_status, uint16_t write_status) {
    if (!pair->compare->is_posted)
        post_pair(pair);
    expect_status(raw_finish(pair->compare), compare_status);
    expect_status(raw_finish(pair->write), write_status);
}

static void expect_both_fail(struct fused_pair *pair) {
    post_pair(pair);
    assert_in_range(raw_finish(pair->compare), 1, NVME_STATUS_MASK);
    assert_in_range(raw_finish(pair->write), 1, NVME_STATUS_MASK);
    assert_true(is_zeroed(STORE->bytes, MIB) && is_zeroed(nvme_rig->stores[1].bytes, BLOCK));
}

static void the_write_happens_only_if_the_compare_matches(void **state) {
    struct raw_queue *io = raw_host(RAW(.invalidates = true), NULL);
    struct fused_pair pair;
    for (uint8_t placing = 0; placing < 8; placing++) {
        bool matches = placing & 1;
        uint8_t old = STORE->bytes[0];
        make_pair(&pair, io, old, old + 1);
        pair.expected[BLOCK - 1] ^= !matches;
        raw_describe(pair.compare, placing & 2 && io->capsule_bytes);
        raw_describe(pair.write, placing & 4 && io->capsule_bytes);
        expect_pair(&pair, matches ? 0 : NVME_COMPARE_FAILED, matches ? 0 : NVME_FUSED_FAILED);
        assert_int_equal(STORE->bytes[BLOCK - 1], old + matches);
    }
}

static void the_halves_may_arrive_apart_and_in_pieces(void **state) {
    struct raw_queue *io = raw_host(RAW(.data_digest = true), NULL);
    struct fused_pair pair;
    io->fragment_bytes = 100;
    make_pair(&pair, io, 0, 1);
    assert_true(raw_is_pending(raw_post(pair.compare)));
    nvme_pass(500 * MILLISECOND_NS);
    raw_post(pair.write);
    expect_pair(&pair, NVME_SUCCESS, NVME_SUCCESS);
    assert_memory_equal(STORE->bytes, pair.wanted, BLOCK);
}

static void a_pair_may_be_as_long_as_the_namespace_says(void **state) {
    static uint8_t zeros[MIB], ones[MIB];
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    uint32_t most_bytes =
        (get_le16(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1) + NVME_NS_NACWU) + 1) * BLOCK;
    memset(ones, 1, sizeof ones);
    for (uint32_t length_bytes = most_bytes + BLOCK; length_bytes >= most_bytes;
         length_bytes -= BLOCK) {
        struct fused_pair pair = {raw_io(io, NVME_COMPARE, 1, 0, zeros, length_bytes),
                                  raw_io(io, NVME_WRITE, 1, 0, ones, length_bytes)};
        pair.compare->entry[NVME_FLAGS] |= NVME_FUSED_FIRST;
        pair.write->entry[NVME_FLAGS] |= NVME_FUSED_SECOND;
        if (length_bytes > most_bytes)
            expect_pair(&pair, NVME_ATOMIC_UNIT_EXCEEDED, NVME_FUSED_FAILED);
        else
            expect_pair(&pair, NVME_SUCCESS, NVME_SUCCESS);
    }
    assert_memory_equal(STORE->bytes, ones, most_bytes);
}

static void a_lone_half_is_aborted(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct fused_pair pair, next;
    make_pair(&pair, io, 0, 1);
    expect_status(raw_run(pair.write), NVME_FUSED_MISSING);
    raw_post(pair.compare);
    raw_expect_alive(io);
    expect_status(raw_finish(pair.compare), NVME_FUSED_MISSING);

    make_pair(&pair, io, 0, 1);
    raw_post(pair.compare);
    nvme_pass(60 * SECOND_NS);
    expect_status(pair.compare->status, NVME_FUSED_MISSING);
    expect_status(raw_run(pair.write), NVME_FUSED_MISSING);
    assert_int_equal(STORE->bytes[0], 0);

    make_pair(&pair, io, 9, 1);
    make_pair(&next, io, 0, 2);
    raw_post(pair.compare);
    expect_pair(&next, NVME_SUCCESS, NVME_SUCCESS);
    expect_status(raw_finish(pair.compare), NVME_FUSED_MISSING);
    make_pair(&pair, io, 0, 1);
    raw_post(pair.compare); /* and the connection ends */
}

static void halves_that_do_not_match_both_fail(void **state) {
    static const struct {
        bool is_write;
        uint8_t offset, value;
    } changes[] = {
        {true, NVME_IO_LBA, 1},
        {true, NVME_IO_LBA + 7, 1},
        {true, NVME_IO_BLOCKS, 1},
        {false, NVME_IO_BLOCKS, 1},
        {true, NVME_NSID, 2},
        {true, NVME_OPCODE, NVME_COMPARE},
        {false, NVME_OPCODE, NVME_WRITE},
        {true, NVME_SGL_TYPE, 0x20},
        {false, NVME_SGL_TYPE, 0x20},
        {true, NVME_SGL_LENGTH + 1, 1},
        {false, NVME_SGL_LENGTH + 1, 1},
        {true, NVME_FLAGS, NVME_POINTER_IS_SGL | NVME_FUSED_MASK},
        {false, NVME_FLAGS, NVME_POINTER_IS_SGL | NVME_FUSED_MASK},
    };
    struct raw_queue *io = raw_host(RAW(.avoids_capsule_data = true), NULL);
    struct fused_pair pair;
    for (size_t i = 0; i < array_length(changes); i++) {
        make_pair(&pair, io, 0, 1);
        (changes[i].is_write ? pair.write : pair.compare)->entry[changes[i].offset] =
            changes[i].value;
        expect_both_fail(&pair);
    }
    raw_expect_alive(io);
}

static void admin_commands_cannot_be_fused(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_command *command = raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0);
    command->entry[NVME_FLAGS] |= NVME_FUSED_FIRST;
    expect_status(raw_run(command), NVME_INVALID_FIELD);
}

static void a_damaged_half_fails_the_pair(void **state) {
    struct fused_pair pair;
    for (int damaged = 0; damaged < 2; damaged++) {
        struct raw_queue *io = raw_host(RAW(.data_digest = true), NULL);
        make_pair(&pair, io, 0, 1);
        io->damaged_byte = damaged == 0 ? 72 + BLOCK : 0;
        raw_post(pair.compare);
        io->damaged_byte = damaged == 1 ? 100 : 0;
        assert_int_not_equal(raw_run(pair.write), NVME_SUCCESS);
        assert_int_not_equal(raw_finish(pair.compare), NVME_SUCCESS);
        assert_true(is_zeroed(STORE->bytes, BLOCK));
    }
}

static void a_pair_is_refused_as_a_write_would_be(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct fused_pair pair;
    nvme_rig->namespaces[0].read_only = true;
    nvme_rig_apply(nvme_rig);
    make_pair(&pair, io, 0, 1);
    expect_both_fail(&pair);
    assert_true(pair.compare->status == NVME_WRITE_PROTECTED ||
                pair.write->status == NVME_WRITE_PROTECTED);
    nvme_rig->namespaces[0].read_only = false;
    nvme_rig_apply(nvme_rig);
    nvme_rig_detach(nvme_rig, 0);
    make_pair(&pair, io, 0, 1);
    expect_both_fail(&pair);
    expect_status(pair.compare->status, NVME_ANA_INACCESSIBLE);
    assert_true(pair.compare->may_retry && pair.write->may_retry);
}

static void a_write_that_fails_is_not_reported_as_done(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct fused_pair pair;
    make_pair(&pair, io, 0, 1);
    STORE->is_held = true;
    post_pair(&pair);
    nvme_settle();
    watched_store_release_one(STORE, 0);
    nvme_settle();
    STORE->failure = EIO;
    watched_store_release(STORE);
    assert_in_range(raw_finish(pair.write), 1, NVME_STATUS_MASK);
    raw_finish(pair.compare);
    assert_true(pair.compare->status == NVME_WRITE_FAULT || pair.write->status == NVME_WRITE_FAULT);
}

static void fua_on_the_write_reaches_the_store(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct fused_pair pair;
    expect_success(raw_run(raw_command(io, NVME_FLUSH, 1, NULL, 0)));
    make_pair(&pair, io, 0, 1);
    put_le16(pair.write->entry + NVME_IO_CONTROL, NVME_IO_FUA);
    expect_pair(&pair, NVME_SUCCESS, NVME_SUCCESS);
    assert_int_equal(STORE->durable_count, 1);
}

static void no_other_write_comes_between_the_halves(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_queue *rival = raw_host(RAW(.host = RAW_OTHER_HOST, .shard = 1), NULL);
    struct fused_pair pair, rivals;
    uint8_t block[BLOCK];
    make_pair(&pair, io, 0, 1);
    make_pair(&rivals, rival, 0, 2);
    STORE->is_held = true;
    post_pair(&pair);
    nvme_settle();
    post_pair(&rivals);
    struct raw_command *write =
        raw_post(raw_io(rival, NVME_WRITE, 1, 0, memset(block, 3, BLOCK), BLOCK));
    for (int access = 0; access < 2; access++) {
        nvme_settle();
        assert_int_equal(STORE->held_count, 1);
        watched_store_release_one(STORE, 0);
    }
    expect_pair(&pair, NVME_SUCCESS, NVME_SUCCESS);
    watched_store_release(STORE);
    expect_pair(&rivals, NVME_COMPARE_FAILED, NVME_FUSED_FAILED);
    expect_success(raw_finish(write));
    assert_int_equal(STORE->bytes[0], 3);
}

static void a_pair_that_waits_for_its_data_locks_nothing(void **state) {
    struct raw_queue *io = raw_host(RAW(.avoids_capsule_data = true), NULL);
    struct raw_queue *other = raw_host(RAW(.host = RAW_OTHER_HOST, .shard = 1), NULL);
    struct fused_pair pair;
    make_pair(&pair, io, 0, 1);
    pair.write->withholds = true;
    post_pair(&pair);
    assert_true(raw_is_pending(pair.write));
    expect_success(raw_write_block(other, 1, 0, 2));
    raw_answer(pair.write);
    expect_pair(&pair, NVME_COMPARE_FAILED, NVME_FUSED_FAILED);
}

static void a_queue_full_of_pairs_has_one_winner(void **state) {
    static struct fused_pair pairs[63];
    struct raw_queue *io = raw_host(NULL, NULL);
    size_t count = (io->entries - 1) / 2, winner_count = 0;
    for (size_t i = 0; i < count; i++) {
        io->options.avoids_capsule_data = i % 2;
        make_pair(&pairs[i], io, 0, i + 1);
        post_pair(&pairs[i]);
    }
    for (size_t i = 0; i < count; i++) {
        bool has_won = raw_finish(pairs[i].write) == NVME_SUCCESS;
        expect_status(raw_finish(pairs[i].compare), has_won ? 0 : NVME_COMPARE_FAILED);
        assert_int_equal(STORE->bytes[0] == i + 1, has_won);
        winner_count += has_won;
    }
    assert_int_equal(winner_count, 1);
}

static void a_connection_may_end_at_any_stage_of_a_pair(void **state) {
    for (int stage = 0; stage < 4; stage++) {
        struct raw_queue *admin, *io = raw_host(RAW(.avoids_capsule_data = true), &admin);
        struct fused_pair pair;
        make_pair(&pair, io, STORE->bytes[0], stage + 1);
        pair.compare->withholds = stage == 0;
        pair.write->withholds = stage == 1;
        STORE->is_held = true;
        post_pair(&pair);
        nvme_settle();
        if (stage == 3)
            watched_store_release_one(STORE, 0);
        nvme_settle();
        raw_close(admin);
        nvme_settle();
        watched_store_release(STORE);
        nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
        assert_int_equal(STORE->bytes[0], stage == 3 ? 4 : 0);
    }
}

static void an_rdma_controller_may_end_at_any_moment_of_its_pairs(void **state) {
    static struct fused_pair pairs[3];
    for (uint64_t moment_ns = 0; moment_ns < 200000; moment_ns += 4000) {
        struct raw_queue *admin, *io = raw_host(RAW(.avoids_capsule_data = true), &admin);
        memset(STORE->bytes, 0, BLOCK);
        for (size_t i = 0; i < array_length(pairs); i++) {
            make_pair(&pairs[i], io, 0, i + 1);
            post_pair(&pairs[i]);
        }
        nvme_pass(moment_ns);
        raw_close(admin);
        nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
        assert_memory_equal(STORE->bytes, STORE->bytes + 1, BLOCK - 1);
        for (size_t i = 0; i < array_length(pairs); i++)
            if (pairs[i].write->status == NVME_SUCCESS)
                assert_int_equal(STORE->bytes[0], i + 1);
        raw_close(io);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(the_write_happens_only_if_the_compare_matches),
        NVME_TEST_WITH(the_write_happens_only_if_the_compare_matches, " on RAM",
                       .store = WATCHED_RAM),
        NVME_TEST_WITH(the_write_happens_only_if_the_compare_matches, " on a file",
                       .store = WATCHED_FILE),
        NVME_TESTS(the_halves_may_arrive_apart_and_in_pieces),
        NVME_TESTS(a_pair_may_be_as_long_as_the_namespace_says),
        NVME_TESTS(a_lone_half_is_aborted),
        NVME_TESTS(halves_that_do_not_match_both_fail),
        NVME_TEST(admin_commands_cannot_be_fused),
        NVME_TEST(a_damaged_half_fails_the_pair),
        NVME_TESTS(a_pair_is_refused_as_a_write_would_be),
        NVME_TESTS(a_write_that_fails_is_not_reported_as_done),
        NVME_TESTS(fua_on_the_write_reaches_the_store),
        NVME_TESTS(no_other_write_comes_between_the_halves),
        NVME_TEST(a_pair_that_waits_for_its_data_locks_nothing),
        NVME_TESTS(a_queue_full_of_pairs_has_one_winner),
        NVME_TEST(a_connection_may_end_at_any_stage_of_a_pair),
        NVME_TEST_WITH(an_rdma_controller_may_end_at_any_moment_of_its_pairs, "", .is_rdma = true,
                       .network = {.seed = 1, .delay_ns_max = 20000}),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
