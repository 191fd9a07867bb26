/* Holds worker threads inside a blocking call, to count how many are there at once. */
#pragma once

#include "base/event/loop.h"

#include <stdatomic.h>
#include <unistd.h>

struct gate {
    atomic_uint arrived_count;
    atomic_bool is_open;
};

static inline void gate_pass(struct gate *gate) {
    gate->arrived_count++;
    while (!gate->is_open)
        usleep(2000);
}

/* Waits until `count` threads are held, opens the gate, and returns how many it held. */
static inline unsigned gate_release(struct gate *gate, struct loop *loop, unsigned count) {
    uint64_t deadline_ns = monotonic_ns() + 60 * SECOND_NS;
    while (gate->arrived_count < count && monotonic_ns() < deadline_ns)
        if (!loop_turn(loop, 0))
            usleep(1000);
    usleep(100000); /* for one too many to show itself */
    unsigned arrived_count = gate->arrived_count;
    gate->is_open = true;
    return arrived_count;
}
