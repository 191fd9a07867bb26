/* Turning a handle's own loop: polling, and the blocking form of each request. */
#include "client/handle.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>

static bool begin_turning(struct penstock *disk) {
    if (disk->turning || disk->provider) {
        handle_fail(disk, EDEADLK, "a callback may queue requests, but may not block or poll");
        return false;
    }
    loop_update_clock(disk->loop);
    return true;
}

static void end_turning(struct penstock *disk) {
    if (disk->is_polled_outside)
        loop_park(disk->loop);
    disk->turning = disk->turn_is_due = false;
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
    hold->is_held = (disk->paths ? &disk->paths->url.options : &disk->options)->interruptible;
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

/* False, with no turn, once for each interruption. */
static bool turn(struct penstock *disk, uint64_t wait_ns, const struct signal_hold *hold) {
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
    if (ppoll(&(struct pollfd){loop_descriptor(disk->loop), POLLIN, 0}, 1,
              wait_ns == LOOP_FOREVER ? NULL : &limit, &hold->before) < 0 &&
        errno == EINTR)
        atomic_store(&disk->is_interrupted, true);
    loop_update_clock(disk->loop);
    return true;
}

/* ---- Waiting ---- */

int penstock_poll(struct penstock *disk, int timeout_ms) {
    if (!begin_turning(disk))
        return -EDEADLK;
    disk->turning = true;
    disk->ended_count = 0;
    uint64_t wait_ns = timeout_ms < 0 ? LOOP_FOREVER : (uint64_t)timeout_ms * MILLISECOND_NS;
    uint64_t deadline_ns = loop_now_ns(disk->loop) + wait_ns;
    if (timeout_ms < 0 && !disk->unfinished_count)
        wait_ns = 0;
    struct signal_hold hold;
    hold_signals(disk, &hold);
    bool is_interrupted;
    while (!(is_interrupted = !turn(disk, wait_ns, &hold))) {
        uint64_t now_ns = loop_now_ns(disk->loop);
        if (wait_ns != LOOP_FOREVER)
            wait_ns = wait_ns && deadline_ns > now_ns ? deadline_ns - now_ns : 0;
        if (disk->ended_count || !wait_ns)
            break;
    }
    release_signals(&hold);
    end_turning(disk);
    return is_interrupted ? handle_fail(disk, EINTR, "%s", interruption.message)
                          : (int)min_size(disk->ended_count, INT_MAX);
}

/* With work deferred, parking only makes the descriptor readable: it ends no request. */
void handle_ask_for_turn(struct penstock *disk) {
    if (!disk->is_polled_outside || disk->turning || disk->turn_is_due)
        return;
    disk->turn_is_due = true;
    loop_defer(disk->loop, &disk->settle);
    loop_park(disk->loop);
}

int penstock_descriptor(struct penstock *disk) {
    disk->is_polled_outside = true;
    handle_ask_for_turn(disk);
    return loop_descriptor(disk->loop);
}

bool outcome_begin(struct outcome *outcome, struct penstock *disk) {
    outcome->disk = disk;
    outcome->ended = false;
    outcome->result = -EDEADLK;
    return begin_turning(disk);
}

void outcome_done(void *context, int result) {
    struct outcome *outcome = context;
    outcome->ended = true;
    outcome->result = result;
    if (result < 0)
        outcome->error = outcome->disk->error;
}

int outcome_await(struct outcome *outcome, int queued_result) {
    struct penstock *disk = outcome->disk;
    if (queued_result < 0)
        return queued_result;
    disk->turning = true;
    struct client_request *request = disk->latest_request;
    struct signal_hold hold;
    hold_signals(disk, &hold);
    bool is_interrupted = false;
    while (!outcome->ended) {
        if (turn(disk, LOOP_FOREVER, &hold))
            continue;
        is_interrupted = true;
        if (request)
            disk->backend->operations->cancel(disk->backend, request, &interruption);
        else
            handle_cancel_open(disk, &interruption);
    }
    /* It came too late for this call, so it is for the next. */
    if (is_interrupted && outcome->result != -EINTR)
        atomic_store(&disk->is_interrupted, true);
    release_signals(&hold);
    end_turning(disk);
    if (outcome->result < 0)
        disk->error = outcome->error;
    return outcome->result;
}

/* Calls a queued form with the given arguments, and waits for its result. */
#define RETURN_AWAITED(queue_function, ...) \
    struct outcome outcome;                 \
    if (!outcome_begin(&outcome, disk))     \
        return outcome.result;              \
    return outcome_await(&outcome, queue_function(__VA_ARGS__, outcome_done, &outcome))

int penstock_read(struct penstock *disk, void *buffer, size_t length, uint64_t offset) {
    RETURN_AWAITED(penstock_queue_read, disk, buffer, length, offset);
}

int penstock_readv(struct penstock *disk, const struct iovec *vector, size_t count,
                   uint64_t offset) {
    RETURN_AWAITED(penstock_queue_readv, disk, vector, count, offset);
}

int penstock_write(struct penstock *disk, const void *buffer, size_t length, uint64_t offset,
                   unsigned flags) {
    RETURN_AWAITED(penstock_queue_write, disk, buffer, length, offset, flags);
}

int penstock_writev(struct penstock *disk, const struct iovec *vector, size_t count,
                    uint64_t offset, unsigned flags) {
    RETURN_AWAITED(penstock_queue_writev, disk, vector, count, offset, flags);
}

int penstock_zero(struct penstock *disk, uint64_t length, uint64_t offset, unsigned flags) {
    RETURN_AWAITED(penstock_queue_zero, disk, length, offset, flags);
}

int penstock_discard(struct penstock *disk, uint64_t length, uint64_t offset) {
    RETURN_AWAITED(penstock_queue_discard, disk, length, offset);
}

int penstock_flush(struct penstock *disk) {
    RETURN_AWAITED(penstock_queue_flush, disk);
}

int penstock_command(struct penstock *disk, struct penstock_scsi *command) {
    RETURN_AWAITED(penstock_queue_command, disk, command);
}

int penstock_extent(struct penstock *disk, uint64_t offset, uint64_t *length) {
    RETURN_AWAITED(penstock_queue_extent, disk, offset, length);
}

int penstock_refresh(struct penstock *disk) {
    RETURN_AWAITED(penstock_queue_refresh, disk);
}
