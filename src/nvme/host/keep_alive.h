/* Keeps a controller alive, and keeps I/O away from one that may have expired.
 *
 * Keep Alive is sent only while the program turns the event loop. If it has been away for long, the
 * target may have ended the controller. A write that was sent then would have to be fenced, so the
 * I/O queue is paused until a new Keep Alive has been answered. */
#pragma once

#include "nvme/host/queue.h"

struct nvme_keep_alive {
    /* The owner sets these. */
    struct loop *loop;
    uint64_t timeout_ns;
    struct nvme_host_queue *admin, *io; /* the second is NULL until it is open */

    uint64_t renewed_ns; /* the target's timer was restarted at this time or later */
    uint64_t sent_ns;
    bool is_in_flight;
    bool was_late; /* the program has been away for the whole timeout since then */
    struct timer timer;
    struct nvme_request request;
};

/* Once the controller is enabled. It stops when the admin queue closes, and the owner then cancels
 * the timer. */
void nvme_keep_alive_start(struct nvme_keep_alive *keep_alive);

void nvme_keep_alive_send(struct nvme_keep_alive *keep_alive); /* unless one is in flight */

static inline bool nvme_keep_alive_is_fresh(const struct nvme_keep_alive *keep_alive) {
    return loop_now_ns(keep_alive->loop) - keep_alive->renewed_ns < keep_alive->timeout_ns / 4 * 3;
}

/* Before each I/O command. */
static inline void nvme_keep_alive_guard(struct nvme_keep_alive *keep_alive) {
    if (nvme_keep_alive_is_fresh(keep_alive))
        return;
    keep_alive->io->is_paused = true;
    nvme_keep_alive_send(keep_alive);
}

/* Whether the program's absence has let the controller expire. */
static inline bool nvme_keep_alive_is_late(const struct nvme_keep_alive *keep_alive) {
    uint64_t due_ns = keep_alive->timer.deadline_ns;
    return keep_alive->was_late ||
           (due_ns && loop_now_ns(keep_alive->loop) >= due_ns + keep_alive->timeout_ns / 3 * 2);
}
