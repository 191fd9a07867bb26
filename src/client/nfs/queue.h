/* Splits a file's requests into child requests of one call each, and decides which may be sent.
 *
 * A server may lose an UNSTABLE write until a COMMIT has covered it, and shows that by changing its
 * write verifier. So such a write is copied, and kept after its request has ended. When the
 * verifier changes, all the kept writes are replayed, in their order, before anything is read or
 * flushed. Writes that overlap are never in flight together, which is what gives them an order. A
 * DEALLOCATE is kept and replayed with them, so that the replay of an older write cannot fill its
 * hole.
 */
#pragma once

#include "base/pool.h"
#include "client/common/backend.h"
#include "nfs/client/client.h"

#define NFS_KEPT_BYTES_MAX (64 * MIB) /* a COMMIT starts when half of this is waiting for one */

struct nfs_child {
    struct list_node node;
    enum nfs_action action;
    struct client_request *parent; /* NULL for a COMMIT, and for a write that is only kept */
    bool is_durable, is_replay, is_discard;
    uint64_t offset_bytes;
    uint32_t length_bytes, moved_bytes;
    struct vector_cursor data;
    struct iovec kept; /* its length is 0 unless this is an unstable write or a deallocation */

    /* For the code that sends it. */
    uint32_t xid;
    uint64_t retrying_since_ns;
};

/* Reads and writes are queued apart, and take turns. */
struct nfs_class {
    struct list requests;          /* those that are not yet wholly split */
    struct list unsent, in_flight; /* children */
};

struct nfs_queue {
    struct backend_facts *facts; /* it clears what the server turns out to refuse */
    struct nfs_class reads, writes;
    bool reads_next;
    struct list spare_children;

    struct pool *pool;  /* made at the first unstable write */
    bool awaits_buffer; /* the pool is full, and only a COMMIT can free some of it */
    size_t kept_count, uncommitted_bytes, replays_left;
    struct list uncommitted, committing; /* answered writes, oldest first */
    bool has_verifier, must_replay;
    bool needs_verifier; /* a connection was lost with writes kept, and none has been seen since */
    uint64_t verifier;

    struct nfs_child commit;
    bool is_committing;
    struct list flushes, covered_flushes; /* requests: for the next COMMIT, and for this one */
    struct error loss; /* once kept writes have been given up, why every flush fails */
};

void nfs_queue_init(struct nfs_queue *queue, struct backend_facts *facts);
void nfs_queue_free(struct nfs_queue *queue); /* with no request left */

void nfs_queue_add(struct nfs_queue *queue, struct client_request *request);
bool nfs_queue_has_requests(const struct nfs_queue *queue);

/* The next child to send, or NULL. It returns through nfs_queue_succeed, _fail or _retry. */
struct nfs_child *nfs_queue_next(struct nfs_queue *queue, uint32_t transfer_bytes);

/* Where its next call starts. */
struct vector_cursor nfs_child_data(const struct nfs_child *child);

void nfs_queue_succeed(struct nfs_queue *queue, struct nfs_child *child, const struct nfs_io *io);
void nfs_queue_fail(struct nfs_queue *queue, struct nfs_child *child, const struct error *why);
void nfs_queue_retry(struct nfs_queue *queue, struct nfs_child *child);

void nfs_queue_skip_flushes(struct nfs_queue *queue); /* for a file that cannot be written */

/* A write is sent from the caller's memory, and must be copied before its request ends. This makes
 * the copies while the server works, so that they do not delay the answers. */
void nfs_queue_copy_writes(struct nfs_queue *queue);

void nfs_queue_note_reconnection(struct nfs_queue *queue);

/* Fails the requests that were queued by `cutoff_ns`. True if one of them has a child in flight,
 * and so ends only when that comes back. */
bool nfs_queue_expire(struct nfs_queue *queue, uint64_t cutoff_ns, const struct error *why);
/* The same for those that wait for the next COMMIT alone. The kept writes stay. */
void nfs_queue_expire_flushes(struct nfs_queue *queue, uint64_t cutoff_ns, const struct error *why);
