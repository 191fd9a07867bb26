/* Sends each command that a mover submits to the code that serves it. */
#include "nvme/target/admin/admin.h"

static bool serve_fabrics(struct nvme_command *command, uint8_t *data) {
    switch (command->entry[NVME_FABRICS_TYPE]) {
    case NVME_AUTHENTICATION_SEND:
    case NVME_AUTHENTICATION_RECEIVE:
        return nvme_serve_authentication(command, data);
    case NVME_PROPERTY_GET:
    case NVME_PROPERTY_SET:
        if (command->queue->phase == QUEUE_AUTHENTICATING)
            return nvme_refuse(command, NVME_AUTHENTICATION_REQUIRED);
        return command->queue->id ? nvme_refuse(command, NVME_INVALID_OPCODE)
                                  : nvme_serve_property(command);
    default:
        return nvme_refuse(command, NVME_INVALID_OPCODE);
    }
}

/* A command that waited for its turn may find the queue in another phase, so that is checked here.
 */
bool nvme_serve_control(struct nvme_command *command, uint8_t *data) {
    const struct nvme_queue *queue = command->queue;
    bool is_fabrics = command->entry[NVME_OPCODE] == NVME_FABRICS;
    if (is_fabrics && command->entry[NVME_FABRICS_TYPE] == NVME_CONNECT)
        return nvme_serve_connect(command, data);
    if (queue->phase != QUEUE_AUTHENTICATING && queue->phase != QUEUE_CONNECTED)
        return nvme_refuse(command, NVME_SEQUENCE_ERROR);
    if (is_fabrics)
        return serve_fabrics(command, data);
    if (queue->phase == QUEUE_AUTHENTICATING)
        return nvme_refuse(command, NVME_AUTHENTICATION_REQUIRED);
    return queue->id ? nvme_refuse(command, NVME_SEQUENCE_ERROR) : nvme_serve_admin(command, data);
}

static void check_data(struct nvme_command *command) {
    if (!command->data_bytes)
        command->is_in_capsule = false;
    else if ((command->entry[NVME_FLAGS] & NVME_POINTER_MASK) != NVME_POINTER_IS_SGL)
        nvme_refuse(command, NVME_INVALID_FIELD);
    else if (command->is_in_capsule && nvme_direction(command->entry) != NVME_DATA_OUT)
        nvme_refuse(command, NVME_SGL_TYPE_INVALID);
    else if (command->is_in_capsule &&
             command->data_bytes > nvme_command_capsule_bytes_max(command))
        nvme_refuse(command, NVME_SGL_LENGTH_INVALID);
}

/* The timer runs only while the queue is busy, so an idle one costs no wake-up. */
static inline void note_activity(struct nvme_queue *queue) {
    queue->command_count++;
    queue->was_active = true;
    if (!queue->timer.running && queue->id && queue->phase == QUEUE_CONNECTED)
        timer_start(queue->shard->loop, &queue->timer, NVME_TICK_NS);
}

/* The host may have heard of a new namespace from an admin queue on another shard, which has moved
 * to the new catalog before this one. */
static inline void follow_catalog(struct nvme_queue *queue) {
    if (queue->catalog != queue->service->hosts.catalog && queue->phase == QUEUE_CONNECTED)
        queue->peer.reconfigure(&queue->peer);
}

void nvme_command_submit(struct nvme_command *command, const uint8_t *capsule_data) {
    struct nvme_queue *queue = command->queue;
    note_activity(queue);
    follow_catalog(queue);
    if (queue->phase == QUEUE_CLOSING) {
        nvme_command_free(command);
        return;
    }
    if (!command->status)
        check_data(command);
    if (queue->fused_first || command->entry[NVME_FLAGS] & NVME_FUSED_MASK)
        command = nvme_fuse(command, capsule_data);
    if (!command)
        return;
    if (command->status)
        nvme_respond(command);
    else if (nvme_is_io(command))
        nvme_task_start(command, capsule_data);
    else
        nvme_transfer_start(command, capsule_data);
}
