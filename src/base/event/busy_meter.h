/* How much of its recent time a thread has spent working. The past is halved every period, when the
 * meter is next written or read, so an idle thread needs no timer. One thread writes it, and any
 * may read it. */
#pragma once

#include "base/common.h"

#define BUSY_PERIOD_NS (UINT64_C(1) << 28) /* about a quarter of a second */

/* Zeroed, it reads 0. */
struct busy_meter {
    _Atomic uint64_t state; /* the period's number in the upper half, and the time in the lower */
};

void busy_meter_add(struct busy_meter *meter, uint64_t now_ns, uint64_t busy_ns);
unsigned busy_meter_percent(const struct busy_meter *meter, uint64_t now_ns);
