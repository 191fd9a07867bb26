/* What the raw host's two transports share. */
#pragma once

#include "support/nvme_host.h"

/* The command in flight that has the id in this field. */
static inline struct raw_command *raw_find(struct raw_queue *queue, const uint8_t *id) {
    struct raw_command *command = &queue->commands[get_le16(id) % RAW_COMMANDS];
    assert_true(command->is_posted && !command->is_done);
    assert_memory_equal(command->entry + NVME_COMMAND_ID, id, 2);
    return command;
}

static inline struct raw_command *raw_complete(struct raw_queue *queue, const uint8_t *completion) {
    struct raw_command *command = raw_find(queue, completion + NVME_COMPLETION_COMMAND_ID);
    uint16_t status = get_le16(completion + NVME_COMPLETION_STATUS) >> 1;
    command->is_done = true;
    command->status = status & NVME_STATUS_MASK;
    command->may_retry = !(status & NVME_DO_NOT_RETRY);
    command->result = get_le64(completion + NVME_COMPLETION_RESULT);
    command->head = get_le16(completion + NVME_COMPLETION_QUEUE_HEAD);
    if (command->status == NVME_SUCCESS)
        assert_int_equal(get_le16(completion + NVME_COMPLETION_QUEUE_ID), queue->id);
    queue->completion_count++;
    return command;
}

static inline struct address raw_source(const struct raw_queue *queue) {
    struct address source = queue->options.rig->portals[queue->options.portal].address;
    if (queue->options.address)
        assert_true(address_parse(&source, queue->options.address, 0));
    address_set_port(&source, 50000);
    return source;
}
