/* One table of operations drives dispatch, the check of a CDB's reserved bits, and the reports of
 * what is supported. target/dispatch.c has that table. The commands that report on it reach it
 * through their session. */
#pragma once

#include "scsi/command/command.h"

struct operation {
    task_step *serve;
    unsigned stopped_by; /* see block/state/conditions.h */
    /* As CDB USAGE DATA: the operation code, any service action, and the bits that a host may set.
     */
    uint8_t usage[SCSI_CDB_BYTES];
};

struct operation_table {
    const struct operation *operations; /* in order of operation code and service action */
    size_t count;
};

/* The `front_end` of every SCSI session is one of these. */
struct scsi_front_end {
    struct block_front_end block;
    const struct operation_table *table;
};

static inline const struct operation_table *operations_of(const struct path *path) {
    return container_of(path->session->front_end, struct scsi_front_end, block)->table;
}

bool opcode_has_actions(uint8_t opcode);

/* NULL if there is none. `action` matters only to an operation code that has service actions. */
const struct operation *operation_find(const struct operation_table *table, uint8_t opcode,
                                       unsigned action);

/* `operation` may be NULL. */
static inline bool operation_is_offered(const struct operation *operation,
                                        const struct path *path) {
    return operation && !(operation->stopped_by & path->conditions & STOPS_UNSUPPORTED);
}
