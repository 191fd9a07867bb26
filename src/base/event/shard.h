/* A shard is one loop and the connections that belong to it. Layers above keep their own per-shard
 * state in arrays indexed by `index`. */
#pragma once

#include "base/event/loop.h"

enum { SHARDS_MAX = 256 };

struct shard {
    unsigned index;
    struct loop *loop;
    struct memory_budget *budget;   /* the server's, or NULL */
    struct work_queue *setup_queue; /* for making an adapter's queues; may be NULL */
    struct list peers;
    _Atomic size_t peer_count;            /* other threads may read it */
    void (*emptied)(struct shard *shard); /* set by shard_close_peers */
};

struct peer_report; /* the layers above define it */

/* A connection of any protocol. It stays listed until its last I/O has ended. */
struct peer {
    void (*close)(struct peer *peer, const char *reason); /* may repeat; never frees at once */
    /* False unless it has logged in and is still open. May be NULL. */
    bool (*describe)(const struct peer *peer, struct peer_report *report);
    /* Moves the connection to the current configuration, or closes it. It is called again until it
     * returns true, which means that it no longer points into an older one. May be NULL. */
    bool (*reconfigure)(struct peer *peer);
    /* Before a restart, asks the host to come back at once. It is called again, with the time since
     * the first call, until it returns true: the connection may then be closed. May be NULL. */
    bool (*dismiss)(struct peer *peer, uint64_t waited_ns);
    struct list_node node;
};

void shard_init(struct shard *shard, unsigned index, struct loop *loop);
void shard_add_peer(struct shard *shard, struct peer *peer);
void shard_remove_peer(struct shard *shard, struct peer *peer);

/* Closes every peer, and calls `emptied` once none is left, which may be at once. */
void shard_close_peers(struct shard *shard, const char *reason, void (*emptied)(struct shard *));
