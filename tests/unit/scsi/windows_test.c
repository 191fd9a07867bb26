/* One command with several requests in the store, which may answer them in any order. */
#include "unit/scsi/rig.h"

#include <errno.h>

#define STORE (&rig->stores[0])
#define WINDOW_BYTES (256 * KIB) /* an eighth of the rig's pool */
#define TRANSFER_BYTES (6 * WINDOW_BYTES)

static uint8_t data[TRANSFER_BYTES];

/* Leaves the store stalled, with four of the command's six windows. */
static void start_transfer(struct request *request, struct host *host, bool writes) {
    STORE->is_stalled = true;
    start(request, host, 0,
          BLOCKS_CDB(writes ? SCSI_OP_WRITE_16 : SCSI_OP_READ_16, 0, 0, TRANSFER_BYTES / BLOCK),
          writes ? SCSI_DATA_OUT : SCSI_DATA_IN, data, TRANSFER_BYTES);
    assert_int_equal(store_request_count(STORE), 4);
}

static void answer_newest_first(void) {
    for (size_t count; (count = store_request_count(STORE));)
        store_answer(STORE, count - 1);
}

static void a_read_is_sent_in_order(void **state) {
    struct request read;
    fill_randomly(STORE->bytes, TRANSFER_BYTES, 1);
    start_transfer(&read, rig_host(rig, 0, 0, NULL), false);
    answer_newest_first();
    expect(finish(&read), GOOD);
    assert_memory_equal(data, STORE->bytes, TRANSFER_BYTES);
}

static void a_write_is_answered_after_its_slowest_request(void **state) {
    struct request write;
    fill_randomly(data, TRANSFER_BYTES, 2);
    start_transfer(&write, rig_host(rig, 0, 0, NULL), true);
    store_answer(STORE, 0);
    store_answer(STORE, 0);
    while (store_request_count(STORE) > 1)
        store_answer(STORE, 1);
    expect(write.outcome, UNANSWERED);
    answer_newest_first();
    expect(finish(&write), GOOD);
    assert_memory_equal(data, STORE->bytes, TRANSFER_BYTES);
}

static void a_failed_write_is_answered_once_the_rest_have_ended(void **state) {
    struct request write;
    start_transfer(&write, rig_host(rig, 0, 0, NULL), true);
    STORE->failure = ENOSPC;
    store_answer(STORE, 2);
    STORE->failure = 0;
    store_answer(STORE, 0);
    store_answer(STORE, 0);
    expect(write.outcome, UNANSWERED);
    store_answer(STORE, 0);
    expect(finish(&write), SENSE_SPACE_ALLOCATION_FAILED);
    assert_int_equal(store_request_count(STORE), 0);
}

static void an_aborted_read_returns_every_window(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    struct request read;
    start_transfer(&read, host, false);
    store_answer(STORE, 1);
    assert_int_equal(manage(host, SCSI_ABORT_TASK, 0, read.command.tag), SCSI_FUNCTION_COMPLETE);
    assert_true(pool_used_bytes(host->pool) >= 3 * WINDOW_BYTES);
    answer_newest_first();
    assert_int_equal(pool_used_bytes(host->pool), 0);
}

static void a_newer_write_follows_every_request_of_a_late_one(void **state) {
    struct host *lost = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 1, NULL);
    uint64_t last_lba = 3 * WINDOW_BYTES / BLOCK;
    struct request old, newer;
    memset(data, 1, sizeof data);
    start_transfer(&old, lost, true);
    rig_pass(SECOND_NS);
    start_write(&newer, other, 0, last_lba);
    for (size_t left = 4; left > 0; left--) {
        rig_pass(SECOND_NS / 10);
        assert_int_equal(store_request_count(STORE), left);
        store_answer(STORE, 0);
    }
    store_resume(STORE);
    rig_pass(SECOND_NS);
    expect(finish(&newer), GOOD);
    expect(finish(&old), ABORTED);
    assert_int_equal(STORE->bytes[last_lba * BLOCK], STARTED_VALUE);
}

/* Its host has given the write up for good, and so sends no second copy that would supersede it. */
static void a_late_write_stops_before_blocks_that_a_newer_one_wrote(void **state) {
    struct host *lost = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 1, NULL);
    uint64_t last_lba = TRANSFER_BYTES / BLOCK - 1;
    struct request old, newer;
    memset(data, 1, sizeof data);
    start_transfer(&old, lost, true);
    rig_pass(SECOND_NS);
    start_write(&newer, other, 0, last_lba);
    store_answer(STORE, 4);
    expect(finish(&newer), GOOD);
    store_resume(STORE);
    expect(finish(&old), ABORTED);
    assert_int_equal(STORE->bytes[last_lba * BLOCK], STARTED_VALUE);
}

/* Leaves a late command stalled in its first request, and writes a block that it has yet to reach.
 * Returns the late one's outcome. */
static uint32_t write_ahead_of(const uint8_t *cdb, void *list, uint32_t list_bytes, uint64_t lba) {
    struct host *lost = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 1, NULL);
    struct request old, newer;
    STORE->is_stalled = true;
    start(&old, lost, 0, cdb, SCSI_DATA_OUT, list, list_bytes);
    rig_pass(SECOND_NS);
    start_write(&newer, other, 0, lba);
    store_answer(STORE, 1);
    expect(finish(&newer), GOOD);
    store_resume(STORE);
    uint32_t outcome = finish(&old);
    assert_int_equal(STORE->bytes[lba * BLOCK], STARTED_VALUE);
    host_close(lost);
    host_close(other);
    return outcome;
}

static void late_commands_that_write_in_chunks_stop_too(void **state) {
    enum { COUNT = TRANSFER_BYTES / BLOCK };
    memset(data, 1, sizeof data);
    expect(write_ahead_of(BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0, 0, COUNT), data, BLOCK, COUNT - 1),
           ABORTED);
    expect(write_ahead_of(BLOCKS_CDB(SCSI_OP_WRITE_AND_VERIFY_16, 0, 0, COUNT), data, sizeof data,
                          COUNT - 2),
           ABORTED);
    expect(
        write_ahead_of(BLOCKS_CDB(SCSI_OP_ORWRITE_16, 0, 0, COUNT), data, sizeof data, COUNT - 3),
        ABORTED);
}

static void a_late_unmap_stops_only_for_a_write_to_one_of_its_ranges(void **state) {
    uint8_t list[40] = {BE16(38), BE16(32), [8] = BE64(0), BE32(1), [24] = BE64(9), BE32(1)};
    const uint8_t *cdb = CDB(SCSI_OP_UNMAP, [8] = sizeof list);
    expect(write_ahead_of(cdb, list, sizeof list, 5), GOOD);
    expect(write_ahead_of(cdb, list, sizeof list, 9), ABORTED);
}

static void a_late_copy_stops_for_a_write_to_a_later_segment(void **state) {
    enum { HEADER = 16, SEGMENT = 28, THIS_UNIT = 0xffff };
    uint8_t list[HEADER + 2 * SEGMENT] = {[1] = 0x18, [8] = BE32(2 * SEGMENT)};
    for (unsigned i = 0; i < 2; i++) {
        const uint8_t segment[SEGMENT] = {
            0x02, 0, BE16(SEGMENT - 4), BE16(THIS_UNIT), BE16(THIS_UNIT),
            0,    0, BE16(1),           BE64(100),       BE64(9 * i)};
        memcpy(list + HEADER + i * SEGMENT, segment, SEGMENT);
    }
    const uint8_t *cdb = CDB(SCSI_OP_COPY_OUT, [10] = BE32(sizeof list));
    expect(write_ahead_of(cdb, list, sizeof list, 5), GOOD);
    expect(write_ahead_of(cdb, list, sizeof list, 9), ABORTED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_read_is_sent_in_order),
        RIG_TEST(a_write_is_answered_after_its_slowest_request),
        RIG_TEST(a_failed_write_is_answered_once_the_rest_have_ended),
        RIG_TEST(an_aborted_read_returns_every_window),
        RIG_TEST(a_newer_write_follows_every_request_of_a_late_one),
        RIG_TEST(a_late_write_stops_before_blocks_that_a_newer_one_wrote),
        RIG_TEST(late_commands_that_write_in_chunks_stop_too),
        RIG_TEST(a_late_unmap_stops_only_for_a_write_to_one_of_its_ranges),
        RIG_TEST(a_late_copy_stops_for_a_write_to_a_later_segment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
