/* The buckets of a latency histogram: four for each octave from 1 microsecond to 69 seconds. */
#pragma once

#include "base/common.h"

enum {
    LATENCY_BUCKETS = 106,
    LATENCY_FIRST_OCTAVE = 10, /* the first bucket ends at 2 to this power, in nanoseconds */
    /* A loop's clock stands still during a turn, and reading the real one for every request of a
     * batch would cost a few percent. */
    LATENCY_REQUESTS_PER_CLOCK_READING = 16,
};

static inline unsigned latency_bucket(uint64_t latency_ns) {
    if (latency_ns >> LATENCY_FIRST_OCTAVE == 0)
        return 0;
    unsigned octave = 63U - (unsigned)__builtin_clzll(latency_ns);
    unsigned quarter = latency_ns >> (octave - 2) & 3;
    return min32(1 + 4 * (octave - LATENCY_FIRST_OCTAVE) + quarter, LATENCY_BUCKETS - 1);
}

/* A bucket holds the latencies below this, down to the previous one's. UINT64_MAX for the last. */
static inline uint64_t latency_limit_ns(unsigned bucket) {
    if (bucket >= LATENCY_BUCKETS - 1)
        return UINT64_MAX;
    return (uint64_t)(4 + bucket % 4) << (LATENCY_FIRST_OCTAVE - 2 + bucket / 4);
}

/* Reads and writes are also counted apart, in a few buckets whose limits grow eightfold from 33
 * microseconds to a second. Full histograms would treble the memory of every disk's counters. */
enum { COARSE_BUCKETS = 7, COARSE_FIRST_OCTAVE = 15, COARSE_OCTAVES_PER_BUCKET = 3 };

struct coarse_latencies {
    uint64_t sum_ns;
    uint64_t counts[COARSE_BUCKETS];
};

static inline void coarse_latencies_count(struct coarse_latencies *latencies, uint64_t latency_ns) {
    unsigned below = COARSE_FIRST_OCTAVE - COARSE_OCTAVES_PER_BUCKET;
    unsigned octave = 63U - (unsigned)__builtin_clzll(latency_ns >> below | 1);
    latencies->sum_ns += latency_ns;
    latencies->counts[min32(octave / COARSE_OCTAVES_PER_BUCKET, COARSE_BUCKETS - 1)]++;
}

static inline void coarse_latencies_add(struct coarse_latencies *sum,
                                        const struct coarse_latencies *latencies) {
    sum->sum_ns += latencies->sum_ns;
    for (unsigned bucket = 0; bucket < COARSE_BUCKETS; bucket++)
        sum->counts[bucket] += latencies->counts[bucket];
}

/* The last bucket also holds everything above its limit. */
static inline uint64_t coarse_limit_ns(unsigned bucket) {
    return UINT64_C(1) << (COARSE_FIRST_OCTAVE + bucket * COARSE_OCTAVES_PER_BUCKET);
}
