/* The clock by which a back end times its requests out.
 *
 * A handle has no thread, so nothing is received while its caller is away from the event loop. That
 * time must not count against the server. So this clock moves only when its timer ticks, and by a
 * few ticks at most, however late the timer is.
 */
#pragma once

#include "base/event/loop.h"

enum { REQUEST_CLOCK_TICKS_PER_TIMEOUT = 64, REQUEST_CLOCK_TICKS_PER_STEP_MAX = 4 };

struct request_clock {
    struct loop *loop;
    struct timer timer;
    uint64_t timeout_ns, tick_ns;
    uint64_t now_ns;
    uint64_t last_tick_ns; /* by the event loop's clock */
};

/* The clock starts so high that a time which lies a timeout behind it is still above 0. */
static inline void request_clock_init(struct request_clock *clock, struct loop *loop,
                                      uint64_t timeout_ns, void (*tick)(struct timer *timer)) {
    *clock = (struct request_clock){
        .loop = loop,
        .timer.expired = tick,
        .timeout_ns = timeout_ns,
        .tick_ns = timeout_ns / REQUEST_CLOCK_TICKS_PER_TIMEOUT,
        .now_ns = 2 * timeout_ns,
    };
}

/* Asks for one tick, while none is due. */
static inline void request_clock_start(struct request_clock *clock) {
    clock->last_tick_ns = loop_now_ns(clock->loop);
    timer_start(clock->loop, &clock->timer, clock->tick_ns);
}

/* The tick's callback calls this first. */
static inline void request_clock_advance(struct request_clock *clock) {
    clock->now_ns += min64(loop_now_ns(clock->loop) - clock->last_tick_ns,
                           REQUEST_CLOCK_TICKS_PER_STEP_MAX * clock->tick_ns);
}

/* A request that has waited since this time, or longer, must fail now. That is two ticks early, so
 * that the error reaches the caller within the timeout. */
static inline uint64_t request_clock_cutoff_ns(const struct request_clock *clock) {
    return clock->now_ns - (clock->timeout_ns - 2 * clock->tick_ns);
}
