/* A range of a disk's bytes. */
#pragma once

#include "base/common.h"

struct byte_range {
    uint64_t offset_bytes, length_bytes;
};

static inline uint64_t range_end_bytes(struct byte_range range) {
    return range.offset_bytes + range.length_bytes;
}

/* An empty range overlaps nothing. */
static inline bool ranges_overlap(struct byte_range a, struct byte_range b) {
    return a.length_bytes && b.length_bytes && a.offset_bytes < range_end_bytes(b) &&
           b.offset_bytes < range_end_bytes(a);
}
