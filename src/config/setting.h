/* A setting is one value as a person wrote it, with its file and line. These functions parse
 * settings, and fail with messages that say where the mistake is. */
#pragma once

#include "base/net/address.h"
#include "config/arena.h"

struct place {
    const char *file; /* NULL on the command line */
    unsigned line;    /* 0 for the whole file */
};

struct setting {
    const char *text; /* NULL if it was not given */
    const char *key;  /* or the flag, for messages */
    struct place place;
};

/* Fails with EINVAL, and puts "FILE:LINE: " before the message. */
bool fail_at(struct error *error, const struct place *place, const char *format, ...)
    PRINTF_LIKE(3);
void warn_at(const struct place *place, const char *format, ...) PRINTF_LIKE(2);

/* " (FILE:LINE)", to name the other party to a conflict. It is empty for the command line. */
struct place_text {
    char text[256];
};

struct place_text place_text(const struct place *place);

/* Fails with "KEY is 'TEXT', but must be EXPECTED". */
bool setting_refuse(const struct setting *setting, const char *expected, struct error *error);

/* Each leaves the result alone, as the default, if the setting was not given. */
bool setting_flag(const struct setting *setting, bool *flag, struct error *error);
bool setting_number(const struct setting *setting, uint32_t least, uint32_t most, uint32_t *number,
                    struct error *error);
bool setting_number16(const struct setting *setting, uint16_t least, uint16_t most,
                      uint16_t *number, struct error *error);
bool setting_numbers16(const struct setting *settings, size_t count, uint16_t least,
                       const uint16_t **numbers, struct arena *arena, struct error *error);
bool setting_size(const struct setting *setting, uint64_t *size_bytes, struct error *error);
bool setting_network(const struct setting *setting, struct network *network, struct error *error);

struct choice {
    const char *word; /* NULL ends a table */
    unsigned value;
};

bool setting_choice(const struct setting *setting, const struct choice *choices, unsigned *value,
                    struct error *error);
const char *choice_word(const struct choice *choices, unsigned value); /* or "unknown" */

/* Hexadecimal digits, after an optional "0x" or "naa.". Returns how many bytes they make, or 0. */
size_t parse_hexadecimal(const char *text, uint8_t *bytes, size_t capacity_bytes);

/* A relative path starts at the directory of the file that holds it. NULL without memory. */
const char *setting_path(const struct setting *setting, struct arena *arena);

/* Makes a path absolute, with no ".", ".." or spare slash. Symbolic links are not followed:
 * /dev/disk/by-id/X is a stable name, and its target is not. */
char *absolute_path(struct arena *arena, const char *path, struct error *error);

/* Settings that must differ from one another. Zero it, and then set `compare`. */
struct setting_set {
    int (*compare)(const void *a, const void *b);
    void *root;
};

int compare_settings(const void *a, const void *b);
int compare_settings_in_any_case(const void *a, const void *b);

/* Fails, naming both places, if an equal setting is in the set. A setting that was not given is not
 * added. */
bool setting_set_add(struct setting_set *set, const struct setting *setting, struct error *error);
const struct setting *setting_set_find(const struct setting_set *set,
                                       const struct setting *setting);
void setting_set_clear(struct setting_set *set);

/* The failure of setting_set_add, for callers that compare values themselves. */
bool fail_as_duplicate(struct error *error, const struct setting *again,
                       const struct setting *first);
