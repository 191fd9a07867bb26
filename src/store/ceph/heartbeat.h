/* Heartbeats between the gateways of an image, and the state that gateway.c and heartbeat.c both
 * use.
 *
 * Every gateway watches the membership's RADOS object, and each notification on it is a heartbeat.
 * A member that does not acknowledge one in time is fenced. Each acknowledgement says how old that
 * gateway's unfinished writes are.
 *
 * Announcements are heartbeats, and so are pings. Some gateway sends a ping about every second, and
 * so does each one that is writing.
 */
#pragma once

#include "store/ceph/gateway.h"
#include "store/ceph/membership.h"

/* The time to acknowledge. It is also the lease, which so ends before a gateway can be fenced. */
enum { ACK_TIMEOUT_MS = 4000 };

/* The first byte of a notification. */
enum {
    NOTIFY_PING = 'P',       /* any bytes that follow are a bid */
    NOTIFY_MEMBERSHIP = 'R', /* the membership has changed */
    NOTIFY_OSD_MAP = 'M',    /* acknowledge once you have the latest OSD map */
    NOTIFY_ANNOUNCEMENT = 'A',
};

struct ceph_gateway {
    struct cluster cluster;
    struct gateway_options options;
    char membership_object[64], state_object[64];
    uint64_t instance, watch;
    bool is_watching;
    pthread_t threads[2];
    unsigned thread_count;
    _Atomic uint64_t last_heartbeat_ns;
    atomic_bool membership_changed;

    pthread_mutex_t lock; /* for what follows */
    pthread_cond_t changed;
    struct list notifications;
    bool is_leaving, wants_heartbeat;
    struct cluster_gateway known[CLUSTER_GATEWAYS_MAX];
    size_t known_count, serving_count;

    /* The listener's blocking calls are made under the first of these, and its calls about bids
     * under the second. Changing the listener needs both, and then `lock`. */
    pthread_mutex_t listener_lock, bid_lock;
    const struct cluster_listener *listener;
    void *context;
};

void gateway_mark_lost(struct ceph_gateway *gateway, int code);

/* These block, and return 0 or an errno value. */
int gateway_load_members(struct ceph_gateway *gateway, struct membership *members);
int heartbeat_send(struct ceph_gateway *gateway, const uint8_t *notification, size_t length_bytes);

/* Sends a ping with a bid, and returns the highest answer. It blocks too. */
enum bid_answer heartbeat_send_bid(struct ceph_gateway *gateway, const uint8_t *bid,
                                   size_t length_bytes);

void heartbeat_announce_membership(struct ceph_gateway *gateway); /* fences nobody */
void heartbeat_acknowledge(struct ceph_gateway *gateway, uint64_t id, uint64_t cookie,
                           enum bid_answer answer);
