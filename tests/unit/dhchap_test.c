/* DH-HMAC-CHAP's secrets, its arithmetic, and the host's side against a scripted controller. The
 * vectors were computed with Python's hmac, base64 and zlib modules. Each key is 0, 1, 2 and so on,
 * the challenge counts from 0x40, and the session key from 0x80. */
#include "nvme/dhchap_host.h"
#include "nvme/dhchap_secret.h"
#include "support/test.h"

#include <errno.h>
#include <openssl/bn.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#define HOST "nqn.2026-12.test:host"
#define SUBSYSTEM "nqn.2026-12.test:store"
#define KEY "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR"
#define PLAIN_32 "DHHC-1:00:" KEY ":"
#define PLAIN_64                                                                                   \
    "DHHC-1:00:"                                                                                   \
    "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+P4zODhA=" \
    ":"
#define BOUND_256 "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define BOUND_384 \
    "DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:"
#define BOUND_512                                                                                  \
    "DHHC-1:03:"                                                                                   \
    "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+P4zODhA=" \
    ":"
#define SHORT_BOUND_512 "DHHC-1:03:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"

enum { SEQUENCE = 0x01020304, TRANSACTION = 0x0506 };

static const struct vector {
    const char *secret;
    enum dhchap_hash hash;
    bool is_controller;
    enum dhchap_group group;
    const char *response;
} vectors[] = {
    {PLAIN_32, DHCHAP_SHA_256, false, DHCHAP_NO_GROUP,
     "59eba36e07ad001b0bb72bef55da643547f96706647020ec97c703429b0d9e82"},
    {PLAIN_32, DHCHAP_SHA_256, true, DHCHAP_NO_GROUP,
     "f81a717e09b526966193aa4b9268840b3ce0e0cc1bd2f87ddb01b7bb15dca057"},
    {PLAIN_64, DHCHAP_SHA_256, false, DHCHAP_FFDHE_2048,
     "656646608c77a52f09e22f54447b568ef04787af5b03aa0634d6d7eb7339b534"},
    {BOUND_256, DHCHAP_SHA_512, false, DHCHAP_NO_GROUP,
     "92dceb064cf4bd129dc489d3ac629d9a1bee545ef2a619fcaa5c763da87b733ba9f81c82db8cf64336a79c1932a46"
     "3a0d381817fc0fe3f5c50a21b99a4dd6e48"},
    {BOUND_384, DHCHAP_SHA_384, true, DHCHAP_FFDHE_2048,
     "e5c8440203b4fda7da9adac5eea306a3e483ca9ade6a0c6ca24d9953f150633580f9fc7340275bc89c72c3fb69f4d"
     "b6a"},
    {BOUND_512, DHCHAP_SHA_512, false, DHCHAP_FFDHE_2048,
     "c612b02503608f3ce01989c6aa5f5f569d299b8b079cd978741a4aafe9237a08d1c3e54d8f3a3d3fb499bc5e3017d"
     "495e1e2bfd331a68c66b64cf8529091524c"},
    {SHORT_BOUND_512, DHCHAP_SHA_384, true, DHCHAP_NO_GROUP,
     "aaf18053dae6ccdfb1d4147b36d9c4a98a144f3dfa7628da1291d7ee117cf23c188cd403a68599c93c06c4f3f84ff"
     "61d"},
};

static void count_from(uint8_t *bytes, size_t length_bytes, unsigned first) {
    for (size_t i = 0; i < length_bytes; i++)
        bytes[i] = (uint8_t)(first + i);
}

static void expect_hexadecimal(const uint8_t *bytes, const char *digits) {
    long length_bytes;
    uint8_t *expected = OPENSSL_hexstr2buf(digits, &length_bytes);
    assert_memory_equal(bytes, expected, length_bytes);
    OPENSSL_free(expected);
}

/* ---- Secrets ---- */

static void a_secret_may_be_saved_untidily(void **state) {
    const char *const spellings[] = {PLAIN_32, " " PLAIN_32 "\r\n\r\n", "dhhc-1:00:" KEY ":",
                                     "DHHC-1:00:" KEY "\n"};
    struct dhchap_secret expected = {.key_bytes = 32}, secret;
    count_from(expected.key, 32, 0);
    for (size_t i = 0; i < array_length(spellings); i++) {
        assert_null(dhchap_parse_secret(spellings[i], &secret));
        assert_memory_equal(&secret, &expected, sizeof secret);
    }
}

static void a_bad_secret_is_explained_and_not_quoted(void **state) {
    static const char *const cases[][2] = {
        {"", "does not begin with"},
        {KEY, "does not begin with"},
        {"NVMeTLSkey-1:01:" KEY ":", "key for TLS"},
        {"DHHC-1:", "00, 01, 02 or 03"},
        {"DHHC-1:04:" KEY ":", "00, 01, 02 or 03"},
        {"DHHC-1:00:", "32, 48 or 64 bytes"},
        {"DHHC-1:00:AAECAwQF:", "32, 48 or 64 bytes"},
        {"DHHC-1:00:" KEY "====:", "32, 48 or 64 bytes"},
        {"DHHC-1:00:" KEY KEY KEY ":", "32, 48 or 64 bytes"},
        {"DHHC-1:00:AAECAwQF\nBgcI:", "does not belong"},
        {PLAIN_32 " # host1", "text after it"},
        {"DHHC-1:00:AAECAwQFBgxICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:", "checksum"},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        const char *problem = dhchap_check_secret(cases[i][0]);
        if (!problem || !strstr(problem, cases[i][1]) || strstr(problem, "AAEC"))
            fail_msg("case %zu: %s", i, problem ? problem : "accepted");
    }
}

static void no_truncated_secret_is_accepted(void **state) {
    for (size_t length = 0; length < strlen(BOUND_512) - 1; length++) {
        char *text = OPENSSL_strndup(BOUND_512, length);
        assert_non_null(dhchap_check_secret(text));
        OPENSSL_free(text);
    }
}

/* ---- Arithmetic ---- */

static void responses_match_the_vectors(void **state) {
    for (const struct vector *vector = vectors; vector < vectors + array_length(vectors);
         vector++) {
        struct dhchap_terms terms = {vector->hash, vector->group, TRANSACTION, {0}};
        struct dhchap_challenge challenge = {.sequence = SEQUENCE};
        count_from(terms.session_key, sizeof terms.session_key, 0x80);
        count_from(challenge.value, sizeof challenge.value, 0x40);
        struct dhchap_prover prover = {false, vector->secret, HOST, SUBSYSTEM};
        if (vector->is_controller)
            prover = (struct dhchap_prover){true, vector->secret, SUBSYSTEM, HOST};
        uint8_t response[DHCHAP_HASH_BYTES_MAX];
        assert_true(dhchap_respond(&terms, &prover, &challenge, response));
        assert_int_equal(2 * dhchap_hash_bytes(vector->hash), strlen(vector->response));
        expect_hexadecimal(response, vector->response);
    }
}

static BIGNUM *prime_of(const EVP_PKEY *key) {
    BIGNUM *prime = NULL;
    assert_true(EVP_PKEY_get_bn_param(key, "p", &prime));
    return prime;
}

/* The peer's exponent rises until the shared value starts with a zero byte. */
static void the_shared_value_keeps_its_leading_zeros_in_each_group(void **state) {
    static const int sizes_bytes[] = {0, 256, 384, 512, 768, 1024};
    for (unsigned group = DHCHAP_FFDHE_2048; group <= DHCHAP_FFDHE_8192; group++) {
        int size_bytes = sizes_bytes[group];
        uint8_t bytes[DHCHAP_PUBLIC_BYTES_MAX], expected[SHA384_DIGEST_LENGTH];
        assert_int_equal(dhchap_public_bytes(group), size_bytes);
        EVP_PKEY *key = dhchap_make_key(group, bytes);
        BN_CTX *context = BN_CTX_new();
        BIGNUM *prime = prime_of(key), *own = BN_bin2bn(bytes, size_bytes, NULL);
        BIGNUM *shared = BN_dup(BN_value_one()), *peer = BN_dup(BN_value_one());
        assert_int_equal(BN_num_bytes(prime), size_bytes);
        do {
            BN_mod_lshift1(peer, peer, prime, context);
            BN_mod_mul(shared, shared, own, prime, context);
        } while (BN_num_bytes(shared) == size_bytes);
        BN_bn2binpad(shared, bytes, size_bytes);
        SHA384(bytes, size_bytes, expected);

        struct dhchap_terms terms = {.hash = DHCHAP_SHA_384, .group = group};
        BN_bn2binpad(peer, bytes, size_bytes);
        assert_true(dhchap_agree(&terms, key, bytes));
        assert_memory_equal(terms.session_key, expected, sizeof expected);
        BN_free(prime), BN_free(own), BN_free(shared), BN_free(peer);
        BN_CTX_free(context);
        EVP_PKEY_free(key);
    }
}

static void a_public_value_that_fixes_the_shared_value_is_refused(void **state) {
    uint8_t value[256];
    struct dhchap_terms terms = {.hash = DHCHAP_SHA_256, .group = DHCHAP_FFDHE_2048};
    EVP_PKEY *key = dhchap_make_key(terms.group, value);
    memset(value, 0, sizeof value);
    for (value[255] = 0; value[255] < 3; value[255]++)
        assert_int_equal(dhchap_agree(&terms, key, value), value[255] == 2);
    BIGNUM *number = prime_of(key);
    BN_sub_word(number, 1);
    for (int offset = -1; offset <= 1; offset++, BN_add_word(number, 1)) {
        BN_bn2binpad(number, value, sizeof value);
        assert_false(dhchap_agree(&terms, key, value));
    }
    BN_free(number);
    EVP_PKEY_free(key);
}

/* ---- The host. Its messages are read and written by number, as a check on the layout. ---- */

static struct dhchap_host host;
static uint8_t message[DHCHAP_BUFFER_BYTES];
static uint32_t length_bytes;
static struct error error;

static enum dhchap_action step(void) {
    return dhchap_host_step(&host, message, &length_bytes, &error);
}

static void give_challenge(const char *controller_secret) {
    host = (struct dhchap_host){.host_nqn = HOST,
                                .subsystem_nqn = SUBSYSTEM,
                                .secret = PLAIN_32,
                                .controller_secret = controller_secret};
    assert_int_equal(step(), DHCHAP_SEND);
    assert_int_equal(length_bytes, 72);
    expect_hexadecimal(message, "00000000");
    expect_hexadecimal(message + 6, "00010100030601020300");
    expect_hexadecimal(message + 42, "00010203040500");
    host.transaction = TRANSACTION;
    assert_int_equal(step(), DHCHAP_RECEIVE);
    memcpy(message, (uint8_t[]){1, 1, 0, 0, 6, 5, 32, 0, 1, 0, 0, 0, 4, 3, 2, 1}, 16);
    count_from(message + 16, 32, 0x40);
}

static void give_success(bool is_mutual) {
    assert_int_equal(step(), DHCHAP_RECEIVE);
    memcpy(message, (uint8_t[]){1, 3, 0, 0, 6, 5, 32, 0, is_mutual}, 9);
}

static void expect_failure(unsigned reason, const char *words) {
    assert_int_equal(step(), DHCHAP_SEND);
    assert_int_equal(length_bytes, 8);
    assert_memory_equal(message, ((uint8_t[]){0, 0xf0, 0, 0, 6, 5, 1, reason}), 8);
    assert_int_equal(step(), DHCHAP_FAILED);
    assert_int_equal(error.code, EACCES);
    assert_non_null(strstr(error.message, words));
}

static void the_host_replies_with_the_vector(void **state) {
    give_challenge(NULL);
    assert_int_equal(step(), DHCHAP_SEND);
    assert_int_equal(length_bytes, 80);
    expect_hexadecimal(message, "01020000060520000000000000000000");
    expect_hexadecimal(message + 16, vectors[0].response);
    give_success(false);
    assert_int_equal(step(), DHCHAP_SUCCEEDED);
}

static void answer_the_host(const char *secret, bool is_mutual) {
    give_challenge(BOUND_256);
    assert_int_equal(step(), DHCHAP_SEND);
    assert_int_equal(message[8], 1);
    struct dhchap_challenge challenge = {.sequence = get_le32(message + 12)};
    memcpy(challenge.value, message + 48, 32);
    give_success(is_mutual);
    assert_true(dhchap_respond(&(struct dhchap_terms){.hash = 1, .transaction = TRANSACTION},
                               &(struct dhchap_prover){true, secret, SUBSYSTEM, HOST}, &challenge,
                               message + 16));
}

static void the_host_trusts_only_a_controller_with_the_secret(void **state) {
    answer_the_host(BOUND_256, true);
    assert_int_equal(step(), DHCHAP_SEND);
    assert_int_equal(length_bytes, 16);
    expect_hexadecimal(message, "010400000605");
    assert_int_equal(step(), DHCHAP_SUCCEEDED);

    answer_the_host(PLAIN_32, true);
    expect_failure(1, "does not have the secret");
    answer_the_host(BOUND_256, false);
    expect_failure(6, "did not answer our challenge");
    give_challenge(BOUND_256);
    message[1] = 3; /* Success1 at once */
    expect_failure(7, "out of turn");
}

static void the_host_refuses_a_malformed_challenge(void **state) {
    static const struct {
        uint8_t offset, value, reason;
        const char *words;
    } cases[] = {
        {4, 7, 6, "another exchange"}, {6, 255, 6, "malformed"}, {8, 0, 4, "a hash that"},
        {8, 4, 4, "a hash that"},      {9, 6, 5, "group that"},  {9, 1, 6, "malformed"},
        {11, 255, 6, "malformed"},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        give_challenge(NULL);
        message[cases[i].offset] = cases[i].value;
        expect_failure(cases[i].reason, cases[i].words);
    }
    give_challenge(NULL);
    message[9] = message[11] = 1; /* ffdhe2048, with a public value of zero */
    expect_failure(6, "not valid");
}

static void the_host_explains_a_refusal_and_a_missing_secret(void **state) {
    give_challenge(NULL);
    memcpy(message, (uint8_t[]){0, 0xf1, 0, 0, 6, 5, 1, 1}, 8);
    assert_int_equal(step(), DHCHAP_FAILED);
    assert_non_null(strstr(error.message, "refused the host's secret"));
    host = (struct dhchap_host){.host_nqn = HOST, .subsystem_nqn = SUBSYSTEM};
    assert_int_equal(step(), DHCHAP_FAILED);
    assert_non_null(strstr(error.message, "give the host's secret"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_secret_may_be_saved_untidily),
        cmocka_unit_test(a_bad_secret_is_explained_and_not_quoted),
        cmocka_unit_test(no_truncated_secret_is_accepted),
        cmocka_unit_test(responses_match_the_vectors),
        cmocka_unit_test(the_shared_value_keeps_its_leading_zeros_in_each_group),
        cmocka_unit_test(a_public_value_that_fixes_the_shared_value_is_refused),
        cmocka_unit_test(the_host_replies_with_the_vector),
        cmocka_unit_test(the_host_trusts_only_a_controller_with_the_secret),
        cmocka_unit_test(the_host_refuses_a_malformed_challenge),
        cmocka_unit_test(the_host_explains_a_refusal_and_a_missing_secret),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
