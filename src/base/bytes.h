/* Fields of either byte order at any alignment, and the test for bytes that are all zero. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static inline uint16_t get_be16(const uint8_t *field) {
    uint16_t value;
    memcpy(&value, field, sizeof value);
    return be16toh(value);
}

static inline void put_be16(uint8_t *field, uint16_t value) {
    value = htobe16(value);
    memcpy(field, &value, sizeof value);
}

static inline uint32_t get_be32(const uint8_t *field) {
    uint32_t value;
    memcpy(&value, field, sizeof value);
    return be32toh(value);
}

static inline void put_be32(uint8_t *field, uint32_t value) {
    value = htobe32(value);
    memcpy(field, &value, sizeof value);
}

static inline uint64_t get_be64(const uint8_t *field) {
    uint64_t value;
    memcpy(&value, field, sizeof value);
    return be64toh(value);
}

static inline void put_be64(uint8_t *field, uint64_t value) {
    value = htobe64(value);
    memcpy(field, &value, sizeof value);
}

static inline uint32_t get_be24(const uint8_t *field) {
    return (uint32_t)field[0] << 16 | get_be16(field + 1);
}

static inline void put_be24(uint8_t *field, uint32_t value) {
    field[0] = (uint8_t)(value >> 16);
    put_be16(field + 1, (uint16_t)value);
}

static inline uint16_t get_le16(const uint8_t *field) {
    uint16_t value;
    memcpy(&value, field, sizeof value);
    return le16toh(value);
}

static inline void put_le16(uint8_t *field, uint16_t value) {
    value = htole16(value);
    memcpy(field, &value, sizeof value);
}

static inline uint32_t get_le32(const uint8_t *field) {
    uint32_t value;
    memcpy(&value, field, sizeof value);
    return le32toh(value);
}

static inline void put_le32(uint8_t *field, uint32_t value) {
    value = htole32(value);
    memcpy(field, &value, sizeof value);
}

static inline uint64_t get_le64(const uint8_t *field) {
    uint64_t value;
    memcpy(&value, field, sizeof value);
    return le64toh(value);
}

static inline void put_le64(uint8_t *field, uint64_t value) {
    value = htole64(value);
    memcpy(field, &value, sizeof value);
}

/* `length_bytes` is at least 1. */
static inline bool is_all_zero(const uint8_t *bytes, size_t length_bytes) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, length_bytes - 1) == 0;
}
