/* What an administrator can see of a service's calls: counts by connection, by host and by export,
 * and a trace. Each shard counts for itself. The one lock is taken once for each connection. */
#pragma once

#include "base/latency.h"
#include "rpc/quota.h"

/* Beyond this, a new host replaces the one that has been away longest. If all are connected, it is
 * counted with the other such hosts, under the number RPC_HOSTS_MAX. */
enum { RPC_HOSTS_MAX = 1024 };

struct rpc_meter;

struct rpc_traffic {
    uint64_t calls, reads, writes, read_bytes, written_bytes, errors, delays;
};

/* Latency runs from the loop's turn in which a call arrived until its reply has gone. */
struct rpc_counts {
    struct rpc_traffic traffic;
    uint64_t latency_ns; /* the sum */
    struct coarse_latencies read_latencies, write_latencies;
    uint64_t latencies[LATENCY_BUCKETS];
    uint64_t failures[RPC_FAILURES];
    uint32_t nfs_versions; /* a bit for each that has been used */
    uint64_t answered_ns;  /* when the last call ended that was not delayed */
};

/* Where a call spends its time. */
enum rpc_stage {
    RPC_STAGE_HOST,  /* its arguments or its reply are on their way, or wait for a buffer */
    RPC_STAGE_ORDER, /* it waits for its turn: see quota.h */
    RPC_STAGE_STORE, /* its program has it */
    RPC_STAGES,
};

struct rpc_trace_record {
    const struct address *remote;
    const struct rpc_header *header;
    const struct rpc_call_report *report;
    bool is_finished;
    bool is_running, is_stalled; /* its export has it; and calls behind it are being refused */
    enum rpc_stage stage;        /* if unfinished */
    uint64_t held_ns; /* for how long its export's file system has had it, while it runs */
    uint64_t total_ns, stage_ns[RPC_STAGES];
};

typedef void rpc_tracer(void *context, const struct rpc_trace_record *record);

struct rpc_meter *rpc_meter_create(void); /* NULL without memory */
void rpc_meter_destroy(struct rpc_meter *meter);

void rpc_export_free_counts(struct rpc_export *export);
void rpc_counts_add(struct rpc_counts *sum,
                    const struct rpc_counts *counts); /* which may be NULL */

/* The rest is on the shard's thread. */

/* Calls `add` for each host that this shard has counted. `host` is NULL for RPC_HOSTS_MAX. */
typedef void rpc_host_callback(void *context, size_t number, const struct address *host,
                               const struct rpc_counts *counts, uint32_t connection_count);
void rpc_list_hosts(struct rpc_meter *meter, const struct shard *shard, rpc_host_callback *add,
                    void *context);

/* Until it is called with NULL, reports the end of each call. */
void rpc_trace(struct rpc_meter *meter, const struct shard *shard, rpc_tracer *tracer,
               void *context);

/* Reports each unfinished call that has reached an export, even if its connection has ended. */
void rpc_list_calls(struct rpc_meter *meter, const struct shard *shard, rpc_tracer *tracer,
                    void *context);
