/* A queue pair on an adapter. connection.c sets it up through RDMA/CM, queues.c is its data path,
 * pair.c ends it, and find.c, device.c and async_events.c know its adapter.
 *
 * However a connection ends, its hardware queue pair is destroyed first. That is the one way to
 * stop the adapter that works in every state and after any fault. What was still posted then fails
 * from our own record. */
#pragma once

#include "base/numa.h"
#include "rdma/provider/queued_pair.h"
#include "rdma/verbs/verbs.h"

#include <rdma/rdma_cma.h>

enum {
    VENDOR_ALIBABA = 0x1ded,
    VENDOR_BROADCOM = 0x14e4,
    VENDOR_CHELSIO = 0x1425,
    VENDOR_INTEL = 0x8086,
    VENDOR_QLOGIC = 0x1077,
    VENDOR_RXE = 0xffffff,
    VENDOR_SIW = 0x626d74,
};

struct verbs_memory_window {
    struct memory_window memory_window;
    struct ibv_mw *handle; /* NULL once the connection has ended */
    struct list_node node;
};

/* What is learnt of an adapter once, and shared by its pairs for as long as it has any. */
struct verbs_device {
    struct ibv_context *context;
    uint32_t vendor;
    bool claims_memory_windows;
    struct device_limits limits; /* under the lock in device.c */
    struct numa_place place;
    size_t pair_count;
    struct list_node node;
};

struct verbs_pair {
    struct queued_pair queued;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct verbs_device *device;
    struct watch event_watch;
    bool is_initiator, is_connecting;
    bool is_kept; /* its peer has not been told of its end: see verbs_keep_connections */
    uint32_t peer_reads_out;
    int rejection_status; /* on iWARP: the event's status when a program, not TCP, refused */
    char device_name[IBV_SYSFS_NAME_MAX];

    struct ibv_pd *domain;
    struct ibv_comp_channel *completion_channel;
    struct ibv_cq *completions;
    struct watch completion_watch;
    struct poller poller;
    bool is_armed;
    struct timer wakeup;
    unsigned wakeup_count;
    uint64_t completed_end, completed_reads_end; /* just past the latest such request */
    bool sends_invalidations;
    unsigned invalidation_flags; /* the flags of a completion that mean it invalidated a key */
    struct list regions, memory_windows;

    /* Other threads use these, under the lock in async_events.c. */
    struct device_watch *device_watch; /* NULL until it has a loop */
    struct list_node device_node;
    const char *fault;
};

static inline struct verbs_pair *verbs_pair_of(struct queue_pair *pair) {
    return container_of(pair, struct verbs_pair, queued.pair);
}

static inline bool verbs_is_iwarp(const struct ibv_context *context) {
    return context->device->transport_type == IBV_TRANSPORT_IWARP;
}

/* find.c. The first is verbs_find_local for an address that is neither wildcard nor loopback. It
 * fails with ENODEV if no adapter can serve the address, and with another code if it cannot tell.
 * The second says why an id has no context. */
bool verbs_find_owner(const struct address *local, struct verbs_adapter *adapter,
                      struct error *error);
bool verbs_fail_for_zero_guid(struct error *error);

/* Fails if the connection might leave through an adapter whose node GUID is 0, because librdmacm 44
 * then crashes as it resolves the address. `source` may be NULL. */
bool verbs_check_route(const struct address *remote, const struct address *source,
                       struct error *error);

/* device.c */
struct device_limits verbs_limits_of(struct ibv_context *context,
                                     const struct ibv_device_attr *attributes);
struct numa_place verbs_numa_place(const struct ibv_device *device);

/* Fills in the name, the addresses and the limits, once the id has a device. */
bool verbs_describe_device(struct verbs_pair *pair, struct error *error);
void verbs_release_device(struct verbs_pair *pair); /* before the id is destroyed */

/* async_events.c. A pair collects fatal events from the first call on. After the second, which
 * needs its loop, such an event calls `end` there. */
typedef void verbs_end_function(struct verbs_pair *pair, int code, const char *reason);
void verbs_collect_events(struct verbs_pair *pair);
bool verbs_watch_device(struct verbs_pair *pair, verbs_end_function *end);
void verbs_unwatch_device(struct verbs_pair *pair);
void verbs_end_pairs_on(const char *device_file_name); /* from any thread */

/* pair.c. verbs_stop disconnects and destroys the hardware queue pair, and verbs_end also tells the
 * owner why. */
void verbs_stop(struct verbs_pair *pair);
void verbs_end(struct verbs_pair *pair, int code, const char *reason);
void verbs_release_memory_window(struct verbs_memory_window *memory_window);

/* wakeup.c. The second is for a pair that has just been established. */
uint32_t verbs_wakeup_slots(const struct verbs_pair *pair);
void verbs_start_wakeups(struct verbs_pair *pair);

/* queues.c */
bool verbs_create_queues(struct verbs_pair *pair, struct error *error);
bool verbs_watch_queues(struct verbs_pair *pair);
void verbs_take_last_completions(struct verbs_pair *pair);
void verbs_destroy_queues(struct verbs_pair *pair);

struct region *verbs_register(struct queue_pair *base, void *memory, size_t length_bytes,
                              unsigned access);
void verbs_deregister(struct queue_pair *base, struct region *region);
struct memory_window *verbs_create_memory_window(struct queue_pair *base);
void verbs_destroy_memory_window(struct queue_pair *base, struct memory_window *memory_window);
void verbs_post_sends(struct queue_pair *base, const struct work_request *requests, size_t count);
void verbs_post_receives(struct queue_pair *base, const struct receive_request *requests,
                         size_t count);
