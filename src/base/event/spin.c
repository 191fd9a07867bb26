#include "base/event/spin.h"

static void note_failure(struct spin_backoff *backoff) {
    backoff->skip_count = backoff->penalty = min32(2 * backoff->penalty + 1, SPIN_SKIPS_MAX);
}

void spin_note_work_began(struct spin *spin, uint64_t now_ns) {
    /* A gap that was slept through includes the time to wake up, so it gets twice the limit. */
    if (!spin->work_is_own)
        spin->work_is_frequent = now_ns - spin->last_work_ns < 2 * spin->limit_ns;
    spin->work_is_own = false;
    /* Work that the first poll finds was there already, and says nothing about spinning. */
    if (spin->poll_count > 1)
        spin->for_work.penalty /= 2;
}

void spin_note_work_ended(struct spin *spin, uint64_t now_ns) {
    spin->last_work_ns = now_ns;
    spin->poll_count = 0;
    if (spin->awaits_thread && !spin->thread_awaited_ns)
        spin->thread_awaited_ns = now_ns;
}

static void stop_awaiting_thread(struct spin *spin) {
    spin->awaits_thread = false;
    spin->thread_awaited_ns = 0;
}

void spin_note_thread_answered(struct spin *spin) {
    if (spin->awaits_thread && !spin->for_thread.skip_count)
        spin->for_thread.penalty /= 2;
    stop_awaiting_thread(spin);
    spin->work_is_own = true;
}

/* Other work does not extend this spin, or a busy peer could keep the thread off the core. */
static bool continues_for_thread(struct spin *spin, uint64_t now_ns) {
    if (spin->for_thread.skip_count)
        spin->for_thread.skip_count--;
    else if (now_ns - spin->thread_awaited_ns < spin->limit_ns)
        return true;
    else
        note_failure(&spin->for_thread);
    stop_awaiting_thread(spin);
    return false;
}

bool spin_continues(struct spin *spin, uint64_t now_ns) {
    if (spin->awaits_thread)
        return continues_for_thread(spin, now_ns);
    if (spin->for_work.skip_count) {
        spin->for_work.skip_count--;
    } else if (spin->work_is_frequent && now_ns - spin->last_work_ns < spin->limit_ns) {
        spin->poll_count++;
        return true;
    } else if (spin->poll_count) {
        note_failure(&spin->for_work);
    }
    spin->poll_count = 0;
    return false;
}
