/* The real clock. Code that the simulator runs takes its time from loop_now_ns instead. */
#pragma once

#include "base/common.h"

uint64_t monotonic_ns(void);
