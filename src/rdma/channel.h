/* The channel: the one way in which a protocol reaches RDMA. It sizes its queues from the device,
 * counts every slot, receive, READ and region in its ledger, and makes work wait its turn, so that
 * a post never fails. docs/internals/rdma.md gives the rules.
 *
 * No callback runs from inside channel_submit, channel_cancel or channel_close.
 */
#pragma once

#include "base/memory/budget.h"
#include "base/pool.h"
#include "base/vector.h"
#include "rdma/provider/provider.h"

#define CHANNEL_CONNECT_TIMEOUT_NS (15 * SECOND_NS)
#define CHANNEL_STALL_NS (20 * SECOND_NS) /* posted work with no completion ends the connection */

struct channel;

/* What a protocol would like. The channel grants what fits, as a channel_budget. */
struct channel_demand {
    uint32_t credits;           /* commands in flight that the protocol would like */
    uint32_t spare_receives;    /* for messages outside the credits: aborts, pings, logout */
    uint32_t unsolicited_sends; /* the peer's receives for unsolicited messages */
    uint32_t receive_bytes, send_bytes; /* the largest message each way */
    size_t pool_bytes;                  /* buffers for transfers, if memory allows */
    uint64_t linger_ns;                 /* how long channel_finish lets the peer disconnect first */
    bool is_client;                     /* registers memory for the peer, and issues no READ */
    bool needs_all_credits;             /* it fails rather than take fewer */
    uint32_t usual_send_bytes;          /* of most messages, if that is far less than the largest */
    uint32_t send_slots_max;            /* 0 for as many as the credits can use */

    /* A server's. The channel makes the connection's whole reservation, of which the owner's part
     * is given here, and its pool grows with the load. The account must outlast the channel. */
    struct memory_account *account;
    size_t owner_bytes, owner_bytes_per_credit;
    bool needs_whole_buffers; /* the owner cannot move a large transfer through small buffers */
    size_t held_pool_bytes;   /* a small buffer that the owner takes for good */
    bool is_lean;             /* its pool has the least fixed part, however much memory there is */
    /* The private data of a rejection, should the queues fail after channel_accept. It must last.
     */
    const void *rejection;
    size_t rejection_bytes;
};

/* What the device and the limits on memory allow. Offer the peer no more than this. */
struct channel_budget {
    uint32_t credits; /* at least 2 */
    uint32_t spare_receives, send_slots;
    const char *shortage;  /* what made `credits` or the pool smaller than asked, or NULL */
    bool peer_invalidates; /* a client may offer remote invalidation */
};

struct channel_message {
    const uint8_t *bytes; /* valid during the call; the peer cannot change them */
    uint32_t length_bytes;
    bool invalidated;
    uint32_t invalidated_key;
};

struct channel_handler {
    void (*resolved)(void *owner);    /* clients: the budget is known, so call channel_connect */
    void (*established)(void *owner); /* may be NULL; channel_pair has the peer's private data */
    /* A message has come. Its receive buffer is posted again on return, ahead of any reply.
     *
     * Returning false keeps this message, and those behind it, until more work is done or
     * channel_resume is called. That is needed because a reply can be received before the
     * completion of the message that it replies to. */
    bool (*received)(void *owner, const struct channel_message *message);
    /* Called once, last of all: every key is invalid and every work has had its `done`. `code` is
     * an errno value, or 0 for an orderly end. The pool lives on until channel_destroy. */
    void (*closed)(void *owner, int code, const char *reason);
};

struct remote_segment {
    uint64_t address;
    uint32_t key, length_bytes;
};

enum channel_transfer { TRANSFER_NONE, TRANSFER_WRITE, TRANSFER_READ };

enum channel_priority {
    PRIORITY_ORDINARY, /* plain messages keep their order; small transfers pass large ones */
    PRIORITY_CONTROL,  /* a plain message with slots of its own, which passes ordinary work */
    /* The same, and it takes one of `unsolicited_sends` until channel_unsolicited_answered. */
    PRIORITY_UNSOLICITED,
};

/* A transfer, a message, or a WRITE and then a message. The caller fills in the first part and
 * keeps the structure, zeroed at first, until `done`. */
struct channel_work {
    enum channel_transfer transfer;
    enum channel_priority priority;
    uint8_t *local; /* in the channel's pool or, for a WRITE, allowed by channel_allows_zero_copy */
    uint32_t length_bytes;
    const struct remote_segment *segments; /* they must cover the offset and the length */
    uint64_t remote_offset_bytes;          /* into the segments, taken end to end */
    /* NULL for no message. Writes at most `send_bytes` and returns the length, at the moment of
     * posting: sequence numbers and credits assigned here reach the peer in order. It may submit
     * and cancel other work. */
    uint32_t (*compose)(struct channel_work *work, uint8_t *message);
    /* Data that ends the message, after what `compose` wrote, and counts towards `send_bytes`.
     * `compose` may set both. It may be in any memory, and must not change until `done`. */
    struct vector_cursor immediate_data;
    uint32_t immediate_bytes;
    /* The message invalidates the peer's `invalidate_key`. `compose` may set both of these. */
    bool invalidates;
    uint32_t invalidate_key;
    /* `complete` is false if it was cancelled or the connection ended. The adapter has let go of
     * `local` and `immediate_data` either way. The work may be submitted again from here. */
    void (*done)(struct channel_work *work, bool complete);

    struct channel_progress {
        struct list_node node;
        uint32_t posted_bytes, local_key, segment_index, requests_out;
        uint64_t segment_offset_bytes;
        bool active, all_posted, cancelled;
        const struct work_request *key_request; /* the channel's own binds and invalidations */
    } progress;
};

/* Opens the account of a connection that has come as `pair`. */
static inline bool channel_open_account(struct memory_account *account, struct shard *shard,
                                        struct peer *peer, const struct queue_pair *pair,
                                        struct error *error) {
    /* On an adapter, one descriptor is for its events and one for its completions. */
    return memory_open(account, shard, peer, &pair->remote, pair->is_on_adapter ? 2 : 1, 0, error);
}

/* Takes an incoming pair, and settles the budget. On failure the pair is still the caller's, to
 * reject and destroy. Follow with channel_accept at once, whose failure arrives through `closed`.
 */
struct channel *channel_adopt(struct loop *loop, struct queue_pair *pair,
                              const struct channel_demand *demand,
                              const struct channel_handler *handler, void *owner,
                              struct error *error);
void channel_accept(struct channel *channel, const void *private_data, size_t private_bytes);

struct channel *channel_dial(struct loop *loop, struct provider *provider,
                             const struct address *address, const struct origin *origin,
                             const struct channel_demand *demand,
                             const struct channel_handler *handler, void *owner,
                             struct error *error);
void channel_connect(struct channel *channel, const void *private_data, size_t private_bytes);

/* Refuses an incoming pair that no channel has adopted, and destroys it. */
void channel_refuse(struct queue_pair *pair, const void *private_data, size_t private_bytes);

/* The pair's addresses, limits and private data, to read. They remain after `closed`. */
const struct queue_pair *channel_pair(const struct channel *channel);
const struct channel_budget *channel_budget(const struct channel *channel);
struct pool *channel_pool(struct channel *channel);

/* Allowed in any state before `closed`: work waits for the connection, or fails with it. */
void channel_submit(struct channel *channel, struct channel_work *work);

/* Posts no more of `work`. True if its message, if any, will not be sent. `done` still follows. */
bool channel_cancel(struct channel *channel, struct channel_work *work);

/* Lowers the number of READs at once to `reads`, though not to none, and returns the result. */
uint32_t channel_limit_reads(struct channel *channel, uint32_t reads);

/* Delivers again a message that `received` kept. */
void channel_resume(struct channel *channel);
/* The peer has replied to an unsolicited message, and so has posted that receive again. */
void channel_unsolicited_answered(struct channel *channel);

/* Whether a WRITE may go straight from these bytes of a RAM disk, which must stay mapped, with the
 * same pages, for as long as the channel. */
bool channel_allows_zero_copy(struct channel *channel, uint8_t *memory, uint64_t memory_bytes,
                              uint64_t offset_bytes, uint32_t length_bytes);

/* Ends the connection now. May repeat; the first reason stands, and is copied. */
void channel_close(struct channel *channel, int code, const char *reason);

/* Takes no more messages, and closes once the work already submitted is done. */
void channel_finish(struct channel *channel, const char *reason);

void channel_destroy(struct channel *channel); /* from `closed` or later */

uint64_t channel_silence_ns(const struct channel *channel); /* since posted work last completed */

/* True when no work, slot, READ, registration or pool buffer is in use. */
bool channel_is_idle(const struct channel *channel);
