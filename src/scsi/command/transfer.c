#include "scsi/command/transfer.h"

#include "block/io/parameters.h"

bool task_want_all(struct block_task *task, uint32_t wanted_bytes) {
    if (!task_want(task, SCSI_DATA_OUT, wanted_bytes))
        return false;
    return task->total_bytes == wanted_bytes || task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
}

void task_reply(struct block_task *task, size_t length_bytes, uint32_t allocation_bytes) {
    if (task_want(task, SCSI_DATA_IN, min_size(length_bytes, allocation_bytes)))
        task_send_buffer(task);
}

void task_receive_list(struct block_task *task, uint32_t length_bytes, size_t size_bytes,
                       task_step *next) {
    if (task_want_all(task, length_bytes) && task_buffer(task, max_size(length_bytes, size_bytes)))
        task_receive(task, length_bytes, next);
}
