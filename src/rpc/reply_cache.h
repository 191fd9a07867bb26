/* Keeps a call that a client resends, usually on a new connection, from being carried out twice,
 * and keeps what the client left on an old connection from overtaking what it does on a new one.
 *
 * All shards share it, because the new connection may belong to any of them. Its locks go by the
 * client's host, so that different hosts rarely meet.
 */
#pragma once

#include "rpc/program.h"

enum {
    REPLY_CACHE_GROUPS = 32,          /* of hosts */
    REPLY_CACHE_GROUP_REPLIES = 2048, /* the oldest makes way */
    REPLY_CACHE_RESULTS_BYTES = 320,
    /* A client resends before it makes new calls, so this many of a connection's first calls are
     * remembered apart, where later ones cannot push them out. */
    REPLY_CACHE_FIRST_CALLS = 4096,
    REPLY_CACHE_GROUP_FIRST_CALLS = 16384, /* the oldest makes way */
};
#define REPLY_CACHE_LIFETIME_NS (300 * SECOND_NS)

struct reply_cache;

struct reply_key {
    struct address host;
    uint32_t xid, procedure, uid, checksum;
};

/* One for each call, which keeps it until it replies. */
struct reply_cache_entry {
    struct rpc_call *call;
    void (*proceed)(struct rpc_call *call);
    uint64_t object; /* a hash of what the call changes */

    struct reply_cache *cache;
    struct reply_key key;
    struct list_node node, in_progress_node;
    uint64_t serial, latest_serial; /* of its connection, and of any when it arrived */
    uint64_t received_ns;
    bool is_abandoned; /* it stalled, and its host has connected again since */
    struct list waiters;
    struct message wake;
};

struct reply_cache *reply_cache_create(void); /* NULL without memory */
void reply_cache_destroy(struct reply_cache *cache);

/* Either replies to the ticket's call with the results that it had before, or calls `proceed`,
 * after which reply_cache_reply must answer it. While the same call is still being served, or
 * one on the same object that is older than this call's connection, both wait for its end.
 * `arguments` are whichever bytes tell two calls with one XID apart. */
void reply_cache_enter(struct reply_cache *cache, struct reply_cache_entry *entry,
                       struct xdr_bytes arguments);

/* In place of rpc_reply. Unless the results are kept, a duplicate is carried out again. */
void reply_cache_reply(struct reply_cache_entry *entry, bool keeps_results);
