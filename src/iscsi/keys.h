/* The key=value text of login and text PDUs (RFC 7143 section 6.1), and the parameters that it
 * negotiates, for both ends. */
#pragma once

#include "base/common.h"

enum {
    KEYS_LOGIN_SEGMENT_BYTES = 8192, /* the most that one login PDU carries */
    KEYS_NAME_BYTES_MAX = 63,
};

struct iscsi_key {
    char name[KEYS_NAME_BYTES_MAX + 1];
    const char *value; /* points into the text */
};

/* Whether the text is "name=value" pairs, each ended by a zero byte. */
bool keys_are_well_formed(const char *text, size_t length_bytes);

/* These two take well-formed text. Start `offset_bytes` at 0. */
bool keys_next(const char *text, size_t length_bytes, size_t *offset_bytes, struct iscsi_key *key);
const char *keys_find(const char *text, size_t length_bytes, const char *name); /* or NULL */

/* A text that grows as keys are added. Zeroed, it is empty. If memory runs out, `failed` is set
 * and further additions are ignored. */
struct keys_text {
    char *bytes;
    size_t length_bytes, capacity_bytes;
    bool failed;
};

void keys_add(struct keys_text *text, const char *name, const char *format, ...) PRINTF_LIKE(3);
void keys_add_binary(struct keys_text *text, const char *name, const uint8_t *bytes,
                     size_t length_bytes);
void keys_append(struct keys_text *text, const void *bytes, size_t length_bytes);
void keys_free(struct keys_text *text);

bool keys_parse_number(const char *value, uint32_t *number); /* decimal, or hexadecimal after 0x */

/* Hexadecimal after 0x, or base 64 after 0b. Returns the length, or 0 if it is bad or too long. */
size_t keys_parse_binary(const char *value, uint8_t *bytes, size_t capacity_bytes);

/* The index in `choices` of the first item of a comma-separated list that is among them, or -1. */
int keys_choose(const char *list, const char *const *choices, size_t choice_count);

struct iscsi_parameters {
    bool header_digest, data_digest, initial_r2t, immediate_data;
    uint32_t first_burst_bytes, max_burst_bytes;
    /* MaxRecvDataSegmentLength: the other end's, and this end's. */
    uint32_t send_segment_bytes, receive_segment_bytes;
};

/* What holds for a key that is not negotiated (RFC 7143 section 13). */
#define ISCSI_DEFAULT_PARAMETERS                                               \
    ((struct iscsi_parameters){.initial_r2t = true,                            \
                               .immediate_data = true,                         \
                               .first_burst_bytes = 64 * KIB,                  \
                               .max_burst_bytes = 256 * KIB,                   \
                               .send_segment_bytes = KEYS_LOGIN_SEGMENT_BYTES, \
                               .receive_segment_bytes = KEYS_LOGIN_SEGMENT_BYTES})
