/* A cluster of gateways that lives in memory. No heartbeat is sent unless the test asks for it. */
#pragma once

#include "store/cluster.h"

#include <pthread.h>

enum { FAKE_GATEWAYS_MAX = 3 };

struct fake_gateway {
    struct cluster cluster;
    struct fake_cluster *all;
    uint32_t id_digest;
    pthread_mutex_t listener_lock; /* held during an announcement to it */
    const struct cluster_listener *listener;
    void *context;
    atomic_bool is_fenced;
    atomic_bool is_mute; /* its announcements and bids fail */
    atomic_bool wants_heartbeat;

    /* Its bid, while that is under way. */
    uint8_t *bid;
    size_t bid_bytes;
    unsigned unasked_gateways; /* a bit for each */
    enum bid_answer answer;
};

struct fake_cluster {
    size_t count;
    struct fake_gateway gateways[FAKE_GATEWAYS_MAX];
    pthread_mutex_t record_lock;
    struct cluster_record record;
};

/* Gateway n has the number n, and the id digest 0 for a test to replace. */
void fake_cluster_init(struct fake_cluster *cluster, size_t count);
void fake_cluster_destroy(struct fake_cluster *cluster);

/* The steps of a heartbeat with a bid. The first returns false if the gateway has none to make. The
 * second does nothing for a gateway that has been asked, and the third asks those that are left. */
bool fake_bid_begin(struct fake_gateway *gateway);
void fake_bid_ask(struct fake_gateway *gateway, unsigned other);
enum bid_answer fake_bid_end(struct fake_gateway *gateway);

void fake_heartbeat(struct fake_gateway *gateway); /* all three */
