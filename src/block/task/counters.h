/* Counting tasks, for each session and each disk. block/observe.h is how the counts are read. */
#pragma once

#include "block/task/session_state.h"

void count_release(struct block_task *task);

/* For a task that is asleep and has not been released. */
enum wait_reason task_wait_reason(const struct block_task *task);
