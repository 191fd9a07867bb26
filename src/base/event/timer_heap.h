/* Timers in order of deadline: a pairing heap, which needs no memory of its own. */
#pragma once

#include "base/common.h"

struct timer {
    void (*expired)(struct timer *timer);
    uint64_t deadline_ns;
    struct timer *child, *sibling;
    struct timer *before; /* the parent of a first child, or else the previous sibling */
    bool running;
};

/* `root` is the earliest timer, or NULL. */
void timer_heap_insert(struct timer **root, struct timer *timer);
void timer_heap_remove(struct timer **root, struct timer *timer);
