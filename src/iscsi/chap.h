/* CHAP (RFC 1994, RFC 7143 section 12.1.3) for both ends. Each end challenges with chap_challenge
 * and checks with chap_check, or answers the other's challenge with chap_respond. */
#pragma once

#include "iscsi/keys.h"

enum { CHAP_DIGEST_BYTES_MAX = 32 };

/* Zeroed at first. */
struct chap {
    unsigned algorithm; /* CHAP_A */
    uint8_t identifier, challenge[CHAP_DIGEST_BYTES_MAX];
    size_t challenge_bytes; /* 0 until this end has challenged */
};

/* Takes the first algorithm of a CHAP_A list that we have. */
bool chap_choose(struct chap *chap, const char *list);

/* Adds CHAP_I and CHAP_C. */
void chap_challenge(struct chap *chap, struct keys_text *out);

/* Whether the CHAP_N and CHAP_R in `text` answer our challenge. Takes constant time. */
bool chap_check(const struct chap *chap, const char *text, size_t length_bytes, const char *user,
                const char *secret);

/* Adds CHAP_N and CHAP_R for the CHAP_I and CHAP_C in `text`. Returns NULL, or why it will not:
 * they are malformed, or reflect our own challenge. */
const char *chap_respond(const struct chap *chap, const char *text, size_t length_bytes,
                         const char *user, const char *secret, struct keys_text *out);
