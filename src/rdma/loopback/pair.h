/* A queue pair of the loopback provider: loopback.c connects and schedules it, execute.c moves its
 * data, and pair.c ends it. */
#pragma once

#include "base/random.h"
#include "rdma/loopback/loopback.h"
#include "rdma/provider/key_table.h"
#include "rdma/provider/queued_pair.h"

enum { LOOPBACK_INLINE_BYTES = 256 };

struct loopback_network {
    struct provider provider;
    struct loopback_provider_options options;
    struct seeded random;
    struct list listeners, pairs;
    uint16_t last_port;
};

struct loopback_pair {
    struct queued_pair queued;
    struct loopback_network *network;
    struct list_node node;
    struct loopback_pair *peer; /* NULL before the request arrives, and once either end has ended */
    bool is_initiator, is_silent;
    struct key_table keys;

    uint8_t offer_data[PRIVATE_DATA_BYTES_MAX];
    struct connection_offer offer;

    /* Requests start in order, but a READ's data comes while later requests go ahead. */
    uint64_t sends_started;
    uint32_t started_bytes, read_bytes;
    uint8_t (*inline_data)[LOOPBACK_INLINE_BYTES];

    struct deferred step;
    struct timer step_delay, report_delay;
};

/* Parts the two ends, and ends the other with `code` unless the connection is silenced. */
void loopback_leave_peer(struct loopback_pair *pair, int code, const char *reason);

/* Ends this end, and tells the other that its peer failed. */
void loopback_pair_fail(struct loopback_pair *pair, int code, const char *reason);

/* Does one step of the send queue's work. False if there was none. */
bool loopback_pair_execute(struct loopback_pair *pair);
