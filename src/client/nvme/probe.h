/* Finds out what a namespace is, and whether this path can reach it. */
#pragma once

#include "client/block/driver.h"
#include "nvme/host/association.h"

enum { NVME_PROBE_BYTES = 64 * 1024 }; /* an ANA log of 2,047 groups */

struct nvme_probe {
    /* The owner sets these two. `done` has NULL for success, and is not called if the connection
     * ends first. */
    struct loop *loop;
    void (*done)(struct nvme_probe *probe, const struct error *error);

    /* The results. */
    struct driver_description description;
    unsigned block_shift;

    struct nvme_association *association; /* NULL unless it is running */
    uint32_t nsid, ana_group;
    uint64_t wait_until_ns; /* for a path that is inaccessible */
    size_t step;
    bool is_outdated; /* the namespaces have changed since its first step */
    struct timer pause;
    struct nvme_request request;
    uint8_t data[NVME_PROBE_BYTES];
};

static inline bool nvme_probe_found_penstock(const struct nvme_probe *probe) {
    return *probe->description.facts.origin;
}

void nvme_probe_start(struct nvme_probe *probe, struct nvme_association *association, uint32_t nsid,
                      uint64_t access_wait_ns);
void nvme_probe_stop(struct nvme_probe *probe); /* once the association has closed */
