#include "nvme/host/keep_alive.h"

#include <errno.h>

static void answered(struct nvme_request *request) {
    struct nvme_keep_alive *keep_alive = container_of(request, struct nvme_keep_alive, request);
    if (nvme_request_status(request) != NVME_SUCCESS) {
        nvme_host_queue_fail(keep_alive->admin, ECONNRESET,
                             "the controller refused a Keep Alive (status %#x)",
                             nvme_request_status(request));
        return;
    }
    keep_alive->is_in_flight = false;
    keep_alive->renewed_ns = keep_alive->sent_ns;
    /* An answer that has lain unread while the program was away says nothing of the present. */
    if (!nvme_keep_alive_is_fresh(keep_alive)) {
        nvme_keep_alive_send(keep_alive);
        return;
    }
    keep_alive->was_late = false;
    if (keep_alive->io)
        nvme_host_queue_resume(keep_alive->io);
}

void nvme_keep_alive_send(struct nvme_keep_alive *keep_alive) {
    if (keep_alive->is_in_flight)
        return;
    keep_alive->is_in_flight = true;
    keep_alive->sent_ns = loop_now_ns(keep_alive->loop);
    nvme_request_prepare(&keep_alive->request, NVME_KEEP_ALIVE, NULL, 0);
    keep_alive->request.answered = answered;
    nvme_host_queue_submit(keep_alive->admin, &keep_alive->request);
}

static void timer_expired(struct timer *timer) {
    struct nvme_keep_alive *keep_alive = container_of(timer, struct nvme_keep_alive, timer);
    keep_alive->was_late = nvme_keep_alive_is_late(keep_alive);
    timer_start(keep_alive->loop, timer, keep_alive->timeout_ns / 3);
    nvme_keep_alive_send(keep_alive);
}

void nvme_keep_alive_start(struct nvme_keep_alive *keep_alive) {
    keep_alive->timer.expired = timer_expired;
    timer_start(keep_alive->loop, &keep_alive->timer, keep_alive->timeout_ns / 3);
    nvme_keep_alive_send(keep_alive);
}
