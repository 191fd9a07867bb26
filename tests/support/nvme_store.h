/* A store for tests, in front of a real one. It counts requests, and can hold or fail them. */
#pragma once

#include "store/file.h"

#include <pthread.h>

enum { WATCHED_SHARDS = 2 };

enum watched_kind {
    WATCHED_BUFFERED, /* memory that is reached only by requests, and claims a write cache */
    WATCHED_RAM,      /* a RAM disk, whose reads and writes bypass the requests */
    WATCHED_FILE,
};

struct watched_store {
    struct store store;
    uint8_t *bytes; /* its content, whatever its kind */

    _Atomic bool is_held; /* new requests wait for watched_store_release */
    _Atomic int failure;  /* an errno value for every request, which then has no effect */
    _Atomic unsigned counts[STORE_COMPARE_AND_WRITE + 1], durable_count; /* of those submitted */
    _Atomic unsigned held_count, running_count;

    struct store *inner;
    struct watched_queue {
        struct store_queue queue;
        struct watched_store *store;
        struct shard *shard;
    } queues[WATCHED_SHARDS];
    pthread_mutex_t lock;
    struct list held;
};

/* Of the options, only a file needs more than `least_bytes`. */
void watched_store_open(struct watched_store *store, enum watched_kind kind,
                        const struct file_store_options *options);
void watched_store_close(struct watched_store *store);

/* Neither turns a loop. The second lets one request go, counted from the oldest. */
void watched_store_release(struct watched_store *store);
void watched_store_release_one(struct watched_store *store, unsigned index);
