/* Making, finding and ending a session's paths. */
#pragma once

#include "block/task/session_state.h"

/* The path for a disk's number, or the session's `absent` path if its map lacks that number. NULL
 * without memory. */
struct path *path_find(struct block_session *session, uint16_t number);

/* The path for an entry of the session's map. NULL without memory. */
struct path *path_at(struct block_session *session, size_t index);

void path_init_absent(struct path *path, struct block_session *session);

/* For a path that has left the map while tasks may still point at it. It refuses every access. */
void path_retire(struct path *path);
void paths_destroy_retired(struct block_session *session);

/* With `is_unmapped`, a nexus that has no other path to the disk also loses its events and its
 * transient reservation there. Otherwise it keeps them until the nexus itself ends. */
void path_destroy(struct path *path, bool is_unmapped);
