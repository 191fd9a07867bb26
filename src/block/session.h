/* A session is one connection's use of the disks that its host may see. It lives on one shard, and
 * all calls are made there. Several sessions of one host may form one nexus.
 *
 * A front end opens sessions: see front_end.h. These are the calls that a connection then makes in
 * the same way whatever its protocol. */
#pragma once

#include "block/catalog.h"

struct block_session;

/* A connection reserves this for its session, and the second for each of its `commands_max`. */
#define BLOCK_SESSION_HEAP_BYTES (2 * PAGE_BYTES)
size_t block_command_bytes(uint32_t first_data_bytes_max);

/* Aborts every command with no status. `closed` follows, never from inside this call, once all are
 * released, every management function is done and no store uses the pool. The session is gone by
 * then, and none of its writes can still reach a disk. */
void block_session_close(struct block_session *session, void (*closed)(void *context),
                         void *context);

/* Whether a number that the session has, or once had, would lead to another disk in this map. */
bool block_session_would_be_repointed(const struct block_session *session,
                                      const struct disk_map *map);

/* Calls `note` for each number that the session once had and has no longer. */
void block_session_each_former_number(const struct block_session *session,
                                      void (*note)(void *context, uint16_t number), void *context);

/* Moves a session to a new catalog, in which its portal has the same tag and relative port. It
 * aborts the commands of disks that have left the map, and raises the events that are due.
 *
 * Call it again until it returns true, which says that the session no longer points to an older
 * catalog or to a disk that has left. Without memory the session has no disks meanwhile. It must
 * not be called from inside a callback of the block layer. */
bool block_session_remap(struct block_session *session, const struct catalog_target *target,
                         const struct catalog_portal *portal, const struct disk_map *map);

/* Gives memory that an idle session does not need back to the system. */
void block_session_trim(struct block_session *session);

/* First data is what a host sends with a write, before it is asked. If that arrives in parts, the
 * connection collects it in one of these aligned buffers, of which there is one for each of the
 * session's `commands_max`. Submitting the command with that buffer hands it over with no copy.
 * Otherwise give it back before the session closes. */
uint8_t *block_take_first_buffer(struct block_session *session, uint32_t length_bytes);
void block_give_first_buffer(struct block_session *session, uint8_t *buffer);
