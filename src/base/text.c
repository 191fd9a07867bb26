#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <openssl/asn1.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The length of the character that starts `text`, or 0 if a terminal should not be given it. */
static size_t printable_bytes(const char *text) {
    unsigned long character;
    int length = UTF8_getc((const unsigned char *)text, (int)strnlen(text, 4), &character);
    if (length <= 0)
        return 0;
    bool is_control = character < 0x20 || (character >= 0x7f && character < 0xa0);
    /* Unicode's line and paragraph separators, and the controls of text direction. */
    bool moves_text = (character >= 0x2028 && character <= 0x202e) ||
                      (character >= 0x2066 && character <= 0x2069);
    return is_control || moves_text ? 0 : (size_t)length;
}

void text_escape(char *escaped, size_t capacity_bytes, const char *text) {
    size_t used = 0;
    while (*text) {
        size_t length = printable_bytes(text);
        size_t needed = length ? length : strlen("\\x00");
        if (used + needed >= capacity_bytes)
            break;
        if (length)
            memcpy(escaped + used, text, length);
        else
            (void)snprintf(escaped + used, needed + 1, "\\x%02x", (unsigned char)*text);
        used += needed;
        text += max_size(length, 1);
    }
    escaped[used] = '\0';
}

void text_percent_encode(char *to, size_t capacity_bytes, const char *text,
                         const char *plain_marks) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    size_t used_bytes = 0;
    for (; *text && used_bytes + sizeof "%00" <= capacity_bytes; text++) {
        if (strchr(plain, *text) || strchr(plain_marks, *text))
            to[used_bytes++] = *text;
        else
            used_bytes += (size_t)snprintf(to + used_bytes, sizeof "%00", "%%%02X", (uint8_t)*text);
    }
    to[used_bytes] = '\0';
}

bool text_copy(char *to, size_t capacity_bytes, const char *from) {
    return (size_t)snprintf(to, capacity_bytes, "%s", from) < capacity_bytes;
}

/* Returns what follows the digits, or NULL. */
static const char *parse_digits(const char *text, uint64_t *number) {
    if (!isdigit((unsigned char)*text))
        return NULL;
    char *rest;
    errno = 0;
    *number = strtoull(text, &rest, 10);
    return errno ? NULL : rest;
}

bool parse_number(const char *text, uint64_t limit, uint64_t *number) {
    const char *rest = parse_digits(text, number);
    return rest && !*rest && *number <= limit;
}

static const char unit_letters[] = "KMGTPE";

bool parse_size(const char *text, uint64_t *size_bytes) {
    uint64_t count;
    const char *unit = parse_digits(text, &count);
    if (!unit)
        return false;
    unit += strspn(unit, " ");
    const char *letter = *unit ? strchr(unit_letters, toupper((unsigned char)*unit)) : NULL;
    unsigned shift = letter ? 10 * (unsigned)(letter - unit_letters + 1) : 0;
    const char *rest = letter ? unit + 1 : unit;
    if (*rest && strcasecmp(rest, "b") != 0 && (!letter || strcasecmp(rest, "ib") != 0))
        return false;
    *size_bytes = count << shift;
    return count <= UINT64_MAX >> shift;
}

struct size_text size_text(uint64_t size_bytes) {
    struct size_text result;
    unsigned power = 0;
    while (power < strlen(unit_letters) && size_bytes >> (10 * (power + 1)))
        power++;
    uint64_t unit_bytes = UINT64_C(1) << (10 * power);
    if (power == 0)
        (void)snprintf(result.text, sizeof result.text, "%" PRIu64 " bytes", size_bytes);
    else
        (void)snprintf(result.text, sizeof result.text, "%.*f %ciB", size_bytes % unit_bytes != 0,
                       (double)size_bytes / (double)unit_bytes, unit_letters[power - 1]);
    return result;
}

struct hexadecimal_text hexadecimal_text(const uint8_t *bytes, size_t length_bytes) {
    struct hexadecimal_text result = {""};
    for (size_t index = 0; index < min_size(length_bytes, HEXADECIMAL_BYTES_MAX); index++)
        (void)snprintf(result.text + 2 * index, 3, "%02x", bytes[index]);
    return result;
}
