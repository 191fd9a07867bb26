/* Tells whether there is memory for one more connection.
 *
 * Only a limit on the process (`ulimit -v` or `-d`) and a kernel that does not overcommit refuse
 * memory in advance. A cgroup's limit cannot be seen here: the kernel ends the process instead. */
#pragma once

#include <stdbool.h>

bool has_spare_memory(void);
