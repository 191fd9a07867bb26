/* Commands that run as tasks of the block layer, and what those that serve them need. */
#pragma once

#include "block/task/gate.h"
#include "nvme/target/queue.h"

/* NVMe reports events on the admin queue, so they stop no command. */
static inline bool nvme_task_admit(struct block_task *task, unsigned stopped_by) {
    return task_admit(task, stopped_by & ~(unsigned)STOP_EVENT);
}

static inline struct nvme_command *nvme_command_of(const struct block_task *task) {
    return task->command;
}

/* Ends the task with this status, which the host must not retry. Returns false. */
static inline bool nvme_task_fail(struct block_task *task, enum nvme_status status) {
    if (!task_is_ending(task))
        nvme_command_of(task)->status = nvme_final(status);
    return task_end(task, BLOCK_FRONT_END_ERROR);
}

/* Ends the task, and returns false, unless its descriptor covers exactly this much. */
static inline bool nvme_task_expects(struct block_task *task, uint64_t length_bytes) {
    return nvme_command_of(task)->data_bytes == length_bytes ||
           nvme_task_fail(task, NVME_SGL_LENGTH_INVALID);
}
