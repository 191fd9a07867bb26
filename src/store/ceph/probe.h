/* Tells a gateway that cannot reach an OSD from an OSD that serves nobody, by reading from the
 * objects where that gateway's write is stuck. Fencing the gateway helps only in the first case. */
#pragma once

#include "store/ceph/admission.h"
#include "store/ceph/library.h"

#include <stdatomic.h>

#define PROBE_AFTER_NS (5 * SECOND_NS)
enum { PROBE_READS_MAX = 256 }; /* a write that needs more gets nobody fenced */

/* An image's stripe units go to a set of `count` objects in turn until those are full, and then to
 * the next set. */
struct striping {
    uint64_t unit_bytes, count, object_bytes;
};

/* Zeroed at first but for its striping, and used by one thread. It must last until the image has
 * been closed. */
struct osd_probe {
    struct striping striping; /* the image's, or zeros if that is not known */
    uint64_t instance, offset_bytes, started_ns;
    atomic_uint pending_count;
    atomic_bool has_failed;
    _Atomic uint64_t completed_ns;
    char bytes[PROBE_READS_MAX];
};

/* Starts or follows a probe, and never waits for Ceph. Returns true once our reads have succeeded,
 * so long before this report that the other gateway's write should have ended too. `requested_ns`
 * is when the heartbeat that brought the report was sent. */
bool probe_finds_cut_off(struct osd_probe *probe, rbd_image_t image, uint64_t instance,
                         const struct write_report *report, uint64_t requested_ns);
