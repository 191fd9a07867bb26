/* A store holds one disk's bytes. The block layer sees only this interface, so that tests and the
 * simulator can supply their own. */
#pragma once

#include "base/event/shard.h"

#define STORE_REQUEST_BYTES_MAX MIB /* of a read or a write */

enum { STORE_DEVICE_ID_BYTES = 256 };

/* The commands that a pass-through device gets at once. Each holds its whole transfer on the heap.
 */
enum { STORE_PASSTHROUGH_COMMANDS_MAX = 8 };

enum store_action {
    STORE_READ,
    STORE_WRITE,
    STORE_FLUSH,      /* completed writes, of any shard: those in its range, or without one all */
    STORE_DISCARD,    /* frees what it can, and leaves zeros unless `discard_is_a_hint` */
    STORE_ZERO,       /* zeroes the range and keeps it allocated */
    STORE_MAP_EXTENT, /* sets `extent_bytes` and `extent_is_mapped` */
    /* Makes the range share its blocks with a range of `source`, and sets `was_shared`. If that is
     * false the range may hold anything, and the caller must read and write it. That is also how
     * the caller learns of a fault in the source. The two stores must have the same `sharing`, and
     * the ranges must be whole units of it that do not overlap. Flush the source first: after a
     * failed write-back its blocks are stale, and only a flush is sure to learn of that. */
    STORE_SHARE,
    /* These two only go to a store with a `cluster`. */
    STORE_WRITE_SAME, /* repeats the `pattern_bytes` of `buffer` over the range */
    /* One block, atomically across gateways. `buffer` holds what is expected and then the new data.
     * EILSEQ means that they differed, at `miscompare_bytes`. */
    STORE_COMPARE_AND_WRITE,
};

static inline bool action_writes(enum store_action action) {
    return action != STORE_READ && action != STORE_FLUSH && action != STORE_MAP_EXTENT;
}

/* Offsets and lengths are whole blocks within the store. `buffer` is page-aligned. */
struct store_request {
    enum store_action action;
    bool durable; /* reaches stable storage before it completes */
    uint64_t offset_bytes, length_bytes;
    uint8_t *buffer;
    uint64_t
        /* When its host last sent any part of its command. Gateways order writes by this time. */
        received_ns;
    /* On the queue's shard, never from inside `submit`. `code` is 0 or an errno value. A short
     * transfer is finished or failed by the store; a failed sync fails every later flush too.
     * EMEDIUMTYPE means that the store no longer holds what it did, and serves nothing more. */
    void (*done)(struct store_request *request, int code);

    uint64_t extent_bytes; /* the run from `offset_bytes` that is all mapped, or all not */
    bool extent_is_mapped, was_shared;
    uint32_t pattern_bytes, miscompare_bytes;
    struct store_queue *source; /* on the same shard; its store stays open until `done` */
    uint64_t source_offset_bytes;

    _Alignas(16) uint8_t workspace[192]; /* the store's, until `done` */
};

/* One shard's queue into a store. It takes any number of requests, and limits the worker threads
 * that they use. */
struct store_queue {
    void (*submit)(struct store_queue *queue, struct store_request *request);
};

/* What a device reports of its own geometry. A size that it does not give is 0. */
struct store_layout {
    uint32_t alignment_bytes;           /* where its first whole physical block starts */
    uint32_t chunk_bytes, stripe_bytes; /* the least and the best size of a transfer */
    uint32_t discard_unit_bytes, discard_alignment_bytes; /* only whole units are freed */
    bool discard_is_a_hint;                               /* the range may then hold anything */
};

/* Which stores can share blocks with each other. */
struct store_sharing {
    uint64_t file_system_id;
    uint32_t unit_bytes; /* 0 if the store shares with none */
};

struct store {
    const struct store_operations *operations;
    uint64_t size_bytes;           /* when opened */
    uint32_t block_bytes;          /* the least block size that it can serve */
    uint32_t physical_block_bytes; /* also the least that a discard frees */
    bool is_block_device;          /* otherwise `physical_block_bytes` is only advice */
    struct store_layout layout;
    struct store_sharing sharing;
    uint32_t uncomparable_bytes; /* unless 0, STORE_COMPARE_AND_WRITE takes only shorter blocks */
    const char *device_id;       /* NULL or "" unless its name may pass to another device */
    uint32_t file_digest;        /* differs for another file or device at the same path */
    bool read_only, is_thin, is_rotational;
    /* A thin file that had holes when it was opened. One without any may have been given its space
     * so that no write can find the file system full, and a copy must not free that space. */
    bool is_sparse;
    bool has_write_cache;      /* a completed write can be lost until it is flushed */
    bool syncs_durable_writes; /* each costs as much as a flush of its range */
    /* A RAM disk's bytes, or NULL. Callers may copy to and from them, and use them for a zero-copy
     * send. An adapter may have pinned the pages, so they are never unmapped or replaced while the
     * store is open. */
    uint8_t *memory;
    struct cluster *cluster; /* see store/cluster.h; NULL unless other gateways may serve it too */
};

struct store_operations {
    /* The queue lives as long as the store. It is used only on its shard's thread. */
    struct store_queue *(*queue)(struct store *store, struct shard *shard);
    /* With no request in flight, from any thread. May block. */
    void (*close)(struct store *store);
};
