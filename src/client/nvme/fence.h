/* Makes sure that the writes which were lost with a controller can no longer land.
 *
 * NVMe has no command for that. A Penstock server ends the old controller when it is asked to. With
 * any other target, or another server, the client waits until that controller must have expired. */
#pragma once

#include "client/block/driver.h"
#include "nvme/host/association.h"

/* No write is sent until the fence is done, so there is one lost controller at most. */
struct nvme_fence {
    /* The owner sets these two. */
    const struct backend_setup *setup;
    void (*done)(struct nvme_fence *fence);

    const struct url *url; /* of the lost controller's path */
    uint16_t controller_id;
    char origin[sizeof((struct backend_facts){0}).origin];
    uint64_t expires_ns;

    struct nvme_association *association; /* the new one */
    struct timer timer;
    struct nvme_request request;
};

/* Once the association's connections are closed. */
void nvme_fence_note_loss(struct nvme_fence *fence, const struct url *url,
                          const struct nvme_association *association,
                          const struct driver_description *description);

/* On a new association. Returns the longest that it may have to wait. */
uint64_t nvme_fence_start(struct nvme_fence *fence, const struct url *url,
                          struct nvme_association *association,
                          const struct driver_description *description);

void nvme_fence_stop(struct nvme_fence *fence); /* once that association has closed */
