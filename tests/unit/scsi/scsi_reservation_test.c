/* Persistent reservations, their file, and RESERVE. */
#include "base/crc32c.h"
#include "unit/scsi/rig.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PERSISTS = 1, ALL_PORTS = 4, NAMES_HOSTS = 8 };

static uint8_t reply[PAGE_BYTES];
static char directory[] = "/tmp/penstock-test.XXXXXX", path[64];

static struct host *registered_host(unsigned number, uint64_t key, uint8_t flags) {
    struct host *host = rig_host(rig, number, 0, NULL);
    expect(reserve_out(host, 0, SCSI_ACTION_REGISTER, 0, 0, key, flags), GOOD);
    return host;
}

static uint32_t act(struct host *host, unsigned action, unsigned type, uint64_t key,
                    uint64_t action_key) {
    return reserve_out(host, 0, action, type, key, action_key, 0);
}

/* Returns the length of what follows the header. */
static uint32_t ask(struct host *host, unsigned action) {
    expect(run(host, 0, CDB(SCSI_OP_PERSISTENT_RESERVE_IN, action, [7] = 16), SCSI_DATA_IN, reply,
               sizeof reply),
           GOOD);
    return get_be32(reply + 4);
}

static void expect_reservation(struct host *host, uint64_t key, unsigned type) {
    assert_int_equal(ask(host, SCSI_ACTION_READ_RESERVATION), 16);
    assert_int_equal(get_be64(reply + 8), key);
    assert_int_equal(reply[21], type);
}

static void expect_access(struct host *host, uint32_t read_outcome, uint32_t write_outcome) {
    expect(read_block(host, 0, 0), read_outcome);
    expect(write_block(host, 0, 0, 1), write_outcome);
}

static void each_type_admits_whom_it_should(void **state) {
    static const struct {
        unsigned type;
        uint32_t registered_read, registered_write, stranger_read;
    } cases[] = {{1, GOOD, CONFLICT, GOOD}, {3, CONFLICT, CONFLICT, CONFLICT},
                 {5, GOOD, GOOD, GOOD},     {6, GOOD, GOOD, CONFLICT},
                 {7, GOOD, GOOD, GOOD},     {8, GOOD, GOOD, CONFLICT}};
    struct host *holder = registered_host(0, 10, 0), *other = rig_host(rig, 1, 0, NULL);
    for (size_t i = 0; i < array_length(cases); i++) {
        expect(act(holder, SCSI_ACTION_RESERVE, cases[i].type, 10, 0), GOOD);
        expect_access(holder, GOOD, GOOD);
        expect_access(other, cases[i].stranger_read, CONFLICT);
        expect(test_ready(other, 0), GOOD);
        expect(act(other, SCSI_ACTION_REGISTER, 0, 0, 11), GOOD);
        expect_access(other, cases[i].registered_read, cases[i].registered_write);
        expect(act(holder, SCSI_ACTION_RELEASE, cases[i].type ^ 2, 10, 0), SENSE_INVALID_RELEASE);
        expect(act(holder, SCSI_ACTION_RELEASE, cases[i].type, 10, 0), GOOD);
        expect(test_ready(other, 0), cases[i].type >= 5 ? SENSE_RESERVATIONS_RELEASED : GOOD);
        expect(act(other, SCSI_ACTION_REGISTER, 0, 11, 0), GOOD);
    }
}

static void wrong_keys_change_nothing(void **state) {
    struct host *host = registered_host(0, 10, 0), *stranger = rig_host(rig, 1, 0, NULL);
    expect(act(host, SCSI_ACTION_REGISTER, 0, 9, 12), CONFLICT);
    expect(act(host, SCSI_ACTION_CLEAR, 0, 9, 0), CONFLICT);
    expect(act(host, SCSI_ACTION_PREEMPT, 1, 10, 99), CONFLICT);
    expect(act(host, SCSI_ACTION_PREEMPT, 1, 10, 0), SENSE_INVALID_PARAMETER);
    expect(act(stranger, SCSI_ACTION_RESERVE, 1, 10, 0), CONFLICT);
    expect(reserve_out(stranger, 0, SCSI_ACTION_REGISTER, 0, 0, 11, PERSISTS),
           SENSE_INVALID_PARAMETER); /* this disk has no file */
    assert_int_equal(ask(host, SCSI_ACTION_READ_KEYS), 8);
    assert_int_equal(get_be32(reply), 1);
}

static void preemption_takes_over_and_tells_everyone(void **state) {
    struct host *old = registered_host(0, 10, 0), *next = registered_host(1, 11, 0);
    struct host *third = registered_host(2, 12, 0);
    expect(act(old, SCSI_ACTION_RESERVE, 5, 10, 0), GOOD);
    expect(act(next, SCSI_ACTION_PREEMPT, 8, 11, 10), GOOD);
    expect(test_ready(old, 0), SENSE_REGISTRATIONS_PREEMPTED);
    expect(test_ready(third, 0), SENSE_RESERVATIONS_RELEASED);
    expect_access(old, CONFLICT, CONFLICT);
    expect_reservation(next, 0, 8);

    expect(act(next, SCSI_ACTION_REGISTER, 0, 11, 0), GOOD); /* the other holder remains */
    expect_reservation(next, 0, 8);
    expect(act(old, SCSI_ACTION_REGISTER_AND_IGNORE_KEY, 0, 77, 13), GOOD);
    expect(act(third, SCSI_ACTION_CLEAR, 0, 12, 0), GOOD);
    expect(test_ready(old, 0), SENSE_RESERVATIONS_PREEMPTED);
    assert_int_equal(ask(old, SCSI_ACTION_READ_KEYS), 0);
}

static void fencing_awaits_the_store_but_not_the_victim(void **state) {
    struct host *victim = registered_host(0, 10, 0), *fencer = registered_host(1, 11, 0);
    struct request stored, owed, fence;
    expect(act(victim, SCSI_ACTION_RESERVE, 5, 10, 0), GOOD);
    rig->stores[0].is_stalled = true;
    start_write(&stored, victim, 0, 1);
    victim->withholds_data = true;
    start_write(&owed, victim, 0, 2);
    rig_run_until_idle();
    uint8_t list[24] = {BE64(11), BE64(10)};
    start(&fence, fencer, 0,
          CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, SCSI_ACTION_PREEMPT_AND_ABORT, 5, [8] = 24),
          SCSI_DATA_OUT, list, 24);
    rig_run_until_idle();
    expect(fence.outcome, UNANSWERED);
    store_resume(&rig->stores[0]);
    expect(finish(&fence), GOOD);
    scsi_step_done(&owed.command, SCSI_STEP_OK);
    expect(finish(&owed), ABORTED);
    assert_int_equal(rig->stores[0].bytes[2 * BLOCK], 0);
}

static void registrations_reach_other_ports_and_hosts(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    uint8_t list[52] = {[15] = 10, [20] = ALL_PORTS | NAMES_HOSTS, [27] = 24, 0x05, 0, 0, 20};
    memcpy(list + 32, "HOST1", 6);
    expect(run(host, 0, CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, [8] = 52), SCSI_DATA_OUT, list, 52),
           GOOD);
    expect(act(host, SCSI_ACTION_RESERVE, 6, 10, 0), GOOD);
    expect_access(rig_host(rig, 0, 1, NULL), GOOD, GOOD);
    expect_access(rig_host(rig, 1, 1, NULL), GOOD, GOOD);
    expect_access(rig_host(rig, 2, 0, NULL), CONFLICT, CONFLICT);
    assert_int_equal(ask(host, SCSI_ACTION_READ_KEYS), 4 * 8);
    ask(host, SCSI_ACTION_READ_FULL_STATUS);
    assert_memory_equal(reply + 8 + 12, ((uint8_t[]){1, 6, [7] = 1}), 8);
    assert_string_equal((char *)reply + 8 + 28, "host0,i,0x000000000000");
}

static void reservation_moves_to_a_named_port(void **state) {
    struct host *host = registered_host(0, 10, 0), *heir = rig_host(rig, 1, 1, NULL);
    const uint8_t *move = CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, 7, [8] = 52);
    uint8_t list[52] = {BE64(10), BE64(11), 0, 0x02, BE16(9), BE32(28), 0x45, 0, 0, 24};
    memcpy(list + 28, "host1,i,0x000000000000", 23);
    expect(act(host, SCSI_ACTION_RESERVE, 3, 10, 0), GOOD);
    expect(run(host, 0, move, SCSI_DATA_OUT, list, 52), SENSE_INVALID_PARAMETER);
    assert_int_equal(field_pointer(host), PARAMETER + 18);
    list[19] = 2;
    expect(run(host, 0, move, SCSI_DATA_OUT, list, 52), GOOD);
    expect_access(heir, GOOD, GOOD);
    expect_access(host, CONFLICT, CONFLICT);
    expect_reservation(heir, 11, 3);
    assert_int_equal(ask(host, SCSI_ACTION_READ_KEYS), 8);
}

static void registrations_are_limited(void **state) {
    for (unsigned i = 0; i <= 1024; i++) {
        struct host *host = rig_host(rig, i, 0, NULL);
        expect(act(host, SCSI_ACTION_REGISTER, 0, 0, 1),
               i < 1024 ? GOOD : SENSE_NO_REGISTRATION_RESOURCES);
        host_close(host);
    }
}

static void the_two_kinds_of_reservation_exclude_each_other(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    expect(run(host, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    expect(run(other, 0, CDB(SCSI_OP_RELEASE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    expect_access(other, CONFLICT, CONFLICT);
    expect(act(host, SCSI_ACTION_REGISTER, 0, 0, 10), CONFLICT);
    host_close(host);
    expect(act(other, SCSI_ACTION_REGISTER, 0, 0, 11), GOOD);
    expect(run(other, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), CONFLICT);
}

/* ---- The file ---- */

static void open_with_file(void) {
    rig = rig_open(&(struct block_disk_options){.name = "disk", .reservation_path = path});
}

static void reserve_and_die(void) {
    open_with_file();
    rig_attach(rig, 0);
    registered_host(1, 11, PERSISTS);
    expect(act(registered_host(0, 10, PERSISTS), SCSI_ACTION_RESERVE, 6, 10, 0), GOOD);
    raise(SIGKILL);
}

static void persistent_reservations_survive_a_kill(void **state) {
    int status;
    pid_t child = fork();
    if (!child)
        reserve_and_die();
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, SIGKILL);

    open_with_file();
    rig_attach(rig, 0);
    struct host *host = rig_host(rig, 1, 0, NULL);
    expect_reservation(host, 10, 6);
    expect_access(host, GOOD, GOOD);
    expect_access(rig_host(rig, 1, 1, NULL), CONFLICT, CONFLICT);
    expect(act(host, SCSI_ACTION_REGISTER, 0, 11, 12), GOOD); /* no longer persistent */
    assert_int_equal(access(path, F_OK), -1);
    rig_close(rig);
}

static void write_file(const uint8_t *bytes, size_t length_bytes) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    assert_int_equal(write(fd, bytes, length_bytes), length_bytes);
    close(fd);
}

/* Built by hand from the documented format, so that a change to it fails here. */
static size_t version_1_file(uint8_t *file, uint32_t version) {
    const uint8_t start[] = {'P', 'S',           'T',     'K',      'R',     'E', 'S',
                             'V', BE32(version), BE32(3), BE64(10), BE16(1), 1};
    memset(file, 0, 500);
    memcpy(file, start, sizeof start);
    memcpy(file + 16 + 32, "host0", 6);
    memcpy(file + 16 + 256, "target", 7);
    crc32c_store(file + 496, crc32c_add(CRC32C_START, file, 496));
    return 500;
}

static void expect_refusal(const uint8_t *file, size_t length_bytes, const char *words) {
    struct error error;
    write_file(file, length_bytes);
    assert_false(block_disk_attach(rig->disks[0], &rig->stores[0].store, &error));
    assert_non_null(strstr(error.message, words));
}

static void damaged_file_keeps_the_disk_offline(void **state) {
    uint8_t file[500];
    open_with_file();
    struct host *stranger = rig_host(rig, 1, 0, NULL);
    expect_refusal(file, version_1_file(file, 3), "version 3");
    size_t length_bytes = version_1_file(file, 1);
    for (size_t i = 0; i < length_bytes; i += 4) {
        expect_refusal(file, i, "damaged");
        file[i] ^= 1;
        expect_refusal(file, length_bytes, "damaged");
        file[i] ^= 1;
    }
    expect_access(stranger, SENSE_OFFLINE, SENSE_OFFLINE);
    write_file(file, length_bytes);
    rig_attach(rig, 0);
    expect_access(rig_host(rig, 0, 0, NULL), GOOD, GOOD);
    expect_access(rig_host(rig, 2, 0, NULL), CONFLICT, CONFLICT);
    rig_close(rig);
}

static void cleared(void *is_done, int code) {
    *(bool *)is_done = code == 0;
}

static void clearing_cures_a_damaged_file(void **state) {
    bool is_done = false;
    open_with_file();
    expect_refusal(reply, 3, path);
    assert_true(block_disk_clear_reservations(rig->disks[0], &rig->shards[0], cleared, &is_done));
    rig_await(&is_done);
    assert_int_equal(access(path, F_OK), -1);
    rig_attach(rig, 0);
    rig_close(rig);
}

static void failed_save_changes_nothing(void **state) {
    open_with_file();
    rig_attach(rig, 0);
    assert_int_equal(rmdir(directory), 0);
    struct host *host = rig_host(rig, 0, 0, NULL);
    expect(reserve_out(host, 0, SCSI_ACTION_REGISTER, 0, 0, 10, PERSISTS), SENSE_INTERNAL_FAILURE);
    assert_int_equal(ask(host, SCSI_ACTION_READ_KEYS), 0);
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(persistent_reservations_survive_a_kill),
        cmocka_unit_test(damaged_file_keeps_the_disk_offline),
        cmocka_unit_test(clearing_cures_a_damaged_file),
        cmocka_unit_test(failed_save_changes_nothing), /* it removes the directory */
        RIG_TEST(each_type_admits_whom_it_should),
        RIG_TEST(wrong_keys_change_nothing),
        RIG_TEST(preemption_takes_over_and_tells_everyone),
        RIG_TEST(fencing_awaits_the_store_but_not_the_victim),
        RIG_TEST(registrations_reach_other_ports_and_hosts),
        RIG_TEST(reservation_moves_to_a_named_port),
        RIG_TEST(registrations_are_limited),
        RIG_TEST(the_two_kinds_of_reservation_exclude_each_other),
    };
    if (!mkdtemp(directory))
        return 1;
    snprintf(path, sizeof path, "%s/reservations", directory);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
