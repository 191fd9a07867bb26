/* Escaping, parsing and formatting of text that people and peers read and write. */
#pragma once

#include "base/common.h"

/* Copies `text`, writing control characters and malformed UTF-8 as \xNN. Always terminates. */
void text_escape(char *escaped, size_t capacity_bytes, const char *text);

/* Copies `text` for a URL. All but letters, digits, "._-" and `plain_marks` is written as %NN. What
 * does not fit is left out. Always terminates. */
void text_percent_encode(char *to, size_t capacity_bytes, const char *text,
                         const char *plain_marks);

/* Copies with a terminator. False if the text had to be cut. */
bool text_copy(char *to, size_t capacity_bytes, const char *from);

/* Decimal digits and nothing else, at most `limit`. */
bool parse_number(const char *text, uint64_t limit, uint64_t *number);

/* Binary sizes in any letter case: 512, 4k, 1G, 1GB, 1GiB, "1 GiB". */
bool parse_size(const char *text, uint64_t *size_bytes);

struct size_text {
    char text[32];
};

/* "4 KiB", "1.5 GiB", "100 bytes". */
struct size_text size_text(uint64_t size_bytes);

enum { HEXADECIMAL_BYTES_MAX = 32 };

struct hexadecimal_text {
    char text[2 * HEXADECIMAL_BYTES_MAX + 1];
};

/* Two lower-case digits for each byte. Bytes beyond HEXADECIMAL_BYTES_MAX are left out. */
struct hexadecimal_text hexadecimal_text(const uint8_t *bytes, size_t length_bytes);
