/* Reads one byte from each object that a stuck write touches, and compares the times. */
#include "store/ceph/probe.h"

#include "base/event/loop.h"

static void byte_read(rbd_completion_t completion, void *context) {
    struct osd_probe *probe = context;
    if (ceph.rbd_aio_get_return_value(completion) < 0)
        probe->has_failed = true;
    ceph.rbd_aio_release(completion);
    probe->completed_ns = monotonic_ns();
    probe->pending_count--;
}

/* One offset in each object that the write touches. Returns how many, or 0 if they do not fit. */
static size_t find_objects(const struct striping *striping, const struct write_report *report,
                           uint64_t offsets[PROBE_READS_MAX]) {
    uint64_t set_bytes = striping->object_bytes * striping->count, in_set = 0,
             end_bytes = report->offset_bytes + report->length_bytes;
    size_t count = 0;
    for (uint64_t offset = report->offset_bytes; set_bytes && offset < end_bytes;) {
        if (count == PROBE_READS_MAX)
            return 0;
        offsets[count++] = offset;
        uint64_t step_bytes = ++in_set == striping->count ? set_bytes : striping->unit_bytes;
        offset = (offset / step_bytes + 1) * step_bytes;
        if (offset % set_bytes == 0)
            in_set = 0;
    }
    return count;
}

static void start(struct osd_probe *probe, rbd_image_t image, uint64_t instance,
                  const struct write_report *report) {
    uint64_t offsets[PROBE_READS_MAX];
    size_t count = find_objects(&probe->striping, report, offsets);
    probe->instance = instance;
    probe->offset_bytes = report->offset_bytes;
    probe->started_ns = monotonic_ns();
    probe->has_failed = count == 0;
    probe->pending_count = (unsigned)count;
    for (size_t index = 0; index < count; index++) {
        rbd_completion_t completion;
        ceph.rbd_aio_create_completion(probe, byte_read, &completion);
        if (ceph.rbd_aio_read(image, offsets[index], 1, &probe->bytes[index], completion) >= 0)
            continue;
        ceph.rbd_aio_release(completion);
        probe->has_failed = true;
        probe->pending_count--;
    }
}

bool probe_finds_cut_off(struct osd_probe *probe, rbd_image_t image, uint64_t instance,
                         const struct write_report *report, uint64_t requested_ns) {
    if (report->stuck_ns < PROBE_AFTER_NS || probe->pending_count > 0)
        return false;
    bool has_waited = requested_ns >= probe->completed_ns + PROBE_AFTER_NS;
    bool is_same_write = probe->instance == instance &&
                         probe->offset_bytes == report->offset_bytes &&
                         probe->started_ns + report->stuck_ns >= requested_ns;
    if (!has_waited)
        return false;
    if (is_same_write && !probe->has_failed) {
        probe->instance = 0;
        return true;
    }
    /* Another gateway's turn comes once this probe has had time to be used. */
    if (is_same_write || !probe->instance ||
        requested_ns >= probe->completed_ns + 2 * PROBE_AFTER_NS)
        start(probe, image, instance, report);
    return false;
}
