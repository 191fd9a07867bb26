/* Targets that change under the client, or that are less tidy than ours. */
#include "client/handle.h"
#include "iscsi/keys.h"
#include "mock_target.h"
#include "scsi/wire.h"

#include <errno.h>
#include <stdio.h>

#define URL MOCK_URL("iscsi", 1)
#define LUN_URL(lun) "iscsi://127.0.0.1:1/iqn.2026-12.test:mock/" #lun "?timeout=8"

static uint8_t block[MOCK_BLOCK_BYTES];

static struct script {
    uint32_t sense, blocks;
    unsigned login_status;
    const char *new_address;
    bool second_moves_too, hangs_up;
    uint64_t luns[200], last_lun;
    size_t lun_count;
    char offers[64];
} script;

static int set_up(void **state) {
    script = (struct script){0};
    return mock_set_up(state);
}

/* ---- Changes ---- */

/* One unit attention, for the next read or write. */
static bool announce(struct mock_connection *connection, const uint8_t *header) {
    int opcode = mock_command(header);
    if (opcode == SCSI_OP_READ_CAPACITY_10 && script.blocks) {
        uint8_t capacity[8];
        put_be64(capacity, (uint64_t)(script.blocks - 1) << 32 | MOCK_BLOCK_BYTES);
        mock_send_data(connection, header, capacity);
        mock_send_status(connection, header, SCSI_STATUS_GOOD, 0);
        return true;
    }
    if (!script.sense || (opcode != SCSI_OP_READ_10 && opcode != SCSI_OP_WRITE_10))
        return false;
    mock_send_status(connection, header, SCSI_STATUS_CHECK_CONDITION, script.sense);
    script.sense = 0;
    return true;
}

static void no_write_follows_an_attention_to_another_disk(void **state) {
    static const uint32_t senses[] = {
        SENSE_POWER_ON_OR_RESET, SENSE_BECAME_READY, SENSE_CAPACITY_CHANGED,
        SENSE_LUNS_CHANGED,      0x063f03,           0x06ff00};
    assert_int_equal(mock_open(URL, NULL), 0);
    mock.intercept = announce;
    for (size_t i = 0; i < array_length(senses); i++) {
        script.sense = senses[i];
        mock.paths[0].serial = "two";
        assert_int_equal(mock_write_block(9, 0), -ESTALE);
        assert_int_equal(mock_write_block(9, 0), -ESTALE);
        assert_int_equal(mock.content[0], 0);
        mock.paths[0].serial = "one";
        assert_int_equal(mock_read(block, sizeof block, 0), 0);
    }
}

static void a_read_behind_the_attention_does_not_succeed(void **state) {
    struct mock_request first, second;
    assert_int_equal(mock_open(URL, NULL), 0);
    mock.intercept = announce;
    script.sense = SENSE_POWER_ON_OR_RESET;
    mock.paths[0].serial = "two";
    assert_int_equal(penstock_queue_read(mock.disk, block, sizeof block, 0, MOCK_DONE(&first)), 0);
    assert_int_equal(penstock_queue_read(mock.disk, block, sizeof block, 0, MOCK_DONE(&second)), 0);
    assert_int_equal(mock_await(&second, 0), -ESTALE);
    assert_int_equal(mock_await(&first, 0), -ESTALE);
}

static void an_attention_that_a_raw_command_took_is_not_forgotten(void **state) {
    struct penstock_scsi command = {{SCSI_OP_READ_10, [8] = 1}, block, sizeof block};
    assert_int_equal(mock_open(URL, NULL), 0);
    mock.intercept = announce;
    script.sense = SENSE_POWER_ON_OR_RESET;
    mock.paths[0].serial = "two";
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_command(mock.disk, &command, MOCK_DONE(&mock_last))),
        0);
    assert_int_equal(command.status, SCSI_STATUS_CHECK_CONDITION);
    assert_int_equal(mock_write_block(9, 0), -ESTALE);
}

static void a_disk_that_has_grown_carries_on_and_one_that_has_shrunk_does_not(void **state) {
    assert_int_equal(mock_open(URL, NULL), 0);
    mock.intercept = announce;
    script = (struct script){SENSE_CAPACITY_CHANGED, 4096};
    assert_int_equal(mock_write_block(9, 0), 0);
    assert_int_equal(penstock_size(mock.disk), 4096 * MOCK_BLOCK_BYTES);
    script.blocks = 5000;
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_refresh(mock.disk, MOCK_DONE(&mock_last))), 0);
    assert_int_equal(penstock_size(mock.disk), 5000 * MOCK_BLOCK_BYTES);
    assert_string_equal(mock.journal, "write1 write1 ");
    script = (struct script){SENSE_CAPACITY_CHANGED, 4096};
    assert_int_equal(mock_write_block(9, 0), -ESTALE);
}

static bool announce_to_a_check(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != SCSI_OP_TEST_UNIT_READY)
        return false;
    mock_send_status(connection, header, SCSI_STATUS_CHECK_CONDITION, SENSE_POWER_ON_OR_RESET);
    mock.intercept = NULL;
    return true;
}

static void keep_notice(void *kept, const char *text) {
    (void)snprintf(kept, 256, "%s", text);
}

static void an_idle_disk_is_checked_and_a_power_on_is_passed_on(void **state) {
    static char notice[256];
    assert_int_equal(mock_open(URL, NULL), 0);
    penstock_on_notice(mock.disk, keep_notice, notice);
    mock.intercept = announce_to_a_check;
    mock_pass_time(SECOND_NS);
    assert_int_equal(mock_read(block, sizeof block, 0), 0);
    assert_mentions(notice, "powered on");
    mock.paths[0].serial = "two";
    mock_pass_time(SECOND_NS);
    assert_int_equal(mock_write_block(9, 0), -ESTALE);
    assert_int_equal(mock.content[0], 0);
}

/* ---- Logins ---- */

static void answer_login(struct mock_connection *connection, const uint8_t *header, unsigned status,
                         const char *text) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    mock_start_reply(reply, header, ISCSI_LOGIN_RESPONSE, 0);
    put_be16(reply + ISCSI_LOGIN_STATUS, status);
    char pairs[128];
    size_t length_bytes = (size_t)sprintf(pairs, "%s", text) + 1;
    for (char *space; (space = memchr(pairs, ' ', length_bytes));)
        *space = '\0';
    mock_send(connection, reply, pairs, *text ? length_bytes : 0);
}

static bool redirect(struct mock_connection *connection, const uint8_t *header) {
    if (iscsi_opcode(header) != ISCSI_LOGIN ||
        (connection->path != mock.paths && !script.second_moves_too))
        return false;
    answer_login(connection, header, script.login_status, script.new_address);
    return true;
}

static void open_through_a_move(unsigned status) {
    mock.intercept = redirect;
    script = (struct script){.login_status = status, .new_address = "TargetAddress=127.0.0.2:2,1"};
    assert_int_equal(mock_open(URL, NULL), 0);
}

static void ask_for_logout(struct mock_connection *connection) {
    uint8_t message[ISCSI_HEADER_BYTES];
    iscsi_start_header(message, ISCSI_ASYNC_MESSAGE, ISCSI_FINAL, ISCSI_NO_TAG);
    message[ISCSI_ASYNC_EVENT] = 1;
    mock_send(connection, message, NULL, 0);
    mock_pass_time(SECOND_NS);
}

static void after_a_temporary_move_a_login_starts_at_the_first_address(void **state) {
    open_through_a_move(ISCSI_LOGIN_MOVED_TEMPORARILY);
    for (int round = 0; round < 20; round++) {
        mock.journal[0] = '\0';
        ask_for_logout(mock.paths[1].connection);
        assert_int_equal(mock_write_block(1, 0), 0);
        assert_string_equal(mock.journal, "login1 login2 write2 ");
    }
}

static void a_permanent_move_is_kept_while_its_address_answers(void **state) {
    open_through_a_move(ISCSI_LOGIN_MOVED_PERMANENTLY);
    ask_for_logout(mock.paths[1].connection);
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "login2 write2 ");
    mock.intercept = NULL;
    mock.paths[1].refuses = true;
    ask_for_logout(mock.paths[1].connection);
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "login2 write2 login1 write1 ");
}

static void bad_moves_fail_the_open(void **state) {
    static const char *const cases[][2] = {
        {"TargetAddress=127.0.0.2:2,1", "more than 8 times"},
        {"TargetAddress=a/b", "no address"},
        {"", "does not say where"},
    };
    mock.intercept = redirect;
    for (size_t i = 0; i < array_length(cases); i++) {
        script = (struct script){.login_status = ISCSI_LOGIN_MOVED_TEMPORARILY,
                                 .new_address = cases[i][0],
                                 .second_moves_too = true};
        assert_int_equal(mock_open(URL, NULL), -EREMOTE);
        assert_mentions(mock_last.message, cases[i][1]);
    }
}

/* It believes any response, unless the script has a status for it. */
static bool want_md5_first(struct mock_connection *connection, const uint8_t *header) {
    if (iscsi_opcode(header) != ISCSI_LOGIN)
        return false;
    const char *text = (const char *)mock.intercepted_data;
    const char *offer = keys_find(text, iscsi_data_bytes(header), "CHAP_A");
    if (offer)
        sprintf(strchr(script.offers, '\0'), "%s;", offer);
    if (keys_find(text, iscsi_data_bytes(header), "AuthMethod"))
        answer_login(connection, header, 0, "AuthMethod=CHAP");
    else if (offer && *offer == '5')
        answer_login(connection, header, 0,
                     "CHAP_A=5 CHAP_I=1 CHAP_C=0x0123456789abcdef0123456789abcdef");
    else if (offer && script.hangs_up)
        mock_cut(connection);
    else if (offer || script.login_status)
        answer_login(connection, header, ISCSI_LOGIN_AUTHENTICATION_FAILED, "");
    else
        return false;
    return true;
}

static void a_target_that_wants_md5_first_is_offered_that(void **state) {
    mock.intercept = want_md5_first;
    script.login_status = ISCSI_LOGIN_AUTHENTICATION_FAILED;
    assert_int_equal(mock_open(URL "&user=me&secret=wrong", NULL), -EACCES);
    assert_string_equal(script.offers, "8,6,5,7;5;");
    script = (struct script){0};
    assert_int_equal(mock_open(URL "&user=me&secret=right&chap_algorithm=sha1", NULL), -EACCES);
    assert_string_equal(script.offers, "6;");
    script = (struct script){.hangs_up = true};
    assert_int_equal(mock_open(URL "&user=me&secret=right", NULL), 0);
    ask_for_logout(mock.paths[0].connection);
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(script.offers, "8,6,5,7;5;5;");
}

/* ---- LUNs ---- */

/* Like istgt, it never answers a request that is larger than its buffer. */
static bool have_luns(struct mock_connection *connection, const uint8_t *header) {
    uint8_t list[8 * KIB] = {0};
    if (mock_command(header) == SCSI_OP_REPORT_LUNS) {
        if (get_be32(header + ISCSI_EXPECTED_LENGTH) > sizeof list)
            return true;
        put_be32(list, 8 * script.lun_count);
        for (size_t i = 0; i < script.lun_count; i++)
            put_be64(list + 8 + 8 * i, script.luns[i] << 48);
        mock_send_data(connection, header, list);
        mock_send_status(connection, header, SCSI_STATUS_GOOD, 0);
        return true;
    }
    if (mock_command(header) < 0)
        return false;
    script.last_lun = get_be64(header + ISCSI_LUN) >> 48;
    for (size_t i = 0; i < script.lun_count; i++)
        if (script.luns[i] == script.last_lun)
            return false;
    mock_send_status(connection, header, SCSI_STATUS_CHECK_CONDITION, SENSE_NO_SUCH_LUN);
    return true;
}

static void expect_lun(const char *url, uint64_t wanted) {
    mock.intercept = have_luns;
    assert_int_equal(mock_open(url, NULL), 0);
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_int_equal(script.last_lun, wanted);
}

static void a_high_lun_is_sent_as_lio_lists_it(void **state) {
    script = (struct script){.luns = {0x412c, 0x012c}, .lun_count = 2};
    expect_lun(LUN_URL(300), 0x012c);
}

static void a_low_lun_is_sent_as_it_is_listed(void **state) {
    script = (struct script){.luns = {0x4005}, .lun_count = 1};
    mock.intercept = have_luns;
    assert_int_equal(mock_open(LUN_URL(6), NULL), -ENXIO);
    expect_lun(LUN_URL(5), 0x4005);
}

/* The first command of a high LUN's check is REPORT LUNS, so that one may take the attention. */
static bool announce_to_report_luns(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != SCSI_OP_REPORT_LUNS)
        return have_luns(connection, header);
    mock_send_status(connection, header, SCSI_STATUS_CHECK_CONDITION, SENSE_POWER_ON_OR_RESET);
    mock.intercept = have_luns;
    return true;
}

static void a_power_on_is_passed_on_from_the_check_of_a_high_lun(void **state) {
    static char notice[256];
    script = (struct script){.luns = {0x012c}, .lun_count = 1};
    expect_lun(LUN_URL(300), 0x012c);
    penstock_on_notice(mock.disk, keep_notice, notice);
    mock.intercept = announce_to_report_luns;
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_refresh(mock.disk, MOCK_DONE(&mock_last))), 0);
    assert_mentions(notice, "powered on");
    notice[0] = '\0';
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_refresh(mock.disk, MOCK_DONE(&mock_last))), 0);
    assert_string_equal(notice, "");
}

static void count_url(void *count, const char *url) {
    ++*(size_t *)count;
}

static void luns_are_listed_within_a_small_buffer(void **state) {
    size_t count = 0;
    for (; script.lun_count < array_length(script.luns); script.lun_count++)
        script.luns[script.lun_count] = script.lun_count;
    mock.intercept = have_luns;
    mock.disk->found = count_url; /* as penstock_discover does, which would block */
    mock.disk->found_context = &count;
    assert_int_equal(mock_open(LUN_URL(), NULL), 0);
    assert_int_equal(count, array_length(script.luns));
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, set_up, mock_tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(no_write_follows_an_attention_to_another_disk),
        TEST(a_read_behind_the_attention_does_not_succeed),
        TEST(an_attention_that_a_raw_command_took_is_not_forgotten),
        TEST(a_disk_that_has_grown_carries_on_and_one_that_has_shrunk_does_not),
        TEST(an_idle_disk_is_checked_and_a_power_on_is_passed_on),
        TEST(after_a_temporary_move_a_login_starts_at_the_first_address),
        TEST(a_permanent_move_is_kept_while_its_address_answers),
        TEST(bad_moves_fail_the_open),
        TEST(a_target_that_wants_md5_first_is_offered_that),
        TEST(a_high_lun_is_sent_as_lio_lists_it),
        TEST(a_low_lun_is_sent_as_it_is_listed),
        TEST(a_power_on_is_passed_on_from_the_check_of_a_high_lun),
        TEST(luns_are_listed_within_a_small_buffer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
