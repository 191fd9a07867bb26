#include "base/hash/digest.h"

#include "base/bytes.h"
#include "base/random.h"
#include "support/test.h"

#include <openssl/core_names.h>
#include <openssl/evp.h>

/* Hosts hold NFS handles that were signed with OpenSSL's SipHash. */
static void siphash_is_openssls_at_every_length_and_alignment(void **state) {
    struct seeded generator = {1};
    uint8_t bytes[600], expected[8];
    size_t size_bytes = sizeof expected;
    OSSL_PARAM settings[] = {OSSL_PARAM_size_t(OSSL_MAC_PARAM_SIZE, &size_bytes), OSSL_PARAM_END};
    for (size_t length_bytes = 0; length_bytes < 550; length_bytes++) {
        for (size_t index = 0; index < sizeof bytes; index++)
            bytes[index] = (uint8_t)seeded_next(&generator);
        const uint8_t *key = bytes + seeded_below(&generator, 8);
        const uint8_t *input = key + SIPHASH_KEY_BYTES + seeded_below(&generator, 8);
        assert_non_null(EVP_Q_mac(NULL, "SIPHASH", NULL, NULL, settings, key, SIPHASH_KEY_BYTES,
                                  input, length_bytes, expected, sizeof expected, NULL));
        assert_int_equal(siphash(key, input, length_bytes), get_le64(expected));
    }
}

static void sha256_is_that_of_openssls_provider(void **state) {
    uint8_t digest[SHA256_BYTES], expected[SHA256_BYTES];
    sha256_digest(digest, "abc", 3);
    assert_true(EVP_Digest("abc", 3, expected, NULL, EVP_sha256(), NULL));
    assert_memory_equal(digest, expected, sizeof digest);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(siphash_is_openssls_at_every_length_and_alignment),
        cmocka_unit_test(sha256_is_that_of_openssls_provider),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
