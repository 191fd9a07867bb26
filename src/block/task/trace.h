/* Timing single tasks while their shard is being traced. block/observe.h is how a trace is read. */
#pragma once

#include "block/task/session_state.h"

void trace_begin(struct block_task *task);

/* These two are for a task that `is_traced`. */
void trace_state(struct block_task *task, enum wait_reason state);
void trace_release(struct block_task *task);
