/* A controller is one host's use of one subsystem: an admin queue and its I/O queues, which may be
 * on different shards. The service lists them all.
 *
 * A controller is lost when its admin queue ends, or when its host has been silent for longer than
 * the keep-alive timeout. Its host may then already be sending its writes again by another path, so
 * none of them may start here any more. */
#pragma once

#include "nvme/target/queue.h"

#include <stdatomic.h>

enum { NVME_EVENT_REQUESTS_MAX = 4, NVME_RESERVATION_NOTICES_MAX = 16 };

struct nvme_service {
    struct block_server *server;
    struct host_table hosts;
    _Atomic uint64_t generation; /* of the discovery log */
    pthread_mutex_t lock;        /* taken before the host table's */
    struct list controllers;
    uint32_t controller_count; /* ever made, so that an id is not soon used again */
};

/* What the host could last have learned of a namespace: see admin/namespaces.c. */
struct nvme_namespace {
    uint64_t block_count, ana_change_count;
    uint32_t generation; /* of its disk, when this was true */
    uint16_t nsid;
    enum nvme_ana_state ana_state;
    bool is_read_only;
    uint8_t masked_notices; /* a bit for each kind of reservation notice */
    uint8_t notice_counts[4];
};

struct nvme_reservation_notice {
    uint64_t number;
    uint16_t nsid;
    uint8_t kind;
};

/* The part of a controller that only its admin queue's shard touches. */
struct nvme_admin {
    uint32_t configuration, status; /* the properties CC and CSTS */
    uint32_t keep_alive_ms;
    struct timer keep_alive;

    /* See admin/events.c. The last two have a bit for each enum nvme_event. */
    struct list event_requests;
    unsigned event_request_count;
    uint32_t enabled_events;
    unsigned pending_events, masked_events;

    struct nvme_namespace *namespaces; /* one for each entry of the session's map */
    size_t namespace_count, reserved_namespace_count;
    uint16_t changed_nsids[NVME_NAMESPACES_MAX];
    size_t changed_count; /* one more than fits means too many to list */
    uint64_t ana_change_count, notice_count;
    struct nvme_reservation_notice notices[NVME_RESERVATION_NOTICES_MAX]; /* oldest first */
    size_t unread_notice_count;
    uint32_t discovery_checksum;
    unsigned queue_count_at_dismissal; /* 0 until its host is asked to reset it */
};

struct nvme_controller {
    /* I/O queues read these without the lock. */
    _Atomic uint64_t deadline_ns; /* when it is lost, unless a Keep Alive comes; then 0 */
    atomic_bool is_cache_disabled, takes_retry_delays, has_read_ana_log;

    /* These do not change once another queue can find the controller. */
    uint16_t id, relative_port;
    enum nvme_protocol protocol;
    struct nvme_queue_plan plan;
    uint8_t host_id[NVME_HOST_ID_BYTES];
    char host_name[NAME_BYTES_MAX], subsystem_name[NAME_BYTES_MAX];

    /* The service's lock guards these. */
    struct list_node node;
    unsigned reference_count;
    bool takes_queues;
    uint16_t granted_queue_count;
    struct nvme_queue *queues[NVME_IO_QUEUES_MAX + 1]; /* by id; the first is the admin queue */
    struct nvme_traffic past_traffic;                  /* of queues that have ended */

    struct nvme_admin admin;
};

/* Each gives the queue its `controller`. The first is for an admin queue, and returns NULL or why
 * it cannot. The second finds the one that an I/O queue's Connect names, or returns false. */
const char *nvme_controller_create(struct nvme_queue *queue, const char *subsystem_name);
bool nvme_controller_find(struct nvme_queue *queue, uint16_t id);

/* The most in-capsule data that a new I/O queue could have been promised, before its Connect has
 * come. `id` is its controller's, or 0 if the host has not said. */
uint32_t nvme_promised_capsule_bytes(struct nvme_service *service, enum nvme_protocol protocol,
                                     const struct address *remote, uint16_t id);

enum nvme_claim { CLAIM_GRANTED, CLAIM_ID_IN_USE, CLAIM_NO_SUCH_ID, CLAIM_NOT_ENABLED };

/* Makes a queue that has joined the host table its controller's queue of that id. One that has yet
 * to authenticate only asks, so that a stranger cannot keep the id from its host. */
enum nvme_claim nvme_controller_claim(struct nvme_queue *queue, bool only_asks);

/* The queue is no longer one of its controller's, before it leaves the host table. */
void nvme_controller_leave(struct nvme_queue *queue);
void nvme_controller_release(struct nvme_queue *queue); /* its reference; harmless without one */

/* The rest are for an admin queue. */

void nvme_controller_enable(struct nvme_queue *queue);
void nvme_controller_end_io_queues(struct nvme_queue *queue, const char *reason);

/* Ends another controller of the same host. False while that still has an I/O queue. */
bool nvme_controller_end_other(struct nvme_queue *queue, uint16_t id);

/* Grants up to `count` I/O queues, and returns how many. 0 if one has connected already. */
uint16_t nvme_controller_grant_queues(struct nvme_queue *queue, uint32_t count);

unsigned nvme_controller_queue_count(const struct nvme_queue *queue); /* with the admin queue */
void nvme_controller_sum_traffic(const struct nvme_queue *queue, struct nvme_traffic *sum);

/* For any of its queues. It reads the clock, because the shard may have stalled in this turn. */
static inline bool nvme_controller_is_lost(const struct nvme_queue *queue) {
    return loop_read_clock_ns(queue->shard->loop) >= queue->controller->deadline_ns;
}

/* For a counter that one thread writes. */
static inline void nvme_count(_Atomic uint64_t *counter, uint64_t more) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + more,
                          memory_order_relaxed);
}
