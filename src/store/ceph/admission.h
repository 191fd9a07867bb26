/* Decides which of an image's requests may go to Ceph now. Any thread may call these, and none
 * blocks.
 *
 * A host that gives up on one gateway resends its writes through another, by default after 5 s. The
 * old write must not land on top of the new one. So a write is held until every write that the
 * other gateways accepted more than WRITE_ORDER_NS before it is known to have ended. Heartbeats
 * supply that knowledge, as a time called the horizon.
 *
 * The requests in Ceph are also limited in number and size, so that no backlog delays a heartbeat.
 */
#pragma once

#include "base/list.h"

#include <pthread.h>

/* Half of those 5 s. The rest allows for the time that a write spends on its way here. */
#define WRITE_ORDER_NS (2500 * MILLISECOND_NS)

enum { CEPH_REQUESTS_MAX = 512 };
#define CEPH_REQUEST_BYTES_MAX (128 * MIB)

struct admission_request {
    bool is_write;
    uint64_t offset_bytes, length_bytes;
    uint64_t
        /* Writes are ordered by this time, so that the oldest command on any gateway can always go
         * on. */
        received_ns;
    /* Called with the lock held, when a request that had to wait may be sent. If `code` is not 0,
     * it was refused instead, and must not call admission_leave. */
    void (*resume)(struct admission_request *request, int code);

    uint64_t taken_ns, sent_ns;
    struct list_node wait_node, write_node;
};

/* What a gateway reports of its writes when it acknowledges a heartbeat. */
struct write_report {
    uint64_t oldest_ns;                  /* the age of the oldest that has not ended, or 0 */
    uint64_t stuck_ns;                   /* the longest that any has been in Ceph */
    uint64_t offset_bytes, length_bytes; /* of that one */
};

struct admission {
    pthread_mutex_t lock;
    struct list writes;       /* all that have not ended, oldest first */
    struct list held, queued; /* waiting for the horizon, and for room */
    size_t sent_count, sent_bytes;
    uint64_t horizon_ns, last_write_ns;
    bool is_alone, is_lost;
};

void admission_init(struct admission *admission);
void admission_destroy(struct admission *admission);

enum admission_verdict {
    ADMISSION_SEND,
    ADMISSION_QUEUED,
    ADMISSION_HELD, /* until a heartbeat has moved the horizon */
    ADMISSION_REFUSED,
};

enum admission_verdict admission_enter(struct admission *admission,
                                       struct admission_request *request);
void admission_leave(struct admission *admission, struct admission_request *request);

/* Every write that another gateway accepted before this time has ended, or can never land. */
void admission_set_horizon(struct admission *admission, uint64_t horizon_ns);
void admission_set_alone(struct admission *admission, bool is_alone);
void admission_mark_lost(struct admission *admission); /* refuses all but what Ceph has already */

bool admission_holds_writes(struct admission *admission);
bool admission_expects_writes(struct admission *admission); /* it has had some lately */
struct write_report admission_report(struct admission *admission);
