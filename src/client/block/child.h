/* Splits a request into child requests, and chooses the command that carries each one out.
 *
 * A child has one command in flight at a time. That command is chosen anew for each attempt,
 * because the next path may have lower limits, or the disk may have refused the last choice.
 */
#pragma once

#include "client/block/driver.h"

#define CHILD_ZEROS_BYTES MIB

/* What the disk says that it can do, less what it has turned out to refuse. */
struct child_planner {
    const struct driver_description *description;
    bool refuses_zero, refuses_zero_deallocate;
    struct iovec zeros; /* CHILD_ZEROS_BYTES of them, for a disk that has no command for zeroing */
};

struct child_request {
    struct list_node node;
    struct remote_disk *disk;
    struct client_request *parent;

    /* What is left to do. The command may cover only the start of it. */
    uint64_t offset_bytes, length_bytes;
    struct vector_cursor data;

    uint64_t sent_ns;
    uint64_t retrying_since_ns; /* when its first attempt began to wait, or 0 during that attempt */
    unsigned busy_count, retry_count; /* of answers that were DRIVER_BUSY and DRIVER_RETRY */
    bool is_aborted;
    bool is_leading_flush; /* its command is a flush that goes ahead of its own */

    struct driver_command command;
};

/* Makes `child` the next part of `parent`. True if it is the last part. */
bool child_split(struct child_request *child, struct client_request *parent,
                 const struct child_planner *planner);

void child_choose_command(struct child_request *child, const struct child_planner *planner);

/* Replaces its command, for this attempt, by a flush. */
void child_lead_with_flush(struct child_request *child);

/* Of the command that was chosen. */
static inline bool child_writes(const struct child_request *child) {
    return driver_action_writes(child->command.action);
}

/* After a good answer: passes any extent on to the parent, and moves past what was covered. */
void child_advance(struct child_request *child);

enum child_fallback {
    FALLBACK_NONE,  /* the child has failed */
    FALLBACK_RETRY, /* another command may do */
    FALLBACK_DONE,  /* the child succeeds without the command */
};

/* After DRIVER_UNSUPPORTED. */
enum child_fallback child_fall_back(const struct child_request *child,
                                    struct child_planner *planner, const struct error *error);

/* Whether a request whose children have all succeeded is durable only after a flush. */
static inline bool parent_needs_flush(const struct client_request *parent,
                                      const struct child_planner *planner) {
    if (!(parent->flags & PENSTOCK_DURABLE) || parent->ends_with_flush)
        return false;
    return parent->operation == OPERATION_ZERO || !planner->description->honours_fua;
}
