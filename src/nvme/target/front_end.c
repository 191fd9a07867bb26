/* NVMe as a front end of the block layer: starting tasks, and what the block layer calls. */
#include "block/session/paths.h"
#include "block/task/routes.h"
#include "nvme/target/engine.h"
#include "nvme/target/task.h"

/* A host sends a command again as soon as it hears that the server was busy. */
#define BUSY_DELAY_NS (10 * MILLISECOND_NS)

/* ---- Steps ---- */

/* The host may have sent that data just before it gave the controller up. */
static void step_done(struct nvme_command *command, enum step_result result) {
    struct block_task *task = command->task;
    if (task->wire_state == WIRE_RECEIVING && !nvme_queue_may_write(command->queue))
        result = STEP_LOST;
    task_step_done(task, result);
}

/* A command's in-capsule data is all of its data, so this is never for that. */
static void receive_data(struct block_task *task, uint8_t *buffer, uint32_t offset_bytes,
                         uint32_t length_bytes) {
    struct nvme_command *command = nvme_command_of(task);
    if (command->paired)
        nvme_fused_receive(task, buffer, offset_bytes, length_bytes);
    else
        command->queue->mover->receive(command, buffer, offset_bytes, length_bytes);
}

static void send_data(struct block_task *task, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    struct nvme_command *command = nvme_command_of(task);
    command->queue->mover->send(command, data, offset_bytes, length_bytes, with_status);
}

static void respond(struct block_task *task) {
    struct nvme_command *command = nvme_command_of(task);
    if (command->paired) {
        nvme_fused_respond(task);
        return;
    }
    command->status = task->result == BLOCK_OK ? NVME_SUCCESS : nvme_task_status(task);
    command->is_put_off = nvme_task_was_busy(task);
    if (command->is_put_off)
        task_step_done(task, STEP_OK);
    else
        command->queue->mover->respond(command);
}

static bool cancel(struct block_task *task) {
    struct nvme_command *command = nvme_command_of(task);
    return command->paired ? nvme_fused_cancel(task) : command->queue->mover->cancel(command);
}

static bool allows_zero_copy(struct block_task *task, uint8_t *memory, uint64_t memory_bytes,
                             uint64_t offset_bytes, uint32_t length_bytes) {
    struct nvme_queue *queue = nvme_command_of(task)->queue;
    return queue->mover->allows_zero_copy(queue, memory, memory_bytes, offset_bytes, length_bytes);
}

/* ---- The end of a task ---- */

static void answer_put_off(struct timer *timer) {
    struct nvme_queue *queue = container_of(timer, struct nvme_queue, put_off_timer);
    for (struct list_node *node; (node = list_pop(&queue->put_off_commands));)
        nvme_respond(container_of(node, struct nvme_command, node));
}

static void put_off(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    list_append(&queue->put_off_commands, &command->node);
    if (!queue->put_off_timer.running)
        timer_start(queue->shard->loop, &queue->put_off_timer, BUSY_DELAY_NS);
}

static void count_traffic(struct nvme_queue *queue, const struct nvme_command *command) {
    struct nvme_traffic *traffic = &queue->traffic;
    uint16_t status = command->status & NVME_STATUS_MASK;
    if (status) {
        nvme_count(&traffic->media_errors, status == NVME_READ_ERROR || status == NVME_WRITE_FAULT);
    } else if (command->entry[NVME_OPCODE] == NVME_READ) {
        nvme_count(&traffic->reads, 1);
        nvme_count(&traffic->read_bytes, command->data_bytes);
    } else if (command->entry[NVME_OPCODE] == NVME_WRITE) {
        nvme_count(&traffic->writes, 1);
        nvme_count(&traffic->written_bytes, command->data_bytes);
    }
}

static void release(UNUSED struct block_session *session, void *released) {
    struct nvme_command *command = released;
    struct nvme_queue *queue = command->queue;
    count_traffic(queue, command);
    command->task = NULL;
    queue->task_count--;
    if (!list_is_empty(&queue->parked_commands))
        loop_defer(queue->shard->loop, &queue->unpark);
    if (command->paired)
        nvme_command_free(command->paired);
    if (command->is_put_off && queue->phase != QUEUE_CLOSING)
        put_off(command);
    else
        nvme_command_free(command);
}

static void describe(const struct block_task *task, struct block_trace_record *record) {
    const struct nvme_command *command = nvme_command_of(task);
    uint16_t status = nvme_task_status(task) & NVME_STATUS_MASK;
    record->operation = nvme_operation_name(command);
    record->is_nvme = true;
    record->disk_number = (uint16_t)nvme_dword(command, NVME_NSID);
    record->bytes = command->data_bytes;
    record->status = (uint8_t)(status ? max32(status & 0xff, 1) : 0);
    record->status_detail = status;
}

/* ---- The start of a task ---- */

static struct path *path_of(struct block_session *session, const struct nvme_command *command) {
    uint32_t nsid = nvme_dword(command, NVME_NSID);
    return nsid <= NVME_NSID_MAX ? path_find(session, (uint16_t)nsid) : &session->absent;
}

/* A fused pair keeps its data itself. Any other command hands its buffer over to the task. */
static inline void start(struct nvme_command *command, const uint8_t *capsule_data) {
    struct nvme_queue *queue = command->queue;
    struct block_session *session = queue->session;
    bool has_first_data = command->is_in_capsule && !command->paired && queue->id;
    struct block_task *task = task_create(session, command, has_first_data ? capsule_data : NULL,
                                          has_first_data ? command->data_bytes : 0);
    if (task->first_buffer)
        command->capsule_buffer = NULL;
    queue->task_count++;
    command->task = task;
    command->step_done = step_done;
    command->is_put_off = false;
    task->tag = get_le16(command->entry + NVME_COMMAND_ID);
    task->path = path_of(session, command);
    if (!task->path) {
        task->path = &session->absent;
        task_end(task, BLOCK_BUSY);
    }
    if (command->parked.is_listed && !route_unpark(task, &command->parked))
        task_end(task, BLOCK_BUSY);
    task_start(task);
}

static void unpark(struct deferred *deferred) {
    struct nvme_queue *queue = container_of(deferred, struct nvme_queue, unpark);
    while (queue->phase != QUEUE_CLOSING && queue->task_count < queue->tasks_max &&
           !list_is_empty(&queue->parked_commands))
        start(container_of(list_pop(&queue->parked_commands), struct nvme_command, node), NULL);
}

/* Any other write has yet to fetch its data, which it cannot do once its host has given up. */
static void park(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    if (queue->id && command->entry[NVME_OPCODE] == NVME_WRITE_ZEROES) {
        struct path *path = path_of(queue->session, command);
        if (!path) {
            command->status = NVME_INTERNAL_PATH_ERROR;
            put_off(command);
            return;
        }
        path_update(path);
        if (path->disk)
            route_park(path, &command->parked, nvme_block_range(command, path));
    }
    list_append(&queue->parked_commands, &command->node);
}

void nvme_drop_parked_commands(struct nvme_queue *queue) {
    list_each (node, &queue->parked_commands) {
        struct nvme_command *command = container_of(node, struct nvme_command, node);
        if (command->parked.is_listed)
            route_drop_parked(queue->session, &command->parked);
    }
    nvme_commands_drop(&queue->parked_commands);
}

/* A queue has fewer tasks than entries only if it takes no in-capsule data. A command that waits
 * for one then costs little more than its entry, so the depth need not shrink with the memory. */
void nvme_task_start(struct nvme_command *command, const uint8_t *capsule_data) {
    struct nvme_queue *queue = command->queue;
    if (queue->task_count < queue->tasks_max && list_is_empty(&queue->parked_commands))
        start(command, capsule_data);
    else
        park(command);
}

/* ---- Sessions ---- */

/* Linux fails a command after five refusals, unless it has native multipath. A limit needs none:
 * commands keep ending, and Linux shares a queue out among the namespaces that want it. */
static bool may_refuse(const struct block_task *task) {
    return task->path->io_channel->is_frozen && nvme_command_of(task)->queue->has_multipath;
}

static const struct block_front_end front_end = {
    .dispatch = nvme_dispatch,
    .receive = receive_data,
    .send = send_data,
    .respond = respond,
    .cancel = cancel,
    .allows_zero_copy = allows_zero_copy,
    .release = release,
    .written_range = nvme_written_range,
    .may_refuse = may_refuse,
    .describe = describe,
    .reasons = {.other_disk = "one of its namespaces now leads to another disk",
                .other_file = "one of its namespaces now leads to another file or device",
                .no_memory_for_map = "there is no memory for its new namespaces"},
};

bool nvme_session_open(struct nvme_queue *queue) {
    const struct host_access *access = &queue->host.access;
    queue->has_multipath = queue->controller->has_read_ana_log;
    struct block_session_options options = {
        .front_end = &front_end,
        .context = queue,
        .shard = queue->shard,
        .peer = &queue->peer,
        .pool = queue->pool,
        .account = &queue->account,
        .commands_max = queue->tasks_max,
        .first_data_bytes_max = queue->capsule_bytes,
        .is_stream = !queue->channel,
        .target = access->target,
        .portal = access->portal,
        .map = &access->rule->map,
        .host_kind = REGISTRANT_WHOLE_HOST,
        .host_name = queue->host.name,
        .route = queue->controller->id,
    };
    memcpy(options.host_id, queue->host.port_id, sizeof options.host_id);
    queue->unpark.run = unpark;
    queue->put_off_timer.expired = answer_put_off;
    queue->session = block_session_open(queue->service->server, &options);
    return queue->session != NULL;
}
