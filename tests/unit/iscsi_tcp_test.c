/* The iSCSI target's full feature phase over TCP, against a raw host. */
#include "iscsi/target/connection.h"
#include "support/iscsi_rig.h"
#include "support/test.h"

#include <stdlib.h>
#include <unistd.h>

#define DIGESTS "HeaderDigest=CRC32C\nDataDigest=CRC32C\n"
enum { READS = ISCSI_FINAL | ISCSI_READS, WRITES = ISCSI_FINAL | ISCSI_WRITES };

static uint8_t header[ISCSI_HEADER_BYTES], pattern[3 * MIB];
static const uint8_t zeroes[8 * KIB];

static void send_data_out(struct iscsi_host *host, uint32_t tag, uint32_t transfer_tag,
                          uint32_t offset_bytes, uint32_t end_bytes, uint32_t segment_bytes) {
    for (uint32_t data_sn = 0; offset_bytes < end_bytes; data_sn++) {
        uint32_t length_bytes = min32(segment_bytes, end_bytes - offset_bytes);
        iscsi_start_header(header, ISCSI_DATA_OUT,
                           offset_bytes + length_bytes == end_bytes ? ISCSI_FINAL : 0, tag);
        put_be32(header + ISCSI_TRANSFER_TAG, transfer_tag);
        put_be32(header + ISCSI_DATA_SN, data_sn);
        put_be32(header + ISCSI_BUFFER_OFFSET, offset_bytes);
        host_send(host, header, pattern + offset_bytes, length_bytes);
        offset_bytes += length_bytes;
    }
}

/* Answers each R2T, and returns the PDU that follows them. */
static struct pdu *serve_r2ts(struct iscsi_host *host, uint32_t burst_bytes_max) {
    struct pdu *pdu;
    while ((pdu = host_receive(host)) && iscsi_opcode(pdu->header) == ISCSI_R2T) {
        uint32_t offset_bytes = get_be32(pdu->header + ISCSI_BUFFER_OFFSET);
        uint32_t length_bytes = get_be32(pdu->header + ISCSI_DESIRED_LENGTH);
        assert_in_range(length_bytes, 1, burst_bytes_max);
        send_data_out(host, get_be32(pdu->header + ISCSI_TASK_TAG),
                      get_be32(pdu->header + ISCSI_TRANSFER_TAG), offset_bytes,
                      offset_bytes + length_bytes, 50001);
    }
    return pdu;
}

static void expect_good(const struct pdu *pdu) {
    assert_non_null(pdu);
    assert_int_equal(iscsi_opcode(pdu->header), ISCSI_RESPONSE);
    assert_int_equal(pdu->header[ISCSI_STATUS], 0);
    assert_int_equal(get_be32(pdu->header + ISCSI_DATA_SN), 0); /* R2Ts do not count */
}

static void digests_cover_the_padding_of_short_replies(void **state) {
    struct iscsi_host host = host_log_in(DIGESTS);
    assert_true(host.header_digest && host.data_digest);
    for (uint32_t length_bytes = 5; length_bytes <= 7; length_bytes++) {
        request_header(&host, header, ISCSI_COMMAND, READS);
        put_be32(header + ISCSI_EXPECTED_LENGTH, length_bytes);
        header[ISCSI_CDB] = 0x12; /* INQUIRY */
        header[ISCSI_CDB + 4] = length_bytes;
        host_send(&host, header, NULL, 0);
        assert_int_equal(host_expect(&host, ISCSI_DATA_IN)->data_bytes, length_bytes);

        request_header(&host, header, ISCSI_NOP_OUT, ISCSI_FINAL);
        host_send(&host, header, pattern, length_bytes);
        assert_memory_equal(host_expect(&host, ISCSI_NOP_IN)->data, pattern, length_bytes);
    }
    host_close(&host);
}

static void immediate_data_of_every_length_reaches_the_store_aligned(void **state) {
    struct iscsi_host host = host_log_in("");
    for (uint32_t immediate_bytes = 0; immediate_bytes <= 2048; immediate_bytes++) {
        memset(rig.medium, 0, 2048);
        transfer_header(&host, header, WRITES, 0, 2048);
        host_send(&host, header, pattern, immediate_bytes);
        expect_good(serve_r2ts(&host, 2048));
        assert_memory_equal(rig.medium, pattern, 2048);
    }
    assert_int_equal(rig.misaligned_requests, 0);
    host_close(&host);
}

static void a_write_joins_immediate_unsolicited_and_solicited_data(void **state) {
    struct iscsi_host host = host_log_in(DIGESTS "InitialR2T=No\nFirstBurstLength=20000\n"
                                                 "MaxBurstLength=100000\n");
    host.fragment_bytes = 3001;
    transfer_header(&host, header, ISCSI_WRITES, 512, sizeof pattern);
    host_send(&host, header, pattern, 1001);
    send_data_out(&host, host.tag, ISCSI_NO_TAG, 1001, 20000, 4097);
    expect_good(serve_r2ts(&host, 100000));
    assert_memory_equal(rig.medium + 512, pattern, sizeof pattern);
    host_close(&host);
}

static void a_read_keeps_to_the_hosts_segment_and_burst(void **state) {
    struct iscsi_host host =
        host_log_in(DIGESTS "MaxRecvDataSegmentLength=30001\nMaxBurstLength=100000\n");
    memcpy(rig.medium, pattern, sizeof pattern);
    transfer_header(&host, header, READS, 0, sizeof pattern);
    host_send(&host, header, NULL, 0);
    for (uint32_t offset_bytes = 0, burst_bytes = 0, data_sn = 0; offset_bytes < sizeof pattern;) {
        struct pdu *pdu = host_expect(&host, ISCSI_DATA_IN);
        assert_in_range(pdu->data_bytes, 1, 30001);
        assert_int_equal(get_be32(pdu->header + ISCSI_DATA_SN), data_sn++);
        assert_int_equal(get_be32(pdu->header + ISCSI_BUFFER_OFFSET), offset_bytes);
        assert_memory_equal(pdu->data, pattern + offset_bytes, pdu->data_bytes);
        offset_bytes += pdu->data_bytes;
        burst_bytes += pdu->data_bytes;
        assert_true(burst_bytes <= 100000);
        if (pdu->header[ISCSI_FLAGS] & ISCSI_FINAL)
            burst_bytes = 0;
        assert_int_equal(pdu->header[ISCSI_FLAGS] & ISCSI_HAS_STATUS,
                         offset_bytes == sizeof pattern);
    }
    host_close(&host);
}

static void a_host_may_lower_its_segment_after_the_login(void **state) {
    uint8_t keys[64];
    struct iscsi_host host = host_log_in("");
    request_header(&host, header, ISCSI_TEXT, ISCSI_FINAL);
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
    host_send(&host, header, keys,
              keys_from_lines(keys, "MaxRecvDataSegmentLength=512\nInitiatorAlias=new\n"));
    assert_int_equal(host_expect(&host, ISCSI_TEXT_RESPONSE)->data_bytes, 0);
    transfer_header(&host, header, READS, 0, 1024);
    host_send(&host, header, NULL, 0);
    assert_int_equal(host_expect(&host, ISCSI_DATA_IN)->data_bytes, 512);
    host_close(&host);
}

static void residuals_tell_underflow_from_overflow(void **state) {
    static const uint32_t cases[][3] = {{1500, ISCSI_UNDERFLOW, 476}, {1000, ISCSI_OVERFLOW, 24}};
    struct iscsi_host host = host_log_in("");
    for (size_t i = 0; i < array_length(cases); i++) {
        transfer_header(&host, header, READS, 0, 1024);
        put_be32(header + ISCSI_EXPECTED_LENGTH, cases[i][0]);
        host_send(&host, header, NULL, 0);
        struct pdu *pdu = host_expect(&host, ISCSI_DATA_IN);
        assert_int_equal(pdu->data_bytes, min32(cases[i][0], 1024));
        assert_int_equal(pdu->header[ISCSI_FLAGS] & (ISCSI_UNDERFLOW | ISCSI_OVERFLOW),
                         cases[i][1]);
        assert_int_equal(get_be32(pdu->header + ISCSI_RESIDUAL), cases[i][2]);
    }
    host_close(&host);
}

static void damaged_write_data_never_reaches_the_disk(void **state) {
    struct iscsi_host host = host_log_in(DIGESTS);
    transfer_header(&host, header, WRITES, 0, 4096);
    host_send(&host, header, NULL, 0);
    host.damaged_byte = 1000;
    assert_int_equal(serve_r2ts(&host, 4096)->header[ISCSI_RESULT], ISCSI_REJECT_DATA_DIGEST);
    struct pdu *pdu = host_expect(&host, ISCSI_RESPONSE);
    assert_int_equal(pdu->header[ISCSI_STATUS], 0x02);
    assert_int_equal(pdu->data[2 + 2], 0x0b); /* ABORTED COMMAND */

    transfer_header(&host, header, WRITES, 0, 4096);
    host.damaged_byte = 1000;
    host_send(&host, header, pattern, 4096);
    assert_true(host_was_dropped(&host));
    assert_memory_equal(rig.medium, zeroes, 4096);
    host_close(&host);
}

static void commands_beyond_max_cmd_sn_are_ignored(void **state) {
    struct iscsi_host host = host_log_in("");
    rig.store_is_held = true;
    for (int i = 0; i < ISCSI_COMMANDS_MAX + 1; i++) {
        transfer_header(&host, header, READS, 0, 512);
        host_send(&host, header, NULL, 0);
    }
    host_expect_alive(&host);
    rig_release_store();
    struct pdu *pdu = NULL;
    for (int i = 0; i < ISCSI_COMMANDS_MAX; i++)
        pdu = host_expect(&host, ISCSI_DATA_IN);
    assert_int_equal(get_be32(pdu->header + ISCSI_EXP_CMD_SN), host.cmd_sn - 1);
    assert_int_equal(get_be32(pdu->header + ISCSI_MAX_CMD_SN),
                     host.cmd_sn + ISCSI_COMMANDS_MAX - 2);
    assert_null(host_receive(&host));
    host_close(&host);
}

static void manage(struct iscsi_host *host, enum iscsi_function function, uint32_t tag) {
    request_header(host, header, ISCSI_MANAGEMENT | ISCSI_IMMEDIATE, ISCSI_FINAL | function);
    put_be32(header + ISCSI_REFERENCED_TAG, tag);
    put_be32(header + ISCSI_REF_CMD_SN, host->cmd_sn - 1);
    host_send(host, header, NULL, 0);
}

static void expect_result(struct iscsi_host *host, enum iscsi_function_result result) {
    assert_int_equal(host_expect(host, ISCSI_MANAGEMENT_RESPONSE)->header[ISCSI_RESULT], result);
}

static void an_aborted_write_drops_its_late_data_and_gets_no_reply(void **state) {
    struct iscsi_host host = host_log_in("");
    transfer_header(&host, header, WRITES, 0, 4096);
    host_send(&host, header, NULL, 0);
    uint32_t tag = host.tag;
    uint32_t transfer_tag = get_be32(host_expect(&host, ISCSI_R2T)->header + ISCSI_TRANSFER_TAG);
    manage(&host, ISCSI_ABORT_TASK, tag);
    expect_result(&host, ISCSI_FUNCTION_COMPLETE);
    send_data_out(&host, tag, transfer_tag, 0, 4096, 4096);
    manage(&host, ISCSI_ABORT_TASK, tag);
    expect_result(&host, ISCSI_FUNCTION_NO_SUCH_TASK);
    assert_memory_equal(rig.medium, zeroes, 4096);
    host_close(&host);
}

/* RFC 7143 section 11.5.1 tells a host to end its bursts quickly after such a request. */
static void a_host_may_cut_a_burst_short_behind_a_reset(void **state) {
    static const enum iscsi_function functions[] = {ISCSI_ABORT_TASK_SET, ISCSI_CLEAR_TASK_SET,
                                                    ISCSI_LUN_RESET};
    for (size_t i = 0; i < array_length(functions); i++) {
        uint8_t pdus[2][ISCSI_HEADER_BYTES];
        struct iscsi_host host = host_log_in("");
        transfer_header(&host, header, WRITES, 0, 4096);
        host_send(&host, header, NULL, 0);
        iscsi_start_header(pdus[1], ISCSI_DATA_OUT, ISCSI_FINAL, host.tag);
        memcpy(pdus[1] + ISCSI_TRANSFER_TAG,
               host_expect(&host, ISCSI_R2T)->header + ISCSI_TRANSFER_TAG, 4);
        request_header(&host, pdus[0], ISCSI_MANAGEMENT | ISCSI_IMMEDIATE,
                       ISCSI_FINAL | functions[i]);
        assert_int_equal(write(host.fd, pdus, sizeof pdus), sizeof pdus);
        rig_run_until_idle();
        expect_result(&host, ISCSI_FUNCTION_COMPLETE);
        host_expect_alive(&host);
        host_close(&host);
    }
}

static void a_management_request_cannot_be_aborted(void **state) {
    struct iscsi_host host = host_log_in("");
    rig.store_is_held = true;
    transfer_header(&host, header, WRITES, 0, 512);
    host_send(&host, header, pattern, 512);
    manage(&host, ISCSI_LUN_RESET, ISCSI_NO_TAG);
    manage(&host, ISCSI_ABORT_TASK, host.tag);
    expect_result(&host, ISCSI_FUNCTION_REJECTED);
    rig_release_store();
    expect_result(&host, ISCSI_FUNCTION_COMPLETE);
    host_close(&host);
}

static void a_reset_and_a_logout_wait_for_a_write_in_the_store(void **state) {
    struct iscsi_host host = host_log_in("");
    for (int logs_out = 0; logs_out < 2; logs_out++) {
        rig.store_is_held = true;
        transfer_header(&host, header, WRITES, 0, 512);
        host_send(&host, header, pattern, 512);
        if (logs_out) {
            request_header(&host, header, ISCSI_LOGOUT, ISCSI_FINAL);
            host_send(&host, header, NULL, 0);
        } else {
            manage(&host, ISCSI_LUN_RESET, ISCSI_NO_TAG);
        }
        assert_null(host_receive(&host));
        rig_release_store();
        struct pdu *pdu =
            host_expect(&host, logs_out ? ISCSI_LOGOUT_RESPONSE : ISCSI_MANAGEMENT_RESPONSE);
        assert_int_equal(pdu->header[ISCSI_RESULT], 0);
        assert_int_equal(host_was_dropped(&host), logs_out);
        host_close(&host);
        host = host_log_in("");
    }
    host_close(&host);
}

static void a_host_that_withholds_write_data_is_dropped(void **state) {
    struct iscsi_host host = host_log_in("");
    transfer_header(&host, header, WRITES, 0, 4096);
    host_send(&host, header, NULL, 0);
    host_expect(&host, ISCSI_R2T);
    rig_wait(ISCSI_DATA_TIMEOUT_NS - SECOND_NS);
    assert_false(host_was_dropped(&host));
    rig_wait(6 * SECOND_NS);
    assert_true(host_was_dropped(&host));
    host_close(&host);
}

static void send_compare_and_write(struct iscsi_host *host) {
    static const uint8_t blocks[1024] = {[512] = 1};
    request_header(host, header, ISCSI_COMMAND, WRITES | ISCSI_SIMPLE);
    put_be32(header + ISCSI_EXPECTED_LENGTH, sizeof blocks);
    header[ISCSI_CDB] = 0x89;
    header[ISCSI_CDB + 13] = 1;
    host_send(host, header, blocks, sizeof blocks);
}

static void a_write_that_is_kept_open_holds_up_no_other_host(void **state) {
    struct iscsi_host host = host_log_in(""), other = host_log_in("");
    transfer_header(&host, header, WRITES, 0, 4096);
    host_send(&host, header, NULL, 0);
    host_expect(&host, ISCSI_R2T);
    send_compare_and_write(&other);
    assert_int_equal(host_expect(&other, ISCSI_RESPONSE)->header[ISCSI_STATUS], 0);
    request_header(&other, header, ISCSI_MANAGEMENT | ISCSI_IMMEDIATE, ISCSI_FINAL | 5);
    host_send(&other, header, NULL, 0); /* LUN RESET */
    assert_int_equal(host_expect(&other, ISCSI_MANAGEMENT_RESPONSE)->header[2], 0);
    host_close(&host);
    host_close(&other);
}

enum { QUEUED_READS = 100 };

static struct iscsi_host host_with_unread_data(void) {
    struct iscsi_host host = host_log_in("MaxRecvDataSegmentLength=262144\n");
    for (int count = 0; count < QUEUED_READS; count++) {
        transfer_header(&host, header, ISCSI_FINAL | ISCSI_READS, 0, 256 * KIB);
        host_send(&host, header, NULL, 0);
    }
    return host;
}

static void a_host_that_stops_reading_loses_its_zero_copy_sends(void **state) {
    struct iscsi_host other = host_log_in(""), host = host_with_unread_data();
    rig_wait(10 * SECOND_NS);
    assert_int_equal(rig.shard.peer_count, 2);
    send_compare_and_write(&other);
    rig_wait(2 * SECOND_NS - MILLISECOND_NS);
    assert_null(host_receive(&other));
    rig_wait(2 * MILLISECOND_NS);
    assert_int_equal(host_expect(&other, ISCSI_RESPONSE)->header[ISCSI_STATUS], 0);
    assert_int_equal(rig.shard.peer_count, 1);
    host_close(&host);
    host_close(&other);
}

static void a_slow_reader_keeps_its_zero_copy_sends(void **state) {
    struct iscsi_host other = host_log_in(""), host = host_with_unread_data();
    send_compare_and_write(&other);
    for (int count = 0; count < QUEUED_READS; count++) {
        assert_int_equal(host_expect(&host, ISCSI_DATA_IN)->data[0], 0);
        rig_wait(SECOND_NS / 10);
    }
    assert_int_equal(host_expect(&other, ISCSI_RESPONSE)->header[ISCSI_STATUS], 0);
    host_expect_alive(&host);
    host_close(&host);
    host_close(&other);
}

static void an_idle_session_leaves_no_timer_running(void **state) {
    struct iscsi_host host = host_log_in("");
    rig_wait(20 * SECOND_NS);
    assert_false(loop_turn(rig.loop, LOOP_FOREVER));
    host_expect_alive(&host);
    host_close(&host);
}

static void send_fault(struct iscsi_host *host, int fault) {
    transfer_header(host, header, WRITES, 0, 4096);
    if (fault == 0) { /* a wrong header digest */
        host->damaged_byte = 17;
        host_send(host, header, NULL, 0);
    } else if (fault == 1) { /* more data than the command has */
        host_send(host, header, pattern, 4100);
    } else if (fault == 2) { /* a longer segment than was agreed */
        host_send(host, header, pattern, 256 * KIB + 4);
    } else if (fault == 3) { /* a gap in the numbers */
        put_be32(header + ISCSI_CMD_SN, host->cmd_sn);
        host_send(host, header, NULL, 0);
    } else { /* data outside what was asked for */
        host_send(host, header, NULL, 0);
        uint32_t tag = get_be32(host_expect(host, ISCSI_R2T)->header + ISCSI_TRANSFER_TAG);
        send_data_out(host, host->tag, tag, fault == 4 ? 512 : 0, 4608, 8192);
    }
}

static void a_malformed_pdu_ends_that_connection_alone(void **state) {
    struct iscsi_host bystander = host_log_in("");
    for (int fault = 0; fault <= 5; fault++) {
        struct iscsi_host host = host_log_in("HeaderDigest=CRC32C\n");
        send_fault(&host, fault);
        assert_true(host_was_dropped(&host));
        host_close(&host);
        host_expect_alive(&bystander);
    }
    assert_memory_equal(rig.medium, zeroes, sizeof zeroes);
    host_close(&bystander);
}

static void send_mutated_pdu(struct iscsi_host *host, unsigned *seed) {
    static const uint8_t opcodes[] = {ISCSI_COMMAND,  ISCSI_COMMAND,    ISCSI_COMMAND,
                                      ISCSI_DATA_OUT, ISCSI_MANAGEMENT, ISCSI_NOP_OUT,
                                      ISCSI_TEXT};
    transfer_header(host, header, rand_r(seed) % 2 ? READS : ISCSI_WRITES | (rand_r(seed) & 0x80),
                    0, 512 * (rand_r(seed) % 16));
    header[ISCSI_OPCODE] = opcodes[rand_r(seed) % sizeof opcodes];
    if (header[ISCSI_OPCODE] == ISCSI_MANAGEMENT)
        header[ISCSI_FLAGS] = rand_r(seed) % 6;
    if (header[ISCSI_OPCODE] == ISCSI_DATA_OUT) {
        host->cmd_sn--;
        put_be32(header + ISCSI_TASK_TAG, host->tag - 1);
        put_be32(header + ISCSI_TRANSFER_TAG, rand_r(seed) % 4 - 1);
    }
    if (rand_r(seed) % 4 == 0)
        header[rand_r(seed) % sizeof header] = rand_r(seed);
    host_send(host, header, pattern, rand_r(seed) % 3 ? 0 : 512);
}

static void mutated_pdus_leak_nothing_and_spare_other_hosts(void **state) {
    struct iscsi_host bystander = host_log_in("");
    for (unsigned round = 0, seed = 1; round < 250; round++) {
        struct iscsi_host host = host_log_in("InitialR2T=No\n");
        for (int i = 0; i < 20; i++) {
            rig.store_is_held = rand_r(&seed) % 4;
            send_mutated_pdu(&host, &seed);
        }
        host_close(&host);
        rig_release_store();
        assert_int_equal(rig.shard.peer_count, 1);
    }
    host_expect_alive(&bystander);
    host_close(&bystander);
}

#define on_rig(test) cmocka_unit_test_setup_teardown(test, rig_start, rig_stop)

int main(void) {
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = 1 + i * 7 + i / 509;
    const struct CMUnitTest tests[] = {
        on_rig(digests_cover_the_padding_of_short_replies),
        on_rig(immediate_data_of_every_length_reaches_the_store_aligned),
        on_rig(a_write_joins_immediate_unsolicited_and_solicited_data),
        on_rig(a_read_keeps_to_the_hosts_segment_and_burst),
        on_rig(a_host_may_lower_its_segment_after_the_login),
        on_rig(a_host_may_cut_a_burst_short_behind_a_reset),
        on_rig(a_management_request_cannot_be_aborted),
        on_rig(residuals_tell_underflow_from_overflow),
        on_rig(damaged_write_data_never_reaches_the_disk),
        on_rig(commands_beyond_max_cmd_sn_are_ignored),
        on_rig(an_aborted_write_drops_its_late_data_and_gets_no_reply),
        on_rig(a_reset_and_a_logout_wait_for_a_write_in_the_store),
        on_rig(a_host_that_withholds_write_data_is_dropped),
        on_rig(a_write_that_is_kept_open_holds_up_no_other_host),
        cmocka_unit_test_setup_teardown(a_host_that_stops_reading_loses_its_zero_copy_sends,
                                        rig_start_with_ram, rig_stop),
        cmocka_unit_test_setup_teardown(a_slow_reader_keeps_its_zero_copy_sends, rig_start_with_ram,
                                        rig_stop),
        on_rig(an_idle_session_leaves_no_timer_running),
        on_rig(a_malformed_pdu_ends_that_connection_alone),
        on_rig(mutated_pdus_leak_nothing_and_spare_other_hosts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
