/* The data path on an adapter: regions, posting and polling. */
#include "rdma/verbs/pair.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { POST_BATCH = 32, POLL_BATCH = 64, INLINE_STEP_BYTES = 32 };

struct verbs_region {
    struct region region;
    struct ibv_mr *handle;
    struct list_node node;
};

/* ---- Regions and memory windows ---- */

static unsigned access_flags(unsigned access) {
    return (access & ACCESS_LOCAL_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0U) |
           (access & ACCESS_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0U) |
           (access & ACCESS_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0U) |
           (access & ACCESS_BIND ? IBV_ACCESS_MW_BIND : 0U);
}

/* Relaxed ordering lets the bytes of transfers land in any order before a completion. Every buffer,
 * a message's too, is read and reused only after one, so all regions can have it. libibverbs and
 * the drivers ignore it where they lack it. Pinning touches the pages, which decides their node. */
static struct ibv_mr *pin(struct verbs_pair *pair, void *memory, size_t length_bytes,
                          unsigned access) {
    bool is_preferring = numa_begin_preferring(pair->device->place.node);
    struct ibv_mr *handle = ibv_reg_mr(pair->domain, memory, length_bytes,
                                       access_flags(access) | IBV_ACCESS_RELAXED_ORDERING);
    numa_end_preferring(is_preferring);
    return handle;
}

struct region *verbs_register(struct queue_pair *base, void *memory, size_t length_bytes,
                              unsigned access) {
    struct verbs_pair *pair = verbs_pair_of(base);
    struct verbs_region *region = malloc(sizeof *region);
    struct ibv_mr *handle = region ? pin(pair, memory, length_bytes, access) : NULL;
    if (!handle) {
        errno = errno == EPERM ? ENOMEM : errno; /* a locked-memory limit of 0 */
        free(region);
        return NULL;
    }
    *region = (struct verbs_region){.region = {handle->lkey, handle->rkey}, .handle = handle};
    list_append(&pair->regions, &region->node);
    return &region->region;
}

void verbs_deregister(struct queue_pair *base, struct region *base_region) {
    struct verbs_region *region = container_of(base_region, struct verbs_region, region);
    if (ibv_dereg_mr(region->handle) != 0) {
        /* The key must not stay usable. Destroying the queue pair and its memory windows ensures
         * that. */
        verbs_end(verbs_pair_of(base), EIO, "a region could not be deregistered");
        ibv_dereg_mr(region->handle);
    }
    list_remove(&region->node);
    free(region);
}

struct memory_window *verbs_create_memory_window(struct queue_pair *base) {
    struct verbs_pair *pair = verbs_pair_of(base);
    struct verbs_memory_window *memory_window = malloc(sizeof *memory_window);
    struct ibv_mw *handle = memory_window ? ibv_alloc_mw(pair->domain, IBV_MW_TYPE_2) : NULL;
    if (!handle) {
        free(memory_window);
        return NULL;
    }
    *memory_window =
        (struct verbs_memory_window){.memory_window = {handle->rkey}, .handle = handle};
    list_append(&pair->memory_windows, &memory_window->node);
    return &memory_window->memory_window;
}

void verbs_destroy_memory_window(UNUSED struct queue_pair *base,
                                 struct memory_window *base_memory_window) {
    struct verbs_memory_window *memory_window =
        container_of(base_memory_window, struct verbs_memory_window, memory_window);
    verbs_release_memory_window(memory_window);
    list_remove(&memory_window->node);
    free(memory_window);
}

/* ---- Posting ---- */

static void describe_bind(struct ibv_send_wr *out, const struct work_request *request) {
    out->num_sge = 0;
    out->bind_mw.mw =
        container_of(request->memory_window, struct verbs_memory_window, memory_window)->handle;
    out->bind_mw.rkey = request->memory_window->remote_key = request->remote_key;
    out->bind_mw.bind_info = (struct ibv_mw_bind_info){
        .mr = container_of(request->region, struct verbs_region, region)->handle,
        .addr = (uintptr_t)request->local,
        .length = request->length_bytes,
        .mw_access_flags =
            access_flags(request->access & (ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE)),
    };
}

static void describe_send(struct ibv_send_wr *out, struct ibv_sge *segment,
                          const struct work_request *request, uint64_t number) {
    static const enum ibv_wr_opcode opcodes[] = {
        [REQUEST_SEND] = IBV_WR_SEND,        [REQUEST_SEND_INVALIDATE] = IBV_WR_SEND_WITH_INV,
        [REQUEST_WRITE] = IBV_WR_RDMA_WRITE, [REQUEST_READ] = IBV_WR_RDMA_READ,
        [REQUEST_BIND] = IBV_WR_BIND_MW,     [REQUEST_INVALIDATE] = IBV_WR_LOCAL_INV,
    };
    *segment =
        (struct ibv_sge){(uintptr_t)request->local, request->length_bytes, request->local_key};
    *out = (struct ibv_send_wr){
        .wr_id = number,
        .next = out + 1,
        .sg_list = segment,
        .num_sge = request->length_bytes && request->kind != REQUEST_INVALIDATE,
        .opcode = opcodes[request->kind],
        .send_flags =
            (request->signalled || request->kind == REQUEST_READ ? IBV_SEND_SIGNALED : 0U) |
            (request->is_inline ? IBV_SEND_INLINE : 0U),
        /* Older siw libraries take the key to invalidate from here too. */
        .wr.rdma = {request->remote_address, request->remote_key},
    };
    if (request->kind == REQUEST_SEND_INVALIDATE || request->kind == REQUEST_INVALIDATE)
        out->invalidate_rkey = request->remote_key;
    else if (request->kind == REQUEST_BIND)
        describe_bind(out, request);
}

static void end_for_refusal(struct verbs_pair *pair, int code) {
    struct error error;
    fail(&error, abs(code), "%s refused a post: %s", pair->device_name, errno_text(abs(code)));
    verbs_end(pair, error.code, error.message);
}

void verbs_post_sends(struct queue_pair *base, const struct work_request *requests, size_t count) {
    struct verbs_pair *pair = verbs_pair_of(base);
    uint64_t number = pair->queued.sends_posted;
    if (queued_post_sends(&pair->queued, requests, count) < count)
        verbs_end(pair, ENOSPC, "the send queue is full");
    for (size_t first = 0; first < count && !pair->queued.has_ended; first += POST_BATCH) {
        struct ibv_send_wr batch[POST_BATCH], *refused;
        struct ibv_sge segments[POST_BATCH];
        size_t batch_count = min_size(count - first, POST_BATCH);
        for (size_t i = 0; i < batch_count; i++) {
            describe_send(&batch[i], &segments[i], &requests[first + i], number++);
            /* siw gives TCP the very pages of an unsignalled request, and TCP still reads them
             * after a later request has completed. It copies those of a signalled one. */
            if (base->limits.is_iwarp && requests[first + i].length_bytes >= PAGE_BYTES)
                batch[i].send_flags |= IBV_SEND_SIGNALED;
            /* Every protocol lets a reply leave the key for its owner to invalidate. */
            if (batch[i].opcode == IBV_WR_SEND_WITH_INV && !pair->sends_invalidations)
                batch[i].opcode = IBV_WR_SEND;
        }
        batch[batch_count - 1].next = NULL;
        int code = ibv_post_send(pair->id->qp, batch, &refused);
        if (code)
            end_for_refusal(pair, code);
        /* A bind names its memory window by the key that it has now, and libibverbs leaves it to us
         * to keep that up to date. */
        for (size_t i = 0; i < batch_count && !code; i++)
            if (batch[i].opcode == IBV_WR_BIND_MW)
                batch[i].bind_mw.mw->rkey = batch[i].bind_mw.rkey;
    }
}

void verbs_post_receives(struct queue_pair *base, const struct receive_request *requests,
                         size_t count) {
    struct verbs_pair *pair = verbs_pair_of(base);
    if (queued_post_receives(&pair->queued, requests, count) < count)
        verbs_end(pair, ENOSPC, "the receive queue is full");
    for (size_t first = 0; first < count && !pair->queued.has_ended; first += POST_BATCH) {
        struct ibv_recv_wr batch[POST_BATCH], *refused;
        struct ibv_sge segments[POST_BATCH];
        size_t batch_count = min_size(count - first, POST_BATCH);
        for (size_t i = 0; i < batch_count; i++) {
            const struct receive_request *request = &requests[first + i];
            segments[i] = (struct ibv_sge){(uintptr_t)request->local, request->length_bytes,
                                           request->local_key};
            batch[i] = (struct ibv_recv_wr){.wr_id = RECEIVE_ID_FLAG,
                                            .next = i + 1 < batch_count ? &batch[i + 1] : NULL,
                                            .sg_list = &segments[i],
                                            .num_sge = request->length_bytes != 0};
        }
        int code = ibv_post_recv(pair->id->qp, batch, &refused);
        if (code)
            end_for_refusal(pair, code);
    }
}

/* ---- Polling ---- */

/* An adapter completes requests in order, but siw lets those behind a READ overtake it. So a READ
 * is finished only by its own completion, and holds back the others. */
static void finish_sends(struct verbs_pair *pair, uint64_t number) {
    struct queued_pair *queued = &pair->queued;
    pair->completed_end = max64(pair->completed_end, number + 1);
    if (queued_send(queued, number)->kind == REQUEST_READ)
        pair->completed_reads_end = number + 1;
    while (queued->sends_finished < pair->completed_end &&
           (queued->sends_finished < pair->completed_reads_end ||
            queued_send(queued, queued->sends_finished)->kind != REQUEST_READ))
        queued->sends_finished++;
}

static void note_success(struct verbs_pair *pair, const struct ibv_wc *completion) {
    struct queued_pair *queued = &pair->queued;
    if (!(completion->wr_id & RECEIVE_ID_FLAG)) {
        finish_sends(pair, completion->wr_id);
        return;
    }
    struct posted_receive *receive = queued_receive(queued, queued->receives_finished++);
    receive->received_bytes = completion->byte_len;
    receive->invalidated = completion->wc_flags & pair->invalidation_flags;
    receive->invalidated_key = receive->invalidated ? completion->invalidated_rkey : 0;
}

/* Returns how many succeeded, up to the first that did not. */
static int take_completions(struct verbs_pair *pair, enum ibv_wc_status *status) {
    struct ibv_wc completions[POLL_BATCH];
    int count = ibv_poll_cq(pair->completions, POLL_BATCH, completions), good = 0;
    for (; good < count && completions[good].status == IBV_WC_SUCCESS; good++)
        note_success(pair, &completions[good]);
    if (count < 0)
        *status = IBV_WC_FATAL_ERR;
    else
        *status = good < count ? completions[good].status : IBV_WC_SUCCESS;
    if (good)
        queued_establish(&pair->queued); /* a first message can outrun the CM's event */
    return good;
}

void verbs_take_last_completions(struct verbs_pair *pair) {
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    while (pair->id->qp && status == IBV_WC_SUCCESS && take_completions(pair, &status))
        continue;
}

/* iWARP flushes the queues of a peer that leaves in order, before the CM says so. */
static void end_for_status(struct verbs_pair *pair, enum ibv_wc_status status) {
    if (status != IBV_WC_WR_FLUSH_ERR)
        verbs_end(pair, status == IBV_WC_RETRY_EXC_ERR ? ETIMEDOUT : EIO,
                  ibv_wc_status_str(status));
    else if (pair->queued.is_established)
        verbs_end(pair, pair->queued.pair.limits.is_iwarp ? 0 : ECONNRESET, "the connection ended");
    /* Otherwise the CM's event follows, and may bring a rejection's private data. */
}

static bool poll_completions(struct poller *poller) {
    struct verbs_pair *pair = container_of(poller, struct verbs_pair, poller);
    enum ibv_wc_status status;
    int count = take_completions(pair, &status);
    if (status != IBV_WC_SUCCESS)
        end_for_status(pair, status);
    if (count)
        queued_report(&pair->queued);
    return count || status != IBV_WC_SUCCESS;
}

static void arm(struct poller *poller) {
    struct verbs_pair *pair = container_of(poller, struct verbs_pair, poller);
    if (!pair->is_armed && ibv_req_notify_cq(pair->completions, 0) != 0)
        verbs_end(pair, EIO, "the adapter would not report its next completion");
    pair->is_armed = true;
}

static void notified(struct watch *watch, UNUSED uint32_t events) {
    struct verbs_pair *pair = container_of(watch, struct verbs_pair, completion_watch);
    struct ibv_cq *completions;
    void *context;
    if (ibv_get_cq_event(pair->completion_channel, &completions, &context) == 0) {
        ibv_ack_cq_events(completions, 1);
        pair->is_armed = false;
        loop_add_poller(pair->queued.loop, &pair->poller);
    } else if (errno != EAGAIN && errno != EINTR) {
        verbs_end(pair, ENODEV, "the adapter was removed");
    }
}

/* ---- Lifetime ---- */

/* No query tells how much inline data a queue pair can have, so less is tried until one fits. */
static bool create_queue_pair(struct verbs_pair *pair) {
    uint32_t *inline_bytes = &pair->queued.pair.limits.inline_bytes;
    uint32_t send_slots = pair->queued.sizes.send_slots + verbs_wakeup_slots(pair);
    for (;; *inline_bytes -= INLINE_STEP_BYTES) {
        struct ibv_qp_init_attr attributes = {
            .send_cq = pair->completions,
            .recv_cq = pair->completions,
            .qp_type = IBV_QPT_RC,
            .cap = {.max_send_wr = send_slots,
                    .max_recv_wr = pair->queued.sizes.receive_slots,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = *inline_bytes},
        };
        if (rdma_create_qp(pair->id, pair->domain, &attributes) == 0) {
            *inline_bytes = min32(*inline_bytes, attributes.cap.max_inline_data);
            errno = ENOSPC;
            return attributes.cap.max_send_wr >= send_slots &&
                   attributes.cap.max_recv_wr >= pair->queued.sizes.receive_slots;
        }
        if (*inline_bytes == 0)
            return false;
    }
}

/* No query tells which core a vector interrupts. mlx5 gives its first vectors to the cores of the
 * adapter's own node, one each. */
static int choose_vector(const struct verbs_device *device) {
    static atomic_uint next_vector;
    uint32_t count = max32((uint32_t)device->context->num_comp_vectors, 1);
    if (device->place.node != NUMA_NO_NODE)
        count = min32(count, device->place.core_count);
    return (int)(next_vector++ % count);
}

static bool create_completion_queue(struct verbs_pair *pair) {
    struct ibv_context *context = pair->id->verbs;
    pair->completion_channel = ibv_create_comp_channel(context);
    if (!pair->completion_channel || fcntl(pair->completion_channel->fd, F_SETFL, O_NONBLOCK) != 0)
        return false;
    pair->completions = ibv_create_cq(context, (int)pair->queued.sizes.completion_entries, NULL,
                                      pair->completion_channel, choose_vector(pair->device));
    pair->completion_watch = (struct watch){.ready = notified, .fd = pair->completion_channel->fd};
    pair->poller = (struct poller){.poll = poll_completions, .arm = arm};
    return pair->completions != NULL;
}

bool verbs_create_queues(struct verbs_pair *pair, struct error *error) {
    const struct queue_sizes *sizes = &pair->queued.sizes;
    bool is_preferring = numa_begin_preferring(pair->device->place.node);
    pair->domain = ibv_alloc_pd(pair->id->verbs);
    bool created = pair->domain && create_completion_queue(pair) && create_queue_pair(pair);
    numa_end_preferring(is_preferring);
    if (created) {
        verbs_collect_events(pair);
        return true;
    }
    int code = errno;
    return fail(error, code, "cannot create queues of %u sends and %u receives on %s: %s%s",
                sizes->send_slots, sizes->receive_slots, pair->device_name, errno_text(code),
                code == ENOMEM ? "; raise the locked-memory limit (ulimit -l, LimitMEMLOCK)" : "");
}

bool verbs_watch_queues(struct verbs_pair *pair) {
    if (!loop_watch(pair->queued.loop, &pair->completion_watch, EPOLLIN) ||
        !verbs_watch_device(pair, verbs_end))
        return false;
    loop_add_poller(pair->queued.loop, &pair->poller);
    return true;
}

void verbs_destroy_queues(struct verbs_pair *pair) {
    list_each (node, &pair->memory_windows)
        verbs_destroy_memory_window(
            &pair->queued.pair,
            &container_of(node, struct verbs_memory_window, node)->memory_window);
    list_each (node, &pair->regions)
        verbs_deregister(&pair->queued.pair,
                         &container_of(node, struct verbs_region, node)->region);
    if (pair->completions)
        ibv_destroy_cq(pair->completions);
    if (pair->completion_channel)
        ibv_destroy_comp_channel(pair->completion_channel);
    if (pair->domain)
        ibv_dealloc_pd(pair->domain);
}
