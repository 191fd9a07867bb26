/* Decides whether a loop that has run out of work polls for more, or sleeps.
 *
 * Polling saves the cost of waking up, but only if the work comes from another core. When it must
 * come from a thread that is waiting for this core, polling delays it. The loop cannot see which is
 * the case, so each spin that finds nothing makes it sleep for more of its next waits. Yielding
 * would be no cure: any busy program on the core would then get a whole time slice.
 */
#pragma once

#include "base/common.h"

enum { SPIN_SKIPS_MAX = 255 };

struct spin_backoff {
    unsigned penalty;    /* doubled by a spin that fails, and halved by one that succeeds */
    unsigned skip_count; /* how many more waits sleep at once */
};

/* Zeroed, it never spins. */
struct spin {
    uint64_t limit_ns;
    uint64_t last_work_ns;
    unsigned poll_count; /* since then */
    bool work_is_frequent;
    bool work_is_own; /* it ends a job, whose length says nothing about the peers' pace */
    /* A worker may share the core when the peer does not, so waits for it are judged apart. */
    bool awaits_thread;
    uint64_t thread_awaited_ns; /* since when, or 0 if the work that woke it has not ended */
    struct spin_backoff for_work, for_thread;
};

void spin_note_work_began(struct spin *spin, uint64_t now_ns);
void spin_note_work_ended(struct spin *spin, uint64_t now_ns);

static inline void spin_note_thread_woken(struct spin *spin) {
    spin->awaits_thread = true;
}
void spin_note_thread_answered(struct spin *spin);

/* True if the loop should poll once more, and false if it should sleep. */
bool spin_continues(struct spin *spin, uint64_t now_ns);
