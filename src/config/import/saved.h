/* Reads the JSON that targetcli and nvmetcli save, in whichever form their version wrote it. */
#pragma once

#include "config/import/builder.h"

struct saved_format {
    const char *command;       /* that writes such a file */
    const char *main_lists[2]; /* a file has at least one of these */
    /* The keys that must have each type, wherever they stand, as lists for is_listed. */
    const char *objects, *object_lists, *numbers, *texts;
    const char *text_lists; /* below the top level, where they overrule `object_lists` */
};

/* NULL, with the import's error set, unless the file has that format. */
json_t *saved_read(struct import *import, const char *path, const struct saved_format *format);

/* Takes a number, a flag, or either as text. Anything else, or no such key, gives `otherwise`. */
json_int_t saved_number(const json_t *object, const char *key, json_int_t otherwise);
