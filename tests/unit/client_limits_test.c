/* Limits of the client, at and just beyond the values in docs/reference/limits.md. */
#include "client/handle.h"
#include "mock_target.h"
#include "scsi/wire.h"

#include <errno.h>

#define TCP_URL MOCK_URL("iscsi", 1)
#define ISER_URL MOCK_URL("iser", 1)

static uint8_t buffer[16 * MIB + MOCK_BLOCK_BYTES];

static struct script {
    uint32_t block_bytes, stated_blocks_max; /* what the disk says of itself */
    int opcode;                              /* of the commands that get unit attentions */
    unsigned repeats, seen_count;
    uint32_t longest_bytes;
} script;

static int set_up(void **state) {
    script = (struct script){.block_bytes = MOCK_BLOCK_BYTES};
    return mock_set_up(state);
}

/* ---- A large disk with a wide command window, which answers no read ---- */

static void enlarge(uint8_t *header, uint8_t *data, uint32_t data_bytes) {
    put_be32(header + ISCSI_MAX_CMD_SN, get_be32(header + ISCSI_EXP_CMD_SN) + 1000);
}

static bool answer_with(struct mock_connection *connection, const uint8_t *header,
                        const uint8_t *page) {
    mock_send_data(connection, header, page);
    mock_send_status(connection, header, SCSI_STATUS_GOOD, 0);
    return true;
}

static bool play_large_disk(struct mock_connection *connection, const uint8_t *header) {
    uint8_t page[256] = {0};
    if (mock_command(header) == SCSI_OP_READ_CAPACITY_10) {
        put_be32(page, 1 << 20);
        put_be32(page + 4, script.block_bytes);
        return answer_with(connection, header, page);
    }
    if (mock_command(header) == SCSI_OP_INQUIRY && header[ISCSI_CDB + 2] == 0xb0) {
        put_be32(page, 0x00b0003c);
        put_be32(page + 8, script.stated_blocks_max);
        return answer_with(connection, header, page);
    }
    if (mock_command(header) != SCSI_OP_READ_10)
        return false;
    script.seen_count++;
    script.longest_bytes = max32(script.longest_bytes, get_be32(header + ISCSI_EXPECTED_LENGTH));
    return true;
}

static int open_large_disk(const char *url) {
    mock.intercept = play_large_disk;
    mock.damage = enlarge;
    return mock_open(url, NULL);
}

static void ignore_result(void *context, int result) {
}

static void queue_reads(unsigned count, size_t length_bytes) {
    for (unsigned i = 0; i < count; i++)
        assert_int_equal(
            penstock_queue_read(mock.disk, buffer, length_bytes, 0, ignore_result, NULL), 0);
    mock_pass_time(SECOND_NS);
}

static void a_block_beyond_64_kib_fails_the_open(void **state) {
    script.block_bytes = 64 * KIB + 1;
    assert_int_equal(open_large_disk(TCP_URL), -EPROTO);
    script.block_bytes = 64 * KIB;
    assert_int_equal(open_large_disk(TCP_URL), 0);
}

static void a_long_request_is_split_and_a_long_command_refused(void **state) {
    static const struct {
        const char *url;
        uint32_t stated_blocks_max, limit_bytes;
    } rows[] = {{TCP_URL, 0, 512 * KIB},
                {TCP_URL, 100, 100 * MOCK_BLOCK_BYTES},
                {TCP_URL, UINT32_MAX, 16 * MIB},
                {ISER_URL, UINT32_MAX, 4 * MIB}};
    for (size_t i = 0; i < array_length(rows); i++) {
        script.stated_blocks_max = rows[i].stated_blocks_max;
        assert_int_equal(open_large_disk(rows[i].url), 0);
        struct penstock_scsi command = {.data = buffer, .length = rows[i].limit_bytes + 1};
        assert_int_equal(penstock_queue_command(mock.disk, &command, ignore_result, NULL), -EINVAL);
        queue_reads(1, rows[i].limit_bytes + MOCK_BLOCK_BYTES);
        assert_int_equal(script.seen_count, 2);
        assert_int_equal(script.longest_bytes, rows[i].limit_bytes);
        mock_tear_down(state);
        set_up(state);
    }
}

static void a_129th_command_waits(void **state) {
    assert_int_equal(open_large_disk(TCP_URL), 0);
    queue_reads(128 + 1, MOCK_BLOCK_BYTES);
    assert_int_equal(script.seen_count, 128);
}

static void commands_beyond_64_mib_wait(void **state) {
    script.stated_blocks_max = UINT32_MAX;
    assert_int_equal(open_large_disk(TCP_URL), 0);
    queue_reads(64 + 1, MIB);
    assert_int_equal(script.seen_count, 64);
}

/* ---- A target that repeats itself ---- */

static bool raise_attentions(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != script.opcode || !script.repeats)
        return false;
    script.repeats--;
    mock_send_status(connection, header, SCSI_STATUS_CHECK_CONDITION, SENSE_LUN_RESET);
    return true;
}

static void too_many_unit_attentions_fail_the_open_or_the_request(void **state) {
    mock.intercept = raise_attentions;
    script = (struct script){.opcode = SCSI_OP_READ_CAPACITY_10, .repeats = 31 + 1};
    assert_int_equal(mock_open(TCP_URL, NULL), -EIO);
    script.repeats = 31;
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    script = (struct script){.opcode = SCSI_OP_READ_10, .repeats = 15 + 1};
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), -EIO);
    script.repeats = 15;
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), 0);
}

static bool prolong_login(struct mock_connection *connection, const uint8_t *header) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    if (!script.repeats)
        return false;
    script.repeats--;
    mock_start_reply(reply, header, ISCSI_LOGIN_RESPONSE, 0);
    mock_send(connection, reply, NULL, 0);
    return true;
}

static void a_33rd_login_response_fails_the_login(void **state) {
    enum { ORDINARY_RESPONSES = 2 };
    mock.intercept = prolong_login;
    script.repeats = 32 + 1 - ORDINARY_RESPONSES;
    assert_int_equal(mock_open(TCP_URL, NULL), -EPROTO);
    script.repeats = 32 - ORDINARY_RESPONSES;
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
}

static bool send_malformed_reply(struct mock_connection *connection, const uint8_t *header) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    if (!script.repeats)
        return false;
    script.repeats--;
    mock_start_reply(reply, header, 0x3e, ISCSI_FINAL);
    mock_send(connection, reply, NULL, 0);
    return true;
}

static void a_third_protocol_error_in_a_row_fails_the_request(void **state) {
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock.intercept = send_malformed_reply;
    script.repeats = 2;
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), 0);
    script.repeats = 2 + 1;
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), -EPROTO);
    assert_true(mock_last.ended_ns - mock_last.started_ns < SECOND_NS);
}

/* Sends `repeats` bytes of empty pairs. */
static bool list_targets(struct mock_connection *connection, const uint8_t *header) {
    static const uint8_t text[8 * KIB];
    uint8_t reply[ISCSI_HEADER_BYTES];
    if (iscsi_opcode(header) != ISCSI_TEXT)
        return false;
    uint32_t length_bytes = min32(script.repeats, sizeof text);
    script.repeats -= length_bytes;
    mock_start_reply(reply, header, ISCSI_TEXT_RESPONSE, script.repeats ? 0 : ISCSI_FINAL);
    mock_send(connection, reply, text, length_bytes);
    return true;
}

static void ignore_target(void *context, const char *url) {
}

/* As penstock_discover does, which would block. */
static int discover(unsigned list_bytes) {
    script.repeats = list_bytes;
    mock.intercept = list_targets;
    mock.disk->found = ignore_target;
    return mock_open("iscsi://127.0.0.1:1", NULL);
}

static void a_list_of_targets_beyond_4_mib_fails_discovery(void **state) {
    assert_int_equal(discover(4 * MIB), 0);
    assert_int_equal(discover(4 * MIB + 1), -EMSGSIZE);
}

static void too_many_unit_attentions_fail_a_list_of_luns(void **state) {
    mock.intercept = raise_attentions;
    mock.disk->found = ignore_target;
    script = (struct script){.opcode = SCSI_OP_REPORT_LUNS, .repeats = 100};
    assert_int_equal(mock_open("iscsi://127.0.0.1:1/iqn.2026-12.test:mock", NULL), -EIO);
    assert_int_equal(100 - script.repeats, 7 + 1);
}

/* ---- The handle ---- */

static void a_17th_path_is_refused(void **state) {
    const char *urls[16 + 1];
    for (size_t i = 0; i < array_length(urls); i++)
        urls[i] = TCP_URL;
    assert_int_equal(penstock_queue_open(mock.disk, urls, 16 + 1, ignore_result, NULL), -EINVAL);
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_open(mock.disk, urls, 16, MOCK_DONE(&mock_last))), 0);
}

static void an_unanswered_logout_is_given_up_after_2_seconds(void **state) {
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock.paths[0].is_silent = true;
    client_start_destroy(mock.disk, MOCK_DONE(&mock_last));
    mock.disk = NULL;
    mock_await(&mock_last, 0);
    assert_int_equal((mock_last.ended_ns - mock_last.started_ns) / MILLISECOND_NS, 2000);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, mock_tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_block_beyond_64_kib_fails_the_open),
        TEST(a_long_request_is_split_and_a_long_command_refused),
        TEST(a_129th_command_waits),
        TEST(commands_beyond_64_mib_wait),
        TEST(too_many_unit_attentions_fail_the_open_or_the_request),
        TEST(a_33rd_login_response_fails_the_login),
        TEST(a_third_protocol_error_in_a_row_fails_the_request),
        TEST(a_list_of_targets_beyond_4_mib_fails_discovery),
        TEST(too_many_unit_attentions_fail_a_list_of_luns),
        TEST(a_17th_path_is_refused),
        TEST(an_unanswered_logout_is_given_up_after_2_seconds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
