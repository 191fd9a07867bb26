/* Copying blocks between disks, or within one, without the host.
 *
 * Both ends of a copy are paths of the host's own session. So a host can reach no disk that it does
 * not map, and every chunk obeys the read-only flags, reservations and port state of its end.
 * A chunk's blocks are shared if the two stores can do that, and otherwise read and written. */
#pragma once

#include "block/state/token.h"
#include "block/task/task.h"

enum { COPY_EXTENTS_MAX = 2 * TOKEN_RANGES_MAX };

/* How far a copy has come, for other commands to ask. The server's lock guards it. */
struct copy_progress {
    uint64_t copied_bytes;
    size_t copied_extents;
    bool must_stop; /* set by another command; the copy stops after its present chunk */
    bool was_stopped;
};

struct extent_end {
    struct path *path; /* NULL for a source of zeros */
    uint32_t medium_serial;
    uint64_t offset_bytes;
};

struct copy_extent {
    struct extent_end from, to;
    uint64_t length_bytes;
};

/* A task's `work`. The front end fills in the first part. */
struct copy {
    struct copy_progress *progress; /* may be NULL */
    bool has_token;                 /* the sources are a token's, which must stay valid */
    struct token_value token;
    size_t extent_count;
    struct copy_extent extents[COPY_EXTENTS_MAX];

    task_step *finished;
    size_t extent_index;
    uint64_t extent_done_bytes;
    uint32_t chunk_bytes;
    bool is_source_flushed; /* for the present chunk */
    uint8_t admitted_ends;  /* how many of its two disks' limits have let that chunk be shared */
    bool store_has_refused; /* to share a chunk, so the copy asks no more */
    struct token_pin pin;
};

/* Whatever returns NULL or false has ended the task. */

struct copy *copy_create(struct block_task *task);

/* Checks that a path may now be read, or written, and fills in an end at its block 0. `path` may be
 * NULL, as path_at returns without memory. */
bool copy_open_end(struct block_task *task, struct path *path, bool writes, struct extent_end *end);

/* Copies the extents in order, and goes on to `finished`. It replaces the task's buffer. */
void copy_run(struct block_task *task, task_step *finished);
