/* Starts the threads that work in the background. */
#pragma once

#include "base/common.h"

#include <pthread.h>

/* Starts a joinable thread with every signal blocked, so that it never takes a signal that the
 * program around it handles. A `stack_bytes` of 0 is the default. Returns 0 or an errno value. */
int thread_start(pthread_t *thread, size_t stack_bytes, void *(*run)(void *context), void *context);
