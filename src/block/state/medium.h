/* What a disk makes of its store: its size, its block size and what it can do. */
#pragma once

#include "block/state/disk_state.h"

enum { BLOCK_BYTES_MIN = 512 };

/* Fails if the store cannot serve this disk. It leaves `serial` at 0. */
bool medium_describe(const struct block_disk *disk, const struct store *store,
                     struct medium *medium, struct error *error);
