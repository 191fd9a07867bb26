/* A session's own state. Only its shard touches it. */
#pragma once

#include "block/task/task.h"

struct block_session {
    const struct scsi_transport *transport;
    struct shard *shard;
    struct pool *pool;
    struct disk_map luns;
    struct path **paths; /* beside `luns`, each made at its first command */

    /* One mapping holds the first buffers and then the tasks, and is resident only where used.
     * There are two tasks for each command, so that an aborted read can stay with a stalled store
     * while its command is reused. */
    uint8_t *mapping;
    size_t mapping_bytes, first_buffer_bytes;
    struct block_task *tasks, *free_tasks;
    uint32_t commands_max, used_tasks, task_count, orphan_count;
    uint32_t used_first_buffers, free_first_count;
    uint32_t *free_first_buffers;

    /* See share.c. */
    uint32_t enabled_count, window_bytes, memory_window_bytes;
    size_t pool_bytes;
    struct timer stall_timer;
    bool has_stalled_disk;

    /* See late_writes.c. */
    struct timer late_timer;
    struct list following_tasks;

    /* See recall.c. */
    struct peer *peer;
    struct timer recall_timer;
    bool host_has_read;

    /* See counters.c. */
    struct block_traffic traffic;
    uint64_t clock_ns;
    unsigned clock_uses;
    struct server_shard *home;
    struct list_node node;

    struct block_server *server;
    struct nexus *nexus;
    const struct catalog_target *target;
    const struct catalog_portal *portal;
    struct path absent;
    struct list written_paths; /* or flushed: the ones that status shows */
    struct list retired_paths; /* see remap.c */
    struct timer ending_timer;
    struct former_mapping *former_mappings;
    size_t former_mapping_count;
    bool map_changed; /* a unit attention that is due on whichever LUN is used next */

    struct list functions;  /* task management in progress */
    struct deferred settle; /* finishes those functions, and then a close */
    void (*closed)(void *context);
    void *closed_context;
    struct update_waiter logout_wait;
    struct timer logout_timer;
};

struct block_task *session_take_task(struct block_session *session);
void session_give_task(struct block_session *session, struct block_task *task);

static inline bool session_owns_buffer(const struct block_session *session, const uint8_t *bytes) {
    return (uintptr_t)bytes - (uintptr_t)session->mapping < session->mapping_bytes;
}

static inline void session_note_write(struct path *path) {
    if (!list_is_linked(&path->written_node))
        list_append(&path->session->written_paths, &path->written_node);
}

/* Aborts the tasks of a path, or with NULL of all paths. Unless `silently`, they end with the
 * status TASK ABORTED. */
void session_abort_tasks(struct block_session *session, const struct path *path, bool silently);
void session_abort_chosen(struct block_session *session,
                          bool (*is_chosen)(const struct block_task *, const void *context),
                          const void *context, bool silently);

void session_free_retired_paths(struct block_session *session);

/* remap.c: ends the connection at the next turn. */
void session_end_for_new_file(struct block_session *session);

/* management.c: calls `done` for each function that has nothing left to wait for. */
void management_settle(struct block_session *session);

/* recall.c: for a session with a loan that a barrier awaits. */
void recall_loans(struct block_session *session);

/* late_writes.c */
void late_writes_init(struct block_session *session);
void late_writes_watch(
    struct block_session *session); /* for when one of its writes starts to wait */

/* share.c */
void share_init(struct block_session *session);
bool share_enable(struct block_task *task); /* false if it must wait, or has been refused */
void share_disable(struct block_task *task);
void share_retry(struct deferred *retry);
