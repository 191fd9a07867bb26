/* The gate decides whether a task may go on, from its path's conditions, and reports events. */
#pragma once

#include "block/task/task.h"

/* The result for the first of `conditions`. */
enum block_result condition_result(unsigned conditions);

/* Ends the task because of conditions on `path`, which for a copy may not be the task's own.
 * Returns false. */
bool task_refuse(struct block_task *task, const struct path *path, unsigned conditions);

/* The slow half of task_admit. */
bool task_admit_despite(struct block_task *task, unsigned conditions);

/* Ends the task and returns false if one of these conditions holds. All but STOP_EVENT are checked
 * again at the task's first access to the store. */
static inline bool task_admit(struct block_task *task, unsigned stopped_by) {
    task->stopped_by = stopped_by & ~(unsigned)STOP_EVENT;
    task->medium_serial = task->path->medium.serial;
    unsigned conditions = task->path->conditions & stopped_by;
    return !conditions || task_admit_despite(task, conditions);
}

/* The same check again, for a task that has waited while the disk could change. */
bool task_readmit(struct block_task *task);

/* Takes the first pending event, or EVENT_NONE. The task must report it to the host. */
enum block_event task_take_event(struct block_task *task);

/* For a task that has `reported_resets`, once its status has been delivered. */
void task_confirm_resets(struct block_task *task);
