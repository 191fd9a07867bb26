/* The back end for an NFS file: it sends the queue's child requests as calls, and keeps the
 * timeout.
 *
 * Requests wait for as long as the oldest call keeps being answered, so a deep queue on a slow
 * network is not a fault. If that call is not answered, the connection is dropped and its calls are
 * sent again.
 */
#include "client/nfs/file.h"

#include "base/text.h"
#include "client/common/request_clock.h"
#include "client/nfs/queue.h"
#include "client/nfs/route.h"

#include <errno.h>
#include <stdlib.h>

#define BUSY_PAUSE_NS (100 * MILLISECOND_NS)
/* Leases last 60 s or more, unless a server is configured otherwise. */
#define RENEWAL_NS (20 * SECOND_NS)

struct nfs_call {
    struct nfs_io io;
    struct nfs_file *file;
    struct nfs_child *child;
    struct list_node node;
};

struct nfs_file {
    struct backend backend;
    struct nfs_route route;
    struct nfs_queue queue;
    struct loop *loop;
    struct deferred dispatch;
    struct timer copy_timer; /* copies the writes in flight, once their calls have left */
    struct timer busy_pause; /* while the server is busy */

    struct request_clock clock;
    uint64_t answered_ns; /* when the oldest call last had any answer */
    uint64_t progress_ns; /* when it last succeeded for a request */

    struct timer renewal_timer;
    struct nfs_io renewal;
    bool is_renewing;

    struct list free_calls, sent; /* `sent` is oldest first */
    uint32_t sent_count;
    struct nfs_call calls[RPC_CLIENT_CALLS_MAX];
};

static void describe_timeout(const struct nfs_file *file, struct error *error) {
    const struct error *last_error = &file->route.last_error;
    backend_describe_timeout(error, &file->route.setup,
                             last_error->code ? last_error->message : "the server gave no answer");
}

/* ---- Calls ---- */

/* Other calls may be succeeding meanwhile, so a child that is put off again and again has a timeout
 * of its own. A replayed write has none, because giving it up would lose data. A COMMIT has none
 * either, but the flushes that wait for it do. */
static void retry(struct nfs_file *file, struct nfs_child *child) {
    if (!child->retrying_since_ns)
        child->retrying_since_ns = file->clock.now_ns;
    uint64_t cutoff_ns = file->clock.now_ns - file->clock.timeout_ns;
    bool is_kept_write = !child->parent && child->action != NFS_COMMIT;
    if (child->retrying_since_ns > cutoff_ns || is_kept_write) {
        nfs_queue_retry(&file->queue, child);
        return;
    }
    struct error timeout;
    describe_timeout(file, &timeout);
    if (child->action == NFS_COMMIT) {
        nfs_queue_retry(&file->queue, child);
        nfs_queue_expire_flushes(&file->queue, cutoff_ns, &timeout);
    } else {
        nfs_queue_fail(&file->queue, child, &timeout);
    }
}

static void update_facts(struct nfs_file *file) {
    const struct nfs_file_info *known = nfs_client_file_info(file->route.client);
    struct backend_facts *facts = &file->backend.facts;
    facts->size_bytes = known->size_bytes;
    text_copy(facts->version, sizeof facts->version, known->version);
}

static void call_done(struct nfs_io *io, enum nfs_outcome outcome, const struct error *why) {
    struct nfs_call *call = container_of(io, struct nfs_call, io);
    struct nfs_file *file = call->file;
    struct nfs_child *child = call->child;
    if (list_first(&file->sent) == &call->node) {
        file->answered_ns = file->clock.now_ns;
        if (outcome == NFS_DONE && child->parent)
            file->progress_ns = file->clock.now_ns;
    }
    list_remove(&call->node);
    list_prepend(&file->free_calls, &call->node);
    file->sent_count--;
    loop_defer(file->loop, &file->dispatch);
    child->xid = child->action == NFS_WRITE ? io->xid : 0;
    if (outcome == NFS_LATER) {
        file->route.last_error = *why;
        timer_start(file->loop, &file->busy_pause, BUSY_PAUSE_NS);
    }
    if (outcome == NFS_DONE) {
        file->route.failures = 0;
        file->route.last_error.code = 0;
        if (io->action == NFS_WRITE)
            file->backend.facts.size_bytes = nfs_client_file_info(file->route.client)->size_bytes;
        else if (io->action == NFS_REFRESH)
            update_facts(file);
        nfs_queue_succeed(&file->queue, child, io);
    } else if (outcome == NFS_FAILED) {
        nfs_queue_fail(&file->queue, child, why);
    } else {
        retry(file, child);
    }
}

static void send_child(struct nfs_file *file, struct nfs_child *child, uint32_t transfer_bytes) {
    struct nfs_call *call = container_of(list_pop(&file->free_calls), struct nfs_call, node);
    struct nfs_io *io = &call->io;
    if (!file->sent_count++)
        file->answered_ns = file->clock.now_ns;
    list_append(&file->sent, &call->node);
    call->child = child;
    io->action = child->action;
    io->is_durable = child->is_durable;
    io->offset_bytes = child->offset_bytes + child->moved_bytes;
    io->length_bytes = min32(child->length_bytes - child->moved_bytes,
                             child->action == NFS_DEALLOCATE ? UINT32_MAX : transfer_bytes);
    io->data = nfs_child_data(child);
    io->xid = child->xid;
    io->done = call_done;
    nfs_client_submit(file->route.client, io);
}

static void dispatch(struct deferred *deferred) {
    struct nfs_file *file = container_of(deferred, struct nfs_file, dispatch);
    struct nfs_client *client = file->route.client;
    if (file->route.is_closing)
        return;
    if (file->backend.facts.read_only || file->route.url.options.read_only)
        nfs_queue_skip_flushes(&file->queue); /* a server refuses COMMIT to a reader */
    bool has_requests = nfs_queue_has_requests(&file->queue);
    nfs_route_set_wanted(&file->route, has_requests);
    if (!has_requests || !nfs_client_is_up(client) || file->busy_pause.running)
        return;
    const struct nfs_file_info *facts = nfs_client_file_info(client);
    for (struct nfs_child *child; file->sent_count + file->is_renewing < facts->calls_max &&
                                  (child = nfs_queue_next(&file->queue, facts->transfer_bytes));)
        send_child(file, child, facts->transfer_bytes);
    if (!list_is_empty(&file->queue.writes.in_flight) && !file->copy_timer.running)
        timer_start(file->loop, &file->copy_timer, 0);
}

static void copy_writes(struct timer *timer) {
    nfs_queue_copy_writes(&container_of(timer, struct nfs_file, copy_timer)->queue);
}

static void busy_pause_over(struct timer *timer) {
    dispatch(&container_of(timer, struct nfs_file, busy_pause)->dispatch);
}

static void submit(struct backend *backend, struct client_request *request) {
    struct nfs_file *file = container_of(backend, struct nfs_file, backend);
    request->queued_ns = file->clock.now_ns;
    nfs_queue_add(&file->queue, request);
    loop_defer(file->loop, &file->dispatch);
    if (!file->clock.timer.running)
        request_clock_start(&file->clock);
}

/* The clock never reads 0, so a cutoff of 0 expires this request and no other. */
static void cancel(struct backend *backend, struct client_request *request,
                   const struct error *why) {
    struct nfs_file *file = container_of(backend, struct nfs_file, backend);
    request->queued_ns = 0;
    if (nfs_queue_expire(&file->queue, 0, why))
        nfs_client_drop(file->route.client, why);
}

static void tick(struct timer *timer) {
    struct nfs_file *file = container_of(timer, struct nfs_file, clock.timer);
    struct nfs_route *route = &file->route;
    request_clock_advance(&file->clock);
    loop_defer(file->loop, &file->dispatch);
    if (!nfs_queue_has_requests(&file->queue))
        return;
    request_clock_start(&file->clock);
    if (file->sent_count &&
        file->clock.now_ns - file->answered_ns >= nfs_route_silence_limit_ns(route))
        nfs_client_drop(route->client, &(struct error){ETIMEDOUT, "the server gave no answer"});
    uint64_t cutoff_ns = request_clock_cutoff_ns(&file->clock);
    if (file->progress_ns > cutoff_ns)
        return;
    struct error timeout;
    describe_timeout(file, &timeout);
    /* Only the end of the connection takes a buffer back from a server that keeps it. */
    if (nfs_queue_expire(&file->queue, cutoff_ns, &timeout))
        nfs_client_drop(route->client, &timeout);
}

/* ---- The lease ---- */

static void renewed(struct nfs_io *io, UNUSED enum nfs_outcome outcome,
                    UNUSED const struct error *why) {
    struct nfs_file *file = container_of(io, struct nfs_file, renewal);
    file->is_renewing = false;
    loop_defer(file->loop, &file->dispatch);
}

/* An idle writer renews its lease so that its file stays open on the server. That is how a copy
 * finds out that it must not overwrite the file. */
static void renew(struct timer *timer) {
    struct nfs_file *file = container_of(timer, struct nfs_file, renewal_timer);
    if (!nfs_client_is_up(file->route.client) || file->route.is_closing)
        return;
    timer_start(file->loop, timer, RENEWAL_NS);
    if (file->sent_count || file->is_renewing)
        return;
    file->is_renewing = true;
    file->renewal = (struct nfs_io){.action = NFS_REFRESH, .done = renewed};
    nfs_client_submit(file->route.client, &file->renewal);
}

/* ---- What the route reports ---- */

static void up(void *owner) {
    struct nfs_file *file = owner;
    const struct nfs_file_info *known = nfs_client_file_info(file->route.client);
    struct backend_facts *facts = &file->backend.facts;
    update_facts(file);
    facts->is_file = true;
    facts->block_bytes = 1;
    facts->knows_extents = known->has_holes;
    facts->can_discard = known->has_holes && !known->read_only;
    facts->transfer_bytes_max = known->transfer_bytes;
    facts->read_only = known->read_only;
    facts->url = &file->route.url;
    text_copy(facts->identity, sizeof facts->identity, known->identity);
    text_copy(facts->transport, sizeof facts->transport, known->transport);
    nfs_queue_note_reconnection(&file->queue);
    if (known->has_lease && !known->read_only && !file->route.url.options.read_only)
        timer_start(file->loop, &file->renewal_timer, RENEWAL_NS);
    loop_defer(file->loop, &file->dispatch);
}

static void failed(void *owner) {
    struct nfs_file *file = owner;
    nfs_queue_expire(&file->queue, UINT64_MAX, &file->route.last_error);
}

static void closed(void *owner) {
    struct nfs_file *file = owner;
    struct backend_setup setup = file->route.setup;
    nfs_queue_expire(&file->queue, UINT64_MAX,
                     &(struct error){ECANCELED, "the handle was destroyed"});
    nfs_queue_free(&file->queue);
    deferred_cancel(&file->dispatch);
    timer_cancel(file->loop, &file->busy_pause);
    timer_cancel(file->loop, &file->copy_timer);
    timer_cancel(file->loop, &file->clock.timer);
    timer_cancel(file->loop, &file->renewal_timer);
    free(file);
    setup.handler->closed(setup.owner);
}

static void close_file(struct backend *backend) {
    nfs_route_close(&container_of(backend, struct nfs_file, backend)->route);
}

struct backend *nfs_file_open(const struct backend_setup *setup, struct error *error) {
    static const struct backend_operations operations = {submit, cancel, close_file};
    static const struct nfs_route_handler handler = {up, failed, closed};
    struct nfs_file *file = calloc(1, sizeof *file);
    if (!file) {
        fail(error, ENOMEM, "out of memory");
        return NULL;
    }
    file->backend.operations = &operations;
    file->loop = setup->loop;
    file->dispatch.run = dispatch;
    file->copy_timer.expired = copy_writes;
    file->busy_pause.expired = busy_pause_over;
    file->renewal_timer.expired = renew;
    request_clock_init(&file->clock, setup->loop, backend_timeout_ns(setup), tick);
    nfs_queue_init(&file->queue, &file->backend.facts);
    list_init(&file->sent);
    list_init(&file->free_calls);
    for (size_t index = 0; index < array_length(file->calls); index++) {
        file->calls[index].file = file;
        list_append(&file->free_calls, &file->calls[index].node);
    }
    if (nfs_route_start(&file->route, setup, &handler, file, error))
        return &file->backend;
    free(file);
    return NULL;
}
