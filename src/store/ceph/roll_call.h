/* Every gateway watches the roster's object. A notification there is a roll call: whoever is on the
 * roster and does not answer is fenced, and each answer says how old that gateway's writes are.
 * Announcements are roll calls, and so are the pings: one gateway or another sends one every
 * second, and so does each that is writing. This is the inside of a gateway, for its own two files.
 */
#pragma once

#include "store/ceph/gateway.h"
#include "store/ceph/roster.h"

enum { ANSWER_MS = 4000 }; /* and the lease, so that it ends before a gateway can be fenced */

/* The first byte of a notification. */
enum {
    CALL_PING = 'P',
    CALL_ROSTER = 'R', /* it has changed */
    CALL_MAP = 'M',    /* answer once you have the latest OSD map */
    CALL_ANNOUNCEMENT = 'A',
};

struct gateway {
    struct cluster cluster;
    struct gateway_options options;
    char roster_object[64], state_object[64];
    uint64_t instance, watch;
    bool is_watching;
    pthread_t threads[2];
    unsigned thread_count;
    _Atomic uint64_t last_call_ns;
    atomic_bool roster_changed;

    pthread_mutex_t lock; /* for what follows */
    pthread_cond_t changed;
    struct list calls;
    bool is_leaving, wants_call;
    struct cluster_gateway seen[CLUSTER_GATEWAYS_MAX];
    size_t seen_count, serving_count;

    pthread_mutex_t listener_lock; /* held across its calls that block; both locks to change it */
    const struct cluster_listener *listener;
    void *context;
};

void gateway_lose(struct gateway *gateway, int code);

/* These block, and return 0 or an errno value. */
int roll_load(struct gateway *gateway, struct roster *roster);
int roll_call(struct gateway *gateway, const uint8_t *call, size_t length_bytes);

void roll_announce_roster(struct gateway *gateway); /* fences nobody */
void roll_answer(struct gateway *gateway, uint64_t id, uint64_t cookie);
