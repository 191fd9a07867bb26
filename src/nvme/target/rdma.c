/* The RDMA data mover. Capsules travel in Sends, and other data by RDMA WRITE and READ.
 *
 * A command keeps its place in the queue until the Send of its response has completed. The host may
 * have sent its next command by then, and that waits in its receive buffer. */
#include "nvme/target/rdma_sizes.h"

#include "base/log.h"
#include "base/login_failures.h"
#include "nvme/target/controller.h"

#include <errno.h>
#include <stdlib.h>

struct rdma_queue {
    struct nvme_queue queue;
    struct channel *channel;
    struct rdma_queue_size size;
    uint16_t requested_id;
};

struct rdma_command {
    struct nvme_command command;
    struct channel_work work;
    struct remote_segment remote;
};

static struct rdma_queue *rdma_of(struct nvme_queue *queue) {
    return container_of(queue, struct rdma_queue, queue);
}

static struct rdma_command *rdma_command_of(struct nvme_command *command) {
    return container_of(command, struct rdma_command, command);
}

/* ---- The engine's steps ---- */

static uint32_t compose_response(struct channel_work *work, uint8_t *message) {
    nvme_write_completion(&container_of(work, struct rdma_command, work)->command, message);
    return NVME_COMPLETION_BYTES;
}

static void work_done(struct channel_work *work, bool complete) {
    nvme_step_done(&container_of(work, struct rdma_command, work)->command,
                   complete ? STEP_OK : STEP_LOST);
}

static void start_step(struct nvme_command *command, enum channel_transfer transfer, uint8_t *local,
                       uint32_t offset_bytes, uint32_t length_bytes, bool with_status) {
    struct rdma_queue *rdma = rdma_of(command->queue);
    struct channel_work *work = &rdma_command_of(command)->work;
    if (command->queue->has_mover_closed) {
        nvme_step_done(command, STEP_LOST);
        return;
    }
    work->transfer = transfer;
    work->local = local;
    work->length_bytes = length_bytes;
    work->segments = &rdma_command_of(command)->remote;
    work->remote_offset_bytes = offset_bytes;
    work->compose = with_status ? compose_response : NULL;
    work->done = work_done;
    channel_submit(rdma->channel, work);
}

static void receive_data(struct nvme_command *command, uint8_t *buffer, uint32_t offset_bytes,
                         uint32_t length_bytes) {
    start_step(command, TRANSFER_READ, buffer, offset_bytes, length_bytes, false);
}

static void send_data(struct nvme_command *command, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    start_step(command, TRANSFER_WRITE, (uint8_t *)data, offset_bytes, length_bytes, with_status);
}

static void respond(struct nvme_command *command) {
    start_step(command, TRANSFER_NONE, NULL, 0, 0, true);
}

static bool cancel(struct nvme_command *command) {
    return channel_cancel(rdma_of(command->queue)->channel, &rdma_command_of(command)->work);
}

static bool allows_zero_copy(struct nvme_queue *queue, uint8_t *memory, uint64_t memory_bytes,
                             uint64_t offset_bytes, uint32_t length_bytes) {
    return channel_allows_zero_copy(rdma_of(queue)->channel, memory, memory_bytes, offset_bytes,
                                    length_bytes);
}

/* ---- Receiving ---- */

static void read_keyed_descriptor(struct rdma_command *rdma_command) {
    struct nvme_command *command = &rdma_command->command;
    const uint8_t *entry = command->entry;
    command->data_bytes = get_le32(entry + NVME_SGL_LENGTH) & 0xffffff;
    rdma_command->remote = (struct remote_segment){.address = get_le64(entry + NVME_SGL_ADDRESS),
                                                   .key = get_le32(entry + NVME_SGL_KEY),
                                                   .length_bytes = command->data_bytes};
    /* A descriptor of no bytes has no key. */
    rdma_command->work.invalidates =
        entry[NVME_SGL_TYPE] == NVME_SGL_KEYED_INVALIDATE && command->data_bytes;
    rdma_command->work.invalidate_key = rdma_command->remote.key;
}

/* Returns the command's data, or NULL if it has none or is refused. */
static const uint8_t *read_capsule_descriptor(struct nvme_command *command,
                                              const struct channel_message *message) {
    uint64_t offset_bytes = get_le64(command->entry + NVME_SGL_ADDRESS);
    uint32_t length_bytes = get_le32(command->entry + NVME_SGL_LENGTH);
    uint32_t carried_bytes = message->length_bytes - NVME_ENTRY_BYTES;
    if (!length_bytes)
        return NULL;
    if (offset_bytes > carried_bytes)
        nvme_refuse(command, NVME_SGL_OFFSET_INVALID);
    else if (length_bytes > carried_bytes - offset_bytes)
        nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
    if (command->status)
        return NULL;
    command->data_bytes = length_bytes;
    command->is_in_capsule = true;
    return message->bytes + NVME_ENTRY_BYTES + offset_bytes;
}

static bool received(void *owner, const struct channel_message *message) {
    struct nvme_queue *queue = owner;
    if (message->length_bytes < NVME_ENTRY_BYTES) {
        nvme_queue_fail(queue, "it sent a capsule that is shorter than a command");
        return true;
    }
    struct nvme_command *command = nvme_command_take(queue, message->bytes);
    if (!command)
        return false;
    const uint8_t *capsule_data = NULL;
    unsigned type = command->entry[NVME_SGL_TYPE];
    rdma_command_of(command)->work.invalidates = false;
    if (type == NVME_SGL_KEYED || type == NVME_SGL_KEYED_INVALIDATE)
        read_keyed_descriptor(rdma_command_of(command));
    else if (type == NVME_SGL_IN_CAPSULE)
        capsule_data = read_capsule_descriptor(command, message);
    else if (get_le32(command->entry + NVME_SGL_LENGTH))
        nvme_refuse(command, NVME_SGL_TYPE_INVALID);
    nvme_command_submit(command, capsule_data);
    return true;
}

static void command_freed(struct nvme_queue *queue) {
    channel_resume(rdma_of(queue)->channel);
}

/* ---- Lifetime ---- */

static struct nvme_queue_plan plan(struct nvme_queue *admin) {
    return rdma_plan_queues(admin, channel_pair(rdma_of(admin)->channel));
}

/* The queue's memory was reserved before it was accepted. */
static bool open_queue(struct nvme_queue *queue, struct error *error) {
    const struct rdma_queue *rdma = rdma_of(queue);
    if (queue->id != rdma->requested_id || queue->entries > rdma->size.entries)
        return fail(error, EINVAL,
                    "its Connect is for queue %u with %u entries, but it asked RDMA/CM for queue "
                    "%u with %u",
                    queue->id, queue->entries, rdma->requested_id, rdma->size.entries);
    if (queue->id && queue->capsule_bytes > rdma->size.capsule_bytes)
        return fail(error, EAGAIN,
                    "it asked RDMA/CM for a queue of another controller, which takes less "
                    "in-capsule data");
    return queue->id || queue->is_discovery ||
           rdma_check_plan(queue, channel_pair(rdma->channel), error);
}

static void close_channel(struct nvme_queue *queue) {
    channel_close(rdma_of(queue)->channel, ECONNABORTED, queue->close_reason);
}

static void closed(void *owner, int code, const char *reason) {
    nvme_queue_mover_closed(owner, code, reason);
}

static void destroy(struct nvme_queue *queue) {
    channel_destroy(rdma_of(queue)->channel);
    memory_close(&queue->account);
    free(rdma_of(queue));
}

static const struct nvme_mover rdma_mover = {
    .protocol = PROTOCOL_NVME_RDMA,
    .name = "nvme-rdma",
    .command_bytes = sizeof(struct rdma_command),
    .sgl_support = NVME_SGLS_SUPPORTED | NVME_SGLS_KEYED | NVME_SGLS_OFFSETS,
    .plan = plan,
    .open = open_queue,
    .receive = receive_data,
    .send = send_data,
    .respond = respond,
    .cancel = cancel,
    .allows_zero_copy = allows_zero_copy,
    .command_freed = command_freed,
    .close = close_channel,
    .destroy = destroy,
};

/* ---- Accepting ---- */

/* A refusal's `code` is the status that the host is given. */
static void reject(struct queue_pair *pair, const struct error *refusal) {
    uint8_t private_data[NVME_RDMA_REJECT_BYTES] = {0};
    log_warning("refused an NVMe connection from %s: %s", address_text(&pair->remote).text,
                refusal->message);
    login_failure_add(LOGIN_OVER_NVME_RDMA);
    put_le16(private_data + NVME_RDMA_REJECT_STATUS, (uint16_t)refusal->code);
    channel_refuse(pair, private_data, sizeof private_data);
}

static bool check_request(const struct queue_pair *pair, struct error *refusal) {
    const uint8_t *request = pair->peer_data;
    if (pair->peer_data_bytes < NVME_RDMA_PRIVATE_BYTES)
        return fail(refusal, NVME_RDMA_INVALID_LENGTH,
                    "it sent no request for a queue; this port serves NVMe alone");
    if (get_le16(request + NVME_RDMA_FORMAT))
        return fail(refusal, NVME_RDMA_INVALID_FORMAT,
                    "its request has an unknown format; this port serves NVMe alone");
    unsigned id = get_le16(request + NVME_RDMA_QUEUE_ID);
    unsigned commands = get_le16(request + NVME_RDMA_HOST_QUEUE_SIZE);
    unsigned receives = get_le16(request + NVME_RDMA_HOST_RECEIVES);
    if (id > NVME_IO_QUEUES_MAX)
        return fail(refusal, NVME_RDMA_INVALID_QUEUE_ID, "it asks for queue %u, and the last is %d",
                    id, NVME_IO_QUEUES_MAX);
    if (!commands || commands >= NVME_QUEUE_ENTRIES_MAX)
        return fail(refusal, NVME_RDMA_INVALID_QUEUE_SIZE,
                    "a queue has 2 to %d entries, and it asks for %u", NVME_QUEUE_ENTRIES_MAX,
                    commands + 1);
    if (receives < commands)
        return fail(refusal, NVME_RDMA_INVALID_RECEIVES,
                    "it has %u receives for the responses to %u commands", receives, commands);
    if (!pair->peer_reads_in)
        return fail(refusal, NVME_RDMA_INVALID_IRD, "it takes no RDMA READ, and writes need those");
    return true;
}

static bool adopt(struct rdma_queue *rdma, struct nvme_service *service, struct shard *shard,
                  struct queue_pair *pair, struct error *error) {
    static const struct channel_handler handler = {.received = received, .closed = closed};
    static const uint8_t no_resources[NVME_RDMA_REJECT_BYTES] = {[NVME_RDMA_REJECT_STATUS] =
                                                                     NVME_RDMA_NO_RESOURCES};
    struct nvme_queue *queue = &rdma->queue;
    if (!channel_open_account(&queue->account, shard, &queue->peer, pair, error))
        return false;
    rdma->requested_id = get_le16(pair->peer_data + NVME_RDMA_QUEUE_ID);
    rdma->size.is_admin = !rdma->requested_id;
    rdma->size.entries = get_le16(pair->peer_data + NVME_RDMA_HOST_QUEUE_SIZE) + 1U;
    /* The receives must be posted before Connect can say whose queue this is. */
    if (!rdma->size.is_admin)
        rdma->size.capsule_bytes =
            nvme_promised_capsule_bytes(service, PROTOCOL_NVME_RDMA, &pair->remote,
                                        get_le16(pair->peer_data + NVME_RDMA_CONTROLLER_ID));
    struct channel_demand demand = rdma_fit_queue(&rdma->size, &rdma_mover, &queue->account, pair);
    demand.rejection = no_resources;
    demand.rejection_bytes = sizeof no_resources;
    rdma->channel = channel_adopt(shard->loop, pair, &demand, &handler, queue, error);
    if (!rdma->channel)
        memory_close(&queue->account);
    return rdma->channel != NULL;
}

void nvme_serve_queue_pair(struct nvme_service *service, struct shard *shard,
                           struct queue_pair *pair) {
    struct error refusal = {0, "the server is out of memory"};
    if (!check_request(pair, &refusal)) {
        reject(pair, &refusal);
        return;
    }
    struct rdma_queue *rdma = calloc(1, sizeof *rdma);
    if (!rdma || !adopt(rdma, service, shard, pair, &refusal)) {
        refusal.code = NVME_RDMA_NO_RESOURCES;
        reject(pair, &refusal);
        free(rdma);
        return;
    }
    struct nvme_queue *queue = &rdma->queue;
    queue->host.local = pair->local;
    queue->host.remote = pair->remote;
    queue->channel = rdma->channel;
    queue->pool = channel_pool(rdma->channel);
    queue->tasks_max = rdma->size.tasks_max;
    nvme_queue_start(queue, &rdma_mover, service, shard);
    uint8_t private_data[NVME_RDMA_PRIVATE_BYTES] = {0};
    put_le16(private_data + NVME_RDMA_CONTROLLER_RECEIVES, (uint16_t)rdma->size.entries);
    channel_accept(rdma->channel, private_data, sizeof private_data);
}

uint32_t nvme_rdma_depth(const char *device_name, const struct device_limits *limits) {
    return rdma_entries_max(&rdma_mover, NULL,
                            &(struct queue_pair){.device_name = device_name, .limits = *limits});
}
