/* Asynchronous events. Once an event has been reported, others of its kind are held back until the
 * host reads its log page. One that the host has not enabled waits until it does, since a host
 * reads the state of its paths before it enables their events. */
#include "nvme/target/admin/admin.h"

static const struct event_kind {
    enum nvme_event_result result;
    uint32_t enabled_by; /* 0 if it is always enabled */
} kinds[NVME_EVENT_KINDS] = {
    [ON_END] = {NVME_EVENT_PERSISTENT_ERROR, 0},
    [ON_NAMESPACES] = {NVME_EVENT_NAMESPACES, NVME_EVENTS_NAMESPACES},
    [ON_ANA] = {NVME_EVENT_ANA, NVME_EVENTS_ANA},
    [ON_DISCOVERY] = {NVME_EVENT_DISCOVERY, NVME_EVENTS_DISCOVERY},
    [ON_RESERVATION] = {NVME_EVENT_RESERVATION, 0},
};

uint32_t nvme_supported_events(const struct nvme_queue *queue) {
    return queue->is_discovery ? NVME_EVENTS_DISCOVERY : NVME_EVENTS_NAMESPACES | NVME_EVENTS_ANA;
}

static void report_pending(struct nvme_admin *admin) {
    for (unsigned event = 0; event < NVME_EVENT_KINDS && admin->event_request_count; event++) {
        unsigned bit = 1U << event;
        if (!(admin->pending_events & ~admin->masked_events & bit) ||
            kinds[event].enabled_by & ~admin->enabled_events)
            continue;
        admin->pending_events &= ~bit;
        admin->masked_events |= bit;
        admin->event_request_count--;
        struct nvme_command *request =
            container_of(list_pop(&admin->event_requests), struct nvme_command, node);
        request->result = kinds[event].result;
        nvme_respond(request);
    }
}

bool nvme_serve_event_request(struct nvme_command *command, UNUSED uint8_t *data) {
    struct nvme_admin *admin = nvme_admin_of(command->queue);
    if (admin->event_request_count == NVME_EVENT_REQUESTS_MAX)
        return nvme_refuse(command, NVME_EVENT_LIMIT_EXCEEDED);
    list_append(&admin->event_requests, &command->node);
    admin->event_request_count++;
    report_pending(admin);
    return false;
}

void nvme_event_raise(struct nvme_queue *queue, enum nvme_event event) {
    nvme_admin_of(queue)->pending_events |= 1U << event;
    report_pending(nvme_admin_of(queue));
}

void nvme_event_clear(struct nvme_queue *queue, enum nvme_event event) {
    nvme_admin_of(queue)->pending_events &= ~(1U << event);
    nvme_admin_of(queue)->masked_events &= ~(1U << event);
}

void nvme_events_enable(struct nvme_queue *queue, uint32_t events) {
    nvme_admin_of(queue)->enabled_events = events & nvme_supported_events(queue);
    report_pending(nvme_admin_of(queue));
}

/* A reset ends the requests with no completion, but their entries have been used. */
void nvme_events_reset(struct nvme_queue *queue) {
    struct nvme_admin *admin = nvme_admin_of(queue);
    queue->head = (uint16_t)((queue->head + admin->event_request_count) % queue->entries);
    admin->event_request_count = 0;
    admin->enabled_events = admin->pending_events = admin->masked_events = 0;
    nvme_commands_drop(&admin->event_requests);
}
