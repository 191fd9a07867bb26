/* The copy manager (SPC-4 5.17): what EXTENDED COPY, the token commands and their reports have in
 * common. The block layer moves the data. */
#pragma once

#include "block/io/copy.h"
#include "scsi/command/command.h"

#define COPY_SEGMENT_BYTES_MAX (256 * MIB)
#define TOKEN_DATA_BYTES_MAX (4 * GIB)

enum {
    /* A CSCD descriptor names a copy's source or destination. */
    COPY_CSCDS_MAX = 8,
    COPY_CSCD_BYTES = 32,
    COPY_SEGMENTS_MAX = 64,
    COPY_SEGMENT_BYTES = 28,
    COPY_LIST_BYTES_MAX = COPY_CSCDS_MAX * COPY_CSCD_BYTES + COPY_SEGMENTS_MAX * COPY_SEGMENT_BYTES,
    COPY_BLOCK_TO_BLOCK = 0x02,     /* the one type of segment descriptor */
    COPY_CSCD_BY_DESIGNATOR = 0xe4, /* the one type of CSCD descriptor */
    COPY_THIS_UNIT = 0xffff,        /* the CSCD descriptor ID of the logical unit that was asked */
    COPY_RESULTS_MAX = 64,          /* of one nexus at one disk */

    TOKEN_DEFAULT_SECONDS = 60,
    TOKEN_SECONDS_MAX = 3600,
};
_Static_assert((int)COPY_SEGMENTS_MAX <= COPY_EXTENTS_MAX, "each segment is an extent");

/* ROD types. */
#define TOKEN_TYPE_CHANGE_VULNERABLE UINT32_C(0x00800001)
#define TOKEN_TYPE_ZEROS UINT32_C(0xffff0001)

/* What a host can ask about a copy by its list identifier. It is one of the `records` of an I_T_L
 * nexus, and the server's lock guards it. */
struct copy_result {
    struct list_node node; /* first, as a record requires */
    struct copy_progress progress;
    uint32_t list_id;
    uint8_t action;
    bool is_running, was_aborted, fell_short, has_token;
    uint8_t status, sense_bytes, block_shift;
    uint8_t sense[SCSI_SENSE_BYTES_MAX], token[TOKEN_BYTES];
};

/* Makes the task a copy, and keeps its result unless `list_id` is NULL. NULL if the task has ended.
 */
struct copy *copy_begin(struct block_task *task, const uint32_t *list_id);

/* For a copy that has a list identifier. */
static inline struct copy_result *copy_result_of(const struct copy *copy) {
    return container_of(copy->progress, struct copy_result, progress);
}

/* NULL if there is none. Needs the lock. */
struct copy_result *copy_find_result(const struct itl_nexus *itl, uint32_t list_id);
