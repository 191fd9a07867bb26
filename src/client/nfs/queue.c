#include "client/nfs/queue.h"

#include "base/cold_copy.h"

#include <errno.h>
#include <stdlib.h>

#define HOLE_BYTES_MAX (256 * MIB) /* in one call, so that it is answered in time */

/* It is never written. It is not const, so that it takes no room in the program's file. */
static uint8_t zeros[RPC_PAYLOAD_BYTES_MAX];

static struct nfs_child *child_at(struct list_node *node) {
    return container_of(node, struct nfs_child, node);
}

static struct client_request *request_at(struct list_node *node) {
    return container_of(node, struct client_request, node);
}

static struct nfs_class *class_of(struct nfs_queue *queue, const struct nfs_child *child) {
    return child->action == NFS_WRITE || child->action == NFS_DEALLOCATE ? &queue->writes
                                                                         : &queue->reads;
}

struct vector_cursor nfs_child_data(const struct nfs_child *child) {
    struct vector_cursor data = child->data;
    if (child->kept.iov_base != zeros)
        data.skip_bytes += child->moved_bytes;
    return data;
}

/* What a child adds to the load that waits for a COMMIT. */
static size_t kept_bytes(const struct nfs_child *child) {
    return child->action == NFS_DEALLOCATE ? PAGE_BYTES : round_up(child->length_bytes, PAGE_BYTES);
}

static void splice_in_front(struct list *to, struct list *from) {
    list_splice(from, to);
    list_splice(to, from);
}

void nfs_queue_init(struct nfs_queue *queue, struct backend_facts *facts) {
    *queue = (struct nfs_queue){.facts = facts, .commit.action = NFS_COMMIT};
    struct list *lists[] = {
        &queue->reads.requests,  &queue->reads.unsent,   &queue->reads.in_flight,
        &queue->writes.requests, &queue->writes.unsent,  &queue->writes.in_flight,
        &queue->spare_children,  &queue->uncommitted,    &queue->committing,
        &queue->flushes,         &queue->covered_flushes};
    for (size_t index = 0; index < array_length(lists); index++)
        list_init(lists[index]);
}

void nfs_queue_free(struct nfs_queue *queue) {
    list_splice(&queue->spare_children, &queue->writes.unsent);
    list_splice(&queue->spare_children, &queue->uncommitted);
    list_each (node, &queue->spare_children)
        free(child_at(node));
    pool_destroy(queue->pool);
}

void nfs_queue_add(struct nfs_queue *queue, struct client_request *request) {
    if (request->operation == OPERATION_FLUSH)
        list_append(&queue->flushes, &request->node);
    else if (operation_changes_data(request->operation))
        list_append(&queue->writes.requests, &request->node);
    else
        list_append(&queue->reads.requests, &request->node);
}

static bool class_has_requests(const struct nfs_class *io_class) {
    const struct list *children[] = {&io_class->in_flight, &io_class->unsent};
    if (!list_is_empty(&io_class->requests))
        return true;
    for (size_t index = 0; index < array_length(children); index++)
        list_each (node, children[index])
            if (child_at(node)->parent)
                return true;
    return false;
}

bool nfs_queue_has_requests(const struct nfs_queue *queue) {
    return !list_is_empty(&queue->flushes) || !list_is_empty(&queue->covered_flushes) ||
           class_has_requests(&queue->reads) || class_has_requests(&queue->writes);
}

/* ---- Ending ---- */

static void release_child(struct nfs_queue *queue, struct nfs_child *child) {
    if (child->kept.iov_len && child->kept.iov_base != zeros)
        pool_give(queue->pool, child->kept.iov_base, child->kept.iov_len);
    queue->kept_count -= child->kept.iov_len != 0;
    queue->replays_left -= child->is_replay;
    list_prepend(&queue->spare_children, &child->node);
}

/* The request is NULL for a write that is only kept. */
static void end_child_of(struct nfs_queue *queue, struct client_request *request) {
    if (!request || --request->unfinished_children || list_is_linked(&request->node))
        return;
    if (request->ends_with_flush && !request->failure_code)
        list_append(&queue->flushes, &request->node);
    else
        request->end(request);
}

static void drop_child(struct nfs_queue *queue, struct nfs_child *child) {
    struct client_request *request = child->parent;
    release_child(queue, child);
    end_child_of(queue, request);
}

/* `why` is NULL for success. Requests that a callback adds to the list meanwhile stay on it. */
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

/* ---- Splitting ---- */

/* Takes room for a copy of the child's data. False if it must wait for a COMMIT to make room. */
static bool take_replay_buffer(struct nfs_queue *queue, struct nfs_child *child, bool is_zeros) {
    uint8_t *bytes = zeros;
    if (!is_zeros)
        bytes = queue->pool ? pool_take(queue->pool, child->length_bytes, NULL) : NULL;
    queue->awaits_buffer = !bytes;
    if (!bytes)
        return false;
    child->kept = (struct iovec){bytes, is_zeros ? sizeof zeros : child->length_bytes};
    if (is_zeros)
        child->data = (struct vector_cursor){&child->kept, 0};
    queue->kept_count++;
    return true;
}

/* A hole does not extend a file, so zeros past the end finish with one byte that is written.
 * False if the child must be a write. */
static bool prepare_hole(struct nfs_queue *queue, struct nfs_child *child) {
    struct client_request *request = child->parent;
    uint64_t end_bytes = request->offset_bytes + request->length_bytes;
    if (end_bytes > queue->facts->size_bytes)
        end_bytes--;
    uint64_t rest_bytes = end_bytes - child->offset_bytes;
    if (request->operation == OPERATION_WRITE || request->flags & PENSTOCK_NO_HOLE || !rest_bytes)
        return false;
    if (request->operation == OPERATION_ZERO && !queue->facts->can_discard)
        return false;
    child->action = NFS_DEALLOCATE;
    child->is_discard = request->operation == OPERATION_DISCARD;
    child->length_bytes = (uint32_t)min64(rest_bytes, HOLE_BYTES_MAX);
    if (request->flags & PENSTOCK_DURABLE)
        request->ends_with_flush = true;
    return take_replay_buffer(queue, child, true);
}

/* A durable write is sent as stable, unless a replay of older writes could undo it. Without
 * memory for copies, so is every write. False if the child must wait for a buffer. */
static bool prepare_write(struct nfs_queue *queue, struct nfs_child *child) {
    static const struct iovec all_zeros = {zeros, sizeof zeros};
    struct client_request *request = child->parent;
    bool is_zeros = request->operation == OPERATION_ZERO;
    bool wants_durability = request->flags & PENSTOCK_DURABLE;
    child->action = NFS_WRITE;
    if (!queue->pool && (!wants_durability || queue->kept_count))
        queue->pool = pool_create(NFS_KEPT_BYTES_MAX);
    child->is_durable = !queue->kept_count && (wants_durability || !queue->pool);
    if (child->is_durable && is_zeros)
        child->data = (struct vector_cursor){&all_zeros, 0};
    if (!child->is_durable && wants_durability)
        request->ends_with_flush = true;
    return child->is_durable || take_replay_buffer(queue, child, is_zeros);
}

/* Without memory the request waits: for a child to come back, or for its timeout. */
static void split_next_child(struct nfs_queue *queue, struct nfs_class *io_class,
                             uint32_t transfer_bytes) {
    struct client_request *request = request_at(list_first(&io_class->requests));
    struct list_node *spare = list_pop(&queue->spare_children);
    struct nfs_child *child = spare ? child_at(spare) : malloc(sizeof *child);
    if (!child)
        return;
    *child = (struct nfs_child){
        .action = NFS_READ,
        .parent = request,
        .offset_bytes = request->offset_bytes + request->split_bytes,
        .length_bytes =
            (uint32_t)min64(request->length_bytes - request->split_bytes, transfer_bytes),
        .data = client_request_cursor(request),
    };
    if (io_class == &queue->writes && !prepare_hole(queue, child) && !prepare_write(queue, child)) {
        list_prepend(&queue->spare_children, &child->node);
        return;
    }
    if (request->operation == OPERATION_EXTENT || request->operation == OPERATION_REFRESH) {
        child->action = request->operation == OPERATION_EXTENT ? NFS_SEEK : NFS_REFRESH;
        child->length_bytes = 0;
        request->split_bytes = request->length_bytes;
    }
    client_request_add_child(request, child->length_bytes);
    if (request->split_bytes == request->length_bytes)
        list_remove(&request->node);
    list_append(&io_class->unsent, &child->node);
}

/* ---- Choosing ---- */

static bool is_replaying(const struct nfs_queue *queue) {
    return queue->must_replay || queue->replays_left;
}

static void start_replay(struct nfs_queue *queue) {
    splice_in_front(&queue->writes.unsent, &queue->uncommitted);
    queue->replays_left = queue->uncommitted_bytes = 0;
    list_each (node, &queue->writes.unsent) {
        struct nfs_child *child = child_at(node);
        child->moved_bytes = child->xid = 0;
        child->is_replay = true;
        queue->replays_left++;
    }
    queue->must_replay = queue->has_verifier = false;
}

static bool overlaps_a_write_in_flight(const struct nfs_queue *queue,
                                       const struct nfs_child *child) {
    list_each (node, &queue->writes.in_flight) {
        const struct nfs_child *other = child_at(node);
        if (other->offset_bytes < child->offset_bytes + child->length_bytes &&
            child->offset_bytes < other->offset_bytes + other->length_bytes)
            return true;
    }
    return false;
}

static struct nfs_child *next_in_class(struct nfs_queue *queue, struct nfs_class *io_class,
                                       uint32_t transfer_bytes) {
    bool is_read = io_class == &queue->reads;
    if (is_read && (is_replaying(queue) || queue->needs_verifier))
        return NULL;
    if (list_is_empty(&io_class->unsent) && !list_is_empty(&io_class->requests) &&
        !is_replaying(queue))
        split_next_child(queue, io_class, transfer_bytes);
    struct list_node *node = list_first(&io_class->unsent);
    if (!node || (!is_read && overlaps_a_write_in_flight(queue, child_at(node))))
        return NULL;
    list_remove(node);
    list_append(&io_class->in_flight, node);
    queue->reads_next = !is_read;
    return child_at(node);
}

static struct nfs_child *next_commit(struct nfs_queue *queue) {
    bool is_due = !list_is_empty(&queue->flushes) || queue->needs_verifier ||
                  queue->uncommitted_bytes >= NFS_KEPT_BYTES_MAX / 2 ||
                  (queue->awaits_buffer && queue->uncommitted_bytes);
    if (!is_due || queue->is_committing || is_replaying(queue))
        return NULL;
    queue->is_committing = true;
    queue->awaits_buffer = false;
    list_splice(&queue->committing, &queue->uncommitted);
    list_splice(&queue->covered_flushes, &queue->flushes);
    queue->uncommitted_bytes = 0;
    return &queue->commit;
}

struct nfs_child *nfs_queue_next(struct nfs_queue *queue, uint32_t transfer_bytes) {
    if (queue->must_replay && (queue->is_committing || !list_is_empty(&queue->writes.in_flight)))
        return NULL;
    if (queue->must_replay)
        start_replay(queue);
    struct nfs_class *first = queue->reads_next ? &queue->reads : &queue->writes;
    struct nfs_class *second = queue->reads_next ? &queue->writes : &queue->reads;
    struct nfs_child *child = next_commit(queue);
    if (!child)
        child = next_in_class(queue, first, transfer_bytes);
    if (!child)
        child = next_in_class(queue, second, transfer_bytes);
    /* A write may just have found the pool full, which makes a COMMIT due. */
    return child ? child : next_commit(queue);
}

/* ---- Answers ---- */

static void note_verifier(struct nfs_queue *queue, uint64_t verifier) {
    queue->must_replay |= queue->has_verifier && verifier != queue->verifier && queue->kept_count;
    queue->has_verifier = true;
    queue->verifier = verifier;
    queue->needs_verifier = false;
}

static void end_commit(struct nfs_queue *queue, const struct error *why) {
    if (why && !list_is_empty(&queue->committing))
        note_loss(queue, why);
    for (struct list_node *node; (node = list_pop(&queue->committing));)
        release_child(queue, child_at(node));
    queue->is_committing = queue->needs_verifier = false;
    queue->commit.retrying_since_ns = 0;
    end_requests(&queue->covered_flushes, queue->loss.code ? &queue->loss : why);
}

static void undo_commit(struct nfs_queue *queue) {
    list_each (node, &queue->committing)
        queue->uncommitted_bytes += kept_bytes(child_at(node));
    splice_in_front(&queue->uncommitted, &queue->committing);
    splice_in_front(&queue->flushes, &queue->covered_flushes);
    queue->is_committing = false;
}

void nfs_queue_retry(struct nfs_queue *queue, struct nfs_child *child) {
    if (child->action == NFS_COMMIT) {
        undo_commit(queue);
        return;
    }
    list_remove(&child->node);
    if (child->parent && child->parent->failure_code)
        drop_child(queue, child);
    else
        list_prepend(&class_of(queue, child)->unsent, &child->node);
}

/* A server may have version 4.2 and still lack SEEK or DEALLOCATE, on one file system or on all. */
static void do_without_holes(struct nfs_queue *queue, struct nfs_child *child) {
    if (child->action == NFS_SEEK)
        queue->facts->knows_extents = false;
    else
        queue->facts->can_discard = false;
    if (child->action == NFS_SEEK || child->is_discard) {
        list_remove(&child->node);
        drop_child(queue, child);
    } else {
        child->action = NFS_WRITE;
        nfs_queue_retry(queue, child);
    }
}

void nfs_queue_fail(struct nfs_queue *queue, struct nfs_child *child, const struct error *why) {
    if (why->code == EOPNOTSUPP && (child->action == NFS_SEEK || child->action == NFS_DEALLOCATE)) {
        do_without_holes(queue, child);
        return;
    }
    if (child->action == NFS_COMMIT) {
        end_commit(queue, why);
        return;
    }
    if (child->parent)
        client_request_fail(child->parent, why);
    else
        note_loss(queue, why);
    list_remove(&child->node);
    drop_child(queue, child);
}

static void copy_for_replay(struct nfs_child *child) {
    if (!child->kept.iov_len || child->data.element == &child->kept)
        return;
    for (size_t done_bytes = 0; done_bytes < child->length_bytes;) {
        struct iovec run = vector_take(&child->data, child->length_bytes - done_bytes);
        cold_copy((uint8_t *)child->kept.iov_base + done_bytes, run.iov_base, run.iov_len);
        done_bytes += run.iov_len;
    }
    child->data = (struct vector_cursor){&child->kept, 0};
}

void nfs_queue_copy_writes(struct nfs_queue *queue) {
    list_each (node, &queue->writes.in_flight)
        copy_for_replay(child_at(node));
}

static void await_commit(struct nfs_queue *queue, struct nfs_child *child) {
    struct client_request *request = child->parent;
    copy_for_replay(child);
    queue->replays_left -= child->is_replay;
    queue->uncommitted_bytes += kept_bytes(child);
    child->is_replay = false;
    child->parent = NULL;
    list_append(&queue->uncommitted, &child->node);
    end_child_of(queue, request);
}

void nfs_queue_succeed(struct nfs_queue *queue, struct nfs_child *child, const struct nfs_io *io) {
    if (child->action == NFS_WRITE || child->action == NFS_COMMIT)
        note_verifier(queue, io->verifier);
    if (child->action == NFS_SEEK) {
        child->parent->extent_is_zero = io->is_hole;
        child->parent->extent_bytes =
            min64(io->extent_end_bytes - child->offset_bytes, child->parent->length_bytes);
    }
    child->moved_bytes += io->moved_bytes;
    child->retrying_since_ns = 0;
    if (child->action == NFS_COMMIT) {
        if (queue->must_replay)
            undo_commit(queue);
        else
            end_commit(queue, NULL);
    } else if (child->moved_bytes < child->length_bytes && io->at_end) {
        nfs_queue_fail(queue, child,
                       &(struct error){EIO, "the file has shrunk since it was opened"});
    } else if (child->moved_bytes < child->length_bytes) {
        nfs_queue_retry(queue, child);
    } else {
        list_remove(&child->node);
        if (child->kept.iov_len)
            await_commit(queue, child);
        else
            drop_child(queue, child);
    }
}

void nfs_queue_note_reconnection(struct nfs_queue *queue) {
    queue->needs_verifier = !list_is_empty(&queue->uncommitted);
    /* A deallocation's answer has no verifier, so there may be none to compare. */
    queue->must_replay |= queue->needs_verifier && !queue->has_verifier;
}

/* ---- Time ---- */

static void collect_expired(struct list *requests, uint64_t cutoff_ns, const struct error *why,
                            struct list *expired) {
    list_each (node, requests) {
        if (request_at(node)->queued_ns > cutoff_ns)
            continue;
        client_request_fail(request_at(node), why);
        if (!request_at(node)->unfinished_children)
            list_append(expired, node);
    }
}

void nfs_queue_expire_flushes(struct nfs_queue *queue, uint64_t cutoff_ns,
                              const struct error *why) {
    struct list expired;
    list_init(&expired);
    collect_expired(&queue->flushes, cutoff_ns, why, &expired);
    end_requests(&expired, NULL);
}

static bool expire_child(struct nfs_child *child, uint64_t cutoff_ns, const struct error *why) {
    bool is_expired = child->parent && child->parent->queued_ns <= cutoff_ns;
    if (is_expired)
        client_request_fail(child->parent, why);
    return is_expired;
}

bool nfs_queue_expire(struct nfs_queue *queue, uint64_t cutoff_ns, const struct error *why) {
    struct nfs_class *classes[] = {&queue->reads, &queue->writes};
    struct list expired_requests, expired_children;
    list_init(&expired_requests);
    list_init(&expired_children);
    bool is_held = false;
    collect_expired(&queue->flushes, cutoff_ns, why, &expired_requests);
    collect_expired(&queue->covered_flushes, cutoff_ns, why, &expired_requests);
    for (size_t index = 0; index < array_length(classes); index++) {
        collect_expired(&classes[index]->requests, cutoff_ns, why, &expired_requests);
        list_each (node, &classes[index]->in_flight)
            is_held |= expire_child(child_at(node), cutoff_ns, why);
        list_each (node, &classes[index]->unsent) {
            if (expire_child(child_at(node), cutoff_ns, why)) {
                list_remove(node);
                list_append(&expired_children, node);
            }
        }
    }
    for (struct list_node *node; (node = list_pop(&expired_children));)
        drop_child(queue, child_at(node));
    end_requests(&expired_requests, NULL);
    return is_held;
}
