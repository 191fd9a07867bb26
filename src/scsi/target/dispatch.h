/* The table of operations, and the function that serves each. */
#pragma once

#include "block/task/task.h"

#define PARAMETER_BYTES_MAX (64 * KIB)
#define UNMAP_BYTES_MAX (512 * MIB)
/* The other gateways' writes wait for a command that takes seconds. */
#define SHARED_WRITE_SAME_BYTES_MAX (128 * MIB)
enum { UNMAP_DESCRIPTORS_MAX = 256 };

struct operation {
    task_step *serve;
    unsigned stopped_by;
    /* The opcode, any service action, and then the bits that a host may set. */
    uint8_t usage[SCSI_CDB_BYTES];
};

extern const struct operation operations[];
extern const size_t operation_count;

void operations_init(void); /* may repeat, on any thread */
void operation_dispatch(struct block_task *task);

/* Ends the task and returns false if one of these conditions holds. All but a unit attention are
 * checked again at its first access to the store. */
bool task_begin(struct block_task *task, unsigned stopped_by);

/* False for a command that is not for the device. `operation` may be NULL. */
bool passthrough_dispatch(struct block_task *task, const struct operation *operation);

static inline bool operation_is_offered(const struct operation *operation,
                                        const struct path *path) {
    return operation && !(operation->stopped_by & path->conditions & STOPS_UNSUPPORTED);
}

/* The most that COMPARE AND WRITE may compare. */
static inline uint32_t compare_blocks_max(const struct path *path) {
    return path->disk->is_shared ? !path->medium.cannot_compare
                                 : min32(CHUNK_BYTES / 2 >> path->medium.block_shift, UINT8_MAX);
}

/* NULL if there is none. `action` matters only to an opcode that has service actions. */
const struct operation *operation_find(uint8_t opcode, unsigned action);
bool opcode_has_actions(uint8_t opcode);

enum { OPCODE_GROUP_6 = 0, OPCODE_GROUP_16 = 4, OPCODE_GROUP_12 = 5 };

static inline unsigned opcode_cdb_bytes(uint8_t opcode) {
    static const uint8_t lengths[] = {6, 10, 10, 16, 16, 12, 16, 16};
    return lengths[opcode >> 5];
}

struct block_range {
    uint64_t lba, block_count;
    unsigned count_byte; /* where the CDB has the count */
};

/* What its CDB alone says that it may overwrite, unchecked. */
struct byte_range task_written_range(const struct block_task *task);

/* Reads and checks the range of a CDB that is laid out as READ's, and sets `start_bytes`. */
bool task_block_range(struct block_task *task, struct block_range *range);

/* The same, and declares a transfer of those blocks. False if the task has ended. */
bool task_block_transfer(struct block_task *task, enum scsi_direction direction);

task_step serve_read, serve_write, serve_synchronize_cache;
task_step serve_verify, serve_write_and_verify, serve_orwrite, serve_compare_and_write;
task_step serve_prefetch, serve_send_diagnostic;
task_step serve_unmap, serve_write_same, serve_get_lba_status;
task_step serve_log_sense, serve_inquiry, serve_mode_sense, serve_mode_select;
task_step serve_request_sense, serve_report_luns, serve_read_capacity_10, serve_read_capacity_16;
task_step serve_start_stop_unit, serve_prevent_allow, serve_read_defect_data;
task_step serve_report_opcodes, serve_report_functions;
task_step serve_reserve, serve_release, serve_reserve_in, serve_reserve_out;
task_step serve_extended_copy, serve_populate_token, serve_write_using_token;
task_step serve_copy_parameters, serve_copy_status, serve_abort_copy;
task_step serve_report_port_groups, serve_set_port_groups;
