/* A stream's unwritten output. It is a queue of runs of bytes, each either copied here or sent from
 * its owner's memory without a copy. */
#pragma once

#include "base/common.h"

#include <sys/uio.h>

struct outbox_run {
    const uint8_t *zero_copy; /* the owner's memory, or NULL for the next bytes of `copies` */
    size_t length_bytes;
    bool ends_record;
};

/* Zeroed, it is empty. */
struct outbox {
    struct outbox_run *runs;
    size_t first_run, end_run, run_capacity;
    uint8_t *copies;
    size_t first_copy_byte, end_copy_byte, copy_capacity_bytes;
    uint64_t queued_bytes, written_bytes; /* since the start */
};

void outbox_free(struct outbox *outbox);

/* NULL and false mean no memory. */
uint8_t *outbox_append(struct outbox *outbox, size_t length_bytes);
bool outbox_add_zero_copy(struct outbox *outbox, const void *bytes, size_t length_bytes);

void outbox_end_record(struct outbox *outbox); /* at the last unwritten byte, if there is one */

/* Describes the oldest output, up to the end of a record, and returns how many vectors it used. */
size_t outbox_describe(const struct outbox *outbox, struct iovec *vectors, size_t capacity,
                       size_t *described_bytes, bool *ends_record);
void outbox_consume(struct outbox *outbox, size_t written_bytes);
