/* A target that breaks the protocol gets an error within the timeout, and reaches no memory but the
 * buffer of a command in progress. */
#include "base/random.h"
#include "iscsi/keys.h"
#include "mock_target.h"
#include "scsi/wire.h"

#include <errno.h>

enum { GUARD_BYTES = 4096, GUARD = 0x5a, JUNK = 0xee, DAMAGE_SEEDS = 150 };
#define TCP_URL MOCK_URL("iscsi", 1)
#define ISER_URL MOCK_URL("iser", 1)

static uint8_t arena[GUARD_BYTES + MOCK_BLOCK_BYTES + GUARD_BYTES];
static uint8_t *const buffer = arena + GUARD_BYTES;
static uint8_t junk[4096];

static int set_up(void **state) {
    memset(arena, GUARD, sizeof arena);
    memset(junk, JUNK, sizeof junk);
    return mock_set_up(state);
}

static int tear_down(void **state) {
    mock_tear_down(state);
    for (size_t i = 0; i < GUARD_BYTES; i++)
        if (arena[i] != GUARD || buffer[MOCK_BLOCK_BYTES + i] != GUARD)
            fail_msg("memory outside the buffer was changed");
    return 0;
}

static void expect_failure(int result, const char *words) {
    assert_true(result < 0);
    assert_mentions(mock_last.message, words);
}

static void expect_read_failure(const char *words) {
    expect_failure(mock_read(buffer, MOCK_BLOCK_BYTES, 0), words);
}

/* ---- Transfers over TCP ---- */

static const struct wrong_answer {
    bool to_write;
    uint8_t opcode, flags;
    uint32_t tag_change, offset_bytes, data_bytes, last_field;
    const char *words;
} wrong_answers[] =
    {
        {false, ISCSI_DATA_IN, .data_bytes = MOCK_BLOCK_BYTES + 4,
         .words = "outside the command's"},
        {false, ISCSI_DATA_IN, .offset_bytes = 4, .data_bytes = MOCK_BLOCK_BYTES,
         .words = "outside"},
        {false, ISCSI_DATA_IN, .offset_bytes = -4U, .data_bytes = 8, .words = "outside"},
        {false, ISCSI_DATA_IN, .tag_change = 1, .data_bytes = 8, .words = "no command"},
        {false, ISCSI_DATA_IN, .tag_change = -256U, .data_bytes = 8, .words = "no command"},
        {false, ISCSI_DATA_IN, .tag_change = 200, .data_bytes = 8, .words = "no command"},
        {false, ISCSI_DATA_IN, ISCSI_HAS_STATUS, .data_bytes = 8, .words = "less data"},
        {false, ISCSI_RESPONSE, .words = "less data"},
        {false, ISCSI_R2T, .last_field = 8, .words = "a request for data"},
        {false, ISCSI_MANAGEMENT_RESPONSE, .words = "no task management"},
        {false, ISCSI_LOGIN_RESPONSE, .words = "after the login"},
        {false, ISCSI_COMMAND, .words = "unexpected kind"},
        {false, ISCSI_REJECT, .words = "rejected"},
        {true, ISCSI_DATA_IN, .data_bytes = 8, .words = "outside"},
        {true, ISCSI_R2T, .last_field = MOCK_BLOCK_BYTES + 4, .words = "outside"},
        {true, ISCSI_R2T, .offset_bytes = MOCK_BLOCK_BYTES, .last_field = 4, .words = "outside"},
        {true, ISCSI_R2T, .offset_bytes = MOCK_BLOCK_BYTES, .last_field = -4U, .words = "outside"},
        {true, ISCSI_RESPONSE, ISCSI_UNDERFLOW, .last_field = -1U, .words = "less data"},
},
  *wrong;

static bool answer_wrongly(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != (wrong->to_write ? SCSI_OP_WRITE_10 : SCSI_OP_READ_10))
        return false;
    uint8_t reply[ISCSI_HEADER_BYTES];
    mock_start_reply(reply, header, wrong->opcode, ISCSI_FINAL | wrong->flags);
    put_be32(reply + ISCSI_TASK_TAG, get_be32(header + ISCSI_TASK_TAG) + wrong->tag_change);
    put_be32(reply + ISCSI_BUFFER_OFFSET, wrong->offset_bytes);
    put_be32(reply + ISCSI_DESIRED_LENGTH, wrong->last_field);
    mock_send(connection, reply, junk, wrong->data_bytes);
    return true;
}

static void each_wrong_answer_is_named_and_the_handle_recovers(void **state) {
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    for (wrong = wrong_answers; wrong < wrong_answers + array_length(wrong_answers); wrong++) {
        mock.intercept = answer_wrongly;
        if (wrong->to_write)
            expect_failure(mock_write_block(1, 0), wrong->words);
        else
            expect_read_failure(wrong->words);
        mock.intercept = NULL;
        assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), 0);
    }
}

static void claim_16_mib(uint8_t *header, uint8_t *data, uint32_t data_bytes) {
    put_be24(header + ISCSI_DATA_LENGTH, 0xffffff);
}

static void a_pdu_longer_than_agreed_is_refused(void **state) {
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock.damage = claim_16_mib;
    expect_read_failure("longer than was agreed");
}

static bool send_half_a_pdu(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != SCSI_OP_READ_10)
        return iscsi_opcode(header) != ISCSI_LOGIN && mock_command(header) < 0;
    uint8_t reply[ISCSI_HEADER_BYTES + 8] = {0};
    mock_start_reply(reply, header, ISCSI_DATA_IN, ISCSI_FINAL | ISCSI_HAS_STATUS);
    put_be24(reply + ISCSI_DATA_LENGTH, MOCK_BLOCK_BYTES);
    stream_copy(connection->pdus.stream, reply, sizeof reply);
    return true;
}

static void the_rest_of_a_late_pdu_does_not_reach_a_returned_buffer(void **state) {
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock.intercept = send_half_a_pdu;
    expect_read_failure("timeout");
    for (size_t i = 0; i < mock.connection_count; i++)
        if (mock.connections[i]->pdus.stream)
            stream_copy(mock.connections[i]->pdus.stream, junk, MOCK_BLOCK_BYTES - 8);
    mock_pass_time(SECOND_NS);
    assert_null(memchr(buffer, JUNK, MOCK_BLOCK_BYTES));
}

static void close_the_command_window(uint8_t *header, uint8_t *data, uint32_t data_bytes) {
    put_be32(header + ISCSI_MAX_CMD_SN, get_be32(header + ISCSI_EXP_CMD_SN) - 1);
}

static void a_command_window_that_never_opens_is_a_timeout(void **state) {
    mock.damage = close_the_command_window;
    expect_failure(mock_open(TCP_URL, NULL), "timed out");
}

static bool send_long_sense(struct mock_connection *connection, const uint8_t *header) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    mock_start_reply(reply, header, ISCSI_RESPONSE, ISCSI_FINAL);
    reply[ISCSI_STATUS] = SCSI_STATUS_CHECK_CONDITION;
    mock_send(connection, reply, junk, sizeof junk);
    return true;
}

static void sense_data_is_cut_to_its_room(void **state) {
    struct penstock_scsi command = {.cdb = {SCSI_OP_TEST_UNIT_READY}};
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock.intercept = send_long_sense;
    assert_int_equal(
        mock_await(&mock_last, penstock_queue_command(mock.disk, &command, MOCK_DONE(&mock_last))),
        0);
    assert_int_equal(command.sense_length, sizeof command.sense);
    mock.intercept = NULL;
}

/* ---- Login ---- */

static bool speak_http(struct mock_connection *connection, const uint8_t *header) {
    static const char page[] = "HTTP/1.1 400 Bad Request\r\nContent-Type: text/html\r\n\r\n";
    stream_copy(connection->pdus.stream, page, sizeof page);
    return true;
}

static struct {
    uint8_t flags;
    const char *text;
    uint32_t text_bytes;
} login_answer;

static bool answer_login(struct mock_connection *connection, const uint8_t *header) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    mock_start_reply(reply, header, ISCSI_LOGIN_RESPONSE, login_answer.flags);
    mock_send(connection, reply, login_answer.text, login_answer.text_bytes);
    return true;
}

#define OPEN_AGAINST(url, flag_bits, keys)                         \
    (login_answer.flags = (flag_bits), login_answer.text = (keys), \
     login_answer.text_bytes = sizeof(keys), mock.intercept = answer_login, mock_open(url, NULL))

static void a_login_that_makes_no_sense_is_named(void **state) {
    mock.intercept = speak_http;
    assert_int_equal(mock_open(TCP_URL, NULL), -EPROTO);
    expect_failure(OPEN_AGAINST(TCP_URL, 0, "A=b"), "without end");
    expect_failure(OPEN_AGAINST(TCP_URL, ISCSI_CONTINUE, "A=b"), "without end");
    expect_failure(OPEN_AGAINST(TCP_URL, 0, "no equals sign"), "malformed");
    expect_failure(OPEN_AGAINST(TCP_URL, ISCSI_TRANSIT | 3, "A=b"), "skips a step");
}

static char received_keys[sizeof mock.connections[0]->arriving];

static bool propose_rare_keys(struct mock_connection *connection, const uint8_t *header) {
    static const char keys[] = "IFMarkInt=1~8\0OFMarkInt=1~8\0TaskReporting=FastAbort,RFC3720\0"
                               "iSCSIProtocolLevel=2\0X#NodeArchitecture=mock\0X-private=1";
    uint8_t reply[ISCSI_HEADER_BYTES];
    if ((header[1] >> 2 & 3) != ISCSI_STAGE_OPERATIONAL)
        return false;
    uint32_t length_bytes = get_be24(header + ISCSI_DATA_LENGTH);
    for (uint32_t i = 0; i < length_bytes; i++)
        received_keys[i] = mock.intercepted_data[i] ? (char)mock.intercepted_data[i] : ' ';
    received_keys[length_bytes] = 0;
    mock_start_reply(reply, header, ISCSI_LOGIN_RESPONSE, ISCSI_STAGE_OPERATIONAL << 2);
    mock_send(connection, reply, keys, sizeof keys);
    return true;
}

static void standard_keys_are_understood(void **state) {
    mock.intercept = propose_rare_keys;
    expect_failure(mock_open(TCP_URL, NULL), "without end");
    assert_string_equal(received_keys, "IFMarkInt=Reject OFMarkInt=Reject TaskReporting=RFC3720 "
                                       "iSCSIProtocolLevel=1 X-private=NotUnderstood ");
}

static void a_request_to_negotiate_brings_a_new_login(void **state) {
    uint8_t request[ISCSI_HEADER_BYTES] = {0}, message[ISCSI_HEADER_BYTES];
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    mock_start_reply(message, request, ISCSI_ASYNC_MESSAGE, ISCSI_FINAL);
    message[ISCSI_ASYNC_EVENT] = 4;
    mock_send(mock.paths[0].connection, message, NULL, 0);
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), 0);
    assert_mentions(mock.journal, "login1");
}

static void a_target_cannot_dodge_mutual_chap(void **state) {
    static const char url[] = TCP_URL "&user=u&secret=s&target_user=t&target_secret=hush";
    enum { MOVES_ON = ISCSI_TRANSIT | ISCSI_STAGE_OPERATIONAL };
    expect_failure(OPEN_AGAINST(url, MOVES_ON, "AuthMethod=None"), "does not use CHAP");
    expect_failure(OPEN_AGAINST(url, MOVES_ON, "AuthMethod=CHAP"), "skips a step");
    expect_failure(OPEN_AGAINST(url, 0, "AuthMethod=CHAP\0CHAP_A=99"), "none of the offered");
    expect_failure(
        OPEN_AGAINST(
            url, 0,
            "AuthMethod=CHAP\0CHAP_A=5\0CHAP_I=1\0CHAP_C=0x0123456789abcdef0123456789abcdef"),
        "second challenge");
}

static void claim_empty_blocks(uint8_t *header, uint8_t *data, uint32_t data_bytes) {
    if (iscsi_opcode(header) == ISCSI_DATA_IN && data_bytes == 8)
        put_be32(data + 4, 0);
}

static void an_impossible_block_size_is_refused(void **state) {
    mock.damage = claim_empty_blocks;
    expect_failure(mock_open(TCP_URL, NULL), "impossible");
}

static void a_target_s_text_cannot_drive_a_terminal(void **state) {
    mock.paths[0].serial = "a\033[2Jb\n";
    assert_int_equal(mock_open(TCP_URL, NULL), 0);
    assert_string_equal(penstock_property(mock.disk, "serial"), "a?[2Jb?");
}

/* ---- iSER ---- */

static int64_t write_shift_bytes;

static bool write_beside_the_buffer(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) != SCSI_OP_READ_10)
        return false;
    struct remote_segment segment = connection->read_buffer;
    assert_int_equal(segment.address, (uintptr_t)buffer);
    segment.address += write_shift_bytes;
    mock_write_remote(connection, segment, junk);
    return true;
}

static void an_rdma_write_beside_the_buffer_ends_the_connection(void **state) {
    assert_int_equal(mock_open(ISER_URL, NULL), 0);
    mock.intercept = write_beside_the_buffer;
    for (write_shift_bytes = -1; write_shift_bytes <= 1; write_shift_bytes += 2)
        assert_true(mock_read(buffer, MOCK_BLOCK_BYTES, 0) < 0);
}

static void a_key_is_dead_once_its_read_has_ended(void **state) {
    assert_int_equal(mock_open(ISER_URL, NULL), 0);
    assert_int_equal(mock_read(buffer, MOCK_BLOCK_BYTES, 0), 0);
    struct mock_connection *connection = mock.paths[0].connection;
    mock_write_remote(connection, connection->read_buffer, junk);
    mock_pass_time(SECOND_NS);
    assert_null(memchr(buffer, JUNK, MOCK_BLOCK_BYTES));
    assert_null(connection->channel);
}

static bool send_a_stub(struct mock_connection *connection, const uint8_t *header) {
    if (mock_command(header) == SCSI_OP_READ_10)
        mock_send_message(connection, junk, ISER_PDU_BYTES - 1, 0);
    return mock_command(header) == SCSI_OP_READ_10;
}

static bool invalidate_with_a_ping(struct mock_connection *connection, const uint8_t *header) {
    uint8_t message[ISER_PDU_BYTES] = {ISER_CONTROL};
    mock_start_reply(message + ISER_HEADER_BYTES, header, ISCSI_NOP_IN, ISCSI_FINAL);
    if (mock_command(header) == SCSI_OP_READ_10)
        mock_send_message(connection, message, sizeof message, connection->read_buffer.key);
    return mock_command(header) == SCSI_OP_READ_10;
}

static void malformed_iser_messages_are_named(void **state) {
    assert_int_equal(mock_open(ISER_URL, NULL), 0);
    mock.intercept = send_a_stub;
    expect_read_failure("malformed iSER");
    mock.intercept = invalidate_with_a_ping;
    expect_read_failure("invalidation");
    mock.intercept = NULL;
    mock.damage = claim_16_mib;
    expect_read_failure("malformed iSER");
}

/* ---- Anything else ---- */

static struct seeded generator;

static void damage_some(uint8_t *header, uint8_t *data, uint32_t data_bytes) {
    if (seeded_below(&generator, 12))
        return;
    bool in_data = data_bytes && seeded_below(&generator, 3) == 0;
    uint8_t *byte = in_data ? data + seeded_below(&generator, data_bytes)
                            : header + seeded_below(&generator, ISCSI_HEADER_BYTES);
    *byte ^= 1 << seeded_below(&generator, 8);
}

static void every_request_ends_whichever_bits_are_flipped(void **state) {
    unsigned failures = 0, successes = 0;
    for (uint64_t seed = 0; seed < DAMAGE_SEEDS; seed++) {
        generator.state = seed;
        mock.damage = damage_some;
        failures += mock_open(seed % 2 ? ISER_URL : TCP_URL, NULL) < 0;
        for (int i = 0; i < 20 && penstock_block_size(mock.disk) == MOCK_BLOCK_BYTES; i++) {
            int result = i % 2 ? mock_read(buffer, MOCK_BLOCK_BYTES, 0) : mock_write_block(1, 0);
            *(result < 0 ? &failures : &successes) += 1;
        }
        tear_down(state);
        set_up(state);
    }
    assert_true(failures > 0 && successes > failures);
}

#define GUARDED_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        GUARDED_TEST(each_wrong_answer_is_named_and_the_handle_recovers),
        GUARDED_TEST(a_pdu_longer_than_agreed_is_refused),
        GUARDED_TEST(the_rest_of_a_late_pdu_does_not_reach_a_returned_buffer),
        GUARDED_TEST(a_command_window_that_never_opens_is_a_timeout),
        GUARDED_TEST(sense_data_is_cut_to_its_room),
        GUARDED_TEST(a_login_that_makes_no_sense_is_named),
        GUARDED_TEST(standard_keys_are_understood),
        GUARDED_TEST(a_request_to_negotiate_brings_a_new_login),
        GUARDED_TEST(a_target_cannot_dodge_mutual_chap),
        GUARDED_TEST(an_impossible_block_size_is_refused),
        GUARDED_TEST(a_target_s_text_cannot_drive_a_terminal),
        GUARDED_TEST(an_rdma_write_beside_the_buffer_ends_the_connection),
        GUARDED_TEST(a_key_is_dead_once_its_read_has_ended),
        GUARDED_TEST(malformed_iser_messages_are_named),
        GUARDED_TEST(every_request_ends_whichever_bits_are_flipped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
