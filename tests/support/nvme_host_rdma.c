/* The raw host's NVMe/RDMA, over a bare queue pair. Each command's data has a region of its own,
 * which goes when its response comes, so a transfer that is late or too long ends the connection.
 */
#include "support/nvme_host_mover.h"

enum { SENDS = 192, SEND_BYTES = 20 * KIB, SENDS_OFFSET_BYTES = 64 * KIB };

static void forget_region(struct raw_command *command) {
    struct queue_pair *pair = command->queue->end.pair;
    if (command->region)
        pair->operations->deregister(pair, command->region);
    command->region = NULL;
}

static void describe(struct raw_command *command) {
    struct raw_queue *queue = command->queue;
    struct queue_pair *pair = queue->end.pair;
    uint8_t *entry = command->entry;
    forget_region(command);
    entry[NVME_SGL_TYPE] = NVME_SGL_KEYED;
    if (!command->data_bytes || !pair)
        return;
    command->region = pair->operations->register_memory(
        pair, command->data, command->data_bytes,
        nvme_direction(entry) == NVME_DATA_OUT ? ACCESS_REMOTE_READ
                                               : ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE);
    assert_non_null(command->region);
    put_le64(entry + NVME_SGL_ADDRESS, (uintptr_t)command->data);
    put_le32(entry + NVME_SGL_LENGTH, command->data_bytes);
    put_le32(entry + NVME_SGL_KEY, command->region->remote_key);
    if (queue->options.invalidates)
        entry[NVME_SGL_TYPE] = NVME_SGL_KEYED_INVALIDATE;
}

void raw_rdma_send(struct raw_queue *queue, const void *bytes, size_t length_bytes) {
    struct pair_end *end = &queue->end;
    size_t offset_bytes = SENDS_OFFSET_BYTES + queue->send_count++ % SENDS * SEND_BYTES;
    assert_true(length_bytes <= SEND_BYTES && queue->send_count - end->send_count <= SENDS);
    memcpy(end->memory + offset_bytes, bytes, length_bytes);
    end_post(end, end_request(end, REQUEST_SEND, offset_bytes, length_bytes));
}

static void post(struct raw_command *command) {
    uint8_t capsule[SEND_BYTES];
    uint32_t data_bytes = command->is_in_capsule ? command->data_bytes : 0;
    assert_true(NVME_ENTRY_BYTES + data_bytes <= sizeof capsule);
    memcpy(capsule, command->entry, NVME_ENTRY_BYTES);
    if (data_bytes)
        memcpy(capsule + NVME_ENTRY_BYTES, command->data, data_bytes);
    raw_rdma_send(command->queue, capsule, NVME_ENTRY_BYTES + data_bytes);
}

static void completed(struct pair_end *end, const struct completion *completion) {
    if (!(completion->id & RECEIVE_ID_FLAG))
        return;
    size_t offset_bytes = completion->id & ~RECEIVE_ID_FLAG;
    assert_int_equal(completion->length_bytes, NVME_COMPLETION_BYTES);
    struct raw_command *command =
        raw_complete(container_of(end, struct raw_queue, end), end->memory + offset_bytes);
    command->was_invalidated = completion->invalidated;
    if (completion->invalidated) {
        assert_int_equal(command->entry[NVME_SGL_TYPE], NVME_SGL_KEYED_INVALIDATE);
        assert_int_equal(completion->invalidated_key, get_le32(command->entry + NVME_SGL_KEY));
    }
    forget_region(command);
    end_post_receive(end, offset_bytes, NVME_COMPLETION_BYTES);
}

static bool poll_pair(struct raw_queue *queue) {
    queue->has_ended = queue->end.has_ended;
    return queue->has_ended;
}

void raw_rdma_open(struct raw_queue *queue, const uint8_t *request, size_t request_bytes) {
    const struct raw_options *options = &queue->options;
    struct pair_end *end = &queue->end;
    struct error error;
    options->rig->incoming_shard = options->shard;
    end->pair = options->rig->network->dial(options->rig->network, nvme_loop,
                                            &options->rig->portals[options->portal].address, NULL,
                                            &end_handler, end, &error);
    nvme_await(end->is_resolved);
    if (options->address)
        end->pair->local = raw_source(queue);
    end_open(end, nvme_loop, SENDS, queue->entries);
    end->completed = completed;
    for (size_t i = 0; i < queue->entries; i++)
        end_post_receive(end, i * NVME_COMPLETION_BYTES, NVME_COMPLETION_BYTES);
    struct connection_offer offer = {request, request_bytes,
                                     .reads_in = options->reads_in ? options->reads_in
                                                                   : end->pair->limits.reads_in};
    end->pair->operations->connect(end->pair, &offer);
    nvme_await(end->is_established || queue->has_ended);
}

static void dial(struct raw_queue *queue) {
    uint8_t request[NVME_RDMA_PRIVATE_BYTES] = {0};
    put_le16(request + NVME_RDMA_QUEUE_ID, queue->id);
    put_le16(request + NVME_RDMA_HOST_RECEIVES, queue->entries);
    put_le16(request + NVME_RDMA_HOST_QUEUE_SIZE, queue->entries - 1);
    if (queue->id)
        put_le16(request + NVME_RDMA_CONTROLLER_ID, queue->controller_id);
    raw_rdma_open(queue, request, sizeof request);
}

static void close_pair(struct raw_queue *queue) {
    for (size_t i = 0; i < RAW_COMMANDS; i++)
        queue->commands[i].region = NULL;
    end_destroy(&queue->end);
}

const struct raw_mover raw_rdma_mover = {dial, describe, post, poll_pair, close_pair};
