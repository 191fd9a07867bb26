#include "client/nvme/fence.h"

#include <stdio.h>

#define ASK_AGAIN_NS (2 * MILLISECOND_NS)

static uint64_t remaining_ns(const struct nvme_fence *fence) {
    uint64_t now_ns = loop_now_ns(fence->setup->loop);
    return max64(fence->expires_ns, now_ns) - now_ns;
}

static void expired(struct timer *timer) {
    struct nvme_fence *fence = container_of(timer, struct nvme_fence, timer);
    fence->done(fence);
}

static void await_expiry(struct nvme_fence *fence) {
    uint64_t wait_ns = remaining_ns(fence);
    fence->timer.expired = expired;
    timer_start(fence->setup->loop, &fence->timer, wait_ns);
    if (!wait_ns)
        return;
    char event[96];
    (void)snprintf(event, sizeof event, "waiting %.3g s, until no lost write can land from",
                   (double)wait_ns / (double)SECOND_NS);
    backend_notify(fence->setup, event, fence->url->text);
}

static void ask(struct timer *timer) {
    struct nvme_fence *fence = container_of(timer, struct nvme_fence, timer);
    nvme_host_queue_submit(fence->association->admin, &fence->request);
}

static void answered(struct nvme_request *request) {
    struct nvme_fence *fence = container_of(request, struct nvme_fence, request);
    if (nvme_request_status(request) == NVME_SUCCESS) {
        fence->done(fence);
    } else if (nvme_request_status(request) == NVME_INTERRUPTED) {
        fence->timer.expired = ask;
        timer_start(fence->setup->loop, &fence->timer, ASK_AGAIN_NS);
    } else {
        await_expiry(fence);
    }
}

void nvme_fence_note_loss(struct nvme_fence *fence, const struct url *url,
                          const struct nvme_association *association,
                          const struct driver_description *description) {
    fence->url = url;
    fence->controller_id = association->controller_id;
    memcpy(fence->origin, description->facts.origin, sizeof fence->origin);
    fence->expires_ns = loop_now_ns(fence->setup->loop) + association->quiesce_ns;
}

/* A controller's id means nothing in another subsystem, and a server finds it only under the names
 * that its host gave. */
static bool can_end_controller(const struct nvme_fence *fence, const struct url *url,
                               const struct driver_description *description) {
    const struct client_options *old = &fence->url->options, *new = &url->options;
    return *fence->origin &&
           memcmp(fence->origin, description->facts.origin, description->origin_server_bytes) ==
               0 &&
           strcmp(fence->url->target, url->target) == 0 &&
           strcmp(old->host_nqn, new->host_nqn) == 0 &&
           memcmp(old->host_id, new->host_id, sizeof old->host_id) == 0;
}

uint64_t nvme_fence_start(struct nvme_fence *fence, const struct url *url,
                          struct nvme_association *association,
                          const struct driver_description *description) {
    if (!can_end_controller(fence, url, description)) {
        await_expiry(fence);
        return remaining_ns(fence);
    }
    nvme_request_prepare(&fence->request, NVME_END_CONTROLLER, NULL, 0);
    put_le32(fence->request.entry + NVME_DWORD_10, fence->controller_id);
    fence->request.answered = answered;
    fence->association = association;
    ask(&fence->timer);
    return remaining_ns(fence);
}

void nvme_fence_stop(struct nvme_fence *fence) {
    timer_cancel(fence->setup->loop, &fence->timer);
}
