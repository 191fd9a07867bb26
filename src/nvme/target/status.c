/* A task's result as an NVMe status, and its command's name for a trace. */
#include "nvme/target/engine.h"
#include "nvme/target/task.h"

/* Linux fails a command after five tries, except that it tries a path's error for as long as it has
 * a path. Neither a busy server nor an abort that the host did not ask for may cost a file system
 * an error. */
static uint16_t retry_status(const struct nvme_queue *queue) {
    return NVME_INTERNAL_PATH_ERROR |
           (queue->controller->takes_retry_delays ? NVME_RETRY_DELAY_1 : 0);
}

uint16_t nvme_task_status(const struct block_task *task) {
    const struct nvme_command *command = nvme_command_of(task);
    if (nvme_task_was_busy(task) || task->result == BLOCK_ABORTED)
        return retry_status(command->queue);
    switch (task->result) {
    case BLOCK_OK:
        return NVME_SUCCESS;
    case BLOCK_FRONT_END_STATUS:
    case BLOCK_FRONT_END_ERROR:
        return command->status;
    case BLOCK_CONFLICT:
        return nvme_final(NVME_RESERVATION_CONFLICT);
    case BLOCK_NO_SUCH_DISK:
        return nvme_final(NVME_INVALID_NAMESPACE);
    case BLOCK_UNSUPPORTED:
        return nvme_final(NVME_INVALID_FIELD);
    case BLOCK_PORT_TRANSITIONING:
        return NVME_ANA_TRANSITION;
    case BLOCK_PORT_UNAVAILABLE:
    case BLOCK_PORT_STANDBY:
    case BLOCK_OFFLINE:
        return NVME_ANA_INACCESSIBLE;
    case BLOCK_READ_ONLY:
    case BLOCK_WRITE_PROTECTED:
        return nvme_final(NVME_WRITE_PROTECTED);
    case BLOCK_READ_FAILED:
        return nvme_final(NVME_READ_ERROR);
    case BLOCK_WRITE_FAILED:
        return nvme_final(NVME_WRITE_FAULT);
    case BLOCK_NO_SPACE:
        return nvme_final(NVME_CAPACITY_EXCEEDED);
    case BLOCK_DATA_CORRUPT:
        return NVME_TRANSIENT_TRANSPORT_ERROR;
    case BLOCK_MISCOMPARE:
        return nvme_final(NVME_COMPARE_FAILED);
    default:
        return NVME_INTERNAL_ERROR;
    }
}

const char *nvme_operation_name(const struct nvme_command *command) {
    static const char *const names[] = {
        [NVME_FLUSH] = "FLUSH",
        [NVME_WRITE] = "WRITE",
        [NVME_READ] = "READ",
        [NVME_COMPARE] = "COMPARE",
        [NVME_WRITE_ZEROES] = "WRITE_ZEROES",
        [NVME_DATASET_MANAGEMENT] = "DATASET_MANAGEMENT",
        [NVME_RESERVATION_REGISTER] = "RESERVATION_REGISTER",
        [NVME_RESERVATION_REPORT] = "RESERVATION_REPORT",
        [NVME_RESERVATION_ACQUIRE] = "RESERVATION_ACQUIRE",
        [NVME_RESERVATION_RELEASE] = "RESERVATION_RELEASE",
    };
    uint8_t opcode = command->entry[NVME_OPCODE];
    if (opcode == NVME_FABRICS)
        return "SHUTDOWN";
    if (!command->queue->id)
        return opcode == NVME_GET_FEATURES ? "GET_FEATURES" : "SET_FEATURES";
    if (command->paired)
        return "COMPARE_AND_WRITE";
    return opcode < array_length(names) && names[opcode] ? names[opcode] : "UNKNOWN";
}
