/* When a write is durable, when it waits for another, and what a host that only reads may do. */
#include "unit/scsi/rig.h"

static size_t requests_in_store(void) {
    return store_request_count(&rig->stores[0]);
}

static bool writes_durably(struct host *host) {
    unsigned before = rig->stores[0].durable_count;
    expect(write_block(host, 0, 0, 1), GOOD);
    return rig->stores[0].durable_count > before;
}

static uint32_t set_cache(struct host *host, bool is_on) {
    uint8_t list[24] = {[4] = 0x08, 18, is_on ? 0x04 : 0};
    return run(host, 0, CDB(SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 24), SCSI_DATA_OUT, list, 24);
}

static void writes_are_durable_until_their_session_flushes(void **state) {
    struct host *flusher = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    assert_true(writes_durably(flusher));
    expect(flush_cache(flusher, 1), GOOD);
    assert_true(writes_durably(flusher));
    expect(flush_cache(flusher, 0), GOOD);
    assert_false(writes_durably(flusher));
    assert_true(writes_durably(other));
    host_close(flusher);
    assert_true(writes_durably(rig_host(rig, 0, 0, NULL)));
}

static void a_flush_from_before_the_cache_was_off_does_not_count(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    expect(flush_cache(host, 0), GOOD);
    expect(set_cache(host, false), GOOD);
    expect(set_cache(host, true), GOOD);
    assert_true(writes_durably(host));
    expect(flush_cache(host, 0), GOOD);
    assert_false(writes_durably(host));
}

static bool reports_a_cache(struct host *host) {
    uint8_t data[24];
    expect(run(host, 0, CDB(SCSI_OP_MODE_SENSE_6, 0x08, 0x08, 0, 24), SCSI_DATA_IN, data, 24),
           GOOD);
    return data[6] & 0x04;
}

static void reattach(bool has_write_cache) {
    rig_detach(rig, 0);
    rig->stores[0].store.has_write_cache = has_write_cache;
    rig_attach(rig, 0);
}

static void a_flush_from_before_the_store_had_a_cache_does_not_count(void **state) {
    reattach(false);
    struct host *host = rig_host(rig, 0, 0, NULL);
    assert_false(reports_a_cache(host));
    expect(flush_cache(host, 0), GOOD);
    reattach(true);
    bool was_told = false;
    for (uint32_t outcome; (outcome = test_ready(host, 0)) != GOOD;)
        was_told |= outcome == SENSE_MODE_CHANGED;
    assert_true(writes_durably(host));
    assert_true(was_told);
}

static void a_cache_that_is_set_on_is_reported_even_if_the_store_has_none(void **state) {
    rig_close(rig);
    rig = rig_open(&(struct block_disk_options){
        .name = "disk", .serial = "serial", .naa = {0x60}, .write_cache = WRITE_CACHE_ON});
    rig->stores[0].store.has_write_cache = false;
    rig_attach(rig, 0);
    struct host *host = rig_host(rig, 0, 0, NULL);
    assert_true(reports_a_cache(host));
    expect(flush_cache(host, 0), GOOD);
    assert_int_equal(rig->stores[0].flush_count, 0);
}

static void expect_only_an_overlapping_write_to_wait(struct host *host) {
    struct request same, beside, read;
    start_write(&same, host, 0, 5);
    rig_pass(3 * SECOND_NS);
    assert_int_equal(requests_in_store(), 1);
    start_write(&beside, host, 0, 6);
    start_read(&read, host, 0, 5);
    assert_int_equal(requests_in_store(), 3);
    store_resume(&rig->stores[0]);
    rig_pass(SECOND_NS);
    expect(finish(&same), GOOD);
    expect(finish(&beside), GOOD);
    expect(finish(&read), GOOD);
}

static void note_closed(void *flag) {
    *(bool *)flag = true;
}

static void a_write_waits_for_one_that_an_ended_session_left(void **state) {
    struct host *lost = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 1, NULL);
    struct request old;
    bool is_closed = false;
    rig->stores[0].is_stalled = true;
    start_write(&old, lost, 0, 5);
    assert_int_equal(requests_in_store(), 1);
    block_session_close(lost->session, note_closed, &is_closed);
    expect_only_an_overlapping_write_to_wait(other);
    rig_await(&is_closed);
    lost->session = NULL;
    pool_destroy(lost->pool);
}

static void a_write_waits_for_one_that_has_been_stuck_for_a_second(void **state) {
    struct host *silent = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 1, NULL);
    struct request old;
    rig->stores[0].is_stalled = true;
    start_write(&old, silent, 0, 5);
    rig_pass(SECOND_NS);
    expect_only_an_overlapping_write_to_wait(other);
    expect(finish(&old), GOOD);
}

static void a_waiting_write_gives_way_to_its_next_copy(void **state) {
    struct request copies[3];
    rig->stores[0].is_stalled = true;
    for (unsigned i = 0; i < array_length(copies); i++) {
        start_write(&copies[i], rig_host(rig, i, 0, NULL), 0, 5);
        rig_pass(5 * SECOND_NS);
    }
    assert_false(copies[1].is_released); /* or its retry would displace the third, and so on */
    store_resume(&rig->stores[0]);
    rig_pass(SECOND_NS);
    expect(finish(&copies[0]), GOOD);
    expect(finish(&copies[1]), ABORTED);
    expect(finish(&copies[2]), GOOD);
}

static void a_host_that_only_reads_cannot_hinder_a_writer(void **state) {
    enum { WRITE_EXCLUSIVE = 1 };
    struct disk_mapping lun = {0, true, rig->disks[0]};
    struct host *writer = rig_host(rig, 0, 0, NULL);
    struct host *reader = rig_host(rig, 1, 0, &(struct disk_map){&lun, 1});
    expect(set_port_group(reader, 0, 1, PORT_STANDBY), SENSE_INVALID_OPCODE);
    expect(set_cache(reader, false), SENSE_WRITE_PROTECTED);
    expect(run(reader, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), SENSE_WRITE_PROTECTED);
    expect(reserve_out(reader, 0, SCSI_ACTION_REGISTER, 0, 0, 7, 0), GOOD);
    expect(reserve_out(reader, 0, SCSI_ACTION_RESERVE, WRITE_EXCLUSIVE, 7, 0, 0),
           SENSE_WRITE_PROTECTED);
    expect(reserve_out(reader, 0, SCSI_ACTION_CLEAR, 0, 7, 0, 0), SENSE_WRITE_PROTECTED);
    assert_int_equal(manage(reader, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_COMPLETE);
    expect(write_block(writer, 0, 0, 1), GOOD);
}

static void a_host_that_only_reads_cannot_undo_fencing(void **state) {
    enum { ALL_REGISTRANTS = 7, NAMES_HOSTS = 0x08 };
    struct disk_mapping lun = {0, true, rig->disks[0]};
    struct host *holder = rig_host(rig, 0, 0, NULL), *fenced = rig_host(rig, 2, 0, NULL);
    struct host *reader = rig_host(rig, 1, 0, &(struct disk_map){&lun, 1});
    uint8_t list[28] = {[15] = 7, [20] = NAMES_HOSTS};
    expect(reserve_out(holder, 0, SCSI_ACTION_REGISTER, 0, 0, 5, 0), GOOD);
    expect(reserve_out(holder, 0, SCSI_ACTION_RESERVE, ALL_REGISTRANTS, 5, 0, 0), GOOD);
    expect(run(reader, 0, CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, [8] = sizeof list), SCSI_DATA_OUT,
               list, sizeof list),
           SENSE_INVALID_PARAMETER);
    expect(reserve_out(reader, 0, SCSI_ACTION_REGISTER, 0, 0, 7, 0), GOOD);
    expect(reserve_out(reader, 0, SCSI_ACTION_RELEASE, ALL_REGISTRANTS, 7, 0, 0),
           SENSE_WRITE_PROTECTED);
    expect(write_block(fenced, 0, 0, 1), CONFLICT);
}

static void only_a_host_that_writes_every_disk_may_end_other_sessions(void **state) {
    struct disk_mapping readers[] = {{0, false, rig->disks[0]}, {1, true, rig->disks[1]}};
    struct host_rule rules[] = {
        {.map = {rig->luns, 2}}, {.map = {readers, 2}}, {.map = {rig->luns, 1}}, {0}};
    struct catalog_target target = {.rules = rules, .rule_count = array_length(rules)};
    for (size_t i = 0; i < array_length(rules); i++)
        assert_int_equal(host_rule_writes_all(&target, &rules[i]), i == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(writes_are_durable_until_their_session_flushes),
        RIG_TEST(a_flush_from_before_the_cache_was_off_does_not_count),
        RIG_TEST(a_flush_from_before_the_store_had_a_cache_does_not_count),
        RIG_TEST(a_cache_that_is_set_on_is_reported_even_if_the_store_has_none),
        RIG_TEST(a_write_waits_for_one_that_an_ended_session_left),
        RIG_TEST(a_write_waits_for_one_that_has_been_stuck_for_a_second),
        RIG_TEST(a_waiting_write_gives_way_to_its_next_copy),
        RIG_TEST(a_host_that_only_reads_cannot_hinder_a_writer),
        RIG_TEST(a_host_that_only_reads_cannot_undo_fencing),
        RIG_TEST(only_a_host_that_writes_every_disk_may_end_other_sessions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
