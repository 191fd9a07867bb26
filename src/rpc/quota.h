/* Keeps the calls of one export from using up what a connection's other exports need.
 *
 * A call that has reached a stalled file system keeps its state, its credit, its session slot and
 * its buffers until the stall ends. So an export may run calls with only three quarters of what the
 * others leave free. Its further calls wait, and hold the last quarter. So if the export keeps them
 * all from starting for a while they are refused, and the client is told to try again later.
 */
#pragma once

#include "base/stall_counter.h"
#include "rpc/program.h"

#include <stdatomic.h>

/* How long calls wait for their turn with none starting. Linux's version 3 client takes 5 s to try
 * again, so the server is more patient on a connection that has only ever used one export. */
#define RPC_TURN_NS SECOND_NS
#define RPC_STALL_NS (5 * SECOND_NS)

/* What the RPC server knows of an export. Its owner sets the first two and zeroes the rest. */
struct rpc_export {
    const char *path;
    uint32_t number;                   /* consecutive among the server's exports */
    atomic_bool is_paused;             /* every call is refused */
    _Atomic uint64_t stalled_until_ns; /* is in the future while a call is known to be stalled */
    struct stall_counter stalls;
    struct rpc_counts *counts[SHARDS_MAX];
};

/* A supply of calls that several connections share, on any shards: a session's slots. */
struct rpc_shared_quota {
    uint32_t calls_max;
    atomic_uint running_count;
    atomic_ushort running_counts[64]; /* by the export's number, which wraps around */
};

struct rpc_turn {
    struct rpc_export *export;
    bool is_only_export;             /* then there is nobody to protect, and no quota */
    bool keeps_order;                /* it never starts before an earlier call that has this too */
    size_t results_bytes;            /* what the call is going to reserve */
    struct rpc_shared_quota *shared; /* or NULL; it lasts until rpc_end_turn */
    /* A refused call must be answered without being executed. */
    void (*resume)(struct rpc_call *call, bool is_refused);
};

/* At most once for a call, on its shard, before it reserves room or can block. Returns true if it
 * may go on. Otherwise `resume` is called later, and never from in here. */
bool rpc_take_turn(struct rpc_call *call, const struct rpc_turn *turn);

/* The reply does this too. It may be repeated. */
void rpc_end_turn(struct rpc_call *call);
