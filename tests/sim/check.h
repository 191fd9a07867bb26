/* How a simulation reports. A failed check ends the process; the runner then prints the replay. */
#pragma once

#include "base/event/loop.h"

#define check(condition, ...) ((condition) ? (void)0 : check_failed(__VA_ARGS__))
_Noreturn void check_failed(const char *format, ...) PRINTF_LIKE(1);

/* Prints only in a verbose run, with the simulated time. */
void trace(const char *format, ...) PRINTF_LIKE(1);

/* `loop` may be NULL. */
void trace_start(const struct loop *loop, bool verbose);

/* Zeroed, and never NULL. */
void *allocate(size_t count, size_t size_bytes);
