/* The TCP data mover: sets up a connection, reserves its memory, sends, and closes it. */
#include "nvme/target/tcp.h"

#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define POOL_BYTES (16 * MIB) /* the most that a pool grows to */
#define CAPSULE_BYTES (16 * KIB)
#define ZERO_COPY_BYTES_MAX (32 * KIB)
#define HOST_DATA_TIMEOUT_NS (20 * SECOND_NS)

/* Until Connect: the stream, its buffers and a command or two. */
#define LOGIN_BYTES (32 * KIB)

enum { QUEUE_COUNT_MIN = 16, ADMIN_TASKS = 1, TASKS_MIN = 4 };

static const struct nvme_mover tcp_mover;

/* ---- Memory ---- */

static size_t io_queue_bytes(uint32_t entries, uint32_t tasks_max, uint32_t capsule_bytes) {
    return LOGIN_BYTES + nvme_queue_bytes(&tcp_mover, false, entries, tasks_max, capsule_bytes);
}

/* A host keeps the depth of its first connection for good, so that never shrinks. A host whose
 * queues would not all fit gets fewer, and with only one left, smaller capsules. */
static struct nvme_queue_plan plan(struct nvme_queue *admin) {
    size_t allowance_bytes = memory_allowance_bytes(&admin->account);
    uint32_t entries = NVME_QUEUE_ENTRIES_MAX, capsule_bytes = CAPSULE_BYTES;
    size_t queue_bytes = io_queue_bytes(entries, entries, capsule_bytes) + POOL_ROW_BYTES;
    while (capsule_bytes && queue_bytes > allowance_bytes) {
        capsule_bytes = capsule_bytes > PAGE_BYTES ? capsule_bytes / 2 : 0;
        queue_bytes = io_queue_bytes(entries, entries, capsule_bytes) + POOL_ROW_BYTES;
    }
    size_t count =
        min_size(nvme_queue_count(admin, QUEUE_COUNT_MIN), allowance_bytes / queue_bytes);
    return (struct nvme_queue_plan){(uint16_t)max_size(count, 1), (uint16_t)entries, capsule_bytes};
}

/* Returns the queue's reservation, of which `fixed_bytes` is the fixed part of its pool. */
static size_t fit_io_queue(struct nvme_queue *queue, size_t *fixed_bytes) {
    size_t allowance_bytes = memory_allowance_bytes(&queue->account);
    queue->tasks_max = queue->entries;
    size_t size_bytes = io_queue_bytes(queue->entries, queue->tasks_max, queue->capsule_bytes);
    *fixed_bytes =
        size_bytes + POOL_ROW_BYTES <= allowance_bytes ? POOL_ROW_BYTES : GROWTH_FIXED_BYTES_MIN;
    while (!queue->capsule_bytes && queue->tasks_max > TASKS_MIN &&
           size_bytes + *fixed_bytes > allowance_bytes) {
        queue->tasks_max /= 2;
        size_bytes = io_queue_bytes(queue->entries, queue->tasks_max, 0);
    }
    return size_bytes + *fixed_bytes;
}

/* A controller offers at least one I/O queue, even if that exceeds its allowance. */
static bool has_room_for_io_queue(struct nvme_queue *admin, struct error *error) {
    size_t least_bytes =
        io_queue_bytes(NVME_QUEUE_ENTRIES_MAX, TASKS_MIN, 0) + GROWTH_FIXED_BYTES_MIN;
    return memory_has_room(&admin->account, least_bytes, error);
}

/* An admin queue's tasks move no data, so its pool is never used. */
static bool open_queue(struct nvme_queue *queue, struct error *error) {
    struct pool_growth *growth = &nvme_tcp_queue_of(queue)->growth;
    size_t fixed_bytes = GROWTH_FIXED_BYTES_MIN;
    queue->tasks_max = ADMIN_TASKS;
    size_t size_bytes = queue->id ? fit_io_queue(queue, &fixed_bytes)
                                  : LOGIN_BYTES + nvme_queue_bytes(&tcp_mover, true, queue->entries,
                                                                   ADMIN_TASKS, 0);
    if (!memory_reserve(&queue->account, size_bytes, error) ||
        (!queue->id && !queue->is_discovery && !has_room_for_io_queue(queue, error)))
        return false;
    *growth = (struct pool_growth){.account = &queue->account, .use = MEMORY_FOR_TRANSFERS};
    queue->pool = growing_pool_create(growth, fixed_bytes, POOL_BYTES);
    return queue->pool || fail(error, ENOMEM, "the server is out of memory");
}

static void trim(struct nvme_queue *queue) {
    pool_trim(queue->pool);
}

/* ---- Sending ---- */

static bool is_lost(struct nvme_command *command) {
    if (!command->queue->has_mover_closed)
        return false;
    nvme_step_done(command, STEP_LOST);
    return true;
}

static void send_response(struct nvme_command *command) {
    uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_RESPONSE};
    nvme_write_completion(command, header + NVME_PDU_COMMON_BYTES);
    nvme_pdu_send(&nvme_tcp_queue_of(command->queue)->pdus, header, NULL, 0, 0);
}

static void respond(struct nvme_command *command) {
    if (is_lost(command))
        return;
    send_response(command);
    nvme_step_done(command, STEP_OK);
}

static void data_sent(struct stream_marker *marker, bool written) {
    nvme_step_done(&container_of(marker, struct nvme_tcp_command, sent)->command,
                   written ? STEP_OK : STEP_LOST);
}

/* Without flow control, the last data may stand for a response that has nothing to tell. */
static void send_data(struct nvme_command *base, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    struct nvme_tcp_command *command = nvme_tcp_command_of(base);
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(base->queue);
    if (is_lost(base))
        return;
    bool omits_response = with_status && !tcp->queue.has_flow_control && !base->result;
    uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_CONTROLLER_DATA};
    if (with_status || offset_bytes + length_bytes == base->data_bytes)
        header[NVME_PDU_FLAGS] = NVME_PDU_LAST | (omits_response ? NVME_PDU_SUCCESS : 0);
    memcpy(header + NVME_PDU_COMMAND_ID, base->entry + NVME_COMMAND_ID, 2);
    put_le32(header + NVME_PDU_DATA_OFFSET, offset_bytes);
    put_le32(header + NVME_PDU_DATA_LENGTH, length_bytes);
    nvme_pdu_send(&tcp->pdus, header, &(struct iovec){(void *)data, length_bytes}, 0, length_bytes);
    if (with_status && !omits_response)
        send_response(base);
    command->sends_status = with_status;
    command->sent.reached = data_sent;
    stream_mark(tcp->pdus.stream, &command->sent);
}

/* A digest would be wrong if the bytes changed between its computation and the send. And the kernel
 * reads a long run of uncached memory so slowly that it is quicker to copy that to a window first.
 */
static bool allows_zero_copy(struct nvme_queue *queue, UNUSED uint8_t *memory,
                             UNUSED uint64_t memory_bytes, UNUSED uint64_t offset_bytes,
                             uint32_t length_bytes) {
    return length_bytes <= ZERO_COPY_BYTES_MAX && !nvme_tcp_queue_of(queue)->pdus.data_digest;
}

/* ---- Cancelling and closing ---- */

static void end_cancelled(struct deferred *deferred) {
    struct nvme_tcp_queue *tcp = container_of(deferred, struct nvme_tcp_queue, end_cancelled);
    for (struct list_node *node; (node = list_pop(&tcp->cancelled));)
        nvme_step_done(&container_of(node, struct nvme_tcp_command, node)->command, STEP_LOST);
}

/* PDUs that are queued cannot be taken back, so a send runs to its end. */
static bool cancel(struct nvme_command *base) {
    struct nvme_tcp_command *command = nvme_tcp_command_of(base);
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(base->queue);
    if (list_is_linked(&command->sent.node))
        return !command->sends_status;
    if (list_is_linked(&command->node)) {
        nvme_tcp_stop_receiving(command);
        list_append(&tcp->cancelled, &command->node);
        loop_defer(tcp->queue.shard->loop, &tcp->end_cancelled);
    }
    return true;
}

static bool tick(struct nvme_queue *queue) {
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(queue);
    uint64_t now_ns = loop_now_ns(queue->shard->loop);
    list_each (node, &tcp->receiving)
        if (now_ns - container_of(node, struct nvme_tcp_command, node)->progress_ns >=
            HOST_DATA_TIMEOUT_NS)
            nvme_queue_fail(queue, "it stopped sending the data of a write");
    return !list_is_empty(&tcp->receiving);
}

static void close_stream(struct nvme_queue *queue) {
    stream_close(nvme_tcp_queue_of(queue)->pdus.stream, ECONNABORTED);
}

static void destroy(struct nvme_queue *queue) {
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(queue);
    deferred_cancel(&tcp->end_cancelled);
    growing_pool_destroy(&tcp->growth);
    memory_close(&queue->account);
    free(tcp);
}

static const struct nvme_mover tcp_mover = {
    .protocol = PROTOCOL_NVME_TCP,
    .name = "nvme-tcp",
    .command_bytes = sizeof(struct nvme_tcp_command),
    .sgl_support = NVME_SGLS_SUPPORTED | NVME_SGLS_OFFSETS | NVME_SGLS_TRANSPORT,
    .plan = plan,
    .open = open_queue,
    .receive = nvme_tcp_receive,
    .send = send_data,
    .respond = respond,
    .cancel = cancel,
    .allows_zero_copy = allows_zero_copy,
    .tick = tick,
    .trim = trim,
    .close = close_stream,
    .destroy = destroy,
};

/* A host that has closed its connection may have sent its writes again by another already. */
void nvme_serve_socket(struct nvme_service *service, struct shard *shard, int fd,
                       const struct address *local, const struct address *remote) {
    struct error error = {ENOMEM, "out of memory"};
    struct nvme_tcp_queue *tcp = calloc(1, sizeof *tcp);
    struct nvme_queue *queue = tcp ? &tcp->queue : NULL;
    if (!tcp || !memory_open(&queue->account, shard, &queue->peer, remote, 1, LOGIN_BYTES, &error))
        close(fd);
    else
        nvme_pdu_stream_open(&tcp->pdus, shard->loop, fd, false, &nvme_tcp_pdu_handler, tcp);
    if (!tcp || !tcp->pdus.stream) {
        log_warning("refused a connection from %s: %s", address_text(remote).text, error.message);
        if (tcp)
            memory_close(&queue->account);
        free(tcp);
        return;
    }
    list_init(&tcp->receiving);
    list_init(&tcp->cancelled);
    tcp->end_cancelled.run = end_cancelled;
    queue->host.local = *local;
    queue->host.remote = *remote;
    nvme_queue_start(queue, &tcp_mover, service, shard);
    stream_drop_input_at_close(tcp->pdus.stream);
}
