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

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_read_is_sent_in_order),
        RIG_TEST(a_write_is_answered_after_its_slowest_request),
        RIG_TEST(a_failed_write_is_answered_once_the_rest_have_ended),
        RIG_TEST(an_aborted_read_returns_every_window),
        RIG_TEST(a_newer_write_follows_every_request_of_a_late_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
