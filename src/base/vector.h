/* A cursor over a scatter list. The list must reach as far as the cursor is moved or read. */
#pragma once

#include "base/common.h"

#include <string.h>
#include <sys/uio.h>

struct vector_cursor {
    const struct iovec *element;
    size_t skip_bytes; /* may pass the element's end: add to it to move on */
};

/* The adjacent bytes at the cursor, of which there must be at least one. */
static inline struct iovec vector_peek(struct vector_cursor *cursor) {
    for (; cursor->skip_bytes >= cursor->element->iov_len; cursor->element++)
        cursor->skip_bytes -= cursor->element->iov_len;
    return (struct iovec){(uint8_t *)cursor->element->iov_base + cursor->skip_bytes,
                          cursor->element->iov_len - cursor->skip_bytes};
}

static inline struct iovec vector_take(struct vector_cursor *cursor, size_t limit_bytes) {
    struct iovec run = vector_peek(cursor);
    run.iov_len = min_size(run.iov_len, limit_bytes);
    cursor->skip_bytes += run.iov_len;
    return run;
}

static inline void vector_scatter(struct vector_cursor *to, const uint8_t *from,
                                  size_t length_bytes) {
    while (length_bytes) {
        struct iovec run = vector_take(to, length_bytes);
        memcpy(run.iov_base, from, run.iov_len);
        from += run.iov_len;
        length_bytes -= run.iov_len;
    }
}

static inline void vector_gather(uint8_t *to, struct vector_cursor *from, size_t length_bytes) {
    while (length_bytes) {
        struct iovec run = vector_take(from, length_bytes);
        memcpy(to, run.iov_base, run.iov_len);
        to += run.iov_len;
        length_bytes -= run.iov_len;
    }
}
