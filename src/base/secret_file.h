/* Reads a secret from a file. Editors add a byte-order mark, line ends and blank lines, and none of
 * those is part of the secret. */
#pragma once

#include "base/error.h"

enum { SECRET_FILE_BYTES_MAX = 4096 };

enum secret_file_rule {
    SECRET_ALONE,         /* the whole file is read, and may hold nothing but the secret */
    SECRET_ON_FIRST_LINE, /* only the start of the file is read, and later lines are ignored */
};

enum secret_file_result {
    SECRET_FILE_GOOD,
    SECRET_FILE_UNOPENED,   /* the error says why */
    SECRET_FILE_UNREADABLE, /* reading failed or the file is too large, as the error says */
    SECRET_FILE_MALFORMED,  /* it is empty, is not UTF-8 or breaks the rule; no error is set */
};

/* The caller wipes it after use, whatever the result was. */
struct secret_file {
    const char *secret; /* points into `content` */
    char content[SECRET_FILE_BYTES_MAX + 2];
};

/* It blocks. The file may be a pipe. */
enum secret_file_result secret_file_read(struct secret_file *file, const char *path,
                                         enum secret_file_rule rule, struct error *error);

/* Whether every user may read it. */
bool secret_file_is_public(const char *path);
