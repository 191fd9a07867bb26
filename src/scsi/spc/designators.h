/* The designation descriptors by which hosts recognise a logical unit (SPC-4 7.8.6). */
#pragma once

#include "block/state/identity.h"

/* As the Device Identification VPD page has them, one after the other. */
struct designators {
    size_t length_bytes;
    uint8_t bytes[DISK_DESIGNATOR_BYTES_MAX];
};

enum { DESIGNATOR_HEADER_BYTES = 4 };

static inline size_t designator_bytes(const uint8_t *designator) {
    return DESIGNATOR_HEADER_BYTES + (size_t)designator[3];
}

/* There are none until the identity `is_known`. */
void designators_of(const struct disk_identity *identity, struct designators *designators);
