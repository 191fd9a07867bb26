/* What an administrator can see of the block layer. Names belong to the block layer, and last only
 * until the caller returns to its loop, or from its callback. */
#pragma once

#include "base/latency.h"
#include "block/disk.h"
#include "block/registrant.h"
#include "block/session.h"

/* ---- Counters: on the shard's thread ---- */

struct block_traffic {
    uint64_t reads, writes, other_commands;
    uint64_t read_bytes, written_bytes;
    uint64_t errors; /* see enum block_result */
    uint64_t aborts;
};

/* Latency runs from the loop's turn in which a command arrived until its status has gone. */
struct block_counts {
    struct block_traffic traffic;
    uint64_t limited_ns; /* the sum of the commands' waits for the disk's limits */
    uint64_t latency_ns; /* the sum */
    struct coarse_latencies read_latencies, write_latencies;
    uint64_t latencies[LATENCY_BUCKETS];
};

/* Adds one shard's counts to `sum`. */
void block_disk_count(const struct block_disk *disk, const struct shard *shard,
                      struct block_counts *sum);

/* What an unfinished command is waiting for. */
enum wait_reason {
    AWAITS_STORE,
    AWAITS_HOST,    /* its data or status is on the wire */
    AWAITS_MEMORY,  /* of its connection's pool */
    AWAITS_BARRIER, /* a barrier or a range lock, its own or another's, a freeze or a snapshot */
    AWAITS_ORDER,   /* an ordered command, or its disk's quota of the connection */
    AWAITS_LIMIT,   /* its disk's limit on operations or bytes */
    AWAITS_NOTHING,
    WAIT_REASONS,
};

const char *wait_reason_name(enum wait_reason state); /* one word */

struct block_session_report {
    struct block_traffic traffic;
    uint32_t tasks[WAIT_REASONS];
};

void block_session_describe(const struct block_session *session,
                            struct block_session_report *report);

/* Calls back for each disk that the session has written or flushed, and says whether its next write
 * there may be acknowledged before it is durable. */
typedef void block_caching_callback(void *context, const char *disk_name, bool is_cached);
void block_session_list_caching(const struct block_session *session,
                                block_caching_callback *callback, void *context);

/* A store that completes no request for this long has stalled. */
#define STORE_STALL_NS (5 * SECOND_NS)

/* How long the store has owed this shard an answer without giving any; 0 if it owes none. A stall
 * that this finds is counted without waiting for its end. */
uint64_t block_disk_silence_ns(const struct block_disk *disk, const struct shard *shard);

/* ---- Tracing: on the shard's thread ---- */

struct block_trace_record {
    const char *host, *disk; /* `disk` is NULL where the host named a disk that it lacks */
    uint64_t tag, lba;       /* `lba` is 0 for a command that has none */
    bool is_finished, was_aborted;
    enum wait_reason state; /* if unfinished */

    /* From the front end. */
    const char *operation; /* such as "READ_10" */
    bool is_nvme;          /* otherwise SCSI */
    uint16_t disk_number;
    uint32_t bytes;         /* that the host expects to move */
    uint8_t status;         /* the protocol's, and 0 for success */
    uint32_t status_detail; /* the protocol's code for the cause */

    /* Without a trace, all of a command's time counts for its present state. */
    uint64_t total_ns, state_ns[WAIT_REASONS];
};

/* It must not call the block layer. */
typedef void block_tracer(void *context, const struct block_trace_record *record);

/* Until it is called with NULL, reports the end of each command that the shard receives. */
void block_trace(struct block_server *server, const struct shard *shard, block_tracer *tracer,
                 void *context);

/* Reports each of the shard's unfinished commands, whether or not a trace is on. */
void block_list_commands(struct block_server *server, const struct shard *shard,
                         block_tracer *tracer, void *context);

/* ---- A disk's state: from any thread ---- */

struct registration_report {
    char host[NAME_BYTES_MAX], target[NAME_BYTES_MAX];
    uint64_t key;
    uint8_t host_port[REGISTRANT_ID_BYTES]; /* zeros unless it tells a named host's ports apart */
    uint16_t relative_port;
    bool is_whole_host; /* then it has no ports, and `host_port` is the host's own id */
    bool holds;
};

struct block_disk_report {
    bool is_online, is_read_only, is_thin;
    bool is_owned_here;                /* of a shared disk: see control/ownership.h */
    enum write_cache_mode write_cache; /* off too where the store has none, or a host said so */
    uint64_t size_bytes;               /* as last seen; 0 if it has never been online */
    uint32_t block_bytes;
    struct port_group_options *port_groups; /* with no lists of ports */
    size_t port_group_count;
    uint64_t io_failures, space_failures, stalls; /* of its store, since the disk was made */

    char reserver[NAME_BYTES_MAX]; /* of the transient reservation; empty for none */
    unsigned reservation_type;     /* an enum reservation_type; 0 for none */
    const char *reservation_name;  /* such as "write exclusive", or "none" */
    bool reservations_persist;
    size_t registration_count;
    struct registration_report registrations[];
};

/* One allocation, for the caller to free. NULL without memory. */
struct block_disk_report *block_disk_describe(struct block_disk *disk);
