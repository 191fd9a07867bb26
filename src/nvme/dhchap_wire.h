/* The messages of DH-HMAC-CHAP, and the two commands that carry them. A constant that names a field
 * is its offset in bytes. The values of a Diffie-Hellman group are big-endian, and other numbers
 * are little-endian. */
#pragma once

#include "nvme/wire.h"

enum {
    /* Of Authentication Send and Authentication Receive. */
    DHCHAP_COMMAND_PROTOCOL = NVME_DWORD_10,
    DHCHAP_COMMAND_LENGTH = NVME_DWORD_11,

    /* Of every message. */
    DHCHAP_KIND = 0, /* two bytes, big-endian */
    DHCHAP_TRANSACTION = 4,
    DHCHAP_SHORT_BYTES = 8,   /* a failure, or Negotiate before its descriptors */
    DHCHAP_HEADER_BYTES = 16, /* any other message, before its values */

    DHCHAP_NEGOTIATE_SECURE_CHANNEL = 6,
    DHCHAP_NEGOTIATE_DESCRIPTOR_COUNT = 7,
    DHCHAP_DESCRIPTOR_BYTES = 64,
    DHCHAP_DESCRIPTOR_PROTOCOL = 0,
    DHCHAP_DESCRIPTOR_HASH_COUNT = 2,
    DHCHAP_DESCRIPTOR_GROUP_COUNT = 3,
    DHCHAP_DESCRIPTOR_HASHES = 4,
    DHCHAP_DESCRIPTOR_GROUPS = 34,
    DHCHAP_DESCRIPTOR_LIST_MAX = 30,
    DHCHAP_PROTOCOL_ID = 1,

    /* Challenge's values are a challenge and a public value. Reply's are a response, room for a
     * challenge, and a public value. Success1's is a response. */
    DHCHAP_HASH_LENGTH = 6,
    DHCHAP_CHALLENGE_HASH = 8,
    DHCHAP_CHALLENGE_GROUP = 9,
    DHCHAP_IS_MUTUAL = 8, /* Reply has a challenge, or Success1 a response */
    DHCHAP_PUBLIC_LENGTH = 10,
    DHCHAP_SEQUENCE = 12,

    DHCHAP_FAILURE_CODE = 6, /* always 1 */
    DHCHAP_FAILURE_REASON = 7,
};

/* SECP and the two bytes of SPSP, above a reserved byte. */
#define DHCHAP_SECURITY_PROTOCOL UINT32_C(0xe9010100)

/* The message's type, and then its id. */
enum dhchap_kind {
    DHCHAP_NEGOTIATE = 0x0000,
    DHCHAP_FAILURE_2 = 0x00f0, /* from the host */
    DHCHAP_FAILURE_1 = 0x00f1, /* from the controller */
    DHCHAP_CHALLENGE = 0x0101,
    DHCHAP_REPLY = 0x0102,
    DHCHAP_SUCCESS_1 = 0x0103,
    DHCHAP_SUCCESS_2 = 0x0104,
};

enum dhchap_reason {
    DHCHAP_NOT_AUTHENTIC = 1,
    DHCHAP_PROTOCOL_UNUSABLE = 2,
    DHCHAP_SECURE_CHANNEL_MISMATCH = 3,
    DHCHAP_HASH_UNUSABLE = 4,
    DHCHAP_GROUP_UNUSABLE = 5,
    DHCHAP_INCORRECT_PAYLOAD = 6,
    DHCHAP_INCORRECT_MESSAGE = 7,
};

/* Fills in all of a zeroed entry but its id and its descriptor. */
static inline void dhchap_write_command(uint8_t *entry, enum nvme_fabrics_type type,
                                        uint32_t length_bytes) {
    entry[NVME_OPCODE] = NVME_FABRICS;
    entry[NVME_FABRICS_TYPE] = (uint8_t)type;
    put_le32(entry + DHCHAP_COMMAND_PROTOCOL, DHCHAP_SECURITY_PROTOCOL);
    put_le32(entry + DHCHAP_COMMAND_LENGTH, length_bytes);
}

/* Zeroes a message of this length, and fills in what all messages have. Returns the length. */
static inline uint32_t dhchap_begin_message(uint8_t *message, enum dhchap_kind kind,
                                            uint16_t transaction, uint32_t length_bytes) {
    memset(message, 0, length_bytes);
    put_be16(message + DHCHAP_KIND, (uint16_t)kind);
    put_le16(message + DHCHAP_TRANSACTION, transaction);
    return length_bytes;
}

static inline uint32_t dhchap_write_failure(uint8_t *message, enum dhchap_kind kind,
                                            uint16_t transaction, enum dhchap_reason reason) {
    dhchap_begin_message(message, kind, transaction, DHCHAP_SHORT_BYTES);
    message[DHCHAP_FAILURE_CODE] = 1;
    message[DHCHAP_FAILURE_REASON] = (uint8_t)reason;
    return DHCHAP_SHORT_BYTES;
}
