/* A change of a disk's state that a host's command asks for. */
#pragma once

#include "block/control/state_change.h"

/* `edit` is as in struct state_change, and ends the task when it refuses. A failure ends the task
 * too. Otherwise `next` gets the final draft and carries on, or if it is NULL the task finishes. */
void task_change_state(struct block_task *task, enum hold hold,
                       bool (*edit)(struct block_task *task, struct draft *draft),
                       void (*next)(struct block_task *task, const struct draft *draft));

/* Logs whom the task's host has preempted with this draft, or that it has cleared them all. */
void task_log_fencing(const struct block_task *task, const struct draft *draft, bool has_cleared);
