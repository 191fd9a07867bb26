/* What waits, and what goes on, while a disk is frozen. */
#include "block/freeze.h"
#include "block/session.h"
#include "unit/scsi/rig.h"

static void set_flag(void *flag, int code) {
    *(bool *)flag = true;
}

static struct block_freeze *freeze(void) {
    bool is_done = false;
    struct block_freeze *made = block_disk_freeze(rig->disks[0], rig->shards, set_flag, &is_done);
    rig_await(&is_done);
    return made;
}

static void thaw(struct block_freeze *frozen) {
    bool is_done = false;
    block_disk_thaw(frozen, set_flag, &is_done);
    rig_await(&is_done);
}

static void expect_waiting(const struct request *request) {
    rig_pass(5 * SECOND_NS);
    assert_false(request->is_released);
    assert_null(memchr(rig->stores[0].is_mapped, true, DISK_BLOCKS));
}

static void a_freeze_waits_for_the_writes_in_the_store(void **state) {
    struct host *host = rig_host(rig, 1, 0, NULL);
    bool is_frozen = false;
    rig->stores[0].is_stalled = true;
    start_write(&host->last, host, 0, 0);
    rig_run_until_idle();
    struct block_freeze *frozen =
        block_disk_freeze(rig->disks[0], rig->shards, set_flag, &is_frozen);
    rig_pass(SECOND_NS);
    assert_false(is_frozen);
    store_resume(&rig->stores[0]);
    rig_await(&is_frozen);
    expect(finish(&host->last), GOOD);
    thaw(frozen);
}

static void only_writes_wait_and_until_the_last_thaw(void **state) {
    struct host *host = rig_host(rig, 1, 0, NULL);
    struct request writes[RIG_COMMANDS * 3 / 4];
    struct block_freeze *first = freeze(), *second = freeze();
    for (unsigned i = 0; i < array_length(writes); i++)
        start_write(&writes[i], host, 0, i);
    expect(test_ready(host, 0), GOOD);
    expect(read_block(host, 0, 0), GOOD);
    expect(flush_cache(host, 0), GOOD);
    expect(write_block(host, 1, 0, 1), GOOD);
    assert_int_equal(pool_used_bytes(host->pool), 0);
    thaw(first);
    expect_waiting(&writes[0]);
    thaw(second);
    for (unsigned i = 0; i < array_length(writes); i++)
        expect(finish(&writes[i]), GOOD);
}

static void expect_written_after_thaw(struct block_freeze *frozen, struct request *writes,
                                      unsigned accepted_count) {
    rig_run_until_idle();
    for (unsigned i = 0; i < RIG_COMMANDS; i++)
        assert_int_equal(writes[i].is_released, i >= accepted_count);
    thaw(frozen);
    for (unsigned i = 0; i < RIG_COMMANDS; i++)
        expect(finish(&writes[i]), i < accepted_count ? GOOD : SET_FULL);
}

static void start_writes(struct request *writes, struct host *host) {
    for (unsigned i = 0; i < RIG_COMMANDS; i++)
        start_write(&writes[i], host, 0, i);
}

static void credits_are_left_for_a_disk_that_has_been_idle(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    struct request writes[RIG_COMMANDS];
    rig_pass(60 * SECOND_NS);
    struct block_freeze *frozen = freeze();
    start_writes(writes, host);
    expect_written_after_thaw(frozen, writes, RIG_COMMANDS * 3 / 4);
}

static void credits_are_taken_back_from_writes_that_came_as_it_froze(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct request writes[RIG_COMMANDS];
    bool is_frozen = false;
    rig->stores[0].is_stalled = true;
    start_write(&other->last, other, 0, RIG_COMMANDS);
    rig_run_until_idle();
    struct block_freeze *frozen =
        block_disk_freeze(rig->disks[0], rig->shards, set_flag, &is_frozen);
    rig_run_until_idle();
    start_writes(writes, host);
    store_resume(&rig->stores[0]);
    rig_await(&is_frozen);
    expect_written_after_thaw(frozen, writes, RIG_COMMANDS * 3 / 4);
}

static void zeroing_leaves_credits_too(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    struct request writes[RIG_COMMANDS];
    static uint8_t zeros[BLOCK];
    struct block_freeze *frozen = freeze();
    for (unsigned i = 0; i < RIG_COMMANDS; i++) {
        start(&writes[i], host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0, i, 1), SCSI_DATA_OUT, zeros,
              BLOCK);
        rig_run_until_idle();
    }
    expect_written_after_thaw(frozen, writes, RIG_COMMANDS * 3 / 4);
}

/* QEMU logs in once for each disk, and gives up after a few refusals. */
static void a_host_that_uses_one_of_its_disks_is_never_refused(void **state) {
    struct host *host = rig_host(rig, 0, 0, &(struct disk_map){rig->luns, 1});
    struct request writes[RIG_COMMANDS];
    assert_true(block_session_remap(host->session, &rig->target, rig->portals, &rig->map));
    test_ready(host, 0);
    struct block_freeze *frozen = freeze();
    start_writes(writes, host);
    expect_written_after_thaw(frozen, writes, RIG_COMMANDS);
}

static void a_reset_aborts_the_waiting_writes_and_does_not_thaw(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct request write;
    struct block_freeze *frozen = freeze();
    start_write(&write, host, 0, 0);
    expect(manage(other, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_COMPLETE);
    expect(finish(&write), ABORTED);
    assert_int_not_equal(test_ready(host, 0), GOOD);
    start_write(&write, host, 0, 0);
    expect_waiting(&write);
    thaw(frozen);
    expect(finish(&write), GOOD);
}

static void a_host_that_is_fenced_meanwhile_does_not_write(void **state) {
    enum { WRITE_EXCLUSIVE = 1 };
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct request write;
    struct block_freeze *frozen = freeze();
    start_write(&write, host, 0, 0);
    expect(reserve_out(other, 0, SCSI_ACTION_REGISTER, 0, 0, 7, 0), GOOD);
    expect(reserve_out(other, 0, SCSI_ACTION_RESERVE, WRITE_EXCLUSIVE, 7, 0, 0), GOOD);
    thaw(frozen);
    expect(finish(&write), CONFLICT);
}

static void unmapping_waits_too(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    static uint8_t zeros[BLOCK];
    expect(write_block(host, 0, 0, 1), GOOD);
    struct block_freeze *frozen = freeze();
    start(&host->last, host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0x08, 0, 8), SCSI_DATA_OUT, zeros,
          BLOCK);
    rig_pass(SECOND_NS);
    assert_int_equal(rig->stores[0].bytes[0], 1);
    thaw(frozen);
    expect(finish(&host->last), GOOD);
    assert_int_equal(rig->stores[0].bytes[0], 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_freeze_waits_for_the_writes_in_the_store),
        RIG_TEST(only_writes_wait_and_until_the_last_thaw),
        RIG_TEST(credits_are_left_for_a_disk_that_has_been_idle),
        RIG_TEST(credits_are_taken_back_from_writes_that_came_as_it_froze),
        RIG_TEST(zeroing_leaves_credits_too),
        RIG_TEST(a_host_that_uses_one_of_its_disks_is_never_refused),
        RIG_TEST(a_reset_aborts_the_waiting_writes_and_does_not_thaw),
        RIG_TEST(a_host_that_is_fenced_meanwhile_does_not_write),
        RIG_TEST(unmapping_waits_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
