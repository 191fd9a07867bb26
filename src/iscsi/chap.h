/* CHAP (RFC 1994, RFC 7143 section 12.1.3) for both ends. Each end challenges with chap_challenge
 * and checks with chap_check, or answers the other's challenge with chap_respond. */
#pragma once

#include "iscsi/keys.h"

enum { CHAP_DIGEST_BYTES_MAX = 32 };

/* The values of CHAP_A. */
enum chap_algorithm { CHAP_MD5 = 5, CHAP_SHA1, CHAP_SHA256, CHAP_SHA3_256 };

/* Zeroed at first. */
struct chap {
    enum chap_algorithm algorithm;
    uint8_t identifier, challenge[CHAP_DIGEST_BYTES_MAX];
    size_t challenge_bytes; /* 0 until this end has challenged */
};

/* Whether OpenSSL's configuration allows the hash. FIPS mode does not allow MD5. */
bool chap_can_use(enum chap_algorithm algorithm);

/* Adds a CHAP_A list of the hashes that we can use, or just `only` unless that is 0. Returns NULL,
 * or why there is nothing to offer. */
const char *chap_offer(enum chap_algorithm only, struct keys_text *out);

/* Takes the first hash of a CHAP_A list that we can use. Returns NULL, or why there is none. */
const char *chap_choose(struct chap *chap, const char *list);

/* Adds CHAP_I and CHAP_C. */
void chap_challenge(struct chap *chap, struct keys_text *out);

/* Whether the CHAP_N and CHAP_R in `text` answer our challenge. Takes constant time. */
bool chap_check(const struct chap *chap, const char *text, size_t length_bytes, const char *user,
                const char *secret);

/* Adds CHAP_N and CHAP_R for the CHAP_I and CHAP_C in `text`. Returns NULL, or why it will not:
 * they are malformed, or reflect our own challenge. */
const char *chap_respond(const struct chap *chap, const char *text, size_t length_bytes,
                         const char *user, const char *secret, struct keys_text *out);
