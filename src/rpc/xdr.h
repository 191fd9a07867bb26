/* XDR (RFC 4506). Failure is sticky: past the end or a limit, a reader yields zeros and a writer
 * drops what it is given. So decode a whole structure, and check `failed` before acting on it. */
#pragma once

#include "base/bytes.h"
#include "base/common.h"

#define XDR_UNIT_BYTES ((size_t)4)

static inline size_t xdr_padded(size_t length_bytes) {
    return round_up(length_bytes, XDR_UNIT_BYTES);
}

/* Points into a message. Never NULL, even when empty or after a failure. */
struct xdr_bytes {
    const uint8_t *bytes;
    uint32_t length_bytes;
};

/* Any order will do for an index, so the shorter comes first. */
static inline int xdr_compare(struct xdr_bytes a, struct xdr_bytes b) {
    return a.length_bytes != b.length_bytes ? compare64(a.length_bytes, b.length_bytes)
                                            : memcmp(a.bytes, b.bytes, a.length_bytes);
}

static inline struct xdr_bytes xdr_copy(uint8_t *storage, struct xdr_bytes from) {
    return (struct xdr_bytes){memcpy(storage, from.bytes, from.length_bytes), from.length_bytes};
}

/* A payload that arrived in an RDMA Read chunk. Only its length word is in the XDR stream. */
struct xdr_chunk {
    const uint8_t *bytes;    /* NULL for none */
    const uint8_t *position; /* just after that word, or NULL for the first payload */
    uint32_t length_bytes;   /* on the wire, with or without padding */
    uint32_t held_bytes;     /* at `bytes`: fewer if memory could not hold it all */
};

struct xdr_reader {
    const uint8_t *next, *end;
    bool failed;
    struct xdr_chunk chunk;
};

struct xdr_writer {
    uint8_t *start, *next, *end;
    bool failed;
    size_t chunk_position; /* just after the length word of a Write chunk's payload, or 0 */
};

static inline struct xdr_reader xdr_reader(const uint8_t *bytes, size_t length_bytes) {
    return (struct xdr_reader){.next = bytes, .end = bytes + length_bytes};
}

static inline size_t xdr_unread_bytes(const struct xdr_reader *reader) {
    return (size_t)(reader->end - reader->next);
}

static inline void xdr_reject(struct xdr_reader *reader) {
    reader->failed = true;
    reader->next = reader->end;
}

/* Steps over `length_bytes` and their padding. NULL on failure. */
static inline const uint8_t *xdr_take(struct xdr_reader *reader, uint32_t length_bytes) {
    const uint8_t *field = reader->next;
    uint64_t padded_bytes = ((uint64_t)length_bytes + 3) & ~UINT64_C(3);
    if (padded_bytes > xdr_unread_bytes(reader)) {
        xdr_reject(reader);
        return NULL;
    }
    reader->next += padded_bytes;
    return field;
}

static inline uint32_t xdr_get32(struct xdr_reader *reader) {
    const uint8_t *field = xdr_take(reader, 4);
    return field ? get_be32(field) : 0;
}

static inline uint64_t xdr_get64(struct xdr_reader *reader) {
    const uint8_t *field = xdr_take(reader, 8);
    return field ? get_be64(field) : 0;
}

/* An enumeration, or the length of an array. */
static inline uint32_t xdr_get_at_most(struct xdr_reader *reader, uint32_t limit) {
    uint32_t value = xdr_get32(reader);
    if (value <= limit)
        return value;
    xdr_reject(reader);
    return 0;
}

static inline bool xdr_get_bool(struct xdr_reader *reader) {
    return xdr_get_at_most(reader, 1) != 0;
}

static inline void xdr_get_fixed(struct xdr_reader *reader, void *to, uint32_t length_bytes) {
    const uint8_t *field = xdr_take(reader, length_bytes);
    if (field)
        memcpy(to, field, length_bytes);
    else
        memset(to, 0, length_bytes);
}

/* Also a string, which has no terminator and may hold zero bytes. */
static inline struct xdr_bytes xdr_get_opaque(struct xdr_reader *reader, uint32_t limit_bytes) {
    uint32_t length_bytes = xdr_get_at_most(reader, limit_bytes);
    if (reader->chunk.bytes && reader->chunk.position == reader->next)
        xdr_reject(reader); /* only a payload may be in a Read chunk */
    const uint8_t *field = xdr_take(reader, length_bytes);
    return field ? (struct xdr_bytes){field, length_bytes} : (struct xdr_bytes){reader->end, 0};
}

/* An opaque that may have come in a Read chunk: file data, or a symbolic link's target. The peer
 * may still be able to change these bytes, so copy them before checking them. Data beyond what the
 * connection can hold is cut short (to no less than 128 KiB), which makes a short write. */
static inline struct xdr_bytes xdr_get_payload(struct xdr_reader *reader) {
    struct xdr_chunk chunk = reader->chunk;
    if (!chunk.bytes || (chunk.position && chunk.position - reader->next != XDR_UNIT_BYTES))
        return xdr_get_opaque(reader, UINT32_MAX);
    uint32_t length_bytes = xdr_get_at_most(reader, chunk.length_bytes);
    reader->chunk.bytes = NULL;
    return (struct xdr_bytes){chunk.bytes, min32(length_bytes, chunk.held_bytes)};
}

static inline struct xdr_writer xdr_writer(uint8_t *buffer, size_t capacity_bytes) {
    return (struct xdr_writer){.start = buffer, .next = buffer, .end = buffer + capacity_bytes};
}

static inline size_t xdr_written_bytes(const struct xdr_writer *writer) {
    return (size_t)(writer->next - writer->start);
}

static inline size_t xdr_room_bytes(const struct xdr_writer *writer) {
    return writer->failed ? 0 : (size_t)(writer->end - writer->next);
}

/* Forgets everything after the first `written_bytes`, and any failure. */
static inline void xdr_rewind(struct xdr_writer *writer, size_t written_bytes) {
    writer->next = writer->start + written_bytes;
    writer->failed = false;
    if (writer->chunk_position > written_bytes)
        writer->chunk_position = 0;
}

/* Steps over `length_bytes` for the caller to fill, and zeroes their padding. NULL on failure. */
static inline uint8_t *xdr_reserve(struct xdr_writer *writer, size_t length_bytes) {
    uint8_t *field = writer->next;
    size_t padded_bytes = xdr_padded(length_bytes);
    if (writer->failed || !field || padded_bytes > xdr_room_bytes(writer)) {
        writer->failed = true;
        return NULL;
    }
    memset(field + length_bytes, 0, padded_bytes - length_bytes);
    writer->next += padded_bytes;
    return field;
}

static inline void xdr_put32(struct xdr_writer *writer, uint32_t value) {
    uint8_t *field = xdr_reserve(writer, 4);
    if (field)
        put_be32(field, value);
}

static inline void xdr_put64(struct xdr_writer *writer, uint64_t value) {
    uint8_t *field = xdr_reserve(writer, 8);
    if (field)
        put_be64(field, value);
}

static inline void xdr_put_bool(struct xdr_writer *writer, bool value) {
    xdr_put32(writer, value);
}

static inline void xdr_put_fixed(struct xdr_writer *writer, const void *from, size_t length_bytes) {
    uint8_t *field = xdr_reserve(writer, length_bytes);
    if (field && length_bytes)
        memcpy(field, from, length_bytes);
}

static inline void xdr_put_opaque(struct xdr_writer *writer, const void *from,
                                  size_t length_bytes) {
    xdr_put32(writer, (uint32_t)length_bytes);
    xdr_put_fixed(writer, from, length_bytes);
}

static inline void xdr_put_string(struct xdr_writer *writer, const char *text) {
    xdr_put_opaque(writer, text, strlen(text));
}

/* Replaces the word that was put when xdr_written_bytes was `offset_bytes`, if it fitted. */
static inline void xdr_patch32(struct xdr_writer *writer, size_t offset_bytes, uint32_t value) {
    if (offset_bytes + XDR_UNIT_BYTES <= xdr_written_bytes(writer))
        put_be32(writer->start + offset_bytes, value);
}
