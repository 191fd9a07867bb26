/* Runs a handle's own event loop, for a poll or for a blocking call, and lets either be
 * interrupted. */
#include "client/handle.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>

static bool begin_turning(struct penstock *disk) {
    if (disk->is_turning || disk->provider) {
        handle_fail(disk, EDEADLK, "a callback may queue requests, but may not block or poll");
        return false;
    }
    loop_update_clock(disk->loop);
    return true;
}

static void end_turning(struct penstock *disk) {
    if (disk->is_polled_outside)
        loop_park(disk->loop);
    disk->is_turning = disk->turn_is_due = false;
}

/* ---- Interruption ---- */

static const struct error interruption = {EINTR, "the call was interrupted"};

void penstock_interrupt(struct penstock *disk) {
    int saved_errno = errno;
    atomic_store(&disk->is_interrupted, true);
    loop_wake(disk->loop);
    errno = saved_errno;
}

/* With the option `interruptible`, signals are held back except while the call sleeps, because one
 * that was handled at any other moment would go unnoticed. */
struct signal_hold {
    bool is_held;
    sigset_t before;
};

static void hold_signals(const struct penstock *disk, struct signal_hold *hold) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    const struct client_options *options = disk->paths ? &disk->paths->url.options : &disk->options;
    hold->is_held = options->interruptible;
    if (!hold->is_held)
        return;
    sigset_t held;
    sigfillset(&held);
    for (size_t i = 0; i < array_length(faults); i++)
        sigdelset(&held, faults[i]);
    pthread_sigmask(SIG_BLOCK, &held, &hold->before);
}

static void release_signals(const struct signal_hold *hold) {
    if (hold->is_held)
        pthread_sigmask(SIG_SETMASK, &hold->before, NULL);
}

/* Runs one turn of the event loop. Once for each interruption it returns false instead. */
static bool turn(struct penstock *disk, uint64_t wait_ns, const struct signal_hold *hold) {
    /* The plain load keeps a locked instruction off the common path. */
    if (wait_ns && atomic_load_explicit(&disk->is_interrupted, memory_order_relaxed) &&
        atomic_exchange(&disk->is_interrupted, false))
        return false;
    if (!hold->is_held || !wait_ns) {
        loop_turn(disk->loop, wait_ns);
        return true;
    }
    if (loop_turn(disk->loop, 0))
        return true;
    loop_park(disk->loop);
    struct timespec limit = {(time_t)(wait_ns / SECOND_NS), (long)(wait_ns % SECOND_NS)};
    struct pollfd descriptor = {loop_descriptor(disk->loop), POLLIN, 0};
    int result = ppoll(&descriptor, 1, wait_ns == LOOP_FOREVER ? NULL : &limit, &hold->before);
    if (result < 0 && errno == EINTR)
        atomic_store(&disk->is_interrupted, true);
    loop_update_clock(disk->loop);
    return true;
}

/* ---- Waiting ---- */

/* Until a request has ended or the time is up, but at least once. False if it was interrupted. */
static bool turn_until_an_end(struct penstock *disk, uint64_t wait_ns,
                              const struct signal_hold *hold) {
    uint64_t deadline_ns = loop_now_ns(disk->loop) + wait_ns;
    while (turn(disk, wait_ns, hold)) {
        if (disk->ended_count || !wait_ns)
            return true;
        if (wait_ns == LOOP_FOREVER)
            continue;
        if (loop_now_ns(disk->loop) >= deadline_ns)
            return true;
        wait_ns = deadline_ns - loop_now_ns(disk->loop);
    }
    return false;
}

int penstock_poll(struct penstock *disk, int timeout_ms) {
    if (!begin_turning(disk))
        return -EDEADLK;
    disk->is_turning = true;
    disk->ended_count = 0;
    uint64_t wait_ns = (uint64_t)timeout_ms * MILLISECOND_NS;
    if (timeout_ms < 0)
        wait_ns = disk->unfinished_count ? LOOP_FOREVER : 0;
    struct signal_hold hold;
    hold_signals(disk, &hold);
    bool is_interrupted = !turn_until_an_end(disk, wait_ns, &hold);
    release_signals(&hold);
    end_turning(disk);
    if (is_interrupted)
        return handle_adopt_error(disk, &interruption);
    return (int)min_size(disk->ended_count, INT_MAX);
}

/* Only the first call makes it readable, or a program that asks before each wait would never sleep.
 */
int penstock_descriptor(struct penstock *disk) {
    if (!disk->is_polled_outside) {
        disk->is_polled_outside = true;
        handle_request_turn(disk);
    }
    return loop_descriptor(disk->loop);
}

bool awaited_call_begin(struct awaited_call *call, struct penstock *disk) {
    call->disk = disk;
    call->has_ended = false;
    call->result = -EDEADLK;
    return begin_turning(disk);
}

void awaited_call_done(void *context, int result) {
    struct awaited_call *call = context;
    call->has_ended = true;
    call->result = result;
    if (result < 0)
        call->error = call->disk->error;
}

int awaited_call_wait(struct awaited_call *call, int queued_result) {
    struct penstock *disk = call->disk;
    if (queued_result < 0)
        return queued_result;
    disk->is_turning = true;
    struct client_request *request = disk->latest_request;
    struct signal_hold hold;
    hold_signals(disk, &hold);
    bool is_interrupted = false;
    while (!call->has_ended) {
        if (turn(disk, LOOP_FOREVER, &hold))
            continue;
        is_interrupted = true;
        if (request)
            disk->backend->operations->cancel(disk->backend, request, &interruption);
        else
            handle_cancel_open(disk, &interruption);
    }
    /* An interruption that came too late for this call is kept for the next. */
    if (is_interrupted && call->result != -EINTR)
        atomic_store(&disk->is_interrupted, true);
    release_signals(&hold);
    end_turning(disk);
    if (call->result < 0)
        disk->error = call->error;
    return call->result;
}

void penstock_destroy(struct penstock *disk) {
    struct awaited_call call;
    if (!disk || !awaited_call_begin(&call, disk))
        return;
    handle_begin_destroy(disk, awaited_call_done, &call);
    disk->is_turning = true;
    while (!call.has_ended)
        loop_turn(disk->loop, LOOP_FOREVER);
    struct loop *loop = disk->loop;
    handle_free(disk);
    loop_destroy(loop);
}
