/* COMPARE AND WRITE locks its range: what waits for it, what it waits for, and what goes on. */
#include "block/state/disk_state.h"
#include "unit/scsi/rig.h"

#define STORE (&rig->stores[0])

struct swap {
    struct request request;
    uint8_t blocks[2 * BLOCK];
};

/* Replaces a block of `from` with one of `to`. */
static void start_swap(struct swap *swap, struct host *host, uint64_t lba, uint8_t from,
                       uint8_t to) {
    memset(swap->blocks, from, BLOCK);
    memset(swap->blocks + BLOCK, to, BLOCK);
    start(&swap->request, host, 0, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, lba, 1), SCSI_DATA_OUT,
          swap->blocks, sizeof swap->blocks);
    rig_run_until_idle();
}

/* A disk's first lock passes the barrier once, so these tests begin after it. */
static int set_up(void **state) {
    struct swap first;
    rig_set_up(state);
    start_swap(&first, rig_host(rig, 7, 0, NULL), DISK_BLOCKS - 1, 0, 0);
    expect(finish(&first.request), GOOD);
    return 0;
}
#define LOCK_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, rig_tear_down)

static void locks_of_different_blocks_are_held_at_once(void **state) {
    struct swap swaps[3];
    STORE->is_stalled = true;
    for (unsigned i = 0; i < 3; i++)
        start_swap(&swaps[i], rig_host(rig, i, 0, NULL), i, 0, 1 + i);
    assert_int_equal(store_request_count(STORE), 3);
    assert_true(list_is_empty(&rig->disks[0]->barriers));
    store_resume(STORE);
    for (unsigned i = 0; i < 3; i++) {
        expect(finish(&swaps[i].request), GOOD);
        assert_int_equal(STORE->bytes[i * BLOCK], 1 + i);
    }
}

static void a_lock_waits_for_a_write_on_another_shard(void **state) {
    struct host *writer = rig_host(rig, 0, 0, NULL), *locker = rig_host(rig, 1, 0, NULL);
    struct request write;
    struct swap swap;
    STORE->is_stalled = true;
    start_write(&write, writer, 0, 5);
    rig_run_until_idle();
    start_swap(&swap, locker, 5, STARTED_VALUE, 1);
    assert_int_equal(store_request_count(STORE), 1);
    store_resume(STORE);
    expect(finish(&write), GOOD);
    expect(finish(&swap.request), GOOD);
    assert_int_equal(STORE->bytes[5 * BLOCK], 1);
}

static void a_read_is_not_passed_by_the_locks_that_come_after_it(void **state) {
    struct host *locker = rig_host(rig, 0, 0, NULL), *reader = rig_host(rig, 1, 0, NULL);
    struct swap before, after;
    struct request read;
    STORE->is_stalled = true;
    start_swap(&before, locker, 5, 0, 1);
    start_read(&read, reader, 0, 5);
    start_swap(&after, locker, 5, 1, 2);
    assert_int_equal(store_request_count(STORE), 1);
    store_resume(STORE);
    expect(finish(&read), GOOD);
    assert_int_equal(read.data[0], 1);
    expect(finish(&before.request), GOOD);
    expect(finish(&after.request), GOOD);
}

static void an_aborted_waiter_frees_those_behind_it(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct request stalled, behind;
    struct swap swap;
    STORE->is_stalled = true;
    start_read(&stalled, other, 0, 5);
    start_swap(&swap, host, 5, 0, 1);
    start_read(&behind, other, 0, 5);
    assert_int_equal(store_request_count(STORE), 1);
    assert_int_equal(manage(host, SCSI_ABORT_TASK, 0, swap.request.command.tag),
                     SCSI_FUNCTION_COMPLETE);
    assert_int_equal(store_request_count(STORE), 2);
    store_resume(STORE);
    expect(finish(&stalled) | finish(&behind), GOOD);
    assert_int_equal(STORE->bytes[5 * BLOCK], 0);
}

static void a_host_that_is_fenced_after_the_compare_does_not_write(void **state) {
    enum { WRITE_EXCLUSIVE = 1 };
    struct host *fenced = rig_host(rig, 0, 0, NULL), *holder = rig_host(rig, 1, 0, NULL);
    struct swap swap;
    STORE->is_stalled = true;
    start_swap(&swap, fenced, 5, 0, 1);
    expect(reserve_out(holder, 0, SCSI_ACTION_REGISTER, 0, 0, 7, 0), GOOD);
    expect(reserve_out(holder, 0, SCSI_ACTION_RESERVE, WRITE_EXCLUSIVE, 7, 0, 0), GOOD);
    store_resume(STORE);
    expect(finish(&swap.request), CONFLICT);
    assert_int_equal(STORE->bytes[5 * BLOCK], 0);
}

/* A host that was told TASK ABORTED would send it again, and take the miscompare for a lost lock.
 */
static void a_reset_does_not_hide_that_the_write_took_place(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct function_call reset;
    struct swap written, compared;
    STORE->is_stalled = true;
    start_swap(&written, host, 5, 0, 1);
    store_answer(STORE, 0);
    start_swap(&compared, host, 6, 0, 1);
    start_function(&reset, other, SCSI_LUN_RESET, 0, 0);
    rig_run_until_idle();
    store_resume(STORE);
    rig_await(&reset.is_done);
    expect(finish(&written.request), GOOD);
    assert_int_equal(STORE->bytes[5 * BLOCK], 1);
    expect(finish(&compared.request), ABORTED);
    assert_int_equal(STORE->bytes[6 * BLOCK], 0);
}

static void an_aborted_orwrite_keeps_its_lock_until_the_store_has_finished(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    uint8_t bits[BLOCK] = {1};
    struct request or_write;
    struct function_call abort;
    struct swap swap;
    STORE->is_stalled = true;
    start(&or_write, host, 0, BLOCKS_CDB(SCSI_OP_ORWRITE_16, 0, 5, 1), SCSI_DATA_OUT, bits, BLOCK);
    store_answer(STORE, 0);
    start_function(&abort, host, SCSI_ABORT_TASK, 0, or_write.command.tag);
    start_swap(&swap, other, 5, 0, 2);
    assert_int_equal(store_request_count(STORE), 1);
    store_resume(STORE);
    expect(finish(&swap.request), SENSE_MISCOMPARE);
    rig_await(&abort.is_done);
}

static void a_stall_under_a_lock_on_another_shard_is_noticed(void **state) {
    struct host *locker = rig_host(rig, 0, 0, NULL), *reader = rig_host(rig, 1, 0, NULL);
    struct request reads[RIG_COMMANDS];
    struct swap swap;
    STORE->is_stalled = true;
    start_swap(&swap, locker, 5, 0, 1);
    for (size_t i = 0; i < RIG_COMMANDS; i++)
        start_read(&reads[i], reader, 0, 5);
    rig_pass(3 * SECOND_NS);
    expect(reads[RIG_COMMANDS - 1].outcome, SET_FULL);
    store_resume(STORE);
    for (size_t i = 0; i < RIG_COMMANDS; i++)
        finish(&reads[i]);
    expect(finish(&swap.request), GOOD);
}

/* The status has told the host that it may send another command, so its transport needs this one.
 */
static void a_command_is_released_while_a_lock_is_still_waking_it(void **state) {
    rig_detach(rig, 0);
    STORE->store.memory = STORE->bytes;
    rig_attach(rig, 0);
    struct host *reader = rig_host(rig, 0, 0, NULL), *locker = rig_host(rig, 1, 0, NULL);
    static uint8_t zeros[2 * BLOCK];
    struct request read, swap;
    locker->first_bytes = sizeof zeros;
    start_read(&read, reader, 0, 5);
    start(&swap, locker, 0, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, 5, 1), SCSI_DATA_OUT, zeros,
          sizeof zeros);
    deferred_cancel(&read.step);
    scsi_step_done(&read.command, SCSI_STEP_OK);
    bool was_released = read.is_released;
    expect(finish(&read) | finish(&swap), GOOD);
    assert_true(was_released);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        LOCK_TEST(locks_of_different_blocks_are_held_at_once),
        LOCK_TEST(a_lock_waits_for_a_write_on_another_shard),
        {"the_first_lock_waits_for_a_write_from_before_it",
         a_lock_waits_for_a_write_on_another_shard, rig_set_up, rig_tear_down},
        LOCK_TEST(a_read_is_not_passed_by_the_locks_that_come_after_it),
        LOCK_TEST(an_aborted_waiter_frees_those_behind_it),
        LOCK_TEST(a_host_that_is_fenced_after_the_compare_does_not_write),
        LOCK_TEST(a_reset_does_not_hide_that_the_write_took_place),
        LOCK_TEST(an_aborted_orwrite_keeps_its_lock_until_the_store_has_finished),
        LOCK_TEST(a_stall_under_a_lock_on_another_shard_is_noticed),
        LOCK_TEST(a_command_is_released_while_a_lock_is_still_waking_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
