#include "nvme/host/queue.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

/* ---- Sending ---- */

static bool has_room(const struct nvme_host_queue *queue) {
    return queue->busy_count < queue->commands_max && !queue->is_paused && !queue->is_closing;
}

static void start(struct nvme_host_queue *queue, struct nvme_request *request) {
    struct nvme_slot *slot = container_of(list_pop(&queue->free_slots), struct nvme_slot, node);
    queue->busy_count++;
    slot->request = request;
    slot->command_id = (uint16_t)(slot->command_id + NVME_HOST_ENTRIES_MAX);
    slot->moved_bytes = 0;
    slot->is_sent = slot->is_answered = slot->is_ending = false;
    request->entry[NVME_FLAGS] = NVME_POINTER_IS_SGL;
    put_le16(request->entry + NVME_COMMAND_ID, slot->command_id);
    queue->mover->start(queue, slot);
}

static void start_waiting(struct nvme_host_queue *queue) {
    while (!list_is_empty(&queue->waiting) && has_room(queue))
        start(queue, container_of(list_pop(&queue->waiting), struct nvme_request, node));
}

void nvme_host_queue_submit(struct nvme_host_queue *queue, struct nvme_request *request) {
    if (has_room(queue) && list_is_empty(&queue->waiting))
        start(queue, request);
    else
        list_append(&queue->waiting, &request->node);
}

void nvme_host_queue_resume(struct nvme_host_queue *queue) {
    queue->is_paused = false;
    start_waiting(queue);
}

/* ---- Answers ---- */

struct nvme_slot *nvme_slot_find(struct nvme_host_queue *queue, uint16_t command_id) {
    size_t index = command_id % NVME_HOST_ENTRIES_MAX;
    if (queue->is_closing)
        return NULL;
    if (index < array_length(queue->slots)) {
        struct nvme_slot *slot = &queue->slots[index];
        if (slot->request && slot->command_id == command_id && slot->is_sent && !slot->is_ending)
            return slot;
    }
    nvme_host_queue_fail_protocol(queue, "a reply to a command that is not in flight");
    return NULL;
}

void nvme_slot_finish(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    struct nvme_request *request = slot->request;
    bool is_answered = slot->is_answered, was_sent = slot->is_sent;
    slot->request = NULL;
    queue->busy_count--;
    list_prepend(&queue->free_slots, &slot->node);
    start_waiting(queue);
    if (is_answered)
        request->answered(request);
    else if (request->unanswered)
        request->unanswered(request, was_sent);
}

static void end_slot(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    slot->is_ending = true;
    if (queue->mover->release(queue, slot))
        nvme_slot_finish(queue, slot);
}

void nvme_slot_answer(struct nvme_host_queue *queue, struct nvme_slot *slot,
                      const uint8_t *completion) {
    struct nvme_request *request = slot->request;
    request->status = completion ? get_le16(completion + NVME_COMPLETION_STATUS) >> 1 : 0;
    request->result = completion ? get_le64(completion + NVME_COMPLETION_RESULT) : 0;
    request->is_short = slot->moved_bytes != request->data_bytes;
    slot->is_answered = true;
    end_slot(queue, slot);
}

/* ---- Lifetime ---- */

void nvme_host_queue_fail(struct nvme_host_queue *queue, int code, const char *format, ...) {
    if (queue->is_closing)
        return;
    queue->is_closing = true;
    queue->error.code = code;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(queue->error.message, sizeof queue->error.message, format, arguments);
    va_end(arguments);
    queue->mover->close(queue);
}

void nvme_host_queue_fail_protocol(struct nvme_host_queue *queue, const char *what) {
    nvme_host_queue_fail(queue, EPROTO, "the target broke the protocol with %s", what);
}

void nvme_host_queue_closed(struct nvme_host_queue *queue, int code, const char *reason) {
    if (!queue->is_closing)
        fail(&queue->error, code ? code : ECONNRESET, "%s", reason);
    queue->is_closing = true;
    for (size_t i = 0; i < array_length(queue->slots); i++)
        if (queue->slots[i].request && !queue->slots[i].is_ending)
            end_slot(queue, &queue->slots[i]);
    queue->is_closed = true;
    queue->setup.closed(queue);
}

void nvme_host_queue_drop_waiting(struct nvme_host_queue *queue) {
    for (struct list_node *node; (node = list_pop(&queue->waiting));) {
        struct nvme_request *request = container_of(node, struct nvme_request, node);
        if (request->unanswered)
            request->unanswered(request, false);
    }
}

void nvme_host_queue_init(struct nvme_host_queue *queue, const struct nvme_host_mover *mover,
                          const struct nvme_host_queue_setup *setup) {
    queue->setup = *setup;
    queue->mover = mover;
    list_init(&queue->free_slots);
    list_init(&queue->waiting);
    for (size_t i = 0; i < array_length(queue->slots); i++) {
        queue->slots[i].index = queue->slots[i].command_id = (uint16_t)i;
        list_append(&queue->free_slots, &queue->slots[i].node);
    }
}
