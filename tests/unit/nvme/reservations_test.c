/* Reservations between NVMe hosts. */
#include "unit/nvme/reservation_host.h"

static uint16_t set_persistence(struct raw_queue *admin, uint32_t value) {
    struct raw_command *command = raw_command(admin, NVME_SET_FEATURES, 1, NULL, 0);
    return raw_run(raw_dword(raw_dword(command, 10, 0x83), 11, value));
}

static uint64_t get_persistence(struct raw_queue *admin) {
    expect_success(raw_run(raw_dword(raw_command(admin, NVME_GET_FEATURES, 1, NULL, 0), 10, 0x83)));
    return admin->last->result;
}

static void expect_access(struct raw_queue *queue, bool reads, bool writes) {
    expect_status(raw_read_block(queue, 1, 0), reads ? NVME_SUCCESS : NVME_RESERVATION_CONFLICT);
    expect_status(raw_write_block(queue, 1, 0, 1),
                  writes ? NVME_SUCCESS : NVME_RESERVATION_CONFLICT);
    assert_true(writes || !queue->last->may_retry);
    expect_status(raw_run(raw_io(queue, NVME_WRITE_ZEROES, 1, 0, NULL, 512)),
                  writes ? NVME_SUCCESS : NVME_RESERVATION_CONFLICT);
    expect_success(raw_write_block(queue, 2, 0, 1));
}

static void each_type_keeps_out_whom_it_should(void **state) {
    struct raw_queue *holder = registrant(1, NULL), *other = registrant(2, NULL);
    struct raw_queue *stranger = raw_host(RAW(.host_id = 3), NULL);
    for (unsigned number = 1; number <= 6; number++) {
        unsigned type = number << 8;
        expect_success(acquire(holder, ACQUIRE | type, 1, 0));
        expect_access(holder, true, true);
        expect_access(other, type != ACCESS, type > ACCESS);
        expect_access(stranger, number % 2, false);
        struct report seen = report(stranger);
        assert_int_equal(seen.type, type);
        assert_true(seen.entries[0].holds);
        assert_int_equal(seen.entries[1].holds, type >= WRITES_OF_ALL);
        expect_success(release(holder, RELEASE | type, 1));
        expect_access(stranger, true, true);
    }
    assert_int_equal(report(holder).generation, 2);
}

static void a_registration_belongs_to_a_name_and_an_id_at_every_port(void **state) {
    struct raw_queue *admin, *holder = registrant(1, &admin);
    expect_success(acquire(holder, ACQUIRE | ACCESS, 1, 0));
    raw_close(holder);
    raw_close(admin);
    nvme_pass(SECOND_NS);
    expect_access(raw_host(RAW(.host_id = 1, .portal = 1), NULL), true, true);
    expect_access(raw_host(RAW(.host_id = 2), NULL), false, false);
    expect_access(raw_host(RAW(.host_id = 1, .host = RAW_OTHER_HOST), NULL), false, false);
}

static void register_follows_nvme_and_not_scsi(void **state) {
    struct raw_queue *host = raw_host(NULL, NULL);
    expect_conflict(register_key(host, UNREGISTER | IEKEY, 0, 0));
    expect_conflict(register_key(host, REPLACE, 0, 5));
    expect_conflict(register_key(host, REGISTER, 0, 0));
    expect_success(register_key(host, REGISTER, 99, 5));
    expect_success(register_key(host, REGISTER, 0, 5));
    expect_conflict(register_key(host, REGISTER, 5, 6));
    expect_conflict(register_key(host, REGISTER | IEKEY, 5, 6));
    expect_success(acquire(host, ACQUIRE | WRITES, 5, 0));

    expect_conflict(register_key(host, REPLACE, 4, 6));
    expect_success(register_key(host, REPLACE, 5, 6));
    expect_success(register_key(host, REPLACE | IEKEY, 0, 7));
    struct report seen = report(host);
    assert_int_equal(seen.count, 1);
    assert_int_equal(seen.generation, 4);
    assert_true(seen.entries[0].key == 7 && seen.entries[0].holds);

    expect_conflict(register_key(host, UNREGISTER, 6, 0));
    expect_success(register_key(host, UNREGISTER, 7, 8));
    assert_true(report(host).count == 0 && report(host).type == 0);
    expect_success(register_key(host, REPLACE | IEKEY, 0, 9));
    assert_int_equal(report(host).entries[0].key, 9);
    expect_success(register_key(host, UNREGISTER | IEKEY, 0, 0));
    assert_int_equal(report(host).count, 0);
}

/* These are what Linux makes of IOC_PR_REGISTER, without and with PR_FL_IGNORE_KEY. */
static void a_new_key_of_zero_unregisters(void **state) {
    struct raw_queue *first = registrant(1, NULL), *second = registrant(2, NULL);
    expect_success(acquire(first, ACQUIRE | WRITES, 1, 0));
    expect_conflict(register_key(first, REPLACE | PERSIST, 2, 0));
    expect_conflict(register_key(first, REGISTER | PERSIST, 0, 0));
    assert_int_equal(report(first).count, 2);
    expect_success(register_key(first, REPLACE | PERSIST, 1, 0));
    assert_true(report(first).count == 1 && report(first).type == 0);
    expect_success(register_key(second, REGISTER | IEKEY | PERSIST, 0, 0));
    expect_conflict(register_key(second, REPLACE | IEKEY | PERSIST, 2, 0));
    assert_int_equal(report(first).count, 0);
}

static struct raw_queue *connect_with_no_id(struct raw_queue *queue) {
    uint8_t data[NVME_CONNECT_DATA_BYTES];
    struct raw_command *command = raw_connect_command(queue, data);
    memset(data + NVME_CONNECT_HOST_ID, 0, NVME_HOST_ID_BYTES);
    expect_success(raw_run(command));
    queue->controller_id = (uint16_t)command->result;
    return queue;
}

static void a_host_id_of_zero_cannot_register(void **state) {
    struct raw_queue *admin = connect_with_no_id(raw_dial(NULL, 0));
    raw_enable(admin);
    struct raw_queue *host = connect_with_no_id(raw_dial_io(admin, 1, 0));
    expect_status(register_key(host, REGISTER, 0, 5), 0x27);
    assert_int_equal(report(host).count, 0);
    expect_access(host, true, true);
}

static void bad_fields_and_keys_change_nothing(void **state) {
    struct raw_queue *holder = registrant(1, NULL), *other = registrant(2, NULL);
    struct raw_queue *stranger = raw_host(RAW(.host_id = 3), NULL);
    expect_success(acquire(holder, ACQUIRE | WRITES, 1, 0));
    expect_status(register_key(other, 3, 2, 2), NVME_INVALID_FIELD);
    expect_status(register_key(other, REGISTER | 1 << 30, 2, 2), NVME_INVALID_FIELD);
    const uint32_t acquisitions[] = {3 | WRITES, ACQUIRE, ACQUIRE | 7 << 8, PREEMPT | 255 << 8,
                                     PREEMPT | WRITES | IEKEY};
    for (size_t i = 0; i < array_length(acquisitions); i++)
        expect_status(acquire(other, acquisitions[i], 2, 1), NVME_INVALID_FIELD);
    expect_status(acquire(other, PREEMPT | WRITES, 2, 0), NVME_INVALID_FIELD);
    const uint32_t releases[] = {2 | WRITES, CLEAR | IEKEY, RELEASE | ACCESS, RELEASE};
    for (size_t i = 0; i < array_length(releases); i++)
        expect_status(release(holder, releases[i], 1), NVME_INVALID_FIELD);
    uint8_t keys[8] = {2};
    expect_status(raw_run(raw_command(other, NVME_RESERVATION_REGISTER, 1, keys, sizeof keys)),
                  NVME_SGL_LENGTH_INVALID);

    expect_conflict(acquire(holder, ACQUIRE | ACCESS, 1, 0));
    expect_conflict(acquire(other, ACQUIRE | WRITES, 2, 0));
    expect_conflict(acquire(other, PREEMPT | WRITES, 1, 1));
    expect_conflict(acquire(other, PREEMPT | WRITES, 2, 77));
    expect_conflict(acquire(stranger, PREEMPT | WRITES, 0, 1));
    expect_conflict(release(stranger, CLEAR, 0));
    expect_conflict(release(other, CLEAR, 1));
    expect_success(release(other, RELEASE | WRITES, 2));
    expect_success(acquire(holder, ACQUIRE | WRITES, 1, 0));
    struct report seen = report(other);
    assert_true(seen.generation == 2 && seen.count == 2 && seen.type == WRITES);
    assert_true(seen.entries[0].holds);
}

static void preempting_and_clearing_notify_the_others(void **state) {
    struct raw_queue *admins[3];
    struct raw_queue *first = registrant(1, &admins[0]), *second = registrant(2, &admins[1]);
    struct raw_queue *third = registrant(3, &admins[2]);
    expect_success(acquire(first, ACQUIRE | WRITES, 1, 0));
    expect_success(acquire(second, PREEMPT | ACCESS_OF_ALL, 2, 1));
    expect_access(first, false, false);
    expect_access(third, true, true);
    assert_int_equal(next_notification(admins[0]), 1);
    assert_int_equal(next_notification(admins[2]), 2);

    expect_success(release(second, CLEAR, 2));
    expect_access(first, true, true);
    assert_int_equal(next_notification(admins[2]), 3);
    assert_int_equal(next_notification(admins[1]), 0);
    assert_true(report(first).generation == 5 && report(first).count == 0);
}

static void a_key_of_zero_preempts_all_where_all_hold(void **state) {
    struct raw_queue *first = registrant(1, NULL), *second = registrant(2, NULL);
    expect_success(acquire(first, ACQUIRE | WRITES_OF_ALL, 1, 0));
    expect_success(acquire(second, PREEMPT_AND_ABORT | ACCESS, 2, 0));
    expect_access(first, false, false);
    assert_int_equal(report(first).count, 1);
}

static void a_host_can_preempt_and_abort_itself(void **state) {
    struct raw_queue *host = registrant(1, NULL);
    expect_success(acquire(host, PREEMPT_AND_ABORT | WRITES, 1, 1));
    assert_int_equal(report(host).count, 0);
}

static void a_write_that_was_aborted_never_lands(void **state) {
    static uint8_t data[64 * KIB] = {7};
    struct raw_queue *victim = registrant(1, NULL), *other = registrant(2, NULL);
    struct raw_command *write = raw_io(victim, NVME_WRITE, 1, 0, data, sizeof data);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    /* There is no reservation, so only the abort can stop it. */
    expect_success(acquire(other, PREEMPT_AND_ABORT | WRITES, 2, 1));
    raw_answer(write);
    assert_int_not_equal(raw_finish(write), NVME_SUCCESS);
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
    raw_expect_alive(victim);
}

static void a_report_has_the_length_asked_for_and_the_full_count(void **state) {
    static uint8_t page[MIB];
    struct raw_queue *host = registrant(1, NULL);
    registrant(2, NULL);
    const uint32_t lengths_bytes[] = {8, 64, 68, 128, 140, 192, sizeof page};
    for (size_t i = 0; i < array_length(lengths_bytes); i++) {
        uint32_t length_bytes = lengths_bytes[i];
        uint8_t expected[192] = {
            2, [5] = 2, [64] = 255, 255, [72] = 1, [128] = 255, 255, [136] = 2};
        memset(expected + 80, 1, 16);
        memset(expected + 144, 2, 16);
        memset(page, 0xee, sizeof page);
        expect_success(raw_run(report_command(host, page, length_bytes)));
        assert_memory_equal(page, expected, min_size(length_bytes, sizeof expected));
    }
    assert_true(is_all_zero(page + 192, sizeof page - 192));
    expect_status(raw_run(raw_dword(report_command(host, page, 64), 11, 0)), 0x18);
    expect_status(raw_run(raw_dword(report_command(host, page, 64), 10, 1023)),
                  NVME_SGL_LENGTH_INVALID);
    expect_status(raw_run(raw_dword(report_command(host, page, 64), 10, UINT32_MAX)),
                  NVME_INVALID_FIELD);
}

static void a_disk_that_cannot_persist_still_lets_linux_register(void **state) {
    struct raw_queue *admin, *host = raw_host(NULL, &admin);
    assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1)[NVME_NS_RESCAP], 0xfe);
    expect_success(register_key(host, REGISTER | PERSIST, 0, 1));
    assert_false(report(host).persists);
    expect_status(set_persistence(admin, 1), NVME_FEATURE_NOT_CHANGEABLE);
    assert_int_equal(get_persistence(admin), 0);
}

static void an_offline_disk_sends_the_host_to_another_path(void **state) {
    uint8_t page[64];
    struct raw_queue *host = registrant(1, NULL);
    nvme_rig_detach(nvme_rig, 0);
    expect_status(acquire(host, ACQUIRE | WRITES, 1, 0), NVME_ANA_INACCESSIBLE);
    expect_status(raw_run(report_command(host, page, sizeof page)), NVME_ANA_INACCESSIBLE);
    nvme_rig_attach(nvme_rig, 0);
    expect_success(acquire(host, ACQUIRE | WRITES, 1, 0));
}

static void persistent_reservations_outlast_a_restart(void **state) {
    struct raw_queue *admin, *host = registrant(1, &admin);
    assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1)[NVME_NS_RESCAP], 0xff);
    expect_success(register_key(host, REPLACE | PERSIST, 1, 1));
    expect_success(acquire(host, ACQUIRE | ACCESS, 1, 0));
    registrant(2, NULL); /* asks for no change */
    assert_int_equal(get_persistence(admin), 1);

    restart_target();
    expect_access(raw_host(RAW(.host_id = 2), NULL), false, false);
    expect_access(host = raw_host(RAW(.host_id = 1, .portal = 1), NULL), true, true);
    assert_true(report(host).persists && report(host).count == 2);
    expect_success(register_key(host, REPLACE | FORGET, 1, 1));

    restart_target();
    assert_int_equal(report(raw_host(NULL, NULL)).count, 0);
}

static void persistence_is_a_feature_that_a_fenced_host_cannot_set(void **state) {
    struct raw_queue *admin, *host = registrant(1, &admin);
    expect_success(acquire(host, ACQUIRE | WRITES, 1, 0));
    expect_success(set_persistence(admin, 1));
    struct raw_queue *fenced_admin, *fenced = raw_host(RAW(.host_id = 2), &fenced_admin);
    expect_conflict(set_persistence(fenced_admin, 0));
    expect_conflict(register_key(fenced, UNREGISTER | IEKEY | FORGET, 0, 0));

    restart_target();
    assert_int_equal(report(raw_host(RAW(.host_id = 1), &admin)).type, WRITES);
    expect_success(set_persistence(admin, 0));
    assert_int_equal(get_persistence(admin), 0);
    restart_target();
    assert_int_equal(report(raw_host(NULL, NULL)).type, 0);
}

static void persistence_and_writers_are_safe_from_a_host_that_only_reads(void **state) {
    static const char *names[] = {RAW_OTHER_HOST};
    static struct disk_mapping mapping;
    mapping = (struct disk_mapping){.number = 1, .read_only = true, .disk = nvme_rig->disks[0]};
    nvme_rig->rules[1] = (struct host_rule){.names = names, .name_count = 1, .map = {&mapping, 1}};
    nvme_rig->targets[0].rule_count = 2;
    nvme_rig_apply(nvme_rig);
    struct raw_queue *writer = raw_host(NULL, NULL);
    expect_success(register_key(writer, REGISTER | PERSIST, 0, 1));

    struct raw_queue *admin, *reader = raw_host(RAW(.host = RAW_OTHER_HOST), &admin);
    expect_success(register_key(reader, REGISTER | FORGET, 0, 2));
    expect_status(acquire(reader, ACQUIRE | ACCESS, 2, 0), NVME_WRITE_PROTECTED);
    expect_status(acquire(reader, PREEMPT | ACCESS, 2, 1), NVME_WRITE_PROTECTED);
    expect_status(release(reader, CLEAR, 2), NVME_WRITE_PROTECTED);
    expect_status(set_persistence(admin, 0), NVME_WRITE_PROTECTED);
    assert_true(report(reader).persists && report(reader).count == 2);
    expect_success(acquire(writer, ACQUIRE | ACCESS_OF_REGISTRANTS, 1, 0));
    expect_success(raw_read_block(reader, 1, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(each_type_keeps_out_whom_it_should),
        NVME_TEST(a_registration_belongs_to_a_name_and_an_id_at_every_port),
        NVME_TESTS(register_follows_nvme_and_not_scsi),
        NVME_TEST(a_new_key_of_zero_unregisters),
        NVME_TEST(a_host_id_of_zero_cannot_register),
        NVME_TEST(bad_fields_and_keys_change_nothing),
        NVME_TEST(preempting_and_clearing_notify_the_others),
        NVME_TEST(a_key_of_zero_preempts_all_where_all_hold),
        NVME_TEST(a_host_can_preempt_and_abort_itself),
        NVME_TEST(a_write_that_was_aborted_never_lands),
        NVME_TESTS(a_report_has_the_length_asked_for_and_the_full_count),
        NVME_TEST(a_disk_that_cannot_persist_still_lets_linux_register),
        NVME_TEST(an_offline_disk_sends_the_host_to_another_path),
        PERSISTENCE_TEST(persistent_reservations_outlast_a_restart),
        PERSISTENCE_TEST(persistence_is_a_feature_that_a_fenced_host_cannot_set),
        PERSISTENCE_TEST(persistence_and_writers_are_safe_from_a_host_that_only_reads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
