/* The part of a status that comes from reading the server's start-up file as it now is. */
#pragma once

#include "base/json.h"

/* Sets `differs` and `problem` in a status's `configuration`, and removes its digest, which depends
 * on secrets. */
void status_compare_with_file(json_t *configuration);
