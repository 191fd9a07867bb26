#include "rpc/reply_cache.h"

#include "base/crc32c.h"

#include <pthread.h>
#include <stdlib.h>

enum { SERVING_BUCKETS = 64, KEPT_BUCKETS = 256 };
#define STALLED_NS SECOND_NS

struct kept_call {
    struct reply_key key;
    struct list_node node, age_node;
    uint64_t kept_ns, serial;
    size_t results_bytes;
    uint8_t results[];
};

struct history {
    struct list buckets[KEPT_BUCKETS];
    struct list by_age;
    size_t count, count_max, results_bytes_max;
};

struct host_group {
    pthread_mutex_t lock;
    struct list serving[SERVING_BUCKETS]; /* of tickets */
    struct list arrivals;                 /* the same, and those that wait, oldest first */
    struct history replies, first_calls;
};

struct reply_cache {
    struct host_group groups[REPLY_CACHE_GROUPS];
};

static void history_init(struct history *history, size_t count_max, size_t results_bytes_max) {
    for (size_t bucket = 0; bucket < KEPT_BUCKETS; bucket++)
        list_init(&history->buckets[bucket]);
    list_init(&history->by_age);
    history->count_max = count_max;
    history->results_bytes_max = results_bytes_max;
}

static void history_free(struct history *history) {
    list_each (node, &history->by_age)
        free(container_of(node, struct kept_call, age_node));
}

struct reply_cache *reply_cache_create(void) {
    struct reply_cache *cache = calloc(1, sizeof *cache);
    for (size_t index = 0; cache && index < REPLY_CACHE_GROUPS; index++) {
        struct host_group *group = &cache->groups[index];
        pthread_mutex_init(&group->lock, NULL);
        for (size_t bucket = 0; bucket < SERVING_BUCKETS; bucket++)
            list_init(&group->serving[bucket]);
        list_init(&group->arrivals);
        history_init(&group->replies, REPLY_CACHE_GROUP_REPLIES, REPLY_CACHE_RESULTS_BYTES);
        history_init(&group->first_calls, REPLY_CACHE_GROUP_FIRST_CALLS, 0);
    }
    return cache;
}

void reply_cache_destroy(struct reply_cache *cache) {
    for (size_t index = 0; cache && index < REPLY_CACHE_GROUPS; index++) {
        history_free(&cache->groups[index].replies);
        history_free(&cache->groups[index].first_calls);
        pthread_mutex_destroy(&cache->groups[index].lock);
    }
    free(cache);
}

/* Neighbouring hosts differ in their last byte. */
static struct host_group *group_of(const struct reply_ticket *ticket) {
    const struct address *host = &ticket->key.host;
    uint32_t ending = host->any.sa_family == AF_INET ? ntohl(host->v4.sin_addr.s_addr)
                                                     : host->v6.sin6_addr.s6_addr[15];
    return &ticket->cache->groups[ending % REPLY_CACHE_GROUPS];
}

/* Linux counts its XIDs up in the host's byte order, so either end may be the one that changes. */
static uint32_t spread(const struct reply_key *key) {
    return key->xid ^ __builtin_bswap32(key->xid);
}

/* The port is left out: on RDMA it changes with every connection. */
static bool same_call(const struct reply_key *a, const struct reply_key *b) {
    return a->xid == b->xid && a->checksum == b->checksum && a->procedure == b->procedure &&
           a->uid == b->uid && address_same_host(&a->host, &b->host);
}

static uint64_t now_ns(const struct reply_ticket *ticket) {
    return loop_now_ns(ticket->call->origin->shard->loop);
}

static struct reply_ticket *find_serving(struct list *bucket, const struct reply_key *key) {
    list_each (node, bucket) {
        struct reply_ticket *other = container_of(node, struct reply_ticket, node);
        if (same_call(&other->key, key))
            return other;
    }
    return NULL;
}

/* The latest, or NULL. */
static const struct kept_call *recall(struct history *history, const struct reply_key *key) {
    list_each (node, &history->buckets[spread(key) % KEPT_BUCKETS]) {
        const struct kept_call *kept = container_of(node, struct kept_call, node);
        if (same_call(&kept->key, key))
            return kept;
    }
    return NULL;
}

/* In a new entry, or else in the oldest. NULL if there is neither. */
static struct kept_call *remember(struct history *history, const struct reply_ticket *ticket) {
    struct kept_call *kept = history->count < history->count_max
                                 ? malloc(sizeof *kept + history->results_bytes_max)
                                 : NULL;
    history->count += kept != NULL;
    if (!kept) {
        struct list_node *oldest = list_pop(&history->by_age);
        if (!oldest)
            return NULL;
        kept = container_of(oldest, struct kept_call, age_node);
        list_remove(&kept->node);
    }
    *kept =
        (struct kept_call){.key = ticket->key, .kept_ns = now_ns(ticket), .serial = ticket->serial};
    list_prepend(&history->buckets[spread(&ticket->key) % KEPT_BUCKETS], &kept->node);
    list_append(&history->by_age, &kept->age_node);
    return kept;
}

/* The last call on this object that the host made before it opened this connection, perhaps before
 * a reboot. Usually the oldest call in progress is younger than that, which ends the search. */
static struct reply_ticket *find_predecessor(struct host_group *group,
                                             const struct reply_ticket *ticket) {
    struct reply_ticket *predecessor = NULL;
    list_each (node, &group->arrivals) {
        struct reply_ticket *other = container_of(node, struct reply_ticket, arrival_node);
        if (other == ticket || other->latest_serial >= ticket->serial)
            break;
        if (!address_same_host(&other->key.host, &ticket->key.host))
            continue;
        other->is_abandoned |= ticket->arrival_ns >= other->arrival_ns + STALLED_NS;
        if (other->object == ticket->object)
            predecessor = other;
    }
    return predecessor;
}

enum verdict { VERDICT_WAIT, VERDICT_PROCEED, VERDICT_REPEAT_REPLY, VERDICT_SUPERSEDED };

static enum verdict judge(struct host_group *group, struct reply_ticket *ticket) {
    struct list *bucket = &group->serving[spread(&ticket->key) % SERVING_BUCKETS];
    if (!list_is_linked(&ticket->arrival_node)) {
        ticket->latest_serial = rpc_latest_serial();
        list_append(&group->arrivals, &ticket->arrival_node);
    }
    struct reply_ticket *awaited = find_predecessor(group, ticket);
    if (awaited || (awaited = find_serving(bucket, &ticket->key))) {
        list_append(&awaited->waiters, &ticket->node);
        return VERDICT_WAIT;
    }
    const struct kept_call *kept = recall(&group->replies, &ticket->key);
    if (kept && now_ns(ticket) < kept->kept_ns + REPLY_CACHE_LIFETIME_NS) {
        xdr_put_fixed(&ticket->call->results, kept->results, kept->results_bytes);
        return VERDICT_REPEAT_REPLY;
    }
    kept = recall(&group->first_calls, &ticket->key);
    if (kept && kept->serial > ticket->serial)
        return VERDICT_SUPERSEDED;
    if (ticket->call->number < REPLY_CACHE_FIRST_CALLS)
        remember(&group->first_calls, ticket);
    list_append(bucket, &ticket->node);
    return VERDICT_PROCEED;
}

/* A client that is still there connects again, and resends what it has not had answered. */
static void look_up(struct message *wake) {
    struct reply_ticket *ticket = container_of(wake, struct reply_ticket, wake);
    struct host_group *group = group_of(ticket);
    pthread_mutex_lock(&group->lock);
    enum verdict verdict = judge(group, ticket);
    pthread_mutex_unlock(&group->lock);
    if (verdict == VERDICT_SUPERSEDED) {
        rpc_hang_up(ticket->call, "its host has sent the same call again on a newer connection");
        ticket->call->results.failed = true;
    }
    if (verdict == VERDICT_PROCEED)
        ticket->proceed(ticket->call);
    else if (verdict != VERDICT_WAIT)
        reply_cache_reply(ticket, false);
}

void reply_cache_enter(struct reply_cache *cache, struct reply_ticket *ticket,
                       struct xdr_bytes arguments) {
    const struct rpc_call *call = ticket->call;
    ticket->cache = cache;
    ticket->key = (struct reply_key){
        .host = call->origin->remote,
        .xid = call->header.xid,
        .procedure = call->header.procedure,
        .uid = call->header.credential.uid,
        .checksum = crc32c_add(CRC32C_START, arguments.bytes, arguments.length_bytes),
    };
    ticket->wake.deliver = look_up;
    ticket->serial = call->origin->serial;
    ticket->arrival_ns = now_ns(ticket);
    ticket->is_abandoned = false;
    ticket->node = ticket->arrival_node = (struct list_node){0};
    list_init(&ticket->waiters);
    look_up(&ticket->wake);
}

static void keep_results(struct host_group *group, const struct reply_ticket *ticket) {
    const struct xdr_writer *results = &ticket->call->results;
    bool fits = !results->failed && xdr_written_bytes(results) <= REPLY_CACHE_RESULTS_BYTES;
    struct kept_call *kept = fits ? remember(&group->replies, ticket) : NULL;
    if (!kept)
        return;
    kept->results_bytes = xdr_written_bytes(results);
    memcpy(kept->results, results->start, kept->results_bytes);
}

void reply_cache_reply(struct reply_ticket *ticket, bool keeps_results) {
    struct host_group *group = group_of(ticket);
    pthread_mutex_lock(&group->lock);
    list_remove(&ticket->node);
    list_remove(&ticket->arrival_node);
    if (keeps_results)
        keep_results(group, ticket);
    pthread_mutex_unlock(&group->lock);
    for (struct list_node *node; (node = list_pop(&ticket->waiters));) {
        struct reply_ticket *waiter = container_of(node, struct reply_ticket, node);
        loop_post(waiter->call->origin->shard->loop, &waiter->wake);
    }
    /* Otherwise the calls that the stall kept unread would run now, after newer ones. */
    if (ticket->is_abandoned)
        rpc_hang_up(ticket->call, "its host connected again while its calls were stalled");
    rpc_reply(ticket->call);
}
