/* The iSCSI target's login, CHAP, session reinstatement, logout and discovery, against a raw host.
 */
#include "iscsi/target/connection.h"
#include "support/iscsi_rig.h"
#include "support/test.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static unsigned status_of(const struct pdu *reply) {
    assert_non_null(reply);
    return get_be16(reply->header + ISCSI_LOGIN_STATUS);
}

static void expect_refusal(struct iscsi_host *host, const struct pdu *reply, unsigned status) {
    assert_int_equal(status_of(reply), status);
    assert_true(host_was_dropped(host));
    host_close(host);
}

static void keys_get_the_standard_answers(void **state) {
    static const char *const answers[][2] = {
        {"HeaderDigest", "CRC32C"},   {"DataDigest", "Reject"},      {"MaxBurstLength", "1048576"},
        {"FirstBurstLength", "4096"}, {"MaxConnections", "1"},       {"ErrorRecoveryLevel", "0"},
        {"X-odd", "NotUnderstood"},   {"InitialR2T", "No"},          {"RDMAExtensions", "No"},
        {"ImmediateData", "Reject"},  {"TargetPortalGroupTag", "1"}, {"IFMarkInt", "Reject"},
    };
    struct iscsi_host host = host_connect();
    struct pdu *reply = host_login_step(
        &host, LOGIN_FINISH,
        RIG_NAMES "HeaderDigest=MD5,CRC32C,None\nDataDigest=MD5\nMaxBurstLength=16776192\n"
                  "FirstBurstLength=0x1000\nMaxConnections=8\nErrorRecoveryLevel=2\nX-odd=1\n"
                  "InitialR2T=No\nRDMAExtensions=Yes\nImmediateData=Perhaps\nIFMarkInt=2048\n");
    assert_int_equal(status_of(reply), 0);
    assert_int_not_equal(get_be16(reply->header + ISCSI_TSIH), 0);
    for (size_t i = 0; i < array_length(answers); i++)
        assert_string_equal(pdu_key(reply, answers[i][0]), answers[i][1]);
    host_close(&host);
}

static void a_repeated_key_is_answered_once(void **state) {
    struct iscsi_host host = host_connect();
    struct pdu *reply =
        host_login_step(&host, LOGIN_FINISH, RIG_NAMES "ImmediateData=Yes\nImmediateData=No\n");
    assert_string_equal(pdu_key(reply, "ImmediateData"), "Yes");
    assert_null(memmem(reply->data, reply->data_bytes, "Data=No", strlen("Data=No")));
    host_close(&host);
}

static void each_bad_login_gets_its_status(void **state) {
    static const struct {
        const char *keys;
        unsigned status;
    } cases[] = {
        {"TargetName=" RIG_TARGET "\n", 0x0207},
        {"InitiatorName=" RIG_HOST "\n", 0x0207},
        {"InitiatorName=" RIG_HOST "\nTargetName=iqn.2026-12.test:none\n", 0x0203},
        {"InitiatorName=iqn.2026-12.test:stranger\nTargetName=" RIG_TARGET "\n", 0x0202},
        {"InitiatorName=" RIG_CHAP_HOST "\nTargetName=" RIG_TARGET "\n", 0x0201},
        {RIG_NAMES "SessionType=Odd\n", 0x0209},
        {RIG_NAMES "no equals sign\n", 0x0200},
        {RIG_NAMES "Unterminated=1", 0x0200},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        struct iscsi_host host = host_connect();
        expect_refusal(&host, host_login_step(&host, LOGIN_FINISH, cases[i].keys), cases[i].status);
    }
}

static void another_pdu_inside_a_login_is_refused_as_invalid(void **state) {
    uint8_t header[ISCSI_HEADER_BYTES];
    struct iscsi_host host = host_connect();
    assert_int_equal(status_of(host_login_step(&host, 0, RIG_NAMES)), 0);
    request_header(&host, header, ISCSI_NOP_OUT, ISCSI_FINAL);
    host_send(&host, header, NULL, 0);
    expect_refusal(&host, host_expect(&host, ISCSI_LOGIN_RESPONSE), 0x020b);
}

static void keys_may_span_pdus_up_to_the_limit(void **state) {
    const unsigned more = ISCSI_CONTINUE | ISCSI_STAGE_OPERATIONAL << 2;
    struct iscsi_host host = host_connect();
    assert_int_equal(status_of(host_login_step(&host, more, "InitiatorName=" RIG_HOST "\nTarg")),
                     0);
    assert_int_equal(status_of(host_login_step(&host, LOGIN_FINISH, "etName=" RIG_TARGET "\n")), 0);
    host_close(&host);

    char filler[8193] = {0};
    memset(filler, 'x', sizeof filler - 1);
    host = host_connect();
    for (size_t sent_bytes = 0; sent_bytes < ISCSI_TEXT_BYTES_MAX; sent_bytes += strlen(filler))
        assert_int_equal(status_of(host_login_step(&host, more, filler)), 0);
    expect_refusal(&host, host_login_step(&host, more, "x"), 0x0200);
}

static void a_login_that_never_ends_is_dropped(void **state) {
    struct iscsi_host silent = host_connect(), talkative = host_connect();
    for (int i = 0; i < 32; i++)
        assert_int_equal(status_of(host_login_step(&talkative, 0, i ? "" : RIG_NAMES)), 0);
    expect_refusal(&talkative, host_login_step(&talkative, 0, ""), 0x0200);
    rig_wait(ISCSI_LOGIN_TIMEOUT_NS - 1);
    assert_false(host_was_dropped(&silent));
    rig_wait(1);
    assert_true(host_was_dropped(&silent));
    host_close(&silent);
}

/* ---- CHAP ---- */

static struct pdu *offer_hashes(struct iscsi_host *host, const char *offer) {
    *host = host_connect();
    struct pdu *reply = host_login_step(host, LOGIN_SECURITY,
                                        "InitiatorName=" RIG_CHAP_HOST "\nTargetName=" RIG_TARGET
                                        "\nAuthMethod=None,CHAP\n");
    assert_string_equal(pdu_key(reply, "AuthMethod"), "CHAP");
    assert_false(reply->header[ISCSI_FLAGS] & ISCSI_TRANSIT);
    return host_login_step(host, 0, offer);
}

static void chap_response(char *text, const char *hash, int identifier, const char *secret,
                          const char *challenge) {
    uint8_t input[256] = {identifier}, digest[EVP_MAX_MD_SIZE];
    size_t length_bytes = 1 + strlen(secret), challenge_bytes;
    unsigned digest_bytes;
    memcpy(input + 1, secret, length_bytes - 1);
    assert_true(
        OPENSSL_hexstr2buf_ex(input + length_bytes, 128, &challenge_bytes, challenge + 2, 0));
    EVP_Digest(input, length_bytes + challenge_bytes, digest, &digest_bytes,
               EVP_get_digestbyname(hash), NULL);
    text += sprintf(text, "0x");
    for (unsigned i = 0; i < digest_bytes; i++)
        text += sprintf(text, "%02X", digest[i]);
}

/* With a NULL `own_challenge`, reflects the target's. */
static struct pdu *answer(struct iscsi_host *host, const struct pdu *reply, const char *hash,
                          const char *secret, const char *own_challenge) {
    char response[160], keys[4096];
    chap_response(response, hash, (int)strtol(pdu_key(reply, "CHAP_I"), NULL, 10), secret,
                  pdu_key(reply, "CHAP_C"));
    (void)snprintf(keys, sizeof keys, "CHAP_N=host\nCHAP_R=%s\nCHAP_I=9\nCHAP_C=%s\n", response,
                   own_challenge ? own_challenge : pdu_key(reply, "CHAP_C"));
    return host_login_step(host, LOGIN_SECURITY, keys);
}

#define CHALLENGE "0x000102030405060708090a0b0c0d0e0f"

static void mutual_chap_takes_the_first_known_hash(void **state) {
    static const char *const cases[][3] = {{"CHAP_A=8,7,6,5\n", "8", "SHA3-256"},
                                           {"CHAP_A=7\n", "7", "SHA256"},
                                           {"CHAP_A=6,8\n", "6", "SHA1"},
                                           {"CHAP_A=99,5\n", "5", "MD5"}};
    for (size_t i = 0; i < array_length(cases); i++) {
        struct iscsi_host host;
        char expected[160];
        struct pdu *reply = offer_hashes(&host, cases[i][0]);
        assert_string_equal(pdu_key(reply, "CHAP_A"), cases[i][1]);
        reply = answer(&host, reply, cases[i][2], RIG_SECRET, CHALLENGE);
        chap_response(expected, cases[i][2], 9, RIG_MUTUAL_SECRET, CHALLENGE);
        assert_string_equal(pdu_key(reply, "CHAP_N"), "store");
        assert_string_equal(pdu_key(reply, "CHAP_R"), expected);
        assert_int_equal(status_of(host_login_step(&host, LOGIN_FINISH, "")), 0);
        host_expect_alive(&host);
        host_close(&host);
    }
}

static void chap_refuses_unknown_hashes_wrong_secrets_and_reflection(void **state) {
    struct iscsi_host host;
    expect_refusal(&host, offer_hashes(&host, "CHAP_A=99\n"), 0x0201);
    struct pdu *reply = offer_hashes(&host, "CHAP_A=5\n");
    expect_refusal(&host, answer(&host, reply, "MD5", "another-secret", CHALLENGE), 0x0201);
    reply = offer_hashes(&host, "CHAP_A=5\n");
    expect_refusal(&host, answer(&host, reply, "MD5", RIG_SECRET, NULL), 0x0201);
}

static void a_challenge_stops_at_1024_bytes(void **state) {
    for (int length_bytes = 1024; length_bytes <= 1024 + 1; length_bytes++) {
        struct iscsi_host host;
        char challenge[2 * 1024 + 8];
        (void)snprintf(challenge, sizeof challenge, "0x%0*d", 2 * length_bytes, 1);
        struct pdu *reply = offer_hashes(&host, "CHAP_A=5\n");
        assert_int_equal(status_of(answer(&host, reply, "MD5", RIG_SECRET, challenge)),
                         length_bytes <= 1024 ? 0 : 0x0201);
        host_close(&host);
    }
}

static void chap_cannot_be_skipped(void **state) {
    struct iscsi_host host;
    offer_hashes(&host, "CHAP_A=5\n");
    expect_refusal(&host, host_login_step(&host, ISCSI_TRANSIT | ISCSI_STAGE_FULL_FEATURE, ""),
                   0x0201);
    offer_hashes(&host, "CHAP_A=5\n");
    expect_refusal(&host, host_login_step(&host, LOGIN_FINISH, ""), 0x0200);
}

/* ---- Sessions ---- */

static void reinstatement_waits_for_the_old_sessions_writes(void **state) {
    uint8_t header[ISCSI_HEADER_BYTES], block[512] = {1};
    struct iscsi_host old = host_log_in(""), bystander = host_log_in(""), fresh = host_connect();
    rig.store_is_held = true;
    transfer_header(&old, header, ISCSI_FINAL | ISCSI_WRITES, 0, sizeof block);
    host_send(&old, header, block, sizeof block);
    fresh.isid = old.isid;
    assert_null(host_login_step(&fresh, LOGIN_FINISH, RIG_NAMES));
    assert_true(host_was_dropped(&old));
    rig_release_store();
    assert_int_equal(status_of(host_expect(&fresh, ISCSI_LOGIN_RESPONSE)), 0);
    host_expect_alive(&bystander);
    host_close(&old);
    host_close(&bystander);
    host_close(&fresh);
}

static void a_login_gives_up_on_an_old_session_that_is_stalled(void **state) {
    uint8_t header[ISCSI_HEADER_BYTES], block[512] = {1};
    struct iscsi_host old = host_log_in(""), fresh = host_connect();
    rig.store_is_held = true;
    transfer_header(&old, header, ISCSI_FINAL | ISCSI_WRITES, 0, sizeof block);
    host_send(&old, header, block, sizeof block);
    fresh.isid = old.isid;
    assert_null(host_login_step(&fresh, LOGIN_FINISH, RIG_NAMES));
    rig_wait(ISCSI_LOGIN_TIMEOUT_NS);
    assert_true(host_was_dropped(&fresh));
    host_close(&old);
    host_close(&fresh);
}

static void a_login_after_one_that_gave_up_still_waits_for_the_writes(void **state) {
    uint8_t header[ISCSI_HEADER_BYTES], block[512] = {1};
    struct iscsi_host old = host_log_in(""), second = host_connect();
    rig.store_is_held = true;
    transfer_header(&old, header, ISCSI_FINAL | ISCSI_WRITES, 0, sizeof block);
    host_send(&old, header, block, sizeof block);
    second.isid = old.isid;
    assert_null(host_login_step(&second, LOGIN_FINISH, RIG_NAMES));
    host_close(&second);
    assert_int_equal(rig.shard.peer_count, 1); /* retries do not pile up behind a stalled disk */
    struct iscsi_host third = host_connect();
    third.isid = old.isid;
    assert_null(host_login_step(&third, LOGIN_FINISH, RIG_NAMES));
    rig_release_store();
    assert_int_equal(status_of(host_expect(&third, ISCSI_LOGIN_RESPONSE)), 0);
    host_close(&old);
    host_close(&third);
}

static void a_logout_of_something_else_leaves_the_session(void **state) {
    static const uint8_t cases[][3] = {
        {ISCSI_REMOVE_FOR_RECOVERY + 1, ISCSI_REJECT, ISCSI_REJECT_INVALID_FIELD},
        {ISCSI_REMOVE_FOR_RECOVERY, ISCSI_LOGOUT_RESPONSE, ISCSI_LOGOUT_NO_RECOVERY},
        {ISCSI_CLOSE_CONNECTION, ISCSI_LOGOUT_RESPONSE, ISCSI_LOGOUT_NO_SUCH_CONNECTION},
    };
    uint8_t header[ISCSI_HEADER_BYTES];
    struct iscsi_host host = host_log_in("");
    for (size_t i = 0; i < array_length(cases); i++) {
        request_header(&host, header, ISCSI_LOGOUT | ISCSI_IMMEDIATE, ISCSI_FINAL | cases[i][0]);
        put_be16(header + ISCSI_CID, 9);
        host_send(&host, header, NULL, 0);
        assert_int_equal(host_expect(&host, cases[i][1])->header[ISCSI_RESULT], cases[i][2]);
        host_expect_alive(&host);
    }
    host_close(&host);
}

static struct pdu *discover(struct iscsi_host *host, const char *keys) {
    uint8_t header[ISCSI_HEADER_BYTES], data[64];
    *host = host_connect();
    assert_int_equal(status_of(host_login_step(host, LOGIN_FINISH, keys)), 0);
    request_header(host, header, ISCSI_TEXT, ISCSI_FINAL);
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
    host_send(host, header, data, keys_from_lines(data, "SendTargets=All\n"));
    return host_expect(host, ISCSI_TEXT_RESPONSE);
}

static void discovery_shows_only_what_the_host_may_use(void **state) {
    struct iscsi_host known, stranger;
    uint8_t header[ISCSI_HEADER_BYTES];
    struct pdu *reply = discover(&known, "InitiatorName=" RIG_HOST "\nSessionType=Discovery\n");
    assert_string_equal(pdu_key(reply, "TargetName"), RIG_TARGET);
    assert_string_equal(pdu_key(reply, "TargetAddress"), "127.0.0.1:3260,1");
    reply = discover(&stranger, "InitiatorName=iqn.2026-12.test:other\nSessionType=Discovery\n");
    assert_int_equal(reply->data_bytes, 0);

    transfer_header(&stranger, header, ISCSI_FINAL | ISCSI_READS, 0, 512);
    host_send(&stranger, header, NULL, 0);
    host_expect(&stranger, ISCSI_REJECT);
    assert_true(host_was_dropped(&stranger));
    rig_wait(ISCSI_DISCOVERY_IDLE_NS);
    assert_true(host_was_dropped(&known));
    host_close(&known);
    host_close(&stranger);
}

static void text_requests_must_take_turns(void **state) {
    struct iscsi_host host;
    uint8_t requests[2][ISCSI_HEADER_BYTES];
    discover(&host, "InitiatorName=" RIG_HOST "\nSessionType=Discovery\n");
    for (size_t i = 0; i < array_length(requests); i++) {
        request_header(&host, requests[i], ISCSI_TEXT | ISCSI_IMMEDIATE, ISCSI_FINAL);
        put_be32(requests[i] + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
        host_send(&host, requests[i], NULL, 0);
        host_expect(&host, ISCSI_TEXT_RESPONSE);
    }
    assert_int_equal(write(host.fd, requests, sizeof requests), sizeof requests);
    rig_run_until_idle();
    assert_true(host_was_dropped(&host));
    host_close(&host);
}

#define on_rig(test) cmocka_unit_test_setup_teardown(test, rig_start, rig_stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        on_rig(keys_get_the_standard_answers),
        on_rig(a_repeated_key_is_answered_once),
        on_rig(each_bad_login_gets_its_status),
        on_rig(another_pdu_inside_a_login_is_refused_as_invalid),
        on_rig(keys_may_span_pdus_up_to_the_limit),
        on_rig(a_login_that_never_ends_is_dropped),
        on_rig(mutual_chap_takes_the_first_known_hash),
        on_rig(chap_refuses_unknown_hashes_wrong_secrets_and_reflection),
        on_rig(a_challenge_stops_at_1024_bytes),
        on_rig(chap_cannot_be_skipped),
        on_rig(reinstatement_waits_for_the_old_sessions_writes),
        on_rig(a_login_gives_up_on_an_old_session_that_is_stalled),
        on_rig(a_login_after_one_that_gave_up_still_waits_for_the_writes),
        on_rig(a_logout_of_something_else_leaves_the_session),
        on_rig(discovery_shows_only_what_the_host_may_use),
        on_rig(text_requests_must_take_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
