/* Writes a validated configuration as one YAML file, which means the same in any directory. */
#pragma once

#include "config/config.h"

enum print_secrets {
    SECRETS_WITHHELD, /* a secret's file is named, and any other secret becomes `withheld: true` */
    SECRETS_INCLUDED, /* every secret is written out, so the text depends on no other file */
};

/* ASCII text, which the caller frees with config_text_free. It fails if config_load could not read
 * it back: with EILSEQ for a value that is not UTF-8, and with EFBIG beyond the limits of one file.
 * Any thread may call it. */
char *config_print(const struct config *config, enum print_secrets secrets, struct error *error);

/* Wipes it first. It may be NULL. */
void config_text_free(char *text);
