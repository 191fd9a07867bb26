/* Limits of the iSCSI target, at and just beyond the values in docs/reference/limits.md. */
#include "support/iscsi_rig.h"
#include "support/test.h"

#include <stdio.h>

static uint8_t header[ISCSI_HEADER_BYTES], data[256 * KIB + 1];

static unsigned status_of(const struct pdu *reply) {
    assert_non_null(reply);
    return get_be16(reply->header + ISCSI_LOGIN_STATUS);
}

static unsigned log_in_padded(const char *before, int zero_count, const char *after) {
    char keys[512];
    struct iscsi_host host = host_connect();
    (void)snprintf(keys, sizeof keys, "%s%0*d%s", before, zero_count, 0, after);
    unsigned status = status_of(host_login_step(&host, LOGIN_FINISH, keys));
    host_close(&host);
    return status;
}

static void a_long_name_or_key_fails_the_login(void **state) {
    static const struct {
        const char *before, *after;
        int limit_bytes;
    } rows[] = {{"SessionType=Discovery\nInitiatorName=", "\n", 223}, {RIG_NAMES, "=1\n", 63}};
    for (size_t i = 0; i < array_length(rows); i++) {
        assert_int_equal(log_in_padded(rows[i].before, rows[i].limit_bytes, rows[i].after), 0);
        assert_int_equal(log_in_padded(rows[i].before, rows[i].limit_bytes + 1, rows[i].after),
                         ISCSI_LOGIN_INITIATOR_ERROR);
    }
}

static void a_session_takes_no_second_connection(void **state) {
    struct iscsi_host first = host_connect(), second = host_connect();
    uint16_t session =
        get_be16(host_login_step(&first, LOGIN_FINISH, RIG_NAMES)->header + ISCSI_TSIH);
    login_header(&second, header, LOGIN_FINISH);
    put_be16(header + ISCSI_TSIH, session);
    host_send(&second, header, data, keys_from_lines(data, RIG_NAMES));
    assert_int_equal(status_of(host_receive(&second)), ISCSI_LOGIN_NO_SUCH_SESSION);
    host_expect_alive(&first);
    host_close(&first);
    host_close(&second);
}

static void bursts_are_negotiated_down(void **state) {
    struct iscsi_host host = host_connect();
    struct pdu *reply = host_login_step(
        &host, LOGIN_FINISH, RIG_NAMES "MaxBurstLength=1048577\nFirstBurstLength=262145\n");
    assert_string_equal(pdu_key(reply, "MaxBurstLength"), "1048576");
    assert_string_equal(pdu_key(reply, "FirstBurstLength"), "262144");
    host_close(&host);
}

static void a_pdu_beyond_the_segment_ends_the_connection(void **state) {
    struct iscsi_host host = host_log_in("FirstBurstLength=262144\n");
    transfer_header(&host, header, ISCSI_FINAL | ISCSI_WRITES, 0, 256 * KIB);
    host_send(&host, header, data, 256 * KIB);
    assert_int_equal(host_expect(&host, ISCSI_RESPONSE)->header[ISCSI_STATUS], 0);
    request_header(&host, header, ISCSI_NOP_OUT, ISCSI_FINAL);
    host_send(&host, header, data, 256 * KIB + 1);
    assert_true(host_was_dropped(&host));
    host_close(&host);
}

static void a_fifth_immediate_command_is_rejected(void **state) {
    struct iscsi_host host = host_log_in("");
    rig.store_is_held = true;
    for (int count = 0; count < 4 + 1; count++) {
        assert_null(host_receive(&host));
        transfer_header(&host, header, ISCSI_FINAL | ISCSI_READS, 0, 512);
        header[ISCSI_OPCODE] |= ISCSI_IMMEDIATE;
        host.cmd_sn--;
        host_send(&host, header, NULL, 0);
    }
    assert_int_equal(host_expect(&host, ISCSI_REJECT)->header[ISCSI_RESULT],
                     ISCSI_REJECT_TOO_MANY_IMMEDIATE);
    rig_release_store();
    for (int count = 0; count < 4; count++)
        host_expect(&host, ISCSI_DATA_IN);
    host_close(&host);
}

/* Each reset waits for the write that the store holds. */
static void a_seventeenth_management_request_is_rejected(void **state) {
    struct iscsi_host host = host_log_in("");
    rig.store_is_held = true;
    transfer_header(&host, header, ISCSI_FINAL | ISCSI_WRITES, 0, 512);
    host_send(&host, header, data, 512);
    for (int count = 0; count < 16 + 1; count++) {
        assert_null(host_receive(&host));
        request_header(&host, header, ISCSI_MANAGEMENT | ISCSI_IMMEDIATE,
                       ISCSI_FINAL | ISCSI_LUN_RESET);
        host_send(&host, header, NULL, 0);
    }
    assert_int_equal(host_expect(&host, ISCSI_MANAGEMENT_RESPONSE)->header[ISCSI_RESULT],
                     ISCSI_FUNCTION_REJECTED);
    rig_release_store();
    for (int count = 0; count < 16; count++)
        assert_int_equal(host_expect(&host, ISCSI_MANAGEMENT_RESPONSE)->header[ISCSI_RESULT],
                         ISCSI_FUNCTION_COMPLETE);
    host_close(&host);
}

#define on_rig(test) cmocka_unit_test_setup_teardown(test, rig_start, rig_stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        on_rig(a_long_name_or_key_fails_the_login),
        on_rig(a_session_takes_no_second_connection),
        on_rig(bursts_are_negotiated_down),
        on_rig(a_pdu_beyond_the_segment_ends_the_connection),
        on_rig(a_fifth_immediate_command_is_rejected),
        on_rig(a_seventeenth_management_request_is_rejected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
