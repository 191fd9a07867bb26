/* The arithmetic of DH-HMAC-CHAP, for both ends. */
#pragma once

#include "base/common.h"

#include <openssl/types.h>

enum dhchap_hash { DHCHAP_SHA_256 = 1, DHCHAP_SHA_384, DHCHAP_SHA_512 };

/* The groups of RFC 7919. */
enum dhchap_group {
    DHCHAP_NO_GROUP,
    DHCHAP_FFDHE_2048,
    DHCHAP_FFDHE_3072,
    DHCHAP_FFDHE_4096,
    DHCHAP_FFDHE_6144,
    DHCHAP_FFDHE_8192,
};

enum { DHCHAP_HASH_BYTES_MAX = 64, DHCHAP_PUBLIC_BYTES_MAX = 1024 };

uint8_t dhchap_hash_bytes(unsigned hash); /* 0 if it is unknown */
uint16_t dhchap_public_bytes(enum dhchap_group group);

/* Whether OpenSSL's configuration allows it. Neither end offers or picks any other. */
bool dhchap_can_use_hash(unsigned hash);
bool dhchap_can_use_group(unsigned group);

/* What both ends have agreed on in one exchange. Its owner wipes it. */
struct dhchap_terms {
    enum dhchap_hash hash;
    enum dhchap_group group;
    uint16_t transaction;
    uint8_t session_key[DHCHAP_HASH_BYTES_MAX]; /* with a group: the hash of the shared value */
};

struct dhchap_challenge {
    uint32_t sequence;
    uint8_t value[DHCHAP_HASH_BYTES_MAX];
};

void dhchap_make_challenge(struct dhchap_challenge *challenge);

/* Makes a key for one exchange, and writes its public value. NULL if OpenSSL fails. */
EVP_PKEY *dhchap_make_key(enum dhchap_group group, uint8_t *public_value);

/* Sets the `session_key`. False if the peer's public value is not valid in the group. */
bool dhchap_agree(struct dhchap_terms *terms, EVP_PKEY *key, const uint8_t *peer_value);

/* The end that proves that it knows a secret. */
struct dhchap_prover {
    bool is_controller;
    const char *secret, *nqn, *peer_nqn;
};

/* Writes the prover's response. False if its secret is malformed, or OpenSSL fails. */
bool dhchap_respond(const struct dhchap_terms *terms, const struct dhchap_prover *prover,
                    const struct dhchap_challenge *challenge, uint8_t *response);
