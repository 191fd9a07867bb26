#include "base/event/busy_meter.h"

#include <stdatomic.h>

static uint32_t period_of(uint64_t now_ns) {
    return (uint32_t)(now_ns / BUSY_PERIOD_NS);
}

static uint64_t recent_busy_ns(const struct busy_meter *meter, uint64_t now_ns) {
    uint64_t state = atomic_load_explicit(&meter->state, memory_order_relaxed);
    /* A reader's clock may be behind the writer's. */
    int32_t age = (int32_t)(period_of(now_ns) - (uint32_t)(state >> 32));
    return age < 32 ? (uint32_t)state >> (age < 0 ? 0 : age) : 0;
}

/* The present period so far, and the halved ones before it, which add up to one more. */
static uint64_t recent_ns(uint64_t now_ns) {
    return BUSY_PERIOD_NS + now_ns % BUSY_PERIOD_NS;
}

void busy_meter_add(struct busy_meter *meter, uint64_t now_ns, uint64_t busy_ns) {
    uint64_t total_ns = min64(recent_busy_ns(meter, now_ns) + busy_ns, recent_ns(now_ns));
    atomic_store_explicit(&meter->state, (uint64_t)period_of(now_ns) << 32 | total_ns,
                          memory_order_relaxed);
}

unsigned busy_meter_percent(const struct busy_meter *meter, uint64_t now_ns) {
    return (unsigned)min64(100 * recent_busy_ns(meter, now_ns) / recent_ns(now_ns), 100);
}
