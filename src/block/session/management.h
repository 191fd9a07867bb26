/* Management functions: aborts, resets and queries about a session's tasks. */
#pragma once

#include "block/task/session_state.h"

enum function_kind {
    /* On one disk. */
    FUNCTION_ABORT_TASK,  /* one task of this session, by its tag */
    FUNCTION_ABORT_TASKS, /* all of this nexus's */
    FUNCTION_RESET_DISK,  /* every host's, with the settings and the transient reservation */
    FUNCTION_QUERY_TASK,
    FUNCTION_QUERY_TASKS,
    FUNCTION_QUERY_EVENT,
    FUNCTION_OTHER, /* one that is not supported; it is answered in its turn */

    /* On every disk of the session's map. */
    FUNCTION_RESET_DISKS,
    FUNCTION_RESET_NEXUS, /* aborts this nexus's tasks, and ends its transient reservations */
};

static inline bool function_is_for_all_disks(enum function_kind kind) {
    return kind == FUNCTION_RESET_DISKS || kind == FUNCTION_RESET_NEXUS;
}

/* `path` is ignored by a function for all disks, and is otherwise what path_find returned.
 *
 * The front end's `function_done` follows, with `request`. By then this session's affected commands
 * are released, and no affected write of any session can still reach the disk. It runs from inside
 * this call only if there is no memory. */
void function_start(struct block_session *session, enum function_kind kind, struct path *path,
                    uint64_t tag, void *request);

/* Finishes each function that has nothing left to wait for. */
void functions_complete(struct block_session *session);
