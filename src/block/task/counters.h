/* The hooks through which tasks are counted and traced. See observe.h. */
#pragma once

#include "block/session/session.h"

void count_release(struct block_task *task);

enum wait_reason task_state(const struct block_task *task);

/* For a task that began while its shard was being traced. */
void trace_begin(struct block_task *task);
void trace_state(struct block_task *task, enum wait_reason state);
void trace_release(struct block_task *task);
