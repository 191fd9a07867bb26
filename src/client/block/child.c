#include "client/block/child.h"

#include <errno.h>

/* A command that takes too long would be aborted. Writing zeros is slow, and freeing is not. */
#define ZERO_BYTES_MAX (16 * MIB)
#define DEALLOCATE_BYTES_MAX (256 * MIB)

static enum driver_action zeroing_action(const struct client_request *parent,
                                         const struct child_planner *planner) {
    const struct driver_description *description = planner->description;
    if (description->has_zero_deallocate && !planner->refuses_zero_deallocate &&
        !(parent->flags & PENSTOCK_NO_HOLE))
        return DRIVER_ZERO_DEALLOCATE;
    return description->zero_blocks_max && !planner->refuses_zero ? DRIVER_ZERO : DRIVER_WRITE;
}

static inline enum driver_action action_for(const struct client_request *parent,
                                            const struct child_planner *planner) {
    static const enum driver_action actions[] = {
        [OPERATION_READ] = DRIVER_READ,          [OPERATION_WRITE] = DRIVER_WRITE,
        [OPERATION_FLUSH] = DRIVER_FLUSH,        [OPERATION_DISCARD] = DRIVER_DISCARD,
        [OPERATION_EXTENT] = DRIVER_GET_EXTENT,  [OPERATION_COMMAND] = DRIVER_RAW,
        [OPERATION_REFRESH] = DRIVER_TEST_READY,
    };
    if (parent->ends_with_flush)
        return DRIVER_FLUSH;
    if (parent->operation == OPERATION_ZERO)
        return zeroing_action(parent, planner);
    return actions[parent->operation];
}

static uint32_t whole_blocks(const struct driver_description *description, size_t limit_bytes,
                             uint32_t limit_blocks) {
    uint32_t block_bytes = description->facts.block_bytes;
    return min32((uint32_t)(limit_bytes / block_bytes), limit_blocks) * block_bytes;
}

/* How much of the disk one command covers at most; 0 for those that have no range to split. */
static inline uint32_t command_bytes_max(const struct client_request *parent,
                                         enum driver_action action,
                                         const struct driver_description *description) {
    if (action == DRIVER_READ || action == DRIVER_WRITE) {
        if (parent->operation != OPERATION_ZERO)
            return description->facts.transfer_bytes_max;
        return min32(whole_blocks(description, CHILD_ZEROS_BYTES, UINT32_MAX),
                     description->facts.transfer_bytes_max);
    }
    if (action == DRIVER_DISCARD)
        return whole_blocks(description, DEALLOCATE_BYTES_MAX, description->discard_blocks_max);
    if (action == DRIVER_ZERO_DEALLOCATE)
        return whole_blocks(description, DEALLOCATE_BYTES_MAX, description->zero_blocks_max);
    if (action == DRIVER_ZERO)
        return whole_blocks(description, ZERO_BYTES_MAX, description->zero_blocks_max);
    return 0;
}

bool child_split(struct child_request *child, struct client_request *parent,
                 const struct child_planner *planner) {
    uint32_t limit_bytes =
        command_bytes_max(parent, action_for(parent, planner), planner->description);
    child->parent = parent;
    child->offset_bytes = parent->offset_bytes + parent->split_bytes;
    child->length_bytes = min64(parent->length_bytes - parent->split_bytes, limit_bytes);
    child->data = client_request_cursor(parent);
    child->retrying_since_ns = 0;
    child->busy_count = child->retry_count = 0;
    client_request_add_child(parent, child->length_bytes);
    return !limit_bytes || parent->split_bytes == parent->length_bytes;
}

void child_choose_command(struct child_request *child, const struct child_planner *planner) {
    const struct client_request *parent = child->parent;
    struct driver_command *command = &child->command;
    command->action = action_for(parent, planner);
    command->offset_bytes = child->offset_bytes;
    command->length_bytes = (uint32_t)min64(
        child->length_bytes, command_bytes_max(parent, command->action, planner->description));
    command->raw_command = parent->raw_command;
    child->is_leading_flush = false;
    if (parent->operation == OPERATION_ZERO) {
        command->data = (struct vector_cursor){&planner->zeros, 0};
        command->is_fua = false; /* one flush follows them all */
    } else {
        command->data = child->data;
        command->is_fua = parent->flags & PENSTOCK_DURABLE && planner->description->honours_fua;
    }
}

void child_lead_with_flush(struct child_request *child) {
    child->is_leading_flush = true;
    child->command.action = DRIVER_FLUSH;
    child->command.length_bytes = 0;
}

/* A request for an extent starts out with the safe answer: data, up to the end of the disk. */
void child_advance(struct child_request *child) {
    const struct driver_command *command = &child->command;
    if (command->action == DRIVER_GET_EXTENT && command->extent_bytes) {
        child->parent->extent_is_zero = command->extent_is_zero;
        child->parent->extent_bytes = min64(command->extent_bytes, child->parent->length_bytes);
    }
    child->offset_bytes += command->length_bytes;
    child->length_bytes -= command->length_bytes;
    child->data.skip_bytes += command->length_bytes;
}

enum child_fallback child_fall_back(const struct child_request *child,
                                    struct child_planner *planner, const struct error *error) {
    switch (child->command.action) {
    case DRIVER_GET_EXTENT:
        return FALLBACK_DONE;
    case DRIVER_FLUSH: /* A disk that lacks the command has no cache to write back. */
        return error->code == EOPNOTSUPP ? FALLBACK_DONE : FALLBACK_NONE;
    case DRIVER_ZERO_DEALLOCATE:
        planner->refuses_zero_deallocate = true;
        return FALLBACK_RETRY;
    case DRIVER_ZERO:
        planner->refuses_zero = true;
        return FALLBACK_RETRY;
    default:
        return FALLBACK_NONE;
    }
}
