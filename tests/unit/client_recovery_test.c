/* Timeouts, aborts, reconnection and fail-over. Each test runs over TCP and over iSER. */
#include "mock_target.h"
#include "scsi/wire.h"

#include <errno.h>

static const char *first_url, *second_url;
static uint8_t block[MOCK_BLOCK_BYTES];

static bool is_transfer(const uint8_t *header) {
    return mock_command(header) == SCSI_OP_READ_10 || mock_command(header) == SCSI_OP_WRITE_10 ||
           mock_command(header) == SCSI_OP_COMPARE_AND_WRITE;
}

static bool ignore_transfers(struct mock_connection *connection, const uint8_t *header) {
    return is_transfer(header);
}

static bool ignore_one_transfer(struct mock_connection *connection, const uint8_t *header) {
    if (is_transfer(header))
        mock.intercept = NULL;
    return !mock.intercept;
}

static bool cut_at_one_transfer(struct mock_connection *connection, const uint8_t *header) {
    if (ignore_one_transfer(connection, header))
        mock_cut(connection);
    return !mock.intercept;
}

static void expect_failure(int result, int code, const char *words) {
    assert_mentions(mock_last.message, words);
    assert_int_equal(result, -code);
}

/* ---- One path ---- */

static void a_silent_target_fails_the_open_in_time(void **state) {
    mock.paths[0].is_silent = true;
    expect_failure(mock_open(first_url, NULL), ETIMEDOUT, "no answer");
    mock.paths[0].is_silent = false;
    assert_int_equal(mock_open(first_url, NULL), 0);
}

static void a_target_that_falls_silent_fails_requests_in_time_and_is_tried_again(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.paths[0].is_silent = true;
    expect_failure(mock_read(block, sizeof block, 0), ETIMEDOUT, "timeout of 8 s");
    assert_true(mock_last.ended_ns - mock_last.started_ns > MOCK_TIMEOUT_NS * 9 / 10);
    expect_failure(mock_write_block(1, 0), ETIMEDOUT, "timeout of 8 s");
    mock.paths[0].is_silent = false;
    assert_int_equal(mock_write_block(2, 0), 0);
    assert_int_equal(mock.content[0], 2);
}

static void a_deep_queue_fails_as_a_whole_in_one_timeout(void **state) {
    static struct mock_request requests[500];
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = ignore_transfers;
    for (size_t i = 0; i < array_length(requests); i++)
        assert_int_equal(
            penstock_queue_read(mock.disk, block, sizeof block, 0, MOCK_DONE(&requests[i])), 0);
    for (size_t i = 0; i < array_length(requests); i++)
        assert_int_equal(mock_await(&requests[i], 0), -ETIMEDOUT);
}

static void an_overdue_command_is_aborted_before_it_is_sent_again(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = ignore_one_transfer;
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "write1 abort1 write1 ");
}

static void a_refused_abort_ends_the_session_before_the_write_is_sent_again(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = ignore_one_transfer;
    mock.management_result = ISCSI_FUNCTION_REJECTED;
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "write1 abort1 login1 write1 ");
}

static void a_lost_write_is_resent_after_its_session_is_reinstated(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = cut_at_one_transfer;
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "write1 login1 write1 ");
    assert_memory_equal(mock.connections[0]->isid, mock.connections[1]->isid,
                        sizeof mock.connections[0]->isid);
    assert_int_equal(mock.content[0], 1);
}

static void a_login_to_another_portal_group_is_no_reinstatement(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = cut_at_one_transfer;
    mock.paths[0].portal_group = 9;
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "write1 login1 reset1 write1 ");
}

static void a_request_waits_for_a_target_that_restarts(void **state) {
    struct mock_request request;
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.paths[0].refuses = true;
    mock_cut(mock.paths[0].connection);
    assert_int_equal(penstock_queue_flush(mock.disk, MOCK_DONE(&request)), 0);
    mock_pass_time(MOCK_TIMEOUT_NS * 3 / 4);
    mock.paths[0].refuses = false;
    assert_int_equal(mock_await(&request, 0), 0);
}

static void a_different_disk_at_the_same_url_gets_no_write(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = cut_at_one_transfer;
    mock.paths[0].serial = "other";
    expect_failure(mock_write_block(1, 0), ESTALE, "different disk");
    assert_string_equal(mock.journal, "write1 login1 ");
}

static void a_raw_command_is_never_sent_twice(void **state) {
    struct penstock_scsi command = {
        .cdb = {SCSI_OP_COMPARE_AND_WRITE}, .data = block, .length = sizeof block, .writes = 1};
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = cut_at_one_transfer;
    int result = penstock_queue_command(mock.disk, &command, MOCK_DONE(&mock_last));
    expect_failure(mock_await(&mock_last, result), ECONNRESET, "may or may not");
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "compare1 login1 write1 ");
}

static struct {
    uint8_t status;
    uint32_t sense;
    unsigned times;
} refusal;

static bool refuse_transfers(struct mock_connection *connection, const uint8_t *header) {
    if (!is_transfer(header) || !refusal.times)
        return false;
    refusal.times--;
    mock_send_status(connection, header, refusal.status, refusal.sense);
    return true;
}

static int write_against(uint8_t status, uint32_t sense, unsigned times) {
    mock.intercept = refuse_transfers;
    refusal.status = status;
    refusal.sense = sense;
    refusal.times = times;
    return mock_write_block(1, 0);
}

static bool stay_busy_then_announce_a_reset(struct mock_connection *connection,
                                            const uint8_t *header) {
    if (refusal.times == 1) {
        refusal.status = SCSI_STATUS_CHECK_CONDITION;
        refusal.sense = SENSE_LUN_RESET;
    }
    return refuse_transfers(connection, header);
}

static void passing_refusals_are_retried_and_lasting_ones_are_named(void **state) {
    enum { CHECK = SCSI_STATUS_CHECK_CONDITION };
    assert_int_equal(mock_open(first_url, NULL), 0);
    assert_int_equal(write_against(SCSI_STATUS_BUSY, 0, 20), 0);
    assert_int_equal(write_against(SCSI_STATUS_TASK_SET_FULL, 0, 20), 0);
    assert_int_equal(write_against(CHECK, SENSE_LUN_RESET, 3), 0);
    mock.intercept = stay_busy_then_announce_a_reset;
    refusal.status = SCSI_STATUS_BUSY;
    refusal.times = 20;
    assert_int_equal(mock_write_block(1, 0), 0);
    expect_failure(write_against(SCSI_STATUS_BUSY, 0, UINT32_MAX), ETIMEDOUT, "stayed busy");
    expect_failure(write_against(CHECK, SENSE_LUN_RESET, UINT32_MAX), EIO, "sense 6/29/03");
    expect_failure(write_against(CHECK, SENSE_WRITE_ERROR, 1), EIO, "medium error");
    expect_failure(write_against(CHECK, SENSE_SPACE_ALLOCATION_FAILED, 1), ENOSPC, "full");
    expect_failure(write_against(CHECK, SENSE_WRITE_PROTECTED, 1), EROFS, "write-protected");
    expect_failure(write_against(CHECK, SENSE_OFFLINE, 1), ENODEV, "offline");
    expect_failure(write_against(SCSI_STATUS_RESERVATION_CONFLICT, 0, 1), EBADE, "reserved");
}

static void a_plain_disk_gets_zeros_as_writes_and_durability_as_a_flush(void **state) {
    assert_int_equal(mock_open(first_url, NULL), 0);
    memset(mock.content, 1, 3 * sizeof block);
    int result = penstock_queue_zero(mock.disk, sizeof block, sizeof block, PENSTOCK_DURABLE,
                                     MOCK_DONE(&mock_last));
    assert_int_equal(mock_await(&mock_last, result), 0);
    assert_int_equal(mock.content[sizeof block] | mock.content[2 * sizeof block - 1], 0);
    assert_int_equal(mock.content[sizeof block - 1] & mock.content[2 * sizeof block], 1);
    result = penstock_queue_write(mock.disk, block, sizeof block, 0, PENSTOCK_DURABLE,
                                  MOCK_DONE(&mock_last));
    assert_int_equal(mock_await(&mock_last, result), 0);
    assert_string_equal(mock.journal, "write1 flush1 write1 flush1 ");
}

static void destroying_the_handle_cancels_what_is_unfinished(void **state) {
    struct mock_request requests[200], end;
    assert_int_equal(mock_open(first_url, NULL), 0);
    mock.intercept = ignore_transfers;
    for (size_t i = 0; i < array_length(requests); i++)
        assert_int_equal(
            penstock_queue_read(mock.disk, block, sizeof block, 0, MOCK_DONE(&requests[i])), 0);
    mock_pass_time(SECOND_NS);
    client_start_destroy(mock.disk, MOCK_DONE(&end));
    mock_await(&end, 0);
    mock.disk = NULL;
    for (size_t i = 0; i < array_length(requests); i++)
        assert_int_equal(requests[i].result, -ECANCELED);
}

/* ---- Two paths ---- */

static void paths_to_different_disks_are_refused(void **state) {
    mock.paths[1].serial = "other";
    expect_failure(mock_open(first_url, second_url), ESTALE, "different disk");
    mock.paths[0].serial = mock.paths[1].serial = "";
    expect_failure(mock_open(first_url, second_url), ESTALE, "no identity");
}

static void a_path_that_was_down_at_the_open_is_checked_before_use(void **state) {
    mock.paths[0].refuses = true;
    assert_int_equal(mock_open(first_url, second_url), 0);
    assert_int_equal(mock_write_block(1, 0), 0);
    mock.paths[0].refuses = false;
    mock.paths[0].serial = "other";
    mock.paths[1].refuses = true;
    mock_cut(mock.paths[1].connection);
    mock_pass_time(SECOND_NS);
    assert_true(mock_write_block(2, 0) < 0);
    assert_mentions(mock.journal, "login1");
    assert_null(strstr(mock.journal, "write1"));
}

static void a_read_fails_over_with_no_reset(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    mock.paths[0].is_silent = true;
    mock.content[0] = 7;
    assert_int_equal(mock_read(block, sizeof block, 0), 0);
    assert_int_equal(block[0], 7);
    assert_string_equal(mock.journal, "read1 login2 read2 ");
}

static void a_write_on_a_dead_path_is_resent_only_after_a_reset(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    mock.paths[0].is_silent = true;
    assert_int_equal(mock_write_block(1, 0), 0);
    assert_string_equal(mock.journal, "write1 login2 reset2 write2 ");
}

static void without_a_reset_the_write_fails_and_so_does_a_later_one_to_its_place(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    mock.paths[0].is_silent = true;
    mock.management_result = ISCSI_FUNCTION_NOT_SUPPORTED;
    expect_failure(mock_write_block(1, 0), EIO, "dead path");
    expect_failure(mock_write_block(2, 0), EIO, "dead path");
    assert_string_equal(mock.journal, "write1 login2 reset2 ");
    assert_int_equal(mock_write_block(3, MOCK_BLOCK_BYTES), 0);

    mock.paths[0].is_silent = false;
    mock.paths[1].is_silent = true;
    assert_int_equal(mock_read(block, sizeof block, 0), 0);
    assert_int_equal(mock_write_block(4, 0), 0);
}

static bool ignore_management(struct mock_connection *connection, const uint8_t *header) {
    return iscsi_opcode(header) == ISCSI_MANAGEMENT;
}

static void an_unanswered_reset_fences_nothing(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    mock.paths[0].is_silent = true;
    mock.intercept = ignore_management;
    assert_int_equal(mock_write_block(1, 0), -ETIMEDOUT);
    assert_mentions(mock.journal, "reset2");
    assert_null(strstr(mock.journal, "write2"));
}

static void a_write_that_timed_out_is_fenced_before_the_next(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    mock.paths[0].is_silent = mock.paths[1].is_silent = true;
    assert_int_equal(mock_write_block(1, 0), -ETIMEDOUT);
    mock_pass_time(10 * MOCK_TIMEOUT_NS);
    mock.paths[1].is_silent = false;
    assert_int_equal(mock_write_block(2, 0), 0);
    assert_mentions(mock.journal, "reset2 write2 ");
}

static void a_path_on_standby_is_left_for_the_other(void **state) {
    assert_int_equal(mock_open(first_url, second_url), 0);
    assert_int_equal(write_against(SCSI_STATUS_CHECK_CONDITION, SENSE_STANDBY, 1), 0);
    assert_string_equal(mock.journal, "write1 login2 write2 ");
}

static int use_tcp(void **state) {
    first_url = MOCK_URL("iscsi", 1);
    second_url = MOCK_URL("iscsi", 2);
    return 0;
}

static int use_iser(void **state) {
    first_url = MOCK_URL("iser", 1);
    second_url = MOCK_URL("iser", 2);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(a_silent_target_fails_the_open_in_time),
        MOCK_TEST(a_target_that_falls_silent_fails_requests_in_time_and_is_tried_again),
        MOCK_TEST(a_deep_queue_fails_as_a_whole_in_one_timeout),
        MOCK_TEST(an_overdue_command_is_aborted_before_it_is_sent_again),
        MOCK_TEST(a_refused_abort_ends_the_session_before_the_write_is_sent_again),
        MOCK_TEST(a_lost_write_is_resent_after_its_session_is_reinstated),
        MOCK_TEST(a_login_to_another_portal_group_is_no_reinstatement),
        MOCK_TEST(a_request_waits_for_a_target_that_restarts),
        MOCK_TEST(a_different_disk_at_the_same_url_gets_no_write),
        MOCK_TEST(a_raw_command_is_never_sent_twice),
        MOCK_TEST(passing_refusals_are_retried_and_lasting_ones_are_named),
        MOCK_TEST(a_plain_disk_gets_zeros_as_writes_and_durability_as_a_flush),
        MOCK_TEST(destroying_the_handle_cancels_what_is_unfinished),
        MOCK_TEST(paths_to_different_disks_are_refused),
        MOCK_TEST(a_path_that_was_down_at_the_open_is_checked_before_use),
        MOCK_TEST(a_read_fails_over_with_no_reset),
        MOCK_TEST(a_write_on_a_dead_path_is_resent_only_after_a_reset),
        MOCK_TEST(without_a_reset_the_write_fails_and_so_does_a_later_one_to_its_place),
        MOCK_TEST(an_unanswered_reset_fences_nothing),
        MOCK_TEST(a_write_that_timed_out_is_fenced_before_the_next),
        MOCK_TEST(a_path_on_standby_is_left_for_the_other),
    };
    return cmocka_run_group_tests_name("TCP", tests, use_tcp, NULL) +
           cmocka_run_group_tests_name("iSER", tests, use_iser, NULL);
}
