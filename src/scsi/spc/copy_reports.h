/* What hosts can ask of the copy manager: its limits, and how a copy went. */
#pragma once

#include "block/task/path.h"

/* Writes the Third-party Copy VPD page after its header, and returns its whole length. */
size_t copy_capabilities_page(const struct path *path, uint8_t *page);
