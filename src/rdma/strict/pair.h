/* Shared by the strict provider's wrapping (strict.c) and its rules (rules.c). */
#pragma once

#include "rdma/provider/queued_pair.h"
#include "rdma/strict/strict.h"

struct strict_provider {
    struct provider provider;
    struct provider *inner;
    const struct strict_profile *profile;
    struct strict_counters counters;
};

struct strict_region {
    struct region region;
    struct region *inner;
    struct list_node node;
    const uint8_t *memory;
    size_t length_bytes;
    unsigned access;
    uint64_t sends_end, receives_end; /* just past the last request of each queue that used it */
};

struct strict_memory_window {
    struct memory_window memory_window;
    struct memory_window *inner;
    struct list_node node;
    const struct strict_region *bound_to;
    uint32_t bound_key;
};

/* The inner pair gets each request's number as its id. A slot is finished only when the inner pair
 * reports a completion at or after it, which is how hardware holds slots. */
struct strict_pair {
    struct queued_pair queued;
    struct strict_provider *strict;
    struct queue_pair *inner;
    struct list regions, memory_windows;
    uint32_t key_count, reads_out, reads_out_max, unsignalled_run;
    char device_name[96];
};

/* Each checks the request that would be posted next, and counts it if it is allowed. */
enum strict_violation strict_admit_send(struct strict_pair *pair,
                                        const struct work_request *request);
enum strict_violation strict_admit_receive(struct strict_pair *pair,
                                           const struct receive_request *request);

enum strict_violation strict_admit_invalidation(struct strict_pair *pair, uint32_t key);
bool strict_region_is_busy(const struct strict_pair *pair, const struct strict_region *region);
