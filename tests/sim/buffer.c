/* Builds a request's scattered buffer, fills it, and checks it and its guard bytes. */
#include "sim/buffer.h"

#include "base/vector.h"

#include <stdlib.h>

enum { FEW_ELEMENTS_MAX = 20, RAGGED_ELEMENTS_MAX = 300, ALIGNMENT_SHIFT_MAX = 64 };
static const uint8_t guard[] = {0xde, 0xad, 0xfa, 0xce, 0x5a};

static size_t count_elements(struct seeded *random, size_t length_bytes, enum scatter scatter) {
    switch (scatter) {
    case SCATTER_FEW:
        return 2 + seeded_below(random, FEW_ELEMENTS_MAX);
    case SCATTER_PAGES:
        return round_up(length_bytes, PAGE_BYTES) / PAGE_BYTES;
    case SCATTER_RAGGED:
        return 1 + seeded_below(random, min_size(length_bytes / 64, RAGGED_ELEMENTS_MAX));
    default:
        return 1;
    }
}

/* The elements lie in memory from last to first, so that no two are adjacent. Some are empty. */
void buffer_create(struct buffer *buffer, struct sim_world *world, size_t length_bytes,
                   enum scatter scatter) {
    struct seeded *random = &world->random;
    size_t count = buffer->count = count_elements(random, length_bytes, scatter);
    size_t memory_bytes =
        seeded_below(random, ALIGNMENT_SHIFT_MAX) + length_bytes + (count + 1) * sizeof guard;
    buffer->vector = allocate(count, sizeof *buffer->vector);
    buffer->memory = malloc(memory_bytes);
    check(buffer->memory, "the simulator is out of memory");
    uint8_t *place = memcpy(buffer->memory + memory_bytes - sizeof guard, guard, sizeof guard);
    for (size_t i = 0; i < count; i++) {
        size_t element_bytes = scatter == SCATTER_PAGES
                                   ? PAGE_BYTES
                                   : seeded_below(random, 2 * length_bytes / (count - i) + 1);
        if (scatter == SCATTER_RAGGED && !seeded_below(random, 8))
            element_bytes = seeded_below(random, 2);
        if (i + 1 == count || element_bytes > length_bytes)
            element_bytes = length_bytes;
        length_bytes -= element_bytes;
        buffer->vector[i] = (struct iovec){place - element_bytes, element_bytes};
        place = memcpy(place - element_bytes - sizeof guard, guard, sizeof guard);
    }
}

void buffer_destroy(struct buffer *buffer) {
    for (size_t i = 0; i < buffer->count; i++) {
        const uint8_t *element = buffer->vector[i].iov_base;
        check(memcmp(element - sizeof guard, guard, sizeof guard) == 0 &&
                  memcmp(element + buffer->vector[i].iov_len, guard, sizeof guard) == 0,
              "memory beside a caller's buffer was written");
    }
    free(buffer->vector);
    free(buffer->memory);
}

void buffer_fill(struct buffer *buffer, uint32_t first_sector, uint32_t sector_count,
                 uint32_t content) {
    struct vector_cursor cursor = {buffer->vector, 0};
    uint8_t bytes[SECTOR_BYTES];
    for (uint32_t i = 0; i < sector_count; i++) {
        sector_fill(bytes, first_sector + i, content);
        vector_scatter(&cursor, bytes, sizeof bytes);
    }
}

void buffer_check(const struct buffer *buffer, const struct model *model, struct view *view,
                  uint32_t first_sector, uint32_t sector_count, bool may_tear) {
    struct vector_cursor cursor = {buffer->vector, 0};
    uint8_t bytes[SECTOR_BYTES];
    for (uint32_t sector = first_sector; sector < first_sector + sector_count; sector++) {
        vector_gather(bytes, &cursor, sizeof bytes);
        model_check_content(model, view, sector, sector_content(bytes, sector), may_tear, "a read");
    }
}
