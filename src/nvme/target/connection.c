/* What every part of the target may do to a queue: size it, keep it alive and end it. */
#include "base/login_failures.h"
#include "base/text.h"
#include "nvme/target/controller_ids.h"
#include "nvme/target/engine.h"

/* A host may report a closed connection in place of the status that it has just been sent. */
#define REFUSAL_LINGER_NS SECOND_NS
/* For a discovery controller whose host sets no timeout. */
#define DISCOVERY_KEEP_ALIVE_MS 120000

#define SILENCE_TEXT "its host sent no Keep Alive in time"

size_t nvme_queue_bytes(const struct nvme_mover *mover, bool is_admin, uint32_t entries,
                        uint32_t tasks_max, uint32_t capsule_bytes) {
    /* The data of one admin or fabrics command, and of another that is still arriving. */
    size_t control_bytes = 2 * (size_t)NVME_TCP_CONTROL_DATA_BYTES;
    return sizeof(struct nvme_queue) + (is_admin ? sizeof(struct nvme_controller) : 0) +
           control_bytes + BLOCK_SESSION_HEAP_BYTES + entries * mover->command_bytes +
           tasks_max * block_command_bytes(capsule_bytes);
}

uint16_t nvme_queue_count(const struct nvme_queue *admin, uint16_t least_count) {
    unsigned shard_count = block_server_shard_count(admin->service->server);
    return (uint16_t)min32(max32(shard_count, least_count), NVME_IO_QUEUES_MAX);
}

/* ---- Ending ---- */

static void note_reason(struct nvme_queue *queue, const char *reason, bool is_fault) {
    if (queue->phase >= QUEUE_REFUSED)
        return;
    text_copy(queue->close_reason, sizeof queue->close_reason, reason);
    queue->was_closed_by_fault = is_fault;
    if (queue->controller && !queue->id) {
        queue->controller->deadline_ns = 0;
        timer_cancel(queue->shard->loop, &queue->controller->admin.keep_alive);
        nvme_controller_end_io_queues(queue, "its controller ended");
    }
}

/* The block layer may be on the stack, so the session is closed later in the turn. */
static void end(struct nvme_queue *queue, const char *reason, bool is_fault) {
    note_reason(queue, reason, is_fault);
    queue->phase = QUEUE_CLOSING;
    if (!queue->has_mover_closed)
        queue->mover->close(queue);
    loop_defer(queue->shard->loop, &queue->wind_down);
}

void nvme_queue_close(struct nvme_queue *queue, const char *reason) {
    end(queue, reason, false);
}

void nvme_queue_fail(struct nvme_queue *queue, const char *reason) {
    end(queue, reason, true);
}

void nvme_queue_refuse(struct nvme_queue *queue, const char *reason) {
    if (queue->phase >= QUEUE_REFUSED)
        return;
    login_failure_add(queue->mover->protocol == PROTOCOL_NVME_RDMA ? LOGIN_OVER_NVME_RDMA
                                                                   : LOGIN_OVER_NVME_TCP);
    note_reason(queue, reason, true);
    queue->phase = QUEUE_REFUSED;
    timer_start(queue->shard->loop, &queue->timer, REFUSAL_LINGER_NS);
}

/* ---- Keep-alive ---- */

static void keep_alive_expired(struct timer *timer) {
    struct nvme_controller *controller =
        container_of(timer, struct nvme_controller, admin.keep_alive);
    nvme_queue_fail(controller->queues[0], SILENCE_TEXT);
}

static bool has_foreign_id(const struct nvme_queue *queue) {
    return queue->session &&
           nvme_controller_id_is_foreign(queue->service->server, queue->session->target,
                                         &queue->session->map, queue->controller->id);
}

/* A Keep Alive that is read late must not revive the controller: the server may have been stopped
 * for so long that the host has moved its writes to another path. */
void nvme_queue_keep_alive(struct nvme_queue *queue) {
    struct nvme_controller *controller = queue->controller;
    struct loop *loop = queue->shard->loop;
    uint32_t timeout_ms = controller->admin.keep_alive_ms;
    if (!timeout_ms && queue->is_discovery)
        timeout_ms = DISCOVERY_KEEP_ALIVE_MS;
    if (nvme_controller_is_lost(queue)) {
        nvme_queue_fail(queue, SILENCE_TEXT);
    } else if (has_foreign_id(queue)) {
        nvme_queue_close(queue, "its controller id belongs to another gateway");
    } else if (timeout_ms) {
        controller->deadline_ns = loop_now_ns(loop) + timeout_ms * MILLISECOND_NS;
        controller->admin.keep_alive.expired = keep_alive_expired;
        timer_start(loop, &controller->admin.keep_alive, timeout_ms * MILLISECOND_NS);
    } else {
        controller->deadline_ns = UINT64_MAX;
        timer_cancel(loop, &controller->admin.keep_alive);
    }
}

bool nvme_queue_may_write(struct nvme_queue *queue) {
    if (queue->phase != QUEUE_CLOSING && !nvme_controller_is_lost(queue))
        return true;
    nvme_queue_close(queue, "its controller ended");
    return false;
}
