/* Makes any provider behave like a particular adapter. It holds slots as hardware does, keeps its
 * own counts, and ends a connection that breaks a rule with a named violation: `ended` gets EPROTO
 * and the reason "violation: NAME", and one line is logged. See docs/reference/rdma.md. */
#pragma once

#include "rdma/provider/provider.h"

#define STRICT_PROFILE_NAMES "cxgb4, mlx4, mlx5, x722 or tiny"

struct strict_profile {
    const char *name;
    uint32_t send_slots, receive_slots, completion_entries;
    uint32_t reads_out, reads_in, regions, inline_bytes;
    uint32_t unsignalled_run_max; /* a longer run is held back for good; 0 for any length */
    bool has_memory_windows, is_iwarp;
};

/* In any letter case. NULL if there is none. */
const struct strict_profile *strict_find_profile(const char *name);

enum strict_violation {
    VIOLATION_NONE,
    VIOLATION_SEND_QUEUE_OVERFLOW,
    VIOLATION_RECEIVE_QUEUE_OVERFLOW,
    VIOLATION_RECEIVE_POSTED_TWICE,
    VIOLATION_NO_RECEIVE,
    VIOLATION_COMPLETION_QUEUE_OVERFLOW,
    VIOLATION_TOO_MANY_READS,
    VIOLATION_TOO_MANY_REGIONS,
    VIOLATION_BAD_KEY,
    VIOLATION_READ_SINK_NOT_WRITABLE,
    VIOLATION_QUEUE_TOO_LARGE,
    VIOLATION_UNSIGNALLED_RUN,
    VIOLATION_INLINE_TOO_LARGE,
};

const char *strict_violation_name(enum strict_violation violation); /* "send queue overflow" */

/* Shared by all the pairs of a provider, on any thread. */
struct strict_counters {
    _Atomic uint64_t doorbells, requests, signalled_completions, registrations, violations;
    _Atomic enum strict_violation first_violation;
};

/* Owns `inner`, and destroys it on failure. `profile` must outlive the result. */
struct provider *strict_provider_create(struct provider *inner,
                                        const struct strict_profile *profile);

struct strict_counters *strict_counters(struct provider *strict);

/* For an incoming pair that did not come from the provider's own listener. Without memory it
 * destroys `inner` and returns NULL. */
struct queue_pair *strict_wrap_incoming(struct provider *strict, struct queue_pair *inner);
