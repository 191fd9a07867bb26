/* The interface that an RPC program, such as NFS or MOUNT, is written against. It is the same on
 * every transport.
 *
 * A call belongs to the program from `serve` until rpc_reply or rpc_fail. One of those must follow
 * exactly once, on the shard's thread, even if the connection has ended. Until then the arguments
 * stay valid and the peer cannot change them, and one thread at a time may use `arguments`,
 * `results` and the payload functions.
 */
#pragma once

#include "base/event/shard.h"
#include "base/net/address.h"
#include "rpc/message.h"

/* The connection that a call came on. Constant, and valid while the call is. */
struct rpc_origin {
    struct shard *shard;
    struct address local, remote;
    uint64_t serial; /* from 1, and higher for a later connection */
    bool is_rdma;
    bool is_privileged;      /* from a port below 1024, or through an RDMA adapter */
    uint32_t transfer_bytes; /* the largest READ or WRITE to advertise: a power of two */
    uint32_t calls_max;      /* in flight at once */
};

enum rpc_outcome {
    RPC_OUTCOME_GOOD,
    RPC_OUTCOME_DECLINED, /* an ordinary answer, such as "no such file" */
    RPC_OUTCOME_DELAYED,  /* the client is to try again later */
    RPC_OUTCOME_ERROR,    /* worth an administrator's attention */
};

/* How an export's file system failed a call. */
enum rpc_failure {
    RPC_NO_FAILURE,
    RPC_FAILURE_IO,
    RPC_FAILURE_SPACE,
    RPC_FAILURE_QUOTA,
    RPC_FAILURES
};

/* What a call is counted and traced as. It starts zeroed, and changes only on the shard. */
struct rpc_call_report {
    struct rpc_export *export; /* or NULL */
    const char *operation;     /* a constant; NULL if the program names none */
    uint32_t nfs_version;      /* 0 for the programs beside NFS */
    enum rpc_outcome outcome;
    enum rpc_failure failure;
    uint32_t status; /* the program's */
    uint32_t read_count, write_count;
    uint64_t offset_bytes, read_bytes, written_bytes;
};

struct rpc_call {
    struct rpc_header header;
    const struct rpc_origin *origin;
    void *context;     /* the program's, from its table */
    void *workspace;   /* `workspace_bytes` for the program, aligned for any type, not zeroed */
    uint64_t number;   /* among the calls of its connection */
    size_t call_bytes; /* the whole call, except a payload in a Read chunk */
    struct xdr_reader arguments;
    /* Starts empty, after the RPC header. It has room for RPC_SMALL_RESULTS_BYTES, unless an RDMA
     * peer can take less. If it has failed at rpc_reply, the peer gets an error instead. */
    struct xdr_writer results;
    struct rpc_call_report report;
};

#define RPC_SMALL_RESULTS_BYTES (RPC_INLINE_BYTES - 128)

/* One version of one program. The dispatcher replies to its NULL procedure. */
struct rpc_program {
    uint32_t number, version, procedure_count;
    size_t workspace_bytes;
    void (*serve)(struct rpc_call *call); /* on the shard's thread; may reply before it returns */
    void *context;
    void (*report)(struct rpc_call *call); /* completes `report` at rpc_reply; may be NULL */
};

/* An RDMA client has one credit until its first reply, so all its calls wait for this one. */
static inline bool rpc_has_only_credit(const struct rpc_call *call) {
    return call->origin->is_rdma && call->number == 0;
}

/* Makes room for `results_bytes`, payloads included, and calls `granted`: at once, or when memory
 * is free. At most once per call, on the shard's thread. What was written is kept, but may move.
 * The room may be less than asked, if the peer or the connection can take no more. */
void rpc_reserve(struct rpc_call *call, size_t results_bytes,
                 void (*granted)(struct rpc_call *call));

/* Returns where to read file data, or a symbolic link's target, so that rpc_put_payload need not
 * copy it. `before_bytes` of results are still to come before its length word, and `after_bytes` of
 * room must stay behind it. Lowers `*length_bytes` to what fits. */
uint8_t *rpc_payload_room(struct rpc_call *call, size_t before_bytes, size_t after_bytes,
                          uint32_t *length_bytes);

/* Encodes an opaque that RDMA may place directly, which RFC 8166 calls DDP-eligible (section 6.1).
 * A call's first payload goes into the peer's Write chunk, if it offered one, and then only its
 * length is in `results`. The bytes are copied unless they are in place already. Rewinding
 * `results` to before the payload takes it back. */
void rpc_put_payload(struct rpc_call *call, const uint8_t *bytes, uint32_t length_bytes);

/* Whether a payload is outside `results`, so that a copy of them would not be the whole reply. */
bool rpc_payload_is_in_chunk(const struct rpc_call *call);

void rpc_reply(struct rpc_call *call);
void rpc_fail(struct rpc_call *call, enum rpc_status status);

/* Takes the place of rpc_reply for a call whose connection has ended, or for a duplicate whose
 * original is to be answered on the same TCP connection. */
void rpc_drop(struct rpc_call *call);

/* On the shard's thread: runs `at_end` once the call's connection has ended, as it may have
 * already. NULL withdraws that, which must be done before the reply. */
void rpc_watch_for_end(struct rpc_call *call, struct deferred *at_end);

/* Closes the call's connection, which drops the calls that are still unread. This call still needs
 * its rpc_reply or rpc_fail. */
void rpc_disconnect(struct rpc_call *call, const char *reason);

/* The serial of the latest connection, on any shard. */
uint64_t rpc_latest_serial(void);
