/* The secrets of DH-HMAC-CHAP, in the form that `nvme gen-dhchap-key` prints. */
#pragma once

#include "base/common.h"

enum { DHCHAP_KEY_BYTES_MAX = 64 };

struct dhchap_secret {
    uint8_t hash; /* that binds the key to its owner's NQN, or 0 to use the key as it is */
    uint8_t key_bytes;
    uint8_t key[DHCHAP_KEY_BYTES_MAX]; /* padded with zeros */
};

/* Returns NULL, or what is wrong with the text and the cure, in words that can follow "the secret"
 * and that quote none of it. White space around the text is ignored. The caller wipes `secret`. */
const char *dhchap_parse_secret(const char *text, struct dhchap_secret *secret);

/* The same, for a caller that only checks the text. */
const char *dhchap_check_secret(const char *text);

enum { DHCHAP_INVENTED_BYTES = 60 };

/* Writes a random secret, with its terminator. */
void dhchap_invent_secret(char text[DHCHAP_INVENTED_BYTES]);
