/* Tells a gateway that cannot reach an OSD from an OSD that answers nobody, by reading where that
 * gateway's write is stuck. Only the first kind is worth fencing. */
#pragma once

#include "store/ceph/admission.h"
#include "store/ceph/library.h"

#include <stdatomic.h>

#define PROBE_AFTER_NS (5 * SECOND_NS)
enum { PROBE_READS_MAX = 256 }; /* a write that needs more gets nobody fenced */

/* Units go round a set of `count` objects until those are full, and then start on the next set. */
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

/* True once Ceph has answered us, and long enough before this report for its gateway to have had an
 * answer too. `requested_ns` is when the report was asked for. It does not wait for Ceph. */
bool probe_finds_cut_off(struct osd_probe *probe, rbd_image_t image, uint64_t instance,
                         const struct write_report *report, uint64_t requested_ns);
