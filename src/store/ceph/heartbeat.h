/* Every gateway watches the roster's object. A notification there is a roll call: whoever is on the
 * roster and does not answer is fenced, and each answer says how old that gateway's writes are.
 * Announcements are roll calls, and so are the pings: one gateway or another sends one every
 * second, and so does each that is writing. This is the inside of a gateway, for its own two files.
 */
#pragma once

#include "store/ceph/gateway.h"
#include "store/ceph/membership.h"

enum { ACK_TIMEOUT_MS = 4000 }; /* and the lease, so that it ends before a gateway can be fenced */

/* The first byte of a notification. */
enum {
    NOTIFY_PING = 'P',
    NOTIFY_MEMBERSHIP = 'R', /* it has changed */
    NOTIFY_OSD_MAP = 'M',    /* answer once you have the latest OSD map */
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

    pthread_mutex_t listener_lock; /* held across its calls that block; both locks to change it */
    const struct cluster_listener *listener;
    void *context;
};

void gateway_mark_lost(struct ceph_gateway *gateway, int code);

/* These block, and return 0 or an errno value. */
int gateway_load_members(struct ceph_gateway *gateway, struct membership *members);
int heartbeat_send(struct ceph_gateway *gateway, const uint8_t *notification, size_t length_bytes);

void heartbeat_announce_membership(struct ceph_gateway *gateway); /* fences nobody */
void heartbeat_acknowledge(struct ceph_gateway *gateway, uint64_t id, uint64_t cookie);
