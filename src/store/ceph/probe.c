#include "store/ceph/probe.h"

#include "base/loop.h"

static void byte_read(rbd_completion_t completion, void *context) {
    struct probe *probe = context;
    if (ceph.rbd_aio_get_return_value(completion) < 0)
        probe->has_failed = true;
    ceph.rbd_aio_release(completion);
    probe->answered_ns = monotonic_ns();
    probe->pending_count--;
}

/* A byte of each stripe unit, since the write may be stuck at any of its objects. */
static void start(struct probe *probe, rbd_image_t image, uint64_t instance,
                  const struct write_report *report) {
    uint64_t unit_bytes = probe->stripe_unit_bytes;
    probe->instance = instance;
    probe->offset_bytes = report->offset_bytes;
    probe->started_ns = monotonic_ns();
    probe->has_failed = true;
    if (!unit_bytes)
        return;
    uint64_t first = report->offset_bytes / unit_bytes;
    uint64_t count = (report->offset_bytes + report->length_bytes - 1) / unit_bytes - first + 1;
    if (count == 0 || count > PROBE_READS_MAX)
        return;
    probe->has_failed = false;
    probe->pending_count = (unsigned)count;
    for (size_t index = 0; index < count; index++) {
        rbd_completion_t completion;
        ceph.rbd_aio_create_completion(probe, byte_read, &completion);
        if (ceph.rbd_aio_read(image, (first + index) * unit_bytes, 1, &probe->bytes[index],
                              completion) >= 0)
            continue;
        ceph.rbd_aio_release(completion);
        probe->has_failed = true;
        probe->pending_count--;
    }
}

bool probe_finds_cut_off(struct probe *probe, rbd_image_t image, uint64_t instance,
                         const struct write_report *report, uint64_t asked_ns) {
    if (report->stuck_ns < PROBE_AFTER_NS || probe->pending_count > 0)
        return false;
    bool is_ripe = asked_ns >= probe->answered_ns + PROBE_AFTER_NS;
    bool is_same_write = probe->instance == instance &&
                         probe->offset_bytes == report->offset_bytes &&
                         probe->started_ns + report->stuck_ns >= asked_ns;
    if (!is_ripe)
        return false;
    if (is_same_write && !probe->has_failed) {
        probe->instance = 0;
        return true;
    }
    /* Another gateway's turn comes once this probe has had time to be used. */
    if (is_same_write || !probe->instance || asked_ns >= probe->answered_ns + 2 * PROBE_AFTER_NS)
        start(probe, image, instance, report);
    return false;
}
