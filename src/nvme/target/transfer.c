/* Runs admin and fabrics commands, which are not tasks of the block layer.
 *
 * One with nothing to move is served at once, so a Keep Alive waits for nothing. The others take
 * turns. Their data is on the heap, and passes through a window if the mover needs it in the pool.
 */
#include "nvme/target/engine.h"

#include <stdlib.h>

/* What the queue's reservation covers. A longer reply is borrowed. */
enum { RESERVED_BYTES = NVME_TCP_CONTROL_DATA_BYTES };
#define BORROW_RETRY_NS (20 * MILLISECOND_NS)

static struct nvme_queue *queue_of(struct nvme_transfer *transfer) {
    return container_of(transfer, struct nvme_queue, transfer);
}

static bool is_reply(const struct nvme_command *command) {
    return nvme_direction(command->entry) == NVME_DATA_IN;
}

static void give_window(struct nvme_transfer *transfer) {
    if (transfer->window)
        pool_give(queue_of(transfer)->pool, transfer->window, transfer->window_bytes);
    transfer->window = NULL;
}

/* Returns the command whose turn it was. */
static struct nvme_command *end_turn(struct nvme_transfer *transfer) {
    struct nvme_command *command = transfer->command;
    struct nvme_queue *queue = command->queue;
    if (list_is_linked(&transfer->waiter.node))
        pool_cancel(queue->pool, &transfer->waiter);
    if (command->data_bytes > RESERVED_BYTES)
        memory_return_heap(&queue->account, command->data_bytes);
    free(transfer->data);
    transfer->data = NULL;
    transfer->command = NULL;
    command->step_done = NULL;
    loop_defer(queue->shard->loop, &transfer->proceed);
    return command;
}

static void finish_receiving(struct nvme_transfer *transfer) {
    struct nvme_command *command = transfer->command;
    bool is_answered = command->status || transfer->serve(command, transfer->data);
    end_turn(transfer);
    if (is_answered)
        nvme_respond(command);
}

static void step_done(struct nvme_command *command, enum step_result result) {
    struct nvme_queue *queue = command->queue;
    struct nvme_transfer *transfer = &queue->transfer;
    if (transfer->window && !is_reply(command))
        memcpy(transfer->data + transfer->moved_bytes, transfer->window, transfer->window_bytes);
    transfer->moved_bytes += transfer->window_bytes;
    command->step_done = NULL;
    give_window(transfer);
    if (result == STEP_CORRUPT)
        command->status = NVME_TRANSIENT_TRANSPORT_ERROR;
    bool is_whole = transfer->moved_bytes == command->data_bytes;
    if (result == STEP_LOST || queue->phase == QUEUE_CLOSING || (is_whole && is_reply(command)))
        nvme_command_free(end_turn(transfer));
    else if (is_whole || command->status)
        finish_receiving(transfer);
    else
        loop_defer(queue->shard->loop, &transfer->proceed);
}

static void start_step(struct nvme_transfer *transfer) {
    struct nvme_command *command = transfer->command;
    const struct nvme_mover *mover = command->queue->mover;
    uint32_t offset_bytes = transfer->moved_bytes, length_bytes = transfer->window_bytes;
    uint8_t *bytes = transfer->window ? transfer->window : transfer->data + offset_bytes;
    command->step_done = step_done;
    if (!is_reply(command)) {
        mover->receive(command, bytes, offset_bytes, length_bytes);
        return;
    }
    if (transfer->window)
        memcpy(bytes, transfer->data + offset_bytes, length_bytes);
    mover->send(command, bytes, offset_bytes, length_bytes,
                offset_bytes + length_bytes == command->data_bytes);
}

static void window_granted(struct pool_waiter *waiter, uint8_t *buffer) {
    struct nvme_transfer *transfer = container_of(waiter, struct nvme_transfer, waiter);
    transfer->window = buffer;
    start_step(transfer);
}

static void move_more(struct nvme_transfer *transfer) {
    struct nvme_queue *queue = queue_of(transfer);
    transfer->window_bytes = transfer->command->data_bytes - transfer->moved_bytes;
    if (queue->mover->protocol == PROTOCOL_NVME_RDMA) {
        /* The pages of a window stay resident for as long as the queue. */
        transfer->window_bytes = min32(transfer->window_bytes, RESERVED_BYTES);
        transfer->waiter.size_bytes = transfer->window_bytes;
        transfer->window = pool_take(queue->pool, transfer->window_bytes, &transfer->waiter);
        if (!transfer->window)
            return;
    }
    start_step(transfer);
}

/* Linux does not repeat an admin command that fails. If that was a read of the ANA log, its paths
 * would keep their old states for good. So only a host that has not logged in is refused. */
static void handle_shortage(struct nvme_transfer *transfer, struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    if (queue->account.is_logged_in) {
        list_prepend(&transfer->commands, &command->node);
        timer_start(queue->shard->loop, &transfer->retry, BORROW_RETRY_NS);
    } else {
        command->status = NVME_INTERNAL_ERROR;
        nvme_respond(command);
    }
}

/* The command may be answered at once instead, or put back. */
static void begin_turn(struct nvme_transfer *transfer, struct nvme_command *command) {
    uint32_t length_bytes = command->data_bytes;
    if (length_bytes > RESERVED_BYTES &&
        !memory_borrow_heap(&command->queue->account, length_bytes)) {
        handle_shortage(transfer, command);
        return;
    }
    transfer->command = command;
    transfer->moved_bytes = 0;
    transfer->data = calloc(1, length_bytes);
    command->step_done = NULL;
    if (!transfer->data)
        command->status = NVME_INTERNAL_ERROR;
    else if (is_reply(command))
        transfer->serve(command, transfer->data);
    if (command->status)
        nvme_respond(end_turn(transfer));
}

static bool is_waiting(const struct nvme_transfer *transfer) {
    return transfer->command->step_done || list_is_linked(&transfer->waiter.node);
}

static void proceed(struct deferred *deferred) {
    struct nvme_transfer *transfer = container_of(deferred, struct nvme_transfer, proceed);
    if (queue_of(transfer)->phase == QUEUE_CLOSING)
        return;
    while (!transfer->command && !transfer->retry.running && !list_is_empty(&transfer->commands))
        begin_turn(transfer,
                   container_of(list_pop(&transfer->commands), struct nvme_command, node));
    if (transfer->command && !is_waiting(transfer))
        move_more(transfer);
}

static void retry(struct timer *timer) {
    proceed(&container_of(timer, struct nvme_transfer, retry)->proceed);
}

void nvme_transfer_init(struct nvme_queue *queue, nvme_server *serve) {
    queue->transfer.serve = serve;
    queue->transfer.waiter.granted = window_granted;
    queue->transfer.proceed.run = proceed;
    queue->transfer.retry.expired = retry;
    list_init(&queue->transfer.commands);
}

static bool has_possible_length(const struct nvme_command *command) {
    if (is_reply(command))
        return command->data_bytes <= NVME_REPLY_BYTES_MAX;
    if (nvme_direction(command->entry) == NVME_DATA_OUT)
        return command->data_bytes <= RESERVED_BYTES;
    return !command->data_bytes;
}

void nvme_transfer_start(struct nvme_command *command, const uint8_t *capsule_data) {
    struct nvme_transfer *transfer = &command->queue->transfer;
    if (!has_possible_length(command)) {
        nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
        nvme_respond(command);
    } else if (command->data_bytes && !command->is_in_capsule) {
        list_append(&transfer->commands, &command->node);
        loop_defer(command->queue->shard->loop, &transfer->proceed);
    } else if (transfer->serve(command, (uint8_t *)capsule_data)) {
        nvme_respond(command);
    }
}

/* A step in progress is left to the mover, which ends it before it has closed. */
void nvme_transfer_stop(struct nvme_queue *queue) {
    struct nvme_transfer *transfer = &queue->transfer;
    nvme_commands_drop(&transfer->commands);
    if (transfer->command && !transfer->command->step_done)
        nvme_command_free(end_turn(transfer));
    deferred_cancel(&transfer->proceed);
    timer_cancel(queue->shard->loop, &transfer->retry);
}
