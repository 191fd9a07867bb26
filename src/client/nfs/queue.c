#include "client/nfs/queue.h"

#include "base/cold_copy.h"

#include <errno.h>
#include <stdlib.h>

#define HOLE_BYTES_MAX (256 * MIB) /* in one call, so that it is answered in time */

static uint8_t
    zeroes[RPC_PAYLOAD_BYTES_MAX]; /* never written; not const, to stay out of the file */

static struct nfs_piece *piece_at(struct list_node *node) {
    return container_of(node, struct nfs_piece, node);
}

static struct client_request *request_at(struct list_node *node) {
    return container_of(node, struct client_request, node);
}

static struct nfs_lane *lane_of(struct nfs_queue *queue, const struct nfs_piece *piece) {
    return piece->action == NFS_WRITE || piece->action == NFS_DEALLOCATE ? &queue->writes
                                                                         : &queue->reads;
}

struct vector_cursor nfs_piece_data(const struct nfs_piece *piece) {
    struct vector_cursor data = piece->data;
    if (piece->kept.iov_base != zeroes)
        data.skip_bytes += piece->moved_bytes;
    return data;
}

/* What a piece adds to the load that waits for a COMMIT. */
static size_t kept_bytes(const struct nfs_piece *piece) {
    return piece->action == NFS_DEALLOCATE ? PAGE_BYTES : round_up(piece->length_bytes, PAGE_BYTES);
}

static void splice_in_front(struct list *to, struct list *from) {
    list_splice(from, to);
    list_splice(to, from);
}

void nfs_queue_init(struct nfs_queue *queue, struct backend_facts *facts) {
    *queue = (struct nfs_queue){.facts = facts, .commit.action = NFS_COMMIT};
    struct list *lists[] = {&queue->reads.requests,  &queue->reads.unsent,   &queue->reads.out,
                            &queue->writes.requests, &queue->writes.unsent,  &queue->writes.out,
                            &queue->spare_pieces,    &queue->uncommitted,    &queue->committing,
                            &queue->flushes,         &queue->covered_flushes};
    for (size_t index = 0; index < array_length(lists); index++)
        list_init(lists[index]);
}

void nfs_queue_free(struct nfs_queue *queue) {
    list_splice(&queue->spare_pieces, &queue->writes.unsent);
    list_splice(&queue->spare_pieces, &queue->uncommitted);
    list_each (node, &queue->spare_pieces)
        free(piece_at(node));
    pool_destroy(queue->pool);
}

void nfs_queue_add(struct nfs_queue *queue, struct client_request *request) {
    list_append(request->operation == OPERATION_FLUSH        ? &queue->flushes
                : operation_changes_data(request->operation) ? &queue->writes.requests
                                                             : &queue->reads.requests,
                &request->node);
}

static bool lane_has_requests(const struct nfs_lane *lane) {
    const struct list *pieces[] = {&lane->out, &lane->unsent};
    if (!list_is_empty(&lane->requests))
        return true;
    for (size_t index = 0; index < array_length(pieces); index++)
        list_each (node, pieces[index])
            if (piece_at(node)->request)
                return true;
    return false;
}

bool nfs_queue_has_requests(const struct nfs_queue *queue) {
    return !list_is_empty(&queue->flushes) || !list_is_empty(&queue->covered_flushes) ||
           lane_has_requests(&queue->reads) || lane_has_requests(&queue->writes);
}

/* ---- Ending ---- */

static void release_piece(struct nfs_queue *queue, struct nfs_piece *piece) {
    if (piece->kept.iov_len && piece->kept.iov_base != zeroes)
        pool_give(queue->pool, piece->kept.iov_base, piece->kept.iov_len);
    queue->kept_count -= piece->kept.iov_len != 0;
    queue->replays_left -= piece->is_replay;
    list_prepend(&queue->spare_pieces, &piece->node);
}

/* One of the request's pieces is over. */
static void settle(struct nfs_queue *queue, struct client_request *request) {
    if (!request || --request->unfinished_children || list_is_linked(&request->node))
        return;
    if (request->ends_with_flush && !request->failure_code)
        list_append(&queue->flushes, &request->node);
    else
        request->end(request);
}

static void drop_piece(struct nfs_queue *queue, struct nfs_piece *piece) {
    struct client_request *request = piece->request;
    release_piece(queue, piece);
    settle(queue, request);
}

/* `why` is NULL for success. An ending may add to `requests`; those stay. */
static void end_requests(struct list *requests, const struct error *why) {
    struct list ending;
    list_init(&ending);
    list_splice(&ending, requests);
    for (struct list_node *node; (node = list_pop(&ending));) {
        if (why)
            client_request_fail(request_at(node), why);
        request_at(node)->end(request_at(node));
    }
}

void nfs_queue_skip_flushes(struct nfs_queue *queue) {
    while (!list_is_empty(&queue->flushes))
        end_requests(&queue->flushes, NULL);
}

static void note_loss(struct nfs_queue *queue, const struct error *why) {
    if (!queue->loss.code)
        fail(&queue->loss, why->code, "earlier writes were lost: %.400s", why->message);
}

/* ---- Cutting ---- */

/* Takes room for a copy of the piece's data. False if it must wait for a COMMIT to make room. */
static bool keep(struct nfs_queue *queue, struct nfs_piece *piece, bool is_zeroes) {
    uint8_t *bytes = is_zeroes     ? zeroes
                     : queue->pool ? pool_take(queue->pool, piece->length_bytes, NULL)
                                   : NULL;
    queue->wants_room = !bytes;
    if (!bytes)
        return false;
    piece->kept = (struct iovec){bytes, is_zeroes ? sizeof zeroes : piece->length_bytes};
    if (is_zeroes)
        piece->data = (struct vector_cursor){&piece->kept, 0};
    queue->kept_count++;
    return true;
}

/* A hole does not extend a file, so zeros past the end finish with one byte that is written. */
static bool prepare_hole(struct nfs_queue *queue, struct nfs_piece *piece) {
    struct client_request *request = piece->request;
    uint64_t end_bytes = request->offset_bytes + request->length_bytes;
    uint64_t rest_bytes = end_bytes - (end_bytes > queue->facts->size_bytes) - piece->offset_bytes;
    if (request->operation == OPERATION_WRITE || request->flags & PENSTOCK_NO_HOLE || !rest_bytes ||
        (request->operation == OPERATION_ZERO && !queue->facts->can_discard))
        return false;
    piece->action = NFS_DEALLOCATE;
    piece->is_discard = request->operation == OPERATION_DISCARD;
    piece->length_bytes = (uint32_t)min64(rest_bytes, HOLE_BYTES_MAX);
    if (request->flags & PENSTOCK_DURABLE)
        request->ends_with_flush = true;
    return keep(queue, piece, true);
}

/* A durable write goes straight to the disk, unless a replay of older writes could undo it. */
static bool prepare_write(struct nfs_queue *queue, struct nfs_piece *piece) {
    static const struct iovec all_zeroes = {zeroes, sizeof zeroes};
    struct client_request *request = piece->request;
    bool is_zeroes = request->operation == OPERATION_ZERO;
    bool wants_durability = request->flags & PENSTOCK_DURABLE;
    piece->action = NFS_WRITE;
    if (!queue->pool && (!wants_durability || queue->kept_count))
        queue->pool = pool_create(NFS_KEPT_BYTES_MAX);
    piece->is_durable = !queue->kept_count && (wants_durability || !queue->pool);
    if (piece->is_durable && is_zeroes)
        piece->data = (struct vector_cursor){&all_zeroes, 0};
    if (!piece->is_durable && wants_durability)
        request->ends_with_flush = true;
    return piece->is_durable || keep(queue, piece, is_zeroes);
}

/* Without memory the request waits: for a piece to come back, or for its timeout. */
static void cut(struct nfs_queue *queue, struct nfs_lane *lane, uint32_t transfer_bytes) {
    struct client_request *request = request_at(list_first(&lane->requests));
    struct list_node *spare = list_pop(&queue->spare_pieces);
    struct nfs_piece *piece = spare ? piece_at(spare) : malloc(sizeof *piece);
    if (!piece)
        return;
    *piece = (struct nfs_piece){
        .action = NFS_READ,
        .request = request,
        .offset_bytes = request->offset_bytes + request->split_bytes,
        .length_bytes =
            (uint32_t)min64(request->length_bytes - request->split_bytes, transfer_bytes),
        .data = client_request_cursor(request),
    };
    if (lane == &queue->writes && !prepare_hole(queue, piece) && !prepare_write(queue, piece)) {
        list_prepend(&queue->spare_pieces, &piece->node);
        return;
    }
    if (request->operation == OPERATION_EXTENT || request->operation == OPERATION_REFRESH) {
        piece->action = request->operation == OPERATION_EXTENT ? NFS_SEEK : NFS_REFRESH;
        piece->length_bytes = 0;
        request->split_bytes = request->length_bytes;
    }
    client_request_add_child(request, piece->length_bytes);
    if (request->split_bytes == request->length_bytes)
        list_remove(&request->node);
    list_append(&lane->unsent, &piece->node);
}

/* ---- Choosing ---- */

static bool is_replaying(const struct nfs_queue *queue) {
    return queue->must_replay || queue->replays_left;
}

static void start_replay(struct nfs_queue *queue) {
    splice_in_front(&queue->writes.unsent, &queue->uncommitted);
    queue->replays_left = queue->uncommitted_bytes = 0;
    list_each (node, &queue->writes.unsent) {
        struct nfs_piece *piece = piece_at(node);
        piece->moved_bytes = piece->xid = 0;
        piece->is_replay = true;
        queue->replays_left++;
    }
    queue->must_replay = queue->has_verifier = false;
}

static bool overlaps_a_write_out(const struct nfs_queue *queue, const struct nfs_piece *piece) {
    list_each (node, &queue->writes.out) {
        const struct nfs_piece *other = piece_at(node);
        if (other->offset_bytes < piece->offset_bytes + piece->length_bytes &&
            piece->offset_bytes < other->offset_bytes + other->length_bytes)
            return true;
    }
    return false;
}

static struct nfs_piece *next_in_lane(struct nfs_queue *queue, struct nfs_lane *lane,
                                      uint32_t transfer_bytes) {
    bool is_read = lane == &queue->reads;
    if (is_read && (is_replaying(queue) || queue->is_in_doubt))
        return NULL;
    if (list_is_empty(&lane->unsent) && !list_is_empty(&lane->requests) && !is_replaying(queue))
        cut(queue, lane, transfer_bytes);
    struct list_node *node = list_first(&lane->unsent);
    if (!node || (!is_read && overlaps_a_write_out(queue, piece_at(node))))
        return NULL;
    list_remove(node);
    list_append(&lane->out, node);
    queue->reads_next = !is_read;
    return piece_at(node);
}

static struct nfs_piece *next_commit(struct nfs_queue *queue) {
    bool is_due = !list_is_empty(&queue->flushes) || queue->is_in_doubt ||
                  queue->uncommitted_bytes >= NFS_KEPT_BYTES_MAX / 2 ||
                  (queue->wants_room && queue->uncommitted_bytes);
    if (!is_due || queue->is_committing || is_replaying(queue))
        return NULL;
    queue->is_committing = true;
    queue->wants_room = false;
    list_splice(&queue->committing, &queue->uncommitted);
    list_splice(&queue->covered_flushes, &queue->flushes);
    queue->uncommitted_bytes = 0;
    return &queue->commit;
}

struct nfs_piece *nfs_queue_next(struct nfs_queue *queue, uint32_t transfer_bytes) {
    if (queue->must_replay && (queue->is_committing || !list_is_empty(&queue->writes.out)))
        return NULL;
    if (queue->must_replay)
        start_replay(queue);
    struct nfs_lane *lanes[] = {&queue->writes, &queue->reads};
    bool first = queue->reads_next;
    struct nfs_piece *piece = next_commit(queue);
    piece = piece ? piece : next_in_lane(queue, lanes[first], transfer_bytes);
    piece = piece ? piece : next_in_lane(queue, lanes[!first], transfer_bytes);
    return piece ? piece : next_commit(queue);
}

/* ---- Answers ---- */

static void note_verifier(struct nfs_queue *queue, uint64_t verifier) {
    queue->must_replay |= queue->has_verifier && verifier != queue->verifier && queue->kept_count;
    queue->has_verifier = true;
    queue->verifier = verifier;
    queue->is_in_doubt = false;
}

static void end_commit(struct nfs_queue *queue, const struct error *why) {
    if (why && !list_is_empty(&queue->committing))
        note_loss(queue, why);
    for (struct list_node *node; (node = list_pop(&queue->committing));)
        release_piece(queue, piece_at(node));
    queue->is_committing = queue->is_in_doubt = false;
    queue->commit.troubled_ns = 0;
    end_requests(&queue->covered_flushes, queue->loss.code ? &queue->loss : why);
}

static void undo_commit(struct nfs_queue *queue) {
    list_each (node, &queue->committing)
        queue->uncommitted_bytes += kept_bytes(piece_at(node));
    splice_in_front(&queue->uncommitted, &queue->committing);
    splice_in_front(&queue->flushes, &queue->covered_flushes);
    queue->is_committing = false;
}

void nfs_queue_retry(struct nfs_queue *queue, struct nfs_piece *piece) {
    if (piece->action == NFS_COMMIT) {
        undo_commit(queue);
        return;
    }
    list_remove(&piece->node);
    if (piece->request && piece->request->failure_code)
        drop_piece(queue, piece);
    else
        list_prepend(&lane_of(queue, piece)->unsent, &piece->node);
}

/* A server may have version 4.2 and lack these, on one file system or on all. */
static void do_without_holes(struct nfs_queue *queue, struct nfs_piece *piece) {
    *(piece->action == NFS_SEEK ? &queue->facts->knows_extents : &queue->facts->can_discard) =
        false;
    if (piece->action == NFS_SEEK || piece->is_discard) {
        list_remove(&piece->node);
        drop_piece(queue, piece);
    } else {
        piece->action = NFS_WRITE;
        nfs_queue_retry(queue, piece);
    }
}

void nfs_queue_fail(struct nfs_queue *queue, struct nfs_piece *piece, const struct error *why) {
    if (why->code == EOPNOTSUPP && (piece->action == NFS_SEEK || piece->action == NFS_DEALLOCATE)) {
        do_without_holes(queue, piece);
        return;
    }
    if (piece->action == NFS_COMMIT) {
        end_commit(queue, why);
        return;
    }
    if (piece->request)
        client_request_fail(piece->request, why);
    else
        note_loss(queue, why);
    list_remove(&piece->node);
    drop_piece(queue, piece);
}

static void copy_to_keep(struct nfs_piece *piece) {
    if (!piece->kept.iov_len || piece->data.element == &piece->kept)
        return;
    for (size_t done_bytes = 0; done_bytes < piece->length_bytes;) {
        struct iovec run = vector_take(&piece->data, piece->length_bytes - done_bytes);
        cold_copy((uint8_t *)piece->kept.iov_base + done_bytes, run.iov_base, run.iov_len);
        done_bytes += run.iov_len;
    }
    piece->data = (struct vector_cursor){&piece->kept, 0};
}

void nfs_queue_copy_writes(struct nfs_queue *queue) {
    list_each (node, &queue->writes.out)
        copy_to_keep(piece_at(node));
}

static void await_commit(struct nfs_queue *queue, struct nfs_piece *piece) {
    struct client_request *request = piece->request;
    copy_to_keep(piece);
    queue->replays_left -= piece->is_replay;
    queue->uncommitted_bytes += kept_bytes(piece);
    piece->is_replay = false;
    piece->request = NULL;
    list_append(&queue->uncommitted, &piece->node);
    settle(queue, request);
}

void nfs_queue_succeed(struct nfs_queue *queue, struct nfs_piece *piece, const struct nfs_io *io) {
    if (piece->action == NFS_WRITE || piece->action == NFS_COMMIT)
        note_verifier(queue, io->verifier);
    if (piece->action == NFS_SEEK) {
        piece->request->extent_is_zero = io->is_hole;
        piece->request->extent_bytes =
            min64(io->extent_end_bytes - piece->offset_bytes, piece->request->length_bytes);
    }
    piece->moved_bytes += io->moved_bytes;
    piece->troubled_ns = 0;
    if (piece->action == NFS_COMMIT) {
        if (queue->must_replay)
            undo_commit(queue);
        else
            end_commit(queue, NULL);
    } else if (piece->moved_bytes < piece->length_bytes && io->at_end) {
        nfs_queue_fail(queue, piece,
                       &(struct error){EIO, "the file has shrunk since it was opened"});
    } else if (piece->moved_bytes < piece->length_bytes) {
        nfs_queue_retry(queue, piece);
    } else {
        list_remove(&piece->node);
        if (piece->kept.iov_len)
            await_commit(queue, piece);
        else
            drop_piece(queue, piece);
    }
}

void nfs_queue_note_reconnection(struct nfs_queue *queue) {
    queue->is_in_doubt = !list_is_empty(&queue->uncommitted);
    /* A deallocation's answer has no verifier, so there may be none to compare. */
    queue->must_replay |= queue->is_in_doubt && !queue->has_verifier;
}

/* ---- Time ---- */

static void collect_expired(struct list *requests, uint64_t limit_ns, const struct error *why,
                            struct list *doomed) {
    list_each (node, requests) {
        if (request_at(node)->queued_ns > limit_ns)
            continue;
        client_request_fail(request_at(node), why);
        if (!request_at(node)->unfinished_children)
            list_append(doomed, node);
    }
}

void nfs_queue_expire_flushes(struct nfs_queue *queue, uint64_t limit_ns, const struct error *why) {
    struct list doomed;
    list_init(&doomed);
    collect_expired(&queue->flushes, limit_ns, why, &doomed);
    end_requests(&doomed, NULL);
}

static bool expire_piece(struct nfs_piece *piece, uint64_t limit_ns, const struct error *why) {
    bool is_expired = piece->request && piece->request->queued_ns <= limit_ns;
    if (is_expired)
        client_request_fail(piece->request, why);
    return is_expired;
}

bool nfs_queue_expire(struct nfs_queue *queue, uint64_t limit_ns, const struct error *why) {
    struct nfs_lane *lanes[] = {&queue->reads, &queue->writes};
    struct list doomed_requests, doomed_pieces;
    list_init(&doomed_requests);
    list_init(&doomed_pieces);
    bool is_held = false;
    collect_expired(&queue->flushes, limit_ns, why, &doomed_requests);
    collect_expired(&queue->covered_flushes, limit_ns, why, &doomed_requests);
    for (size_t index = 0; index < array_length(lanes); index++) {
        collect_expired(&lanes[index]->requests, limit_ns, why, &doomed_requests);
        list_each (node, &lanes[index]->out)
            is_held |= expire_piece(piece_at(node), limit_ns, why);
        list_each (node, &lanes[index]->unsent) {
            if (expire_piece(piece_at(node), limit_ns, why)) {
                list_remove(node);
                list_append(&doomed_pieces, node);
            }
        }
    }
    for (struct list_node *node; (node = list_pop(&doomed_pieces));)
        drop_piece(queue, piece_at(node));
    end_requests(&doomed_requests, NULL);
    return is_held;
}
