/* One disk as LUN 0 of a SCSI target and as namespace 1 of a subsystem. */
#include "block/state/reservations.h"
#include "unit/nvme/reservation_host.h"
#include "unit/scsi/rig.h"

#define SCSI_HOST "iqn.2026-12.test:host"
#define SCSI_KEY UINT64_C(0x0102030405060708)
#define NVME_KEY UINT64_C(0x1112131415161718)

enum { APTPL = 0x01, SPEC_I_PT = 0x08 };

static struct host scsi;
static struct raw_queue *nvme, *admin;
static uint8_t reply[1024];

static void connect_hosts(void) {
    static struct catalog_portal portal = {.protocols = PROTOCOL_ISCSI, .relative_port = 1};
    static struct catalog_target target = {.name = "target", .portals = &portal, .portal_count = 1};
    static struct disk_mapping lun;
    static const struct disk_map map = {&lun, 1};
    lun.disk = nvme_rig->disks[0];
    rig_loop = nvme_loop;
    host_open(&scsi, nvme_rig->server,
              (struct scsi_session_options){.shard = &nvme_rig->shards[1],
                                            .target = &target,
                                            .portal = &portal,
                                            .luns = &map,
                                            .protocol = PROTOCOL_ISCSI,
                                            .host_name = SCSI_HOST});
    test_ready(&scsi, 0);
    nvme = raw_host(RAW(.host_id = 0xab), &admin);
}

static int set_up(void **state) {
    nvme_rig = nvme_rig_open(&(struct nvme_rig_options){.prepare_disk = give_reservation_file});
    connect_hosts();
    return 0;
}

static int tear_down(void **state) {
    host_close(&scsi);
    return nvme_rig_tear_down(state);
}

static void restart(void) {
    host_close(&scsi);
    restart_target();
    connect_hosts();
}

static uint32_t scsi_change(unsigned action, unsigned type, uint64_t action_key) {
    return reserve_out(&scsi, 0, action, type, SCSI_KEY, action_key, 0);
}

static void register_both(void) {
    expect(reserve_out(&scsi, 0, SCSI_ACTION_REGISTER, 0, 0, SCSI_KEY, 0), GOOD);
    expect_success(register_key(nvme, REGISTER, 0, NVME_KEY));
}

static void reserve_in(unsigned action) {
    expect(run(&scsi, 0, CDB(SCSI_OP_PERSISTENT_RESERVE_IN, action, [7] = BE16(sizeof reply)),
               SCSI_DATA_IN, reply, sizeof reply),
           GOOD);
}

static void a_reservation_of_either_protocol_fences_the_other(void **state) {
    static const unsigned scsi_types[] = {0, 1, 3, 5, 6, 7, 8};
    for (unsigned number = 1; number <= 6; number++) {
        expect(reserve_out(&scsi, 0, SCSI_ACTION_REGISTER, 0, 0, SCSI_KEY, 0), GOOD);
        expect(scsi_change(SCSI_ACTION_RESERVE, scsi_types[number], 0), GOOD);
        assert_int_equal(report(nvme).type, number << 8);
        expect_conflict(raw_write_block(nvme, 1, 0, 1));
        expect_status(raw_read_block(nvme, 1, 0), number % 2 ? 0 : NVME_RESERVATION_CONFLICT);
        expect(scsi_change(SCSI_ACTION_CLEAR, 0, 0), GOOD);

        expect_success(register_key(nvme, REGISTER, 0, NVME_KEY));
        expect_success(acquire(nvme, ACQUIRE | number << 8, NVME_KEY, 0));
        reserve_in(SCSI_ACTION_READ_RESERVATION);
        assert_int_equal(get_be64(reply + 8), number < 5 ? NVME_KEY : 0);
        assert_int_equal(reply[21], scsi_types[number]);
        expect(write_block(&scsi, 0, 0, 1), CONFLICT);
        expect(read_block(&scsi, 0, 0), number % 2 ? GOOD : CONFLICT);
        expect_success(release(nvme, CLEAR, NVME_KEY));
    }
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
}

static void registrants_of_both_protocols_share_a_reservation(void **state) {
    register_both();
    expect_success(acquire(nvme, ACQUIRE | ACCESS_OF_ALL, NVME_KEY, 0));
    expect(write_block(&scsi, 0, 0, 1), GOOD);
    expect_success(register_key(nvme, UNREGISTER, NVME_KEY, 0));
    expect_conflict(raw_read_block(nvme, 1, 0));
    expect(scsi_change(SCSI_ACTION_RELEASE, EXCLUSIVE_ACCESS_ALL_REGISTRANTS, 0), GOOD);
    expect_success(raw_read_block(nvme, 1, 0));
}

static void scsi_preempts_and_aborts_an_nvme_host(void **state) {
    static uint8_t data[64 * KIB] = {7};
    register_both();
    expect_success(acquire(nvme, ACQUIRE | WRITES, NVME_KEY, 0));
    struct raw_command *write = raw_io(nvme, NVME_WRITE, 1, 0, data, sizeof data);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    expect(scsi_change(SCSI_ACTION_PREEMPT_AND_ABORT, WRITE_EXCLUSIVE, NVME_KEY), GOOD);
    expect_conflict(raw_write_block(nvme, 1, 0, 1));
    assert_int_equal(next_notification(admin), 1);

    /* With the reservation gone, only the abort keeps that write out. */
    expect(scsi_change(SCSI_ACTION_RELEASE, WRITE_EXCLUSIVE, 0), GOOD);
    raw_answer(write);
    assert_int_not_equal(raw_finish(write), NVME_SUCCESS);
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
}

static void nvme_preempts_and_aborts_a_scsi_host(void **state) {
    struct request write;
    register_both();
    expect(scsi_change(SCSI_ACTION_RESERVE, WRITE_EXCLUSIVE, 0), GOOD);
    scsi.withholds_data = true;
    start_write(&write, &scsi, 0, 0);
    nvme_settle();
    expect_success(acquire(nvme, PREEMPT_AND_ABORT | WRITES, NVME_KEY, SCSI_KEY));
    scsi_step_done(&write.command, SCSI_STEP_OK); /* its data arrives */
    expect(finish(&write), ABORTED);
    scsi.withholds_data = false;
    expect(test_ready(&scsi, 0), SENSE_REGISTRATIONS_PREEMPTED);
    expect(write_block(&scsi, 0, 0, 1), CONFLICT);
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
}

static void a_preemption_waits_for_the_other_protocols_write_in_the_store(void **state) {
    struct request write;
    struct watched_store *store = &nvme_rig->stores[0];
    register_both();
    store->is_held = true;
    start_write(&write, &scsi, 0, 0);
    nvme_await(store->held_count == 1);
    struct raw_command *preempt = raw_post(keys_command(
        nvme, NVME_RESERVATION_ACQUIRE, PREEMPT_AND_ABORT | WRITES, NVME_KEY, SCSI_KEY));
    assert_true(raw_is_pending(preempt));
    watched_store_release(store);
    expect_success(raw_finish(preempt));
    assert_int_equal(store->bytes[0], STARTED_VALUE);
    finish(&write);
}

static void either_protocol_clears_the_others_registrants(void **state) {
    register_both();
    expect_success(release(nvme, CLEAR, NVME_KEY));
    expect(test_ready(&scsi, 0), SENSE_RESERVATIONS_PREEMPTED);
    reserve_in(SCSI_ACTION_READ_KEYS);
    assert_int_equal(get_be32(reply + 4), 0);

    register_both();
    expect(scsi_change(SCSI_ACTION_CLEAR, 0, 0), GOOD);
    assert_int_equal(next_notification(admin), 3);
    assert_int_equal(report(nvme).count, 0);
}

static void reserve_6_fences_nvme_hosts_and_yields_to_their_registrations(void **state) {
    expect(run(&scsi, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    expect_conflict(raw_read_block(nvme, 1, 0));
    expect_conflict(raw_write_block(nvme, 1, 0, 1));
    expect_conflict(register_key(nvme, REGISTER, 0, NVME_KEY));
    expect_conflict(raw_run(report_command(nvme, reply, sizeof reply)));
    raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1);
    expect(run(&scsi, 0, CDB(SCSI_OP_RELEASE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    expect_success(register_key(nvme, REGISTER, 0, NVME_KEY));
    expect(run(&scsi, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), CONFLICT);
}

/* The NVMe host holds the reservation, and was the second to register. */
static void expect_reports_of_both(void) {
    reserve_in(SCSI_ACTION_READ_KEYS);
    assert_memory_equal(reply + 4, ((uint8_t[]){BE32(16), BE64(SCSI_KEY), BE64(NVME_KEY)}), 20);
    reserve_in(SCSI_ACTION_READ_FULL_STATUS);
    const uint8_t *status = reply + 8 + 24 + get_be32(reply + 8 + 20);
    uint8_t expected[48] = {BE64(NVME_KEY), [12] = 0x03, WRITE_EXCLUSIVE, [23] = 24, 0x0f};
    memset(expected + 32, 0xab, 16);
    assert_memory_equal(status, expected, sizeof expected);
    assert_ptr_equal(status + sizeof expected, reply + 8 + get_be32(reply + 4));

    struct report seen = report(nvme);
    assert_int_equal(seen.generation, get_be32(reply));
    assert_true(seen.count == 2 && seen.entries[0].key == SCSI_KEY && !seen.entries[0].holds);
    /* From sha256sum. */
    assert_memory_equal(seen.entries[0].host_id,
                        "\xd5\xbf\x35\x23\x42\x3b\xea\x24\x56\xe0\x5c\x12\x63\xa4\x6d\x3c", 16);

    struct block_disk_report *disk = block_disk_describe(nvme_rig->disks[0]);
    const struct registration_report *entry = &disk->registrations[1];
    assert_true(entry->is_whole_host && entry->holds && !disk->registrations[0].is_whole_host);
    assert_string_equal(entry->host, RAW_HOST);
    assert_memory_equal(entry->host_port, expected + 32, 16);
    free(disk);
}

static void each_report_shows_both_hosts_before_and_after_a_restart(void **state) {
    register_both();
    expect_success(register_key(nvme, REGISTER | PERSIST, 0, NVME_KEY));
    expect_success(acquire(nvme, ACQUIRE | WRITES, NVME_KEY, 0));
    expect_reports_of_both();
    restart();
    expect_reports_of_both();
    expect(write_block(&scsi, 0, 0, 1), CONFLICT);
    expect_success(raw_write_block(nvme, 1, 0, 1));
}

static void aptpl_keeps_an_nvme_host_fenced_across_a_restart(void **state) {
    register_both();
    expect(reserve_out(&scsi, 0, SCSI_ACTION_REGISTER, 0, SCSI_KEY, SCSI_KEY, APTPL), GOOD);
    expect(scsi_change(SCSI_ACTION_RESERVE, WRITE_EXCLUSIVE, 0), GOOD);
    restart();
    assert_true(report(nvme).persists);
    expect_conflict(raw_write_block(nvme, 1, 0, 1));
    expect_success(acquire(nvme, PREEMPT | WRITES, NVME_KEY, SCSI_KEY));
    restart();
    expect(write_block(&scsi, 0, 0, 1), CONFLICT);
}

static void scsi_cannot_register_an_nvme_host_by_its_transport_id(void **state) {
    uint8_t list[52] = {[8] = BE64(SCSI_KEY), [20] = SPEC_I_PT, [24] = BE32(24), 0x0f};
    memset(list + 36, 0xab, 16);
    expect(run(&scsi, 0,
               CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, SCSI_ACTION_REGISTER, [5] = BE32(sizeof list)),
               SCSI_DATA_OUT, list, sizeof list),
           SENSE_INVALID_PARAMETER);
    assert_int_equal(report(nvme).count, 0);
}

static void both_protocols_share_the_limit_on_registrations(void **state) {
    static uint8_t list[28 + 24 * (REGISTRATIONS_MAX - 1)] = {
        [8] = BE64(SCSI_KEY), [20] = SPEC_I_PT};
    static uint8_t page[64 * (REGISTRATIONS_MAX + 1)];
    put_be32(list + 24, sizeof list - 28);
    for (size_t offset = 28; offset < sizeof list; offset += 24) {
        put_be32(list + offset, 0x05000000 | 20);
        (void)snprintf((char *)list + offset + 4, 20, "host%zu", offset);
    }
    expect(run(&scsi, 0,
               CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, SCSI_ACTION_REGISTER, [5] = BE32(sizeof list)),
               SCSI_DATA_OUT, list, sizeof list),
           GOOD);
    expect_status(register_key(nvme, REGISTER, 0, NVME_KEY), NVME_INTERNAL_ERROR);
    expect_success(raw_run(report_command(nvme, page, sizeof page)));
    assert_int_equal(get_le16(page + 5), REGISTRATIONS_MAX);
    assert_int_equal(get_le64(page + sizeof page - 64 + 8), SCSI_KEY);
}

#define SHARED_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        SHARED_TEST(a_reservation_of_either_protocol_fences_the_other),
        SHARED_TEST(registrants_of_both_protocols_share_a_reservation),
        SHARED_TEST(scsi_preempts_and_aborts_an_nvme_host),
        SHARED_TEST(nvme_preempts_and_aborts_a_scsi_host),
        SHARED_TEST(a_preemption_waits_for_the_other_protocols_write_in_the_store),
        SHARED_TEST(either_protocol_clears_the_others_registrants),
        SHARED_TEST(reserve_6_fences_nvme_hosts_and_yields_to_their_registrations),
        SHARED_TEST(each_report_shows_both_hosts_before_and_after_a_restart),
        SHARED_TEST(aptpl_keeps_an_nvme_host_fenced_across_a_restart),
        SHARED_TEST(scsi_cannot_register_an_nvme_host_by_its_transport_id),
        SHARED_TEST(both_protocols_share_the_limit_on_registrations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
