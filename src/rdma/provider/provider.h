/* What a provider gives the channel: queue pairs, completions and regions, with the rules of RDMA
 * hardware. Only the channel, other providers and tests call a queue pair's operations.
 *
 * A queue pair belongs to one loop. Its handler is never called from inside one of its operations,
 * and may call any of them but `destroy`.
 */
#pragma once

#include "base/event/loop.h"
#include "base/net/address.h"

#include <sys/uio.h>

enum { PRIVATE_DATA_BYTES_MAX = 256 };

/* The least locked memory in which a connection can run. */
#define CHANNEL_LOCKED_BYTES_MIN MIB

/* What one queue pair may have. */
struct device_limits {
    uint32_t send_slots, receive_slots, completion_entries;
    uint32_t reads_out, reads_in; /* outstanding READs: ORD and IRD */
    uint32_t regions;             /* regions and memory windows alive at once */
    uint32_t inline_bytes;
    /* The most that an adapter pins for one entry of each queue: see device_queue_bytes. */
    uint32_t send_slot_bytes, receive_slot_bytes, completion_entry_bytes;
    uint64_t locked_bytes;   /* its quota of the locked-memory limit, or UINT64_MAX */
    bool has_memory_windows; /* type 2 memory windows, proven to work */
    bool is_iwarp;           /* a READ sink needs ACCESS_REMOTE_WRITE */
    /* Registering locks pages and takes a system call, and a region's key is valid until it is
     * deregistered. Otherwise registering is cheap, and a peer may invalidate a region. */
    bool pins_memory;
    bool sends_unregistered; /* the source of a SEND or WRITE needs no local key */
    uint32_t staging_bytes;  /* what it may allocate for that, if it `needs_stable_bytes` */
    bool sends_two_parts;    /* a SEND may have a `tail` */
    /* Software checksums a registered source in place, so it must not change while it is sent. This
     * is final once the pair is established. */
    bool needs_stable_bytes;
};

enum region_access {
    ACCESS_LOCAL_WRITE = 1,
    ACCESS_REMOTE_READ = 2,
    ACCESS_REMOTE_WRITE = 4, /* only with ACCESS_LOCAL_WRITE */
    ACCESS_BIND = 8,
};

/* A provider embeds these in its own structures. A peer addresses a byte by its virtual address. */
struct region {
    uint32_t local_key, remote_key;
};

struct memory_window {
    uint32_t remote_key; /* the last one bound; the next is memory_window_next_key */
};

static inline uint32_t memory_window_next_key(uint32_t key) {
    return (key & ~0xffU) | ((key + 1) & 0xffU);
}

enum request_kind {
    REQUEST_SEND,
    REQUEST_SEND_INVALIDATE, /* invalidates the peer's `remote_key` */
    REQUEST_WRITE,
    REQUEST_READ,
    REQUEST_BIND,       /* gives `memory_window` the key `remote_key`, over `local` in `region` */
    REQUEST_INVALIDATE, /* invalidates `remote_key`, of one of our own memory windows */
};

/* A peer must not check the key of an empty WRITE, but an iWARP adapter may single out key 0. */
enum { EMPTY_WRITE_KEY = 1 };

/* An adapter is given one local segment, because every buffer that the channel moves is contiguous.
 */
struct work_request {
    uint64_t id;
    enum request_kind kind;
    bool signalled;
    bool is_inline; /* copied during the post, and needs no local key */
    uint8_t *local;
    uint32_t length_bytes, local_key; /* a length of 0 needs no key of either kind */
    /* The rest of a SEND that is not inline. It needs no key, and is read until the completion. */
    struct iovec tail;
    uint64_t remote_address;
    uint32_t remote_key;
    unsigned access; /* REQUEST_BIND, like the next two */
    struct memory_window *memory_window;
    struct region *region;
};

/* A receive's id has this bit set and a send's has not, for a failed completion has no kind. */
#define RECEIVE_ID_FLAG (UINT64_C(1) << 62)

struct receive_request {
    uint64_t id;
    uint8_t *local;
    uint32_t length_bytes, local_key;
};

/* Each queue completes in order. A failure ends the connection; from then on, signalled requests
 * and receives complete as failed, and unsignalled requests may. */
struct completion {
    uint64_t id;
    bool failed;
    bool invalidated; /* this receive invalidated `invalidated_key` */
    uint32_t length_bytes, invalidated_key;
};

struct queue_sizes {
    uint32_t send_slots, receive_slots, completion_entries;
};

/* The most that `open` pins for queues of these sizes. It counts against the locked-memory limit,
 * as regions do. It is 0 for a provider in software. */
uint64_t device_queue_bytes(const struct device_limits *limits, const struct queue_sizes *sizes);

struct connection_offer {
    const void *private_data;
    size_t private_bytes;
    uint32_t reads_out, reads_in;
};

struct queue_pair_handler {
    void (*resolved)(void *owner); /* after `dial`: the limits are known */
    /* Before any completion. The responder's may wait for the first message. */
    void (*established)(void *owner);
    void (*completed)(void *owner, const struct completion *completions, size_t count);
    /* Once, when the connection failed, was rejected or ended, and before the failed completions
     * that follow from it. Not after `disconnect`. `code` is an errno value: 0 for an orderly end
     * by the peer, ECONNREFUSED with `rejected` set for a rejection. */
    void (*ended)(void *owner, int code, const char *reason);
    /* In-place receive; may be NULL. A provider in software may offer a message in its own buffer,
     * once every earlier one has been reported. `completion` has no id. If this returns true, the
     * message has been consumed and takes no receive. */
    bool (*received_in_place)(void *owner, const uint8_t *bytes,
                              const struct completion *completion);
};

struct queue_pair {
    const struct queue_pair_operations *operations;
    const struct queue_pair_handler *handler; /* set by `dial`, or by the owner before `open` */
    void *owner;
    const char *device_name; /* "rxe0", "built-in iWARP"; lives as long as the pair */
    struct device_limits limits;
    struct address local, remote;
    /* The peer's request, acceptance or rejection. InfiniBand pads its private data with zeros. */
    uint8_t peer_data[PRIVATE_DATA_BYTES_MAX];
    size_t peer_data_bytes;
    uint32_t peer_reads_in; /* how many READs the peer takes at once */
    int numa_node;          /* its adapter's, as numa_read_place gives it */
    bool rejected;
    bool is_on_adapter; /* it goes through verbs, and not through an ordinary socket */
};

struct queue_pair_operations {
    /* Creates the queues and a protection domain of their own, and binds an incoming pair to
     * `loop`. It may lower `limits.inline_bytes`, and never grants fewer slots than asked. */
    bool (*open)(struct queue_pair *pair, struct loop *loop, const struct queue_sizes *sizes,
                 struct error *error);

    /* May be NULL. Otherwise the slow part of accepting can run away from the loop: an incoming
     * pair may be opened with a NULL loop, and then be given regions and receives, and be accepted,
     * rejected or destroyed, on one thread at a time. No handler is called meanwhile. This then
     * binds it to the caller's loop, where its handler is told all that has happened, an end
     * included. After a failure the pair can only be destroyed, on that loop. */
    bool (*attach)(struct queue_pair *pair, struct loop *loop, struct error *error);

    /* A failure of these two arrives through `ended`. */
    void (*connect)(struct queue_pair *pair, const struct connection_offer *offer);
    void (*accept)(struct queue_pair *pair, const struct connection_offer *offer);
    /* On an incoming pair, opened or not. `destroy` may follow at once. */
    void (*reject)(struct queue_pair *pair, const void *private_data, size_t private_bytes);

    /* NULL with errno set; ENOMEM means the locked-memory limit or the device's. */
    struct region *(*register_memory)(struct queue_pair *pair, void *memory, size_t length_bytes,
                                      unsigned access);
    /* The peer cannot touch the memory once this returns, even part-way through a transfer. */
    void (*deregister)(struct queue_pair *pair, struct region *region);
    struct memory_window *(*create_memory_window)(struct queue_pair *pair);
    void (*destroy_memory_window)(struct queue_pair *pair, struct memory_window *memory_window);

    /* One doorbell each. The arrays are free on return. A failure arrives through `ended`. */
    void (*post_sends)(struct queue_pair *pair, const struct work_request *requests, size_t count);
    void (*post_receives)(struct queue_pair *pair, const struct receive_request *requests,
                          size_t count);

    /* Tells the peer, and fails what is posted now or later. May repeat, and may follow `ended`. */
    void (*disconnect)(struct queue_pair *pair);

    /* In any state. Frees the pair with whatever regions and memory windows it still has.
     * Afterwards no memory is touched and no handler is called. */
    void (*destroy)(struct queue_pair *pair);
};

/* `pair` is bound to no loop, so it may be sent to another thread. It may outlive the listener. */
typedef void incoming_function(void *context, struct queue_pair *pair);

struct provider_listener {
    void (*close)(struct provider_listener *listener);
    struct address address; /* as bound: port 0 is filled in */
    /* Whether it is waiting for its adapter to return. May be NULL. */
    bool (*lacks_adapter)(const struct provider_listener *listener);
};

static inline bool provider_listener_lacks_adapter(const struct provider_listener *listener) {
    return listener && listener->lacks_adapter && listener->lacks_adapter(listener);
}

/* A provider may be used from several loops at once. It outlives its pairs and listeners. */
struct provider {
    const char *name;
    struct provider_listener *(*listen)(struct provider *provider, struct loop *loop,
                                        const struct address *address, incoming_function *incoming,
                                        void *context, struct error *error);
    /* The result comes later, through `resolved` or `ended`. `origin` may be NULL. */
    struct queue_pair *(*dial)(struct provider *provider, struct loop *loop,
                               const struct address *address, const struct origin *origin,
                               const struct queue_pair_handler *handler, void *owner,
                               struct error *error);
    void (*destroy)(struct provider *provider);
};
