/* Fused Compare and Write. The two commands must be adjacent on one queue. They become one task,
 * whose transfer is the data of the first and then that of the second. */
#include "nvme/target/engine.h"
#include "nvme/target/task.h"

/* How long a first half waits for a second that never comes. */
#define SECOND_HALF_NS (5 * SECOND_NS)

/* ---- Pairing ---- */

static void refuse(struct nvme_command *command, enum nvme_status status) {
    nvme_refuse(command, status);
    nvme_respond(command);
}

static unsigned half_of(const struct nvme_command *command) {
    return command->entry[NVME_FLAGS] & NVME_FUSED_MASK;
}

static bool is_pair(const struct nvme_command *first, const struct nvme_command *second) {
    return first->entry[NVME_OPCODE] == NVME_COMPARE && second->entry[NVME_OPCODE] == NVME_WRITE &&
           nvme_dword(first, NVME_NSID) == nvme_dword(second, NVME_NSID) &&
           memcmp(first->entry + NVME_IO_LBA, second->entry + NVME_IO_LBA,
                  NVME_IO_CONTROL - NVME_IO_LBA) == 0;
}

/* Either half may have been refused by the mover already. The other then reports that. */
static struct nvme_command *join(struct nvme_command *first, struct nvme_command *second,
                                 const uint8_t *capsule_data) {
    if (!first->status && !second->status && is_pair(first, second)) {
        nvme_command_keep_data(second, capsule_data);
        first->paired = second;
        return first;
    }
    if (!first->status && !second->status) {
        nvme_refuse(first, NVME_INVALID_FIELD);
        nvme_refuse(second, NVME_INVALID_FIELD);
    }
    uint16_t finality = (first->status | second->status) & NVME_DO_NOT_RETRY;
    struct nvme_command *halves[] = {first, second};
    for (size_t i = 0; i < array_length(halves); i++) {
        if (!halves[i]->status)
            halves[i]->status = NVME_FUSED_FAILED | finality;
        nvme_respond(halves[i]);
    }
    return NULL;
}

struct nvme_command *nvme_fuse(struct nvme_command *command, const uint8_t *capsule_data) {
    struct nvme_queue *queue = command->queue;
    struct nvme_command *first = queue->fused_first;
    bool is_io = nvme_is_io(command);
    queue->fused_first = NULL;
    if (first && is_io && half_of(command) == NVME_FUSED_SECOND)
        return join(first, command, capsule_data);
    if (is_io && half_of(command) == NVME_FUSED_FIRST) {
        if (!command->status)
            nvme_command_keep_data(command, capsule_data);
        queue->fused_first = command;
        queue->fused_since_ns = loop_now_ns(queue->shard->loop);
        command = NULL;
    } else if (half_of(command) && !command->status) {
        bool is_lone = is_io && half_of(command) == NVME_FUSED_SECOND;
        nvme_refuse(command, is_lone ? NVME_FUSED_MISSING : NVME_INVALID_FIELD);
    }
    if (first)
        refuse(first, NVME_FUSED_MISSING);
    return command;
}

bool nvme_fused_tick(struct nvme_queue *queue) {
    struct nvme_command *first = queue->fused_first;
    if (first && loop_now_ns(queue->shard->loop) - queue->fused_since_ns >= SECOND_HALF_NS) {
        queue->fused_first = NULL;
        refuse(first, NVME_FUSED_MISSING);
    }
    return queue->fused_first != NULL;
}

/* ---- Steps: one of the task's is a step of either half, or of both at once ---- */

static void half_done(struct nvme_command *half, enum step_result result) {
    struct block_task *task = half->task;
    struct nvme_command *first = nvme_command_of(task);
    half->is_in_step = false;
    if (task->wire_state == WIRE_RECEIVING && !nvme_queue_may_write(half->queue))
        result = STEP_LOST;
    if (result != STEP_OK && first->pair_result != STEP_LOST)
        first->pair_result = (uint8_t)result;
    if (!first->is_in_step && !first->paired->is_in_step)
        task_step_done(task, first->pair_result);
}

static void begin_step(struct block_task *task, bool of_first, bool of_second) {
    struct nvme_command *first = nvme_command_of(task), *second = first->paired;
    first->pair_result = STEP_OK;
    first->is_in_step = of_first;
    second->is_in_step = of_second;
    first->step_done = second->step_done = half_done;
    second->task = task;
}

static void receive_half(struct nvme_command *half, uint8_t *buffer, uint32_t offset_bytes,
                         uint32_t length_bytes) {
    if (half->is_in_capsule) {
        memcpy(buffer, half->capsule_buffer + offset_bytes, length_bytes);
        half_done(half, STEP_OK);
    } else {
        half->queue->mover->receive(half, buffer, offset_bytes, length_bytes);
    }
}

void nvme_fused_receive(struct block_task *task, uint8_t *buffer, uint32_t offset_bytes,
                        uint32_t length_bytes) {
    struct nvme_command *first = nvme_command_of(task), *second = first->paired;
    uint32_t half_bytes = first->data_bytes;
    uint32_t first_bytes = min32(length_bytes, half_bytes - min32(offset_bytes, half_bytes));
    begin_step(task, first_bytes > 0, first_bytes < length_bytes);
    if (first_bytes)
        receive_half(first, buffer, offset_bytes, first_bytes);
    if (first_bytes < length_bytes)
        receive_half(second, buffer + first_bytes, offset_bytes + first_bytes - half_bytes,
                     length_bytes - first_bytes);
}

/* Only a write's own failures come after a compare that succeeded. */
void nvme_fused_respond(struct block_task *task) {
    struct nvme_command *first = nvme_command_of(task), *second = first->paired;
    uint16_t status = nvme_task_status(task);
    bool has_compared = task->result == BLOCK_OK || task->result == BLOCK_WRITE_FAILED ||
                        task->result == BLOCK_NO_SPACE;
    first->status = has_compared ? NVME_SUCCESS : status;
    second->status = has_compared ? status : NVME_FUSED_FAILED | (status & NVME_DO_NOT_RETRY);
    begin_step(task, true, true);
    first->queue->mover->respond(first);
    second->queue->mover->respond(second);
}

bool nvme_fused_cancel(struct block_task *task) {
    struct nvme_command *first = nvme_command_of(task), *second = first->paired;
    const struct nvme_mover *mover = first->queue->mover;
    bool is_first_cancelled = !first->is_in_step || mover->cancel(first);
    return (!second->is_in_step || mover->cancel(second)) && is_first_cancelled;
}
