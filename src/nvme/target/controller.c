#include "nvme/target/controller.h"

#include "base/text.h"
#include "nvme/target/controller_ids.h"

#include <stdlib.h>
#include <strings.h>

static void add_traffic(struct nvme_traffic *sum, const struct nvme_traffic *more) {
    nvme_count(&sum->reads, more->reads);
    nvme_count(&sum->writes, more->writes);
    nvme_count(&sum->read_bytes, more->read_bytes);
    nvme_count(&sum->written_bytes, more->written_bytes);
    nvme_count(&sum->media_errors, more->media_errors);
}

/* ---- With the lock held ---- */

static struct nvme_controller *find(const struct nvme_service *service, const char *subsystem_name,
                                    uint16_t id) {
    list_each (node, &service->controllers) {
        struct nvme_controller *controller = container_of(node, struct nvme_controller, node);
        if (controller->id == id && strcasecmp(controller->subsystem_name, subsystem_name) == 0)
            return controller;
    }
    return NULL;
}

static bool has_same_host(const struct nvme_controller *controller,
                          const struct nvme_queue *queue) {
    return strcasecmp(controller->host_name, queue->host.name) == 0 &&
           memcmp(controller->host_id, queue->host.port_id, sizeof controller->host_id) == 0;
}

/* 0 if they are all in use. */
static uint16_t choose_id(struct nvme_service *service, const char *subsystem_name,
                          const struct nvme_controller_ids *ids) {
    uint64_t used[(UINT16_MAX + 1) / 64] = {0};
    list_each (node, &service->controllers) {
        const struct nvme_controller *other = container_of(node, struct nvme_controller, node);
        if (strcasecmp(other->subsystem_name, subsystem_name) == 0)
            used[other->id / 64] |= UINT64_C(1) << other->id % 64;
    }
    return nvme_controller_ids_choose(ids, used, service->controller_count++);
}

static enum nvme_claim check_claim(const struct nvme_queue *queue) {
    const struct nvme_controller *controller = queue->controller;
    if (!controller->takes_queues)
        return CLAIM_NOT_ENABLED;
    if (queue->id > controller->granted_queue_count)
        return CLAIM_NO_SUCH_ID;
    return controller->queues[queue->id] ? CLAIM_ID_IN_USE : CLAIM_GRANTED;
}

/* ---- Any queue ---- */

const char *nvme_controller_create(struct nvme_queue *queue, const char *subsystem_name) {
    struct nvme_service *service = queue->service;
    struct nvme_controller *controller = malloc(sizeof *controller);
    if (!controller)
        return "the server is out of memory";
    *controller = (struct nvme_controller){.deadline_ns = UINT64_MAX,
                                           .protocol = queue->mover->protocol,
                                           .plan = queue->mover->plan(queue),
                                           .reference_count = 1,
                                           .queues = {queue}};
    controller->granted_queue_count = controller->plan.queue_count;
    if (!queue->is_discovery)
        controller->relative_port = queue->host.access.portal->relative_port;
    memcpy(controller->host_id, queue->host.port_id, sizeof controller->host_id);
    text_copy(controller->host_name, sizeof controller->host_name, queue->host.name);
    text_copy(controller->subsystem_name, sizeof controller->subsystem_name, subsystem_name);
    list_init(&controller->admin.event_requests);

    struct nvme_controller_ids ids;
    nvme_controller_ids_init(&ids, service->server, queue->host.access.target);
    pthread_mutex_lock(&service->lock);
    controller->id = choose_id(service, subsystem_name, &ids);
    if (controller->id)
        list_append(&service->controllers, &controller->node);
    pthread_mutex_unlock(&service->lock);
    if (!controller->id) {
        free(controller);
        return "all of the subsystem's controller ids are in use";
    }
    queue->controller = controller;
    return NULL;
}

/* Through another port, a queue could have other namespaces and ANA states than its controller
 * reports. */
bool nvme_controller_find(struct nvme_queue *queue, uint16_t id) {
    pthread_mutex_lock(&queue->service->lock);
    struct nvme_controller *controller = find(queue->service, queue->host.access.target->name, id);
    if (controller && controller->protocol == queue->mover->protocol &&
        controller->relative_port == queue->host.access.portal->relative_port &&
        has_same_host(controller, queue)) {
        controller->reference_count++;
        queue->controller = controller;
    }
    pthread_mutex_unlock(&queue->service->lock);
    return queue->controller != NULL;
}

/* A host nearly always connects its I/O queues from the address of its admin queue. */
uint32_t nvme_promised_capsule_bytes(struct nvme_service *service, enum nvme_protocol protocol,
                                     const struct address *remote, uint16_t id) {
    uint32_t any_bytes = 0, near_bytes = 0;
    bool is_any_near = false;
    pthread_mutex_lock(&service->lock);
    list_each (node, &service->controllers) {
        const struct nvme_controller *controller = container_of(node, struct nvme_controller, node);
        const struct nvme_queue *admin = controller->queues[0];
        if (!admin || controller->protocol != protocol || (id && controller->id != id) ||
            strcmp(controller->subsystem_name, NVME_DISCOVERY_NQN) == 0)
            continue;
        any_bytes = max32(any_bytes, controller->plan.capsule_bytes);
        if (address_same_host(&admin->host.remote, remote)) {
            near_bytes = max32(near_bytes, controller->plan.capsule_bytes);
            is_any_near = true;
        }
    }
    pthread_mutex_unlock(&service->lock);
    return is_any_near ? near_bytes : any_bytes;
}

enum nvme_claim nvme_controller_claim(struct nvme_queue *queue, bool only_asks) {
    if (!queue->id)
        return CLAIM_GRANTED;
    pthread_mutex_lock(&queue->service->lock);
    enum nvme_claim result = check_claim(queue);
    if (result == CLAIM_GRANTED && !only_asks)
        queue->controller->queues[queue->id] = queue;
    pthread_mutex_unlock(&queue->service->lock);
    return result;
}

void nvme_controller_leave(struct nvme_queue *queue) {
    struct nvme_controller *controller = queue->controller;
    pthread_mutex_lock(&queue->service->lock);
    if (controller && queue->id <= NVME_IO_QUEUES_MAX && controller->queues[queue->id] == queue) {
        controller->queues[queue->id] = NULL;
        add_traffic(&controller->past_traffic, &queue->traffic);
    }
    pthread_mutex_unlock(&queue->service->lock);
}

void nvme_controller_release(struct nvme_queue *queue) {
    struct nvme_controller *controller = queue->controller;
    if (!controller)
        return;
    pthread_mutex_lock(&queue->service->lock);
    bool is_last = --controller->reference_count == 0;
    if (is_last)
        list_remove(&controller->node);
    pthread_mutex_unlock(&queue->service->lock);
    queue->controller = NULL;
    if (is_last) {
        free(controller->admin.namespaces);
        free(controller);
    }
}

/* ---- The admin queue ---- */

void nvme_controller_enable(struct nvme_queue *queue) {
    pthread_mutex_lock(&queue->service->lock);
    queue->controller->takes_queues = true;
    queue->controller->granted_queue_count = queue->controller->plan.queue_count;
    pthread_mutex_unlock(&queue->service->lock);
}

void nvme_controller_end_io_queues(struct nvme_queue *queue, const char *reason) {
    struct nvme_controller *controller = queue->controller;
    pthread_mutex_lock(&queue->service->lock);
    controller->takes_queues = false;
    for (size_t id = 1; id <= NVME_IO_QUEUES_MAX; id++)
        if (controller->queues[id])
            host_evict(&controller->queues[id]->host, reason);
    pthread_mutex_unlock(&queue->service->lock);
}

unsigned nvme_controller_queue_count(const struct nvme_queue *queue) {
    unsigned count = 0;
    pthread_mutex_lock(&queue->service->lock);
    for (size_t id = 0; id <= NVME_IO_QUEUES_MAX; id++)
        count += queue->controller->queues[id] != NULL;
    pthread_mutex_unlock(&queue->service->lock);
    return count;
}

bool nvme_controller_end_other(struct nvme_queue *queue, uint16_t id) {
    bool has_queues = false;
    pthread_mutex_lock(&queue->service->lock);
    struct nvme_controller *other = find(queue->service, queue->controller->subsystem_name, id);
    if (other && other != queue->controller && has_same_host(other, queue)) {
        bool was_enabled = other->takes_queues;
        other->takes_queues = false;
        for (size_t index = 0; index <= NVME_IO_QUEUES_MAX; index++) {
            struct nvme_queue *old = other->queues[index];
            /* An admin queue may not have joined the host table until it has enabled its
             * controller. */
            if (old && (index || was_enabled))
                host_evict(&old->host, "its host replaced it");
            has_queues |= old && index;
        }
    }
    pthread_mutex_unlock(&queue->service->lock);
    return !has_queues;
}

uint16_t nvme_controller_grant_queues(struct nvme_queue *queue, uint32_t count) {
    struct nvme_controller *controller = queue->controller;
    uint16_t granted_count = (uint16_t)min32(count, controller->plan.queue_count);
    pthread_mutex_lock(&queue->service->lock);
    for (size_t id = 1; id <= NVME_IO_QUEUES_MAX; id++)
        if (controller->queues[id] && !host_is_evicted(&controller->queues[id]->host))
            granted_count = 0;
    if (granted_count)
        controller->granted_queue_count = granted_count;
    pthread_mutex_unlock(&queue->service->lock);
    return granted_count;
}

void nvme_controller_sum_traffic(const struct nvme_queue *queue, struct nvme_traffic *sum) {
    const struct nvme_controller *controller = queue->controller;
    pthread_mutex_lock(&queue->service->lock);
    add_traffic(sum, &controller->past_traffic);
    for (size_t id = 1; id <= NVME_IO_QUEUES_MAX; id++)
        if (controller->queues[id])
            add_traffic(sum, &controller->queues[id]->traffic);
    pthread_mutex_unlock(&queue->service->lock);
}
