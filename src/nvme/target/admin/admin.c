/* Dispatches admin commands, and keeps a controller's view of its subsystem up to date. */
#include "nvme/target/admin/admin.h"

#include "block/session/watch.h"

static bool review_namespaces(struct nvme_queue *queue, bool map_is_new) {
    if (nvme_namespaces_review(queue, map_is_new))
        return true;
    nvme_queue_close(queue, "there is no memory for its namespaces");
    return false;
}

static void disks_changed(struct block_session *session) {
    struct nvme_queue *queue = (struct nvme_queue *)session->context;
    if (queue->phase == QUEUE_CONNECTED)
        review_namespaces(queue, false);
}

bool nvme_admin_start(struct nvme_queue *queue) {
    nvme_queue_keep_alive(queue);
    if (queue->is_discovery) {
        nvme_discovery_has_changed(queue);
        return true;
    }
    session_watch(queue->session, disks_changed);
    return nvme_namespaces_review(queue, true);
}

void nvme_admin_review(struct nvme_queue *queue) {
    if (!queue->is_discovery)
        review_namespaces(queue, true);
    else if (nvme_discovery_has_changed(queue))
        nvme_event_raise(queue, ON_DISCOVERY);
}

/* A host reads the ANA log as soon as a command has failed on another shard, which may be before
 * this one has had notice of the change. */
static bool serve_log(struct nvme_command *command, uint8_t *data) {
    if (!command->queue->is_discovery && !review_namespaces(command->queue, false))
        return nvme_refuse(command, NVME_INTERNAL_ERROR);
    return nvme_serve_log(command, data);
}

/* This says nothing of another gateway's controllers. A host tells gateways apart by the origin. */
static bool serve_end_controller(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    if (queue->is_discovery)
        return nvme_refuse(command, NVME_INVALID_OPCODE);
    uint32_t id = nvme_dword(command, NVME_DWORD_10);
    if (id > NVME_CONTROLLER_ID_MAX)
        return nvme_refuse(command, NVME_INVALID_FIELD);
    if (!nvme_controller_end_other(queue, (uint16_t)id))
        command->status = NVME_INTERRUPTED;
    return true;
}

bool nvme_serve_admin(struct nvme_command *command, uint8_t *data) {
    enum { NOT_ABORTED = 1 };
    struct nvme_queue *queue = command->queue;
    if (command->entry[NVME_OPCODE] == NVME_KEEP_ALIVE) {
        nvme_queue_keep_alive(queue);
        return true;
    }
    if (!(nvme_admin_of(queue)->status & NVME_CSTS_READY))
        return nvme_refuse(command, NVME_SEQUENCE_ERROR);
    switch (command->entry[NVME_OPCODE]) {
    case NVME_GET_LOG_PAGE:
        return serve_log(command, data);
    case NVME_IDENTIFY:
        return nvme_serve_identify(command, data);
    case NVME_GET_FEATURES:
        return nvme_serve_get_features(command, data);
    case NVME_SET_FEATURES:
        return nvme_serve_set_features(command, data);
    case NVME_EVENT_REQUEST:
        return nvme_serve_event_request(command, data);
    case NVME_END_CONTROLLER:
        return serve_end_controller(command);
    case NVME_ABORT: /* a controller may always decline */
        command->result = NOT_ABORTED;
        return true;
    default:
        return nvme_refuse(command, NVME_INVALID_OPCODE);
    }
}
