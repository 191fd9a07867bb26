/* RPC-over-RDMA version 1 on the wire, for both ends: the transport header with its chunk lists
 * (RFC 8166), and the connection's private data (RFC 8797).
 *
 * A message may have one chunk of each kind, and a long call its own beside them, which is what
 * RFC 8267 lets an NFS client rely on.
 */
#pragma once

#include "rdma/channel.h"
#include "rpc/message.h"

enum {
    RPC_RDMA_VERSION = 1,
    RPC_RDMA_SEGMENTS_MAX = 32,     /* in one list; RFC 8267 asks for at least 16 in a chunk */
    RPC_RDMA_HEADER_BYTES_MIN = 28, /* with no chunks */
    RPC_RDMA_PRIVATE_BYTES = 8,
    RPC_RDMA_DEFAULT_INLINE_BYTES = 1024,
};

enum rpc_rdma_kind {
    RDMA_MSG = 0,   /* the RPC message follows the header */
    RDMA_NOMSG = 1, /* it is in a Read chunk at position zero, or in the Reply chunk */
    RDMA_DONE = 3,  /* no longer supported (RFC 8166, section 4.6) */
    RDMA_ERROR = 4,
};

enum rpc_rdma_error { RDMA_ERR_NONE, RDMA_ERR_VERS, RDMA_ERR_CHUNK };

struct rpc_chunk {
    bool present; /* a Write or Reply chunk may be present and have no segment */
    uint32_t segment_count, length_bytes;
    struct remote_segment segments[RPC_RDMA_SEGMENTS_MAX];
};

struct rpc_rdma_header {
    uint32_t xid, version, credits;
    enum rpc_rdma_kind kind;
    enum rpc_rdma_error error; /* with RDMA_ERROR */
    /* Once decoded, `read` has a long call's segments first, and then a payload's. */
    uint32_t long_call_segments, long_call_bytes;
    uint32_t read_position; /* of the payload, or 0 */
    struct rpc_chunk read, write, reply;
};

/* Decodes the header and returns what is wrong with it, if anything. `xid` is set either way. After
 * success no length or address in it wraps, and the reader is at the RPC message. */
enum rpc_rdma_error rpc_rdma_get_header(struct xdr_reader *reader, struct rpc_rdma_header *header);
void rpc_rdma_put_header(struct xdr_writer *writer, const struct rpc_rdma_header *header);

void rpc_rdma_clear_chunks(struct rpc_rdma_header *header);

/* The length of the reply's header for this call. It repeats the call's Write and Reply chunks. */
size_t rpc_rdma_reply_header_bytes(const struct rpc_rdma_header *call);

/* Shortens the segments to what was written into them, which is no more than they hold. */
void rpc_chunk_set_used(struct rpc_chunk *chunk, uint32_t used_bytes);

/* What each end announces as it connects (RFC 8797): its inline thresholds, in whole KiB, and
 * whether it supports remote invalidation. */
struct rpc_rdma_private_data {
    uint32_t send_bytes, receive_bytes;
    bool invalidates;
};

/* A peer that sent no such private data gets the protocol's defaults. */
struct rpc_rdma_private_data rpc_rdma_get_private_data(const uint8_t *private_data,
                                                       size_t length_bytes);
void rpc_rdma_put_private_data(uint8_t private_data[RPC_RDMA_PRIVATE_BYTES],
                               struct rpc_rdma_private_data data);
