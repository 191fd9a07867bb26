/* The host's data mover for RDMA. A small write travels inside its command. Any other data is
 * registered, under one key, for the target to READ or WRITE. */
#include "nvme/host/queue.h"
#include "rdma/registration.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define CAPSULE_BYTES_MAX 8192U
#define BOUNCE_POOL_BYTES (16 * MIB)

struct rdma_host_slot {
    struct rdma_host_queue *rdma;
    struct nvme_slot *slot;
    bool is_registered, is_sending;
    struct channel_work work;
    struct memory_registration registration;
};

struct rdma_host_queue {
    struct nvme_host_queue queue;
    struct channel *channel;
    struct rdma_host_slot slots[NVME_HOST_ENTRIES_MAX - 1];
};

static struct rdma_host_queue *rdma_of(struct nvme_host_queue *queue) {
    return container_of(queue, struct rdma_host_queue, queue);
}

/* ---- Commands ---- */

/* Linux's target invalidates every key that it is allowed to, which only some keys can bear. */
static void describe_key(const struct rdma_host_slot *own, uint8_t *entry) {
    const struct remote_segment *segment = &own->registration.segments[0];
    put_le64(entry + NVME_SGL_ADDRESS, segment->address);
    put_le32(entry + NVME_SGL_LENGTH, segment->length_bytes);
    put_le32(entry + NVME_SGL_KEY, segment->key); /* over the fourth byte of the length */
    if (channel_budget(own->rdma->channel)->peer_invalidates)
        entry[NVME_SGL_TYPE] = NVME_SGL_KEYED_INVALIDATE;
}

static uint32_t compose(struct channel_work *work, uint8_t *message) {
    struct rdma_host_slot *own = container_of(work, struct rdma_host_slot, work);
    const struct nvme_request *request = own->slot->request;
    own->slot->is_sent = true;
    memcpy(message, request->entry, NVME_ENTRY_BYTES);
    work->immediate_data = request->data;
    work->immediate_bytes = own->is_registered ? 0 : request->data_bytes;
    put_le32(message + NVME_SGL_LENGTH, work->immediate_bytes);
    message[NVME_SGL_TYPE] = work->immediate_bytes ? NVME_SGL_IN_CAPSULE : NVME_SGL_KEYED;
    if (own->is_registered)
        describe_key(own, message);
    return NVME_ENTRY_BYTES;
}

static void send_command(struct rdma_host_slot *own) {
    own->is_sending = true;
    channel_submit(own->rdma->channel, &own->work);
}

static void registration_ready(struct memory_registration *registration) {
    send_command(container_of(registration, struct rdma_host_slot, registration));
}

static void start(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    struct rdma_host_slot *own = &rdma_of(queue)->slots[slot->index];
    const struct nvme_request *request = slot->request;
    bool reads = nvme_direction(request->entry) == NVME_DATA_IN;
    bool may_use_capsule = !reads && request->entry[NVME_OPCODE] != NVME_FABRICS;
    own->is_registered = request->data_bytes > (may_use_capsule ? queue->setup.capsule_bytes : 0);
    own->registration.vector = request->data.element;
    own->registration.skip_bytes = request->data.skip_bytes;
    own->registration.length_bytes = request->data_bytes;
    own->registration.peer_writes = reads;
    slot->moved_bytes = request->data_bytes; /* RDMA does not say how much the target moved */
    if (!own->is_registered || channel_register(own->rdma->channel, &own->registration))
        send_command(own);
}

static void finish_if_released(struct rdma_host_slot *own) {
    if (own->slot->is_ending && !own->is_sending && !own->is_registered)
        nvme_slot_finish(&own->rdma->queue, own->slot);
}

static void command_sent(struct channel_work *work, UNUSED bool complete) {
    struct rdma_host_slot *own = container_of(work, struct rdma_host_slot, work);
    own->is_sending = false;
    finish_if_released(own);
}

static void registration_released(struct memory_registration *registration) {
    struct rdma_host_slot *own = container_of(registration, struct rdma_host_slot, registration);
    own->is_registered = false;
    finish_if_released(own);
}

static bool release(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    struct rdma_host_slot *own = &rdma_of(queue)->slots[slot->index];
    bool is_good = slot->is_answered && nvme_request_status(slot->request) == NVME_SUCCESS;
    if (own->is_registered &&
        channel_deregister(&own->registration, is_good ? slot->moved_bytes : 0))
        own->is_registered = false;
    return !own->is_sending && !own->is_registered;
}

static bool received(void *owner, const struct channel_message *message) {
    struct rdma_host_queue *rdma = owner;
    struct nvme_host_queue *queue = &rdma->queue;
    queue->messages_received++;
    if (message->length_bytes != NVME_COMPLETION_BYTES) {
        nvme_host_queue_fail_protocol(queue, "a response of the wrong length");
        return true;
    }
    struct nvme_slot *slot =
        nvme_slot_find(queue, get_le16(message->bytes + NVME_COMPLETION_COMMAND_ID));
    if (!slot)
        return true;
    struct rdma_host_slot *own = &rdma->slots[slot->index];
    if (message->invalidated &&
        !(own->is_registered &&
          registration_note_invalidated(&own->registration, message->invalidated_key)))
        nvme_host_queue_fail_protocol(queue, "an invalidation of a key that was not the command's");
    else
        nvme_slot_answer(queue, slot, message->bytes);
    return true;
}

/* ---- Lifetime ---- */

static void resolved(void *owner) {
    struct rdma_host_queue *rdma = owner;
    struct nvme_host_queue_setup *setup = &rdma->queue.setup;
    setup->entries = (uint16_t)min32(setup->entries, channel_budget(rdma->channel)->credits);
    uint8_t request[NVME_RDMA_PRIVATE_BYTES] = {0};
    put_le16(request + NVME_RDMA_QUEUE_ID, setup->id);
    put_le16(request + NVME_RDMA_HOST_RECEIVES, setup->entries);
    put_le16(request + NVME_RDMA_HOST_QUEUE_SIZE, setup->entries - 1);
    put_le16(request + NVME_RDMA_CONTROLLER_ID, setup->id ? setup->controller_id : 0);
    channel_connect(rdma->channel, request, sizeof request);
}

static void established(void *owner) {
    struct rdma_host_queue *rdma = owner;
    struct nvme_host_queue *queue = &rdma->queue;
    const struct queue_pair *pair = channel_pair(rdma->channel);
    uint16_t receives = pair->peer_data_bytes >= NVME_RDMA_CONTROLLER_RECEIVES + sizeof receives
                            ? get_le16(pair->peer_data + NVME_RDMA_CONTROLLER_RECEIVES)
                            : 0;
    /* Linux's host never reads the target's count of receives, so a target may leave it out. */
    queue->commands_max = min32(queue->setup.entries - 1U, receives ? receives : UINT32_MAX);
    queue->transfer_bytes_max =
        min32(registration_bytes_max(rdma->channel), NVME_HOST_TRANSFER_BYTES_MAX);
    (void)snprintf(queue->transport, sizeof queue->transport, "NVMe/RDMA on %s", pair->device_name);
    queue->setup.established(queue);
}

static void close_channel(struct nvme_host_queue *queue) {
    channel_close(rdma_of(queue)->channel, queue->error.code, queue->error.message);
}

static void closed(void *owner, int code, const char *reason) {
    struct rdma_host_queue *rdma = owner;
    const struct queue_pair *pair = channel_pair(rdma->channel);
    uint16_t status = pair->rejected && pair->peer_data_bytes >= NVME_RDMA_REJECT_BYTES
                          ? get_le16(pair->peer_data + NVME_RDMA_REJECT_STATUS)
                          : 0;
    struct error rejection;
    if (status == NVME_RDMA_NO_RESOURCES)
        fail(&rejection, EBUSY, "the target has no resources for another queue");
    else
        fail(&rejection, code, "the target rejected the queue with status %u", status);
    nvme_host_queue_closed(&rdma->queue, status ? rejection.code : code,
                           status ? rejection.message : reason);
}

static void destroy(struct nvme_host_queue *queue) {
    channel_destroy(rdma_of(queue)->channel);
    free(rdma_of(queue));
}

struct nvme_host_queue *nvme_dial_rdma(const struct nvme_host_queue_setup *setup,
                                       struct error *error) {
    static const struct channel_handler handler = {resolved, established, received, closed};
    static const struct nvme_host_mover mover = {start, release, close_channel, destroy, NULL};
    const struct nvme_route *route = setup->route;
    struct rdma_host_queue *rdma = calloc(1, sizeof *rdma);
    if (!rdma) {
        fail_errno(error, "cannot connect");
        return NULL;
    }
    nvme_host_queue_init(&rdma->queue, &mover, setup);
    rdma->queue.setup.capsule_bytes = min32(setup->capsule_bytes, CAPSULE_BYTES_MAX);
    for (size_t i = 0; i < array_length(rdma->slots); i++)
        rdma->slots[i] = (struct rdma_host_slot){
            .rdma = rdma,
            .slot = &rdma->queue.slots[i],
            .work = {.compose = compose, .done = command_sent},
            .registration = {.segments_max = 1,
                             .ready = registration_ready,
                             .deregistered = registration_released},
        };
    struct channel_demand demand = {
        .credits = setup->entries,
        .receive_bytes = NVME_COMPLETION_BYTES,
        .send_bytes = NVME_ENTRY_BYTES + rdma->queue.setup.capsule_bytes,
        .usual_send_bytes = setup->id ? 0 : NVME_ENTRY_BYTES,
        .pool_bytes = setup->id ? BOUNCE_POOL_BYTES : 0,
        .is_client = true,
    };
    rdma->channel = channel_dial(route->loop, route->provider, &route->address, &route->origin,
                                 &demand, &handler, rdma, error);
    if (rdma->channel)
        return &rdma->queue;
    free(rdma);
    return NULL;
}
