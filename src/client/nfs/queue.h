/* Cuts a file's requests into pieces of one call each, and decides which may be sent.
 *
 * A server may lose an unstable write until a COMMIT has covered it, and shows that by changing its
 * verifier. So such a write is copied, and kept after its request has ended. When the verifier
 * changes, all that are kept are written again, in their order, before anything is read or flushed.
 * Writes that overlap are never out together, which is what gives them an order. A deallocation
 * takes its place among them, lest an older write be repeated over its hole.
 */
#pragma once

#include "base/pool.h"
#include "client/common/backend.h"
#include "nfs/client/client.h"

#define NFS_KEPT_BYTES_MAX (64 * MIB) /* a COMMIT starts when half of this is waiting for one */

struct nfs_piece {
    struct list_node node;
    enum nfs_action action;
    struct client_request *request; /* NULL for a COMMIT, and for a write that is only kept */
    bool is_durable, is_replay, is_discard;
    uint64_t offset_bytes;
    uint32_t length_bytes, moved_bytes;
    struct vector_cursor data;
    struct iovec kept; /* its length is 0 unless this is an unstable write or a deallocation */

    /* The sender's. */
    uint32_t xid;
    uint64_t troubled_ns;
};

struct nfs_lane {
    struct list requests; /* with more to cut */
    struct list unsent, out;
};

struct nfs_queue {
    struct backend_facts *facts; /* it clears what the server turns out to refuse */
    struct nfs_lane reads, writes;
    bool reads_next;
    struct list spare_pieces;

    struct pool *pool; /* made at the first unstable write */
    bool wants_room;
    size_t kept_count, uncommitted_bytes, replays_left;
    struct list uncommitted, committing; /* answered writes, oldest first */
    bool has_verifier, must_replay;
    bool is_in_doubt; /* a connection was lost, and no verifier has been seen since */
    uint64_t verifier;

    struct nfs_piece commit;
    bool is_committing;
    struct list flushes, covered_flushes; /* requests: for the next COMMIT, and for this one */
    struct error loss; /* once kept writes have been given up, why every flush fails */
};

void nfs_queue_init(struct nfs_queue *queue, struct backend_facts *facts);
void nfs_queue_free(struct nfs_queue *queue); /* with no request left */

void nfs_queue_add(struct nfs_queue *queue, struct client_request *request);
bool nfs_queue_has_requests(const struct nfs_queue *queue);

/* The next piece to send, or NULL. One of the next three gives it back. */
struct nfs_piece *nfs_queue_next(struct nfs_queue *queue, uint32_t transfer_bytes);

/* Where its next call starts. */
struct vector_cursor nfs_piece_data(const struct nfs_piece *piece);

void nfs_queue_succeed(struct nfs_queue *queue, struct nfs_piece *piece, const struct nfs_io *io);
void nfs_queue_fail(struct nfs_queue *queue, struct nfs_piece *piece, const struct error *why);
void nfs_queue_retry(struct nfs_queue *queue, struct nfs_piece *piece);

void nfs_queue_skip_flushes(struct nfs_queue *queue); /* for a file that cannot be written */
/* A write is first sent from the caller's memory. Its answer must wait for the copy, unless this
 * has made it meanwhile. */
void nfs_queue_copy_writes(struct nfs_queue *queue);

void nfs_queue_note_reconnection(struct nfs_queue *queue);

/* Fails the requests that were queued by `limit_ns`. True if one of them has a piece out, and so
 * ends only when that comes back. */
bool nfs_queue_expire(struct nfs_queue *queue, uint64_t limit_ns, const struct error *why);
/* The same for those that wait for the next COMMIT alone. The kept writes stay. */
void nfs_queue_expire_flushes(struct nfs_queue *queue, uint64_t limit_ns, const struct error *why);
