/* The block commands of SBC-3. Each serves one or more rows of the table in target/dispatch.c. */
#pragma once

#include "block/task/task.h"

#define UNMAP_BYTES_MAX (512 * MIB)
enum { UNMAP_DESCRIPTORS_MAX = 256 };

/* The other gateways' writes wait for a command that takes seconds, so a shared disk has a limit.
 */
#define SHARED_WRITE_SAME_BYTES_MAX (128 * MIB)

task_step serve_read, serve_write, serve_synchronize_cache;
task_step serve_verify, serve_write_and_verify, serve_orwrite, serve_compare_and_write;
task_step serve_prefetch;
task_step serve_unmap, serve_write_same, serve_get_lba_status;
task_step serve_read_capacity_10, serve_read_capacity_16;
task_step serve_start_stop_unit, serve_prevent_allow, serve_read_defect_data;
