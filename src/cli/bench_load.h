/* The load of `penstock bench`: a fixed number of requests kept in flight for a time. */
#pragma once

#include "base/common.h"

#include <penstock.h>

/* Verified data describes itself in units of this size. */
enum { STAMP_BYTES = 512 };

struct load_plan {
    bool is_random, verifies;
    unsigned read_percent;              /* of the requests; the others write */
    uint64_t offset_bytes, range_bytes; /* within the disk */
    size_t request_bytes;               /* whole blocks, and no more than the range */
    uint32_t depth;
    uint64_t duration_ns;
};

struct load_result {
    uint64_t requests, reads, errors, elapsed_ns;
    uint64_t p50_ns, p99_ns, longest_ns;
    uint64_t verified_bytes, blank_bytes; /* blank: zeros where a read load looked for stamps */
};

static inline bool load_writes(const struct load_plan *plan) {
    return plan->read_percent < 100;
}

/* Stops at the first error, which it reports. False if there is no memory for the load. */
bool load_run(struct penstock *disk, const struct load_plan *plan, struct load_result *result);
