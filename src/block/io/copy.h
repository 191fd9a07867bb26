/* The copy manager: what EXTENDED COPY and token copy share.
 *
 * Both ends of a copy are paths of the caller's own session. So a host can reach no disk that it
 * does not map, and every chunk obeys the read-only flags, reservations and ALUA state of its end.
 */
#pragma once

#include "block/task/task.h"

#define COPY_SEGMENT_BYTES_MAX (256 * MIB)
#define TOKEN_DATA_BYTES_MAX (4 * GIB)

enum {
    COPY_TARGETS_MAX = 8,
    COPY_TARGET_BYTES = 32,
    COPY_SEGMENTS_MAX = 64,
    COPY_SEGMENT_BYTES = 28,
    COPY_LIST_BYTES_MAX =
        COPY_TARGETS_MAX * COPY_TARGET_BYTES + COPY_SEGMENTS_MAX * COPY_SEGMENT_BYTES,
    COPY_BLOCK_TO_BLOCK = 0x02,
    COPY_TARGET_BY_DESIGNATOR = 0xe4,
    COPY_THIS_UNIT = 0xffff,
    COPY_RESULTS_MAX = 64, /* of one nexus at one disk */

    TOKEN_BYTES = 512,
    TOKEN_RANGES_MAX = 64,
    TOKEN_DEFAULT_SECONDS = 60,
    TOKEN_SECONDS_MAX = 3600,
    TOKENS_MAX = 128, /* of one disk */
};

#define TOKEN_TYPE_CHANGE_VULNERABLE UINT32_C(0x00800001)
#define TOKEN_TYPE_ZEROS UINT32_C(0xffff0001)

/* What a host can ask about a copy by its list identifier. A link owns it, under the lock. */
struct copy_result {
    uint32_t list_id;
    uint8_t action;
    bool is_running, must_stop, was_aborted, fell_short, has_token;
    uint8_t status, sense_bytes, block_shift;
    uint16_t segment_count;
    uint64_t copied_bytes;
    uint8_t sense[SCSI_SENSE_BYTES_MAX], token[TOKEN_BYTES];
    struct list_node node;
};

struct copy_end {
    struct path *path; /* NULL for a source of zeros */
    uint32_t medium_serial;
    uint64_t offset_bytes;
};

struct copy_extent {
    struct copy_end from, to;
    uint64_t length_bytes;
};

/* A task's `work`. */
struct copy {
    struct copy_result *result; /* may be NULL */
    const uint8_t *token;       /* NULL, or the one in `token_bytes` that must stay alive */
    uint8_t token_bytes[TOKEN_BYTES];
    task_step *finished;

    size_t extent_count, extent_index;
    uint64_t extent_done_bytes;
    uint32_t chunk_bytes;
    struct copy_extent extents[2 * TOKEN_RANGES_MAX];
};

/* copy.c. Whatever returns NULL or false has ended the task. */

/* `list_id` may be NULL, and then no result is kept. */
struct copy *copy_begin(struct block_task *task, const uint32_t *list_id);

/* Checks that a path may now be read, or written, and fills in an end at its block 0. */
bool copy_open_end(struct block_task *task, struct path *path, bool writes, struct copy_end *end);

/* Copies the extents. It replaces the task's buffer. */
void copy_run(struct block_task *task, task_step *finished);

/* NULL if there is none. Needs the lock. */
struct copy_result *copy_find_result(const struct itl_nexus *itl, uint32_t list_id);

/* copy_reports.c */
size_t copy_capabilities_page(const struct path *path, uint8_t *page);
