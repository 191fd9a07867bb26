/* Keeps a disk within its limits on operations and bytes, across all shards.
 *
 * A command waits here before it takes any buffer, and then runs at full speed. The hosts that are
 * waiting get equal parts of the limit, however many commands and connections each has. */
#pragma once

#include "block/task/session_state.h"

void throttle_init(struct block_disk *disk, struct disk_limits limits);

/* Counts one operation, and unless it only frees or maps blocks, the range's bytes. If it returns
 * false the task has been ended, or must make the same call again when it is woken. */
bool throttle_admit(struct block_task *task, struct path *path, enum store_action action,
                    struct byte_range range);

void throttle_withdraw(struct block_task *task); /* for a task that has a ticket */
