/* `penstock status --check`: what is configured and is not being served. */
#pragma once

#include "base/error.h"
#include "base/json.h"

/* Each returns a new list of objects with `kind`, `name` and `message`. */
json_t *status_problems(const json_t *status);
json_t *status_problems_without_server(const struct error *cause);
