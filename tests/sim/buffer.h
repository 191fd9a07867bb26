/* A caller's memory for one request: elements at any alignment, with guard bytes between them. */
#pragma once

#include "sim/world.h"

#include <sys/uio.h>

struct buffer {
    struct iovec *vector;
    size_t count;
    uint8_t *memory;
};

void buffer_create(struct buffer *buffer, struct sim_world *world, size_t length_bytes,
                   enum scatter scatter);
void buffer_destroy(struct buffer *buffer); /* checks the guards */

void buffer_fill(struct buffer *buffer, uint32_t first_sector, uint32_t sector_count,
                 uint32_t content);
void buffer_check(const struct buffer *buffer, const struct model *model, struct view *view,
                  uint32_t first_sector, uint32_t sector_count, bool may_tear);
