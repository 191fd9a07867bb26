/* Reads and writes iSCSI's key=value text, and the numbers and binary values in it. */
#include "iscsi/keys.h"

#include "base/text.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { BINARY_BYTES_MAX = 1024 }; /* RFC 7143's limit on a CHAP challenge */
static const char hexadecimal_digits[] = "0123456789abcdefABCDEF";

bool keys_are_well_formed(const char *text, size_t length_bytes) {
    if (length_bytes && text[length_bytes - 1])
        return false;
    for (size_t offset = 0; offset < length_bytes; offset += strlen(text + offset) + 1) {
        const char *pair = text + offset;
        size_t name_bytes = strcspn(pair, "=");
        /* Some peers count their padding as data, which reads as empty pairs. */
        if (*pair && (!name_bytes || name_bytes > KEYS_NAME_BYTES_MAX || !pair[name_bytes]))
            return false;
    }
    return true;
}

bool keys_next(const char *text, size_t length_bytes, size_t *offset_bytes, struct iscsi_key *key) {
    while (*offset_bytes < length_bytes && !text[*offset_bytes])
        ++*offset_bytes;
    if (*offset_bytes >= length_bytes)
        return false;
    const char *pair = text + *offset_bytes;
    size_t name_bytes = strcspn(pair, "=");
    memcpy(key->name, pair, name_bytes);
    key->name[name_bytes] = '\0';
    key->value = pair + name_bytes + 1;
    *offset_bytes += strlen(pair) + 1;
    return true;
}

const char *keys_find(const char *text, size_t length_bytes, const char *name) {
    struct iscsi_key key;
    for (size_t offset = 0; keys_next(text, length_bytes, &offset, &key);)
        if (strcmp(key.name, name) == 0)
            return key.value;
    return NULL;
}

void keys_append(struct keys_text *text, const void *bytes, size_t length_bytes) {
    size_t needed_bytes = text->length_bytes + length_bytes;
    if (needed_bytes > text->capacity_bytes && !text->failed) {
        char *grown = realloc(text->bytes, 2 * needed_bytes);
        text->failed = !grown;
        if (grown) {
            text->bytes = grown;
            text->capacity_bytes = 2 * needed_bytes;
        }
    }
    if (text->failed || !length_bytes)
        return;
    memcpy(text->bytes + text->length_bytes, bytes, length_bytes);
    text->length_bytes = needed_bytes;
}

void keys_add(struct keys_text *text, const char *name, const char *format, ...) {
    char value[2 * BINARY_BYTES_MAX + sizeof "0x"];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    keys_append(text, name, strlen(name));
    keys_append(text, "=", 1);
    keys_append(text, value, strlen(value) + 1);
}

void keys_add_binary(struct keys_text *text, const char *name, const uint8_t *bytes,
                     size_t length_bytes) {
    char digits[2 * BINARY_BYTES_MAX + 1];
    if (OPENSSL_buf2hexstr_ex(digits, sizeof digits, NULL, bytes, length_bytes, '\0'))
        keys_add(text, name, "0x%s", digits);
    else
        text->failed = true;
}

void keys_free(struct keys_text *text) {
    free(text->bytes);
    *text = (struct keys_text){0};
}

bool keys_parse_number(const char *value, uint32_t *number) {
    uint64_t wide;
    if (strncasecmp(value, "0x", 2) == 0) {
        if (!value[2] || value[2 + strspn(value + 2, hexadecimal_digits)])
            return false;
        wide = strtoull(value, NULL, 16);
    } else if (!parse_number(value, UINT32_MAX, &wide)) {
        return false;
    }
    *number = (uint32_t)wide;
    return wide <= UINT32_MAX;
}

static size_t parse_hexadecimal(const char *digits, uint8_t *bytes, size_t capacity_bytes) {
    /* An odd count of digits has a leading zero left out. */
    char even[2 * BINARY_BYTES_MAX + 1];
    size_t length_bytes;
    if ((size_t)snprintf(even, sizeof even, "%s%s", strlen(digits) % 2 ? "0" : "", digits) >=
        sizeof even)
        return 0;
    return OPENSSL_hexstr2buf_ex(bytes, capacity_bytes, &length_bytes, even, '\0') ? length_bytes
                                                                                   : 0;
}

static size_t parse_base64(const char *digits, uint8_t *bytes, size_t capacity_bytes) {
    uint8_t decoded[BINARY_BYTES_MAX + 2];
    size_t digit_count = strlen(digits), padding = strlen(digits + strcspn(digits, "="));
    if (digit_count % 4 || digit_count / 4 * 3 > sizeof decoded || padding > 2)
        return 0;
    int decoded_bytes = EVP_DecodeBlock(decoded, (const unsigned char *)digits, (int)digit_count);
    if (decoded_bytes <= (int)padding || (size_t)decoded_bytes - padding > capacity_bytes)
        return 0;
    memcpy(bytes, decoded, (size_t)decoded_bytes - padding);
    return (size_t)decoded_bytes - padding;
}

size_t keys_parse_binary(const char *value, uint8_t *bytes, size_t capacity_bytes) {
    if (strncasecmp(value, "0x", 2) == 0)
        return parse_hexadecimal(value + 2, bytes, capacity_bytes);
    return strncasecmp(value, "0b", 2) == 0 ? parse_base64(value + 2, bytes, capacity_bytes) : 0;
}

int keys_choose(const char *list, const char *const *choices, size_t choice_count) {
    while (*list) {
        size_t length = strcspn(list, ",");
        for (size_t i = 0; i < choice_count; i++)
            if (strlen(choices[i]) == length && strncmp(list, choices[i], length) == 0)
                return (int)i;
        list += length + (list[length] == ',');
    }
    return -1;
}
