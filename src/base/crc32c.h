/* CRC32C as iSCSI, NVMe and MPA use it: start from CRC32C_START, add bytes any number of times, and
 * then store or compare the result. */
#pragma once

#include "base/bytes.h"
#include "base/common.h"

#include <isa-l/crc.h>

enum { CRC32C_BYTES = 4 };
#define CRC32C_START UINT32_MAX

static inline uint32_t crc32c_add(uint32_t crc, const void *bytes, size_t length_bytes) {
    return crc32_iscsi((unsigned char *)bytes, (int)length_bytes, crc);
}

static inline void crc32c_store(uint8_t *field, uint32_t crc) {
    uint32_t wire = htole32(~crc);
    memcpy(field, &wire, sizeof wire);
}

static inline bool crc32c_matches(const uint8_t *field, uint32_t crc) {
    uint32_t wire = htole32(~crc);
    return memcmp(field, &wire, sizeof wire) == 0;
}
