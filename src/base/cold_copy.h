/* A copy with non-temporal stores, for memory that nothing will read soon. Ordinary stores would
 * first fetch each line that they overwrite, and push the source and everything else out of the
 * cache. */
#pragma once

#include "base/common.h"

void cold_copy(uint8_t *to, const uint8_t *from, size_t length_bytes);
