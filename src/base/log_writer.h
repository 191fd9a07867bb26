/* Writes the log to standard error from a thread of its own, so that a full pipe or a frozen file
 * system blocks no caller. Lines keep their order. When LOG_BACKLOG_BYTES are waiting, further
 * lines are dropped and counted. */
#pragma once

#include "base/error.h"

#define LOG_BACKLOG_BYTES MIB

/* Call it once in a process. The writer becomes the log's sink. */
bool log_writer_start(struct error *error);

/* Returns when all lines so far are written, or after 5 s without progress. It blocks, so it must
 * not be called on a shard. */
void log_writer_flush(void);
