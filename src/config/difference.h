/* Compares configurations entry by entry (each disk, portal, LUN, initiator and export), so that
 * their layout, order and division into files do not matter. */
#pragma once

#include "config/config.h"

#include <jansson.h>

/* An array of lines that start with "+", "-" or "~", and hold no secret. NULL without memory. */
json_t *config_difference(const struct config *from, const struct config *to);

enum { CONFIG_DIGEST_BYTES = 32 };

/* Equal for configurations that have no difference. It depends on the secrets. */
bool config_digest(const struct config *config, uint8_t digest[CONFIG_DIGEST_BYTES]);
