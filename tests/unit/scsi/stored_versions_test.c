/* Which version reservations are stored in. Release 0.1 reads version 1 and refuses any other. */
#include "base/crc32c.h"
#include "block/state/cluster_record.h"
#include "block/state/reservation_file.h"
#include "store/state_file.h"
#include "support/test.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum { VERSION_AT = 8 };

static const struct registrant iscsi_host = {.host_name = "host", .target_name = "target"};
static const struct registrant whole_host = {.kind = REGISTRANT_WHOLE_HOST,
                                             .spans_ports = true,
                                             .id = {1, [15] = 2},
                                             .host_name = "host",
                                             .target_name = "target"};
static struct draft *draft, *copy;
static char path[] = "/tmp/penstock-reservations-XXXXXX";

static int set_up(void **state) {
    draft = draft_create();
    copy = draft_create();
    draft_register(draft->reservations, &iscsi_host, 1);
    return 0;
}

static int tear_down(void **state) {
    draft_destroy(draft);
    draft_destroy(copy);
    return 0;
}

static void reserve_for_whole_host(void) {
    draft_register(draft->reservations, &whole_host, 2);
    draft_reserve(draft->reservations, reservations_find(draft->reservations, &whole_host),
                  WRITE_EXCLUSIVE);
}

static void preempt_whole_host(void) {
    draft_preempt(draft->reservations, reservations_find(draft->reservations, &iscsi_host),
                  WRITE_EXCLUSIVE, 2);
}

static void expect_whole_host_to_hold(struct reservations *reservations) {
    struct registrant at_other_gateway = whole_host;
    at_other_gateway.gateway = 3;
    assert_int_equal(reservations_conditions(reservations, &at_other_gateway), 0);
    assert_int_equal(reservations_conditions(reservations, &iscsi_host), STOP_WRITE_EXCLUDED);
}

static unsigned file_version(void) {
    struct error error;
    size_t length_bytes;
    assert_true(reservations_save(path, draft->reservations, &error));
    uint8_t *file = (uint8_t *)state_file_read(path, MIB, &length_bytes, &error);
    unsigned version = get_be32(file + VERSION_AT);
    free(file);
    return version;
}

/* Each of these two also decodes into `copy`. */
static unsigned record_version(void) {
    struct error error;
    struct cluster_record record = {.generation = 1};
    record.bytes = record_encode(draft, &record.length_bytes);
    assert_true(record_decode(&record, copy, &error));
    unsigned version = get_be32(record.bytes + VERSION_AT);
    free(record.bytes);
    return version;
}

static unsigned announcement_version(void) {
    size_t length_bytes;
    uint8_t *bytes = announcement_encode(draft, &length_bytes);
    announcement_decode(bytes, length_bytes, copy);
    unsigned version = bytes[0];
    free(bytes);
    return version;
}

static void a_file_has_version_2_only_with_a_whole_host(void **state) {
    struct error error;
    assert_int_equal(file_version(), 1);
    reserve_for_whole_host();
    assert_int_equal(file_version(), 2);
    struct reservations *loaded = reservations_load(path, &error);
    expect_whole_host_to_hold(loaded);
    free(loaded);
}

static void a_record_has_version_2_only_with_a_whole_host(void **state) {
    assert_int_equal(record_version(), 1);
    reserve_for_whole_host();
    assert_int_equal(record_version(), 2);
    expect_whole_host_to_hold(copy->reservations);
    preempt_whole_host();
    assert_int_equal(record_version(), 1);
}

static void an_announcement_has_version_2_only_if_it_names_a_whole_host(void **state) {
    reserve_for_whole_host();
    assert_int_equal(announcement_version(), 1);
    preempt_whole_host();
    assert_int_equal(announcement_version(), 2);
    assert_false(copy->notice.aborts_all);
    assert_true(reservations_find(copy->reservations, &whole_host)->preempted);
}

static void a_later_version_is_refused(void **state) {
    struct error error;
    struct cluster_record record = {.generation = 1};
    record.bytes = record_encode(draft, &record.length_bytes);
    size_t body_bytes = record.length_bytes - CRC32C_BYTES;
    put_be32(record.bytes + VERSION_AT, 3);
    crc32c_store(record.bytes + body_bytes, crc32c_add(CRC32C_START, record.bytes, body_bytes));
    assert_false(record_decode(&record, copy, &error));
    assert_int_equal(error.code, ENOTSUP);
    free(record.bytes);
}

#define VERSION_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        VERSION_TEST(a_file_has_version_2_only_with_a_whole_host),
        VERSION_TEST(a_record_has_version_2_only_with_a_whole_host),
        VERSION_TEST(an_announcement_has_version_2_only_if_it_names_a_whole_host),
        VERSION_TEST(a_later_version_is_refused),
    };
    close(mkstemp(path));
    int failed_count = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed_count;
}
