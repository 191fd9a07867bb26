/* Turns work into requests. Work waits in queues, which take turns to post one step each while the
 * ledger has room. The last request of every doorbell is signalled, so nothing waits on a run that
 * has no completion coming. */
#include "rdma/channel_state.h"

#include <errno.h>

enum { BATCH_REQUESTS_MAX = 128 };

#define SMALL_WRITE_BYTES_MAX (64 * KIB)
#define WRITE_STEP_BYTES MIB
#define READ_STEP_BYTES (256 * KIB)
/* The most data of large WRITEs that a small reply may find ahead of it in the send queue. */
#define BULK_BYTES_OUT_MAX (2 * MIB)

struct post_batch {
    struct channel *channel;
    size_t count;
    struct work_request requests[BATCH_REQUESTS_MAX];
};

static enum send_class queue_for(const struct channel_work *work) {
    if (work->transfer == TRANSFER_READ)
        return QUEUE_READS;
    if (work->transfer == TRANSFER_WRITE)
        return work->length_bytes > SMALL_WRITE_BYTES_MAX ? QUEUE_BULK : QUEUE_SMALL;
    if (work->priority == PRIORITY_ORDINARY)
        return QUEUE_SMALL;
    return work->priority == PRIORITY_CONTROL ? QUEUE_CONTROL : QUEUE_UNSOLICITED;
}

void channel_submit(struct channel *channel, struct channel_work *work) {
    struct channel_progress *progress = &work->progress;
    *progress = (struct channel_progress){.active = true,
                                          .segment_offset_bytes = work->remote_offset_bytes,
                                          .key_request = progress->key_request};
    if (work->transfer != TRANSFER_NONE && channel->state < CHANNEL_CLOSING)
        progress->local_key = channel_local_key(channel, work->local);
    if (work->transfer == TRANSFER_READ && !channel->ledger.reads_max)
        channel_close(channel, EPROTO,
                      "the peer takes no RDMA READ, yet sent a command that needs one");
    list_append(&channel->queues[queue_for(work)], &progress->node);
    channel->work_count++;
    channel_advance_soon(channel);
}

bool channel_cancel(struct channel *channel, struct channel_work *work) {
    struct channel_progress *progress = &work->progress;
    if (!progress->active || progress->all_posted)
        return progress->cancelled || !work->compose;
    progress->cancelled = progress->all_posted = true;
    list_remove(&progress->node);
    if (!progress->requests_out)
        list_append(&channel->abandoned, &progress->node);
    channel_advance_soon(channel);
    return true;
}

void channel_unsolicited_answered(struct channel *channel) {
    if (channel->ledger.unsolicited_out)
        channel->ledger.unsolicited_out--;
    channel_advance_soon(channel);
}

uint32_t channel_limit_reads(struct channel *channel, uint32_t reads) {
    return channel->ledger.reads_max = min32(channel->ledger.reads_max, max32(reads, 1));
}

/* ---- Posting ---- */

static void ring_doorbell(struct post_batch *batch) {
    if (!batch->count)
        return;
    struct queue_pair *pair = batch->channel->pair;
    batch->requests[batch->count - 1].signalled = true;
    ledger_note_signalled(&batch->channel->ledger);
    pair->operations->post_sends(pair, batch->requests, batch->count);
    batch->count = 0;
}

static void add_request(struct post_batch *batch, struct channel_work *work,
                        const struct work_request *wanted) {
    struct ledger *ledger = &batch->channel->ledger;
    struct work_request *request = &batch->requests[batch->count++];
    uint32_t write_bytes = wanted->kind == REQUEST_WRITE ? wanted->length_bytes : 0;
    *request = *wanted;
    request->id = ledger->posted;
    request->signalled = ledger_take_slot(ledger, work, write_bytes, wanted->kind == REQUEST_READ);
    if (request->signalled)
        ledger_note_signalled(ledger);
    work->progress.requests_out++;
}

static void mark_all_posted(struct channel_work *work) {
    work->progress.all_posted = true;
    list_remove(&work->progress.node);
}

static bool transfer_remains(const struct channel_work *work) {
    return work->transfer != TRANSFER_NONE && work->progress.posted_bytes < work->length_bytes;
}

static void add_transfer_step(struct post_batch *batch, struct channel_work *work) {
    struct channel_progress *progress = &work->progress;
    const struct remote_segment *segment = &work->segments[progress->segment_index];
    for (; progress->segment_offset_bytes >= segment->length_bytes; segment++) {
        progress->segment_offset_bytes -= segment->length_bytes;
        progress->segment_index++;
    }
    bool reads = work->transfer == TRANSFER_READ;
    uint32_t length_bytes = min32(work->length_bytes - progress->posted_bytes,
                                  segment->length_bytes - (uint32_t)progress->segment_offset_bytes);
    length_bytes = min32(length_bytes, reads ? READ_STEP_BYTES : WRITE_STEP_BYTES);
    add_request(batch, work,
                &(struct work_request){
                    .kind = reads ? REQUEST_READ : REQUEST_WRITE,
                    .local = work->local + progress->posted_bytes,
                    .length_bytes = length_bytes,
                    .local_key = progress->local_key,
                    .remote_address = segment->address + progress->segment_offset_bytes,
                    .remote_key = segment->key,
                });
    progress->posted_bytes += length_bytes;
    progress->segment_offset_bytes += length_bytes;
}

/* Returns the work's immediate data if the provider can send it from where it is. Otherwise it is
 * copied to the end of the message, whose length grows. */
static struct iovec add_immediate_data(const struct channel *channel,
                                       const struct channel_work *work, uint8_t *message,
                                       uint32_t *length_bytes) {
    const struct device_limits *limits = &channel->pair->limits;
    struct vector_cursor cursor = work->immediate_data;
    if (limits->sends_two_parts && work->immediate_bytes > limits->inline_bytes &&
        vector_peek(&cursor).iov_len >= work->immediate_bytes)
        return vector_take(&cursor, work->immediate_bytes);
    vector_gather(message + *length_bytes, &cursor, work->immediate_bytes);
    *length_bytes += work->immediate_bytes;
    return (struct iovec){0};
}

static bool add_message(struct post_batch *batch, struct channel_work *work, bool is_control) {
    struct channel *channel = batch->channel;
    size_t offset_bytes;
    if (!ledger_has_slot(&channel->ledger, is_control) ||
        !ledger_find_message_room(&channel->ledger, is_control, &offset_bytes))
        return false;
    mark_all_posted(work);
    uint8_t *message = channel->ring + offset_bytes;
    uint32_t length_bytes = work->compose(work, message);
    struct iovec tail = add_immediate_data(channel, work, message, &length_bytes);
    ledger_take_message(&channel->ledger, length_bytes);
    add_request(batch, work,
                &(struct work_request){
                    .kind = work->invalidates ? REQUEST_SEND_INVALIDATE : REQUEST_SEND,
                    .is_inline = length_bytes + tail.iov_len <= channel->pair->limits.inline_bytes,
                    .local = message,
                    .length_bytes = length_bytes,
                    .tail = tail,
                    .local_key = channel->messages_region->local_key,
                    .remote_key = work->invalidates ? work->invalidate_key : 0,
                });
    return true;
}

static bool queue_may_post(const struct ledger *ledger, enum send_class queue,
                           const struct channel_work *work) {
    switch (queue) {
    case QUEUE_CONTROL:
        return true;
    case QUEUE_UNSOLICITED:
        return ledger->unsolicited_out < ledger->unsolicited_max;
    case QUEUE_READS:
        return ledger_has_slot(ledger, false) && ledger->reads_out < ledger->reads_max;
    case QUEUE_BULK:
        return ledger_has_slot(ledger, false) &&
               (ledger->write_bytes_out < BULK_BYTES_OUT_MAX || !transfer_remains(work));
    default:
        return ledger_has_slot(ledger, false);
    }
}

/* Adds at most two requests: one step of the first work's transfer, and then its message. */
static bool post_step(struct post_batch *batch, enum send_class queue) {
    struct channel *channel = batch->channel;
    struct list_node *node = list_first(&channel->queues[queue]);
    if (!node)
        return false;
    struct channel_work *work = container_of(node, struct channel_work, progress.node);
    if (!queue_may_post(&channel->ledger, queue, work))
        return false;
    if (work->progress.key_request) {
        mark_all_posted(work);
        add_request(batch, work, work->progress.key_request);
        return true;
    }
    bool transferred = transfer_remains(work);
    if (transferred)
        add_transfer_step(batch, work);
    if (transfer_remains(work)) {
        if (queue == QUEUE_READS) { /* READs are scarce, so long ones take turns with short ones */
            list_remove(node);
            list_append(&channel->queues[queue], node);
        }
        return true;
    }
    if (!work->compose) {
        mark_all_posted(work);
        if (!work->progress.requests_out)
            list_append(&channel->abandoned, node);
        return true;
    }
    if (!add_message(batch, work, queue == QUEUE_CONTROL || queue == QUEUE_UNSOLICITED))
        return transferred;
    channel->ledger.unsolicited_out += queue == QUEUE_UNSOLICITED;
    return true;
}

void channel_post_work(struct channel *channel) {
    struct post_batch batch;
    batch.channel = channel;
    batch.count = 0;
    /* The turn carries over between calls, or a queue could starve when slots return singly. */
    unsigned queue = channel->next_queue;
    for (unsigned idle_queues = 0; idle_queues < QUEUE_COUNT && channel->state == CHANNEL_OPEN;) {
        bool posted = post_step(&batch, queue);
        queue = queue + 1 < QUEUE_COUNT ? queue + 1 : 0;
        idle_queues = posted ? 0 : idle_queues + 1;
        if (posted)
            channel->next_queue = queue;
        if (batch.count + 2 > BATCH_REQUESTS_MAX)
            ring_doorbell(&batch);
    }
    ring_doorbell(&batch);
}

void channel_post_marker(struct channel *channel) {
    struct work_request marker = {.id = channel->ledger.posted,
                                  .kind = REQUEST_WRITE,
                                  .signalled = true,
                                  .remote_key = EMPTY_WRITE_KEY};
    ledger_take_slot(&channel->ledger, NULL, 0, false);
    channel->pair->operations->post_sends(channel->pair, &marker, 1);
}

/* ---- Completing ---- */

static void end_work(struct channel *channel, struct channel_work *work) {
    work->progress.active = false;
    channel->work_count--;
    work->done(work, !work->progress.cancelled);
}

void channel_return_slots(struct channel *channel, uint64_t last_id) {
    while (channel->ledger.returned <= last_id && ledger_slots_out(&channel->ledger)) {
        struct channel_work *work = ledger_return_slot(&channel->ledger);
        if (work && --work->progress.requests_out == 0 && work->progress.all_posted)
            end_work(channel, work);
    }
}

void channel_end_abandoned_work(struct channel *channel) {
    for (struct list_node *node; (node = list_pop(&channel->abandoned));)
        end_work(channel, container_of(node, struct channel_work, progress.node));
}

static void abandon(struct channel *channel, struct channel_work *work) {
    work->progress.cancelled = true;
    mark_all_posted(work);
    list_append(&channel->abandoned, &work->progress.node);
}

void channel_fail_all_work(struct channel *channel) {
    while (ledger_slots_out(&channel->ledger)) {
        struct channel_work *work = ledger_return_slot(&channel->ledger);
        if (work && --work->progress.requests_out == 0)
            abandon(channel, work);
    }
    while (channel->work_count) { /* a `done` may submit more */
        for (unsigned queue = 0; queue < QUEUE_COUNT; queue++)
            for (struct list_node *node; (node = list_first(&channel->queues[queue]));)
                abandon(channel, container_of(node, struct channel_work, progress.node));
        channel_end_abandoned_work(channel);
    }
}
