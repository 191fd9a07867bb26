/* Counts the times that a store has kept requests waiting for long. Waits that overlap, on
 * whichever threads, are one stall. */
#pragma once

#include "base/common.h"

#include <stdatomic.h>

struct stall_counter {
    _Atomic uint64_t count;
    _Atomic uint64_t last_seen_ns; /* the latest time at which a stall is known to have lasted */
};

/* For a long wait that has ended or is still going on. One wait may be noted many times. */
static inline void stall_counter_note(struct stall_counter *stalls, uint64_t began_ns,
                                      uint64_t now_ns) {
    if (atomic_exchange(&stalls->last_seen_ns, now_ns) <= began_ns)
        stalls->count++;
}
