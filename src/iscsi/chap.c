/* CHAP's challenges and responses, computed with OpenSSL's hashes. */
#include "iscsi/chap.h"

#include "base/hash/digest.h"
#include "base/random.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

enum { CHALLENGE_BYTES_MAX = 1024 };

#define NO_HASH_TEXT "this system's OpenSSL allows none of CHAP's hashes" OPENSSL_CURE

static const EVP_MD *hash_of(enum chap_algorithm algorithm) {
    static const EVP_MD *(*const hashes[])(void) = {EVP_md5, EVP_sha1, EVP_sha256, EVP_sha3_256};
    return hashes[algorithm - CHAP_MD5]();
}

bool chap_can_use(enum chap_algorithm algorithm) {
    uint8_t digest[EVP_MAX_MD_SIZE];
    if (EVP_Digest("", 0, digest, NULL, hash_of(algorithm), NULL))
        return true;
    ERR_clear_error(); /* or this thread's next user of OpenSSL would find it */
    return false;
}

const char *chap_offer(enum chap_algorithm only, struct keys_text *out) {
    /* SHA-256 comes last, because tgt takes its number to mean SHA-1. */
    static const enum chap_algorithm preferred[] = {CHAP_SHA3_256, CHAP_SHA1, CHAP_MD5,
                                                    CHAP_SHA256};
    char list[sizeof ",8,6,5,7"], *end = list;
    for (size_t i = 0; i < array_length(preferred); i++)
        if ((!only || preferred[i] == only) && chap_can_use(preferred[i]))
            end += snprintf(end, sizeof ",8", ",%u", preferred[i]);
    if (end > list) {
        keys_add(out, "CHAP_A", "%s", list + 1);
        return NULL;
    }
    return chap_can_use(CHAP_SHA256) ? "this system's OpenSSL does not allow the hash in "
                                       "chap_algorithm, as in FIPS mode; "
                                       "choose sha256, or leave that option out"
                                     : NO_HASH_TEXT;
}

const char *chap_choose(struct chap *chap, const char *list) {
    static const char *const numbers[] = {"5", "6", "7", "8"};
    const char *usable[array_length(numbers)];
    for (unsigned i = 0; i < array_length(numbers); i++)
        usable[i] = chap_can_use(CHAP_MD5 + i) ? numbers[i] : ","; /* which matches no item */
    int index = keys_choose(list, usable, array_length(usable));
    if (index >= 0) {
        chap->algorithm = CHAP_MD5 + (unsigned)index;
        return NULL;
    }
    if (keys_choose(list, numbers, array_length(numbers)) < 0)
        return "it offered none of the CHAP hashes MD5, SHA-1, SHA-256 and SHA3-256";
    return chap_can_use(CHAP_SHA256)
               ? "this system's OpenSSL allows no CHAP hash that it offered, as with MD5 in FIPS "
                 "mode; have it offer SHA-256 (in open-iscsi, node.session.auth.chap_algs)"
               : NO_HASH_TEXT;
}

/* Returns the digest's length, or 0 if the library fails. */
static size_t compute_response(const struct chap *chap, uint8_t identifier, const char *secret,
                               const uint8_t *challenge, size_t challenge_bytes, uint8_t *digest) {
    unsigned length_bytes = 0;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool computed = context && EVP_DigestInit(context, hash_of(chap->algorithm)) &&
                    EVP_DigestUpdate(context, &identifier, 1) &&
                    EVP_DigestUpdate(context, secret, strlen(secret)) &&
                    EVP_DigestUpdate(context, challenge, challenge_bytes) &&
                    EVP_DigestFinal(context, digest, &length_bytes);
    EVP_MD_CTX_free(context);
    return computed ? length_bytes : 0;
}

void chap_challenge(struct chap *chap, struct keys_text *out) {
    chap->challenge_bytes = (size_t)EVP_MD_get_size(hash_of(chap->algorithm));
    random_secret(&chap->identifier, 1);
    random_secret(chap->challenge, chap->challenge_bytes);
    keys_add(out, "CHAP_I", "%u", chap->identifier);
    keys_add_binary(out, "CHAP_C", chap->challenge, chap->challenge_bytes);
}

bool chap_check(const struct chap *chap, const char *text, size_t length_bytes, const char *user,
                const char *secret) {
    const char *name = keys_find(text, length_bytes, "CHAP_N");
    const char *response = keys_find(text, length_bytes, "CHAP_R");
    if (!name || !response || !chap->challenge_bytes)
        return false;
    uint8_t given[CHAP_DIGEST_BYTES_MAX], expected[EVP_MAX_MD_SIZE];
    size_t digest_bytes = compute_response(chap, chap->identifier, secret, chap->challenge,
                                           chap->challenge_bytes, expected);
    if (!digest_bytes || keys_parse_binary(response, given, sizeof given) != digest_bytes)
        return false;
    bool secret_matches = CRYPTO_memcmp(given, expected, digest_bytes) == 0;
    bool user_matches =
        strlen(name) == strlen(user) && CRYPTO_memcmp(name, user, strlen(user)) == 0;
    return secret_matches & user_matches;
}

const char *chap_respond(const struct chap *chap, const char *text, size_t length_bytes,
                         const char *user, const char *secret, struct keys_text *out) {
    const char *identifier_text = keys_find(text, length_bytes, "CHAP_I");
    const char *challenge_text = keys_find(text, length_bytes, "CHAP_C");
    uint8_t challenge[CHALLENGE_BYTES_MAX], digest[EVP_MAX_MD_SIZE];
    size_t challenge_bytes =
        challenge_text ? keys_parse_binary(challenge_text, challenge, sizeof challenge) : 0;
    uint32_t identifier;
    if (!challenge_bytes || !identifier_text || !keys_parse_number(identifier_text, &identifier) ||
        identifier > UINT8_MAX)
        return "its CHAP challenge is malformed";
    if (challenge_bytes == chap->challenge_bytes &&
        memcmp(challenge, chap->challenge, challenge_bytes) == 0)
        return "it reflected our own CHAP challenge";
    size_t digest_bytes =
        compute_response(chap, (uint8_t)identifier, secret, challenge, challenge_bytes, digest);
    if (!digest_bytes)
        return "OpenSSL could not compute our CHAP response";
    keys_add(out, "CHAP_N", "%s", user);
    keys_add_binary(out, "CHAP_R", digest, digest_bytes);
    return NULL;
}
