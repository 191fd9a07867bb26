/* The cluster of gateways that serve one store. They have a record in common, and send each other
 * announcements.
 *
 * A gateway that does not acknowledge an announcement in time is fenced: none of its requests can
 * reach the store any more, and they fail with ESHUTDOWN. Safety rests on that alone. The lease
 * only keeps a gateway that may have been fenced from replying out of its own memory.
 *
 * To change the record, load it, swap it (starting again on ESTALE), and then announce, holding
 * nothing that a listener needs. To follow it, listen, then load it, and load it again on each
 * announcement.
 */
#pragma once

#include "base/crc32c.h"

#include <stdatomic.h>

/* Each gateway numbers 256 ports in each half of the 16-bit range: see gateway_port. */
enum { CLUSTER_GATEWAYS_MAX = 128, CLUSTER_ID_BYTES = 16, CLUSTER_NAME_BYTES_MAX = 80 };
#define CLUSTER_RECORD_BYTES_MAX (2 * MIB) /* and of an announcement */

/* The store orders a write against those of other gateways only if it is submitted within this time
 * of its `received_ns`, or if `writing_since_ns` has reported its command. */
#define CLUSTER_WRITE_DELAY_NS_MAX (2 * SECOND_NS)

/* A store whose record was never written has an empty one, of generation 0. */
struct cluster_record {
    uint64_t generation;
    uint8_t *bytes;
    size_t length_bytes;
};

struct cluster_gateway {
    unsigned number;
    bool is_serving;
    char name[CLUSTER_NAME_BYTES_MAX]; /* its machine's */
    uint32_t id_digest;                /* unlike its number, the same in every store's cluster */
};

static inline uint32_t gateway_id_digest(const char *gateway_id) {
    return crc32c_add(CRC32C_START, gateway_id, strlen(gateway_id));
}

/* A heartbeat may carry a bid, which every other gateway answers. The highest answer counts, and a
 * gateway that has no listener, or knows nothing of bids, grants them all. Gateways exchange these
 * numbers, so they are fixed. */
enum bid_answer {
    BID_GRANTED,
    BID_DEFERRED,  /* a bid may be granted shortly, so the next heartbeat follows soon */
    BID_REFUSED,   /* this also stands for a heartbeat that failed */
    BID_CONTESTED, /* refused, although the bidder has a need that the other cannot meet */
};

/* Called on a thread of the cluster's, one call at a time, and may block. The announcer waits for
 * `notified` to return. After a change of size `resized` follows within seconds. */
struct cluster_listener {
    void (*notified)(void *context, const uint8_t *bytes, size_t length_bytes);
    void (*resized)(void *context, uint64_t size_bytes);
    /* The earliest `received_ns` of a command that is under way and may write more, or UINT64_MAX.
     * This one comes at any time, and must not block. */
    uint64_t (*writing_since_ns)(void *context);

    /* These three also come at any time and must not block, but they may call `gateways`.
     * `make_bid` is called about every second, and returns NULL or bytes for the cluster to free.
     * `bid_ended` follows once every other gateway has answered, or is fenced and known by all to
     * be. There is one bid at a time. */
    uint8_t *(*make_bid)(void *context, size_t *length_bytes);
    enum bid_answer (*answer_bid)(void *context, const uint8_t *bytes, size_t length_bytes);
    void (*bid_ended)(void *context, enum bid_answer answer);
};

struct cluster {
    const struct cluster_operations *operations;
    uint8_t store_id[CLUSTER_ID_BYTES]; /* the same on every gateway, and for no other store */
    unsigned gateway_number;            /* this gateway's number from 0, kept across restarts */
    _Atomic uint64_t size_bytes;        /* as last seen; a store that shrinks is lost */
    atomic_bool has_unread_gateways;    /* one has joined or left, and `gateways` may not show it */
    atomic_bool is_lost;                /* for good: close the store, and open it again */
};

/* From any thread. The first three block, and return 0 or an errno value. */
struct cluster_operations {
    int (*load)(struct cluster *cluster, struct cluster_record *record); /* free its bytes */
    /* Stores the bytes as the next generation. ESTALE if `generation` is no longer the latest. */
    int (*swap)(struct cluster *cluster, const struct cluster_record *record);
    /* Returns once every other gateway has acknowledged it, or is fenced and known by all to be. */
    int (*announce)(struct cluster *cluster, const uint8_t *bytes, size_t length_bytes);
    /* Replaces the listener, which may be NULL, once any call of the old one has returned. */
    void (*listen)(struct cluster *cluster, const struct cluster_listener *listener, void *context);
    /* Whether the cluster has lately confirmed this gateway. Takes a lock, but does not block. */
    bool (*holds_lease)(struct cluster *cluster);
    /* Every gateway that has ever joined, as last seen. Returns how many. Does not block. */
    size_t (*gateways)(struct cluster *cluster, struct cluster_gateway *gateways);
    /* Asks for the next heartbeat to be sent soon. Does not block. */
    void (*request_heartbeat)(struct cluster *cluster);
};
