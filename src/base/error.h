/* An error with a message for a person: what went wrong and, where possible, what to do about it.
 */
#pragma once

#include "base/common.h"

struct error {
    int code; /* an errno value */
    char message[508];
};

/* Both return false, so that a caller can `return fail(...)`. */
bool fail(struct error *error, int code, const char *format, ...) PRINTF_LIKE(3);

/* Takes the code from errno and appends ": " and its description. */
bool fail_errno(struct error *error, const char *format, ...) PRINTF_LIKE(2);

/* Describes an errno value. Safe on any thread. */
const char *errno_text(int code);
