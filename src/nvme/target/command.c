/* A queue's commands: one for each entry, made when it is first needed. */
#include "nvme/target/engine.h"

#include <stdlib.h>

enum { ENTRIES_BEFORE_CONNECT = 2 };

static struct nvme_command *add_command(struct nvme_queue *queue) {
    struct nvme_command *command = calloc(1, queue->mover->command_bytes);
    if (!command) {
        nvme_queue_close(queue, "the server is out of memory");
        return NULL;
    }
    command->queue = queue;
    command->slot = queue->slot_count++;
    queue->slots[command->slot] = command;
    return command;
}

struct nvme_command *nvme_command_take(struct nvme_queue *queue, const uint8_t *entry) {
    if (queue->phase == QUEUE_CLOSING)
        return NULL;
    if (queue->taken_count >= max32(queue->entries, ENTRIES_BEFORE_CONNECT)) {
        queue->is_command_awaited = true;
        return NULL;
    }
    struct list_node *node = list_pop(&queue->free_commands);
    struct nvme_command *command =
        node ? container_of(node, struct nvme_command, node) : add_command(queue);
    if (!command)
        return NULL;
    queue->taken_count++;
    memcpy(command->entry, entry, NVME_ENTRY_BYTES);
    command->data_bytes = 0;
    command->status = NVME_SUCCESS;
    command->is_in_capsule = false;
    command->result = 0;
    return command;
}

void nvme_command_free(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    if (command->capsule_buffer && queue->phase != QUEUE_CLOSING) /* the session may have gone */
        block_give_first_buffer(queue->session, command->capsule_buffer);
    command->capsule_buffer = NULL;
    command->paired = NULL;
    list_prepend(&queue->free_commands, &command->node);
    queue->taken_count--;
    if (queue->is_command_awaited && queue->phase != QUEUE_CLOSING) {
        queue->is_command_awaited = false;
        if (queue->mover->command_freed)
            queue->mover->command_freed(queue);
    }
}

void nvme_commands_drop(struct list *commands) {
    for (struct list_node *node; (node = list_pop(commands));) {
        struct nvme_command *command = container_of(node, struct nvme_command, node);
        if (command->paired)
            nvme_command_free(command->paired);
        nvme_command_free(command);
    }
}

static void responded(struct nvme_command *command, UNUSED enum step_result result) {
    nvme_command_free(command);
}

void nvme_respond(struct nvme_command *command) {
    command->step_done = responded;
    command->queue->mover->respond(command);
}

/* ---- In-capsule data ---- */

uint32_t nvme_command_capsule_bytes_max(const struct nvme_command *command) {
    return nvme_is_io(command) ? command->queue->capsule_bytes : NVME_TCP_CONTROL_DATA_BYTES;
}

/* Any other command is served as soon as it is whole, so one buffer does for them all. */
uint8_t *nvme_command_buffer(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    if (nvme_is_io(command)) {
        command->capsule_buffer = block_take_first_buffer(queue->session, command->data_bytes);
        return command->capsule_buffer;
    }
    /* The queue might be connected by the time that such a command is whole. */
    if (queue->id && command->entry[NVME_OPCODE] != NVME_FABRICS) {
        nvme_refuse(command, NVME_SEQUENCE_ERROR);
        return NULL;
    }
    free(queue->control_capsule);
    queue->control_capsule = malloc(command->data_bytes);
    if (!queue->control_capsule)
        command->status = NVME_INTERNAL_ERROR;
    return queue->control_capsule;
}

void nvme_command_keep_data(struct nvme_command *command, const uint8_t *capsule_data) {
    if (command->is_in_capsule && command->data_bytes && !command->capsule_buffer)
        memcpy(nvme_command_buffer(command), capsule_data, command->data_bytes);
}

/* ---- Giving memory back ---- */

void nvme_commands_destroy(struct nvme_queue *queue) {
    for (; queue->slot_count; queue->slot_count--) {
        free(queue->slots[queue->slot_count - 1]);
        queue->slots[queue->slot_count - 1] = NULL;
    }
    list_init(&queue->free_commands);
    free(queue->control_capsule);
    queue->control_capsule = NULL;
}

void nvme_commands_trim(struct nvme_queue *queue) {
    if (!queue->taken_count)
        nvme_commands_destroy(queue);
}
