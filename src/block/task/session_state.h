/* A session's own state. Only its shard touches it. */
#pragma once

#include "block/task/task.h"

/* Counts the cluster updates that someone is waiting for: see control/cluster.h. */
struct update_waiter {
    struct shard *shard;
    unsigned update_count;
    /* On that shard, after the last of them, and never from inside a call. */
    void (*done)(struct update_waiter *waiter);
};

struct block_session {
    const struct block_front_end *front_end;
    const void *context; /* the front end's */
    task_step *run_task; /* lifecycle.c's, through which the files below it wake a task */
    struct block_server *server;
    struct shard *shard;
    struct server_shard *server_shard;
    struct list_node node; /* in that shard's sessions */
    struct peer *peer;
    struct nexus *nexus;
    const struct catalog_target *target;
    const struct catalog_portal *portal;

    struct disk_map map;
    struct path **paths;           /* one for each entry of `map`, made at its first command */
    struct path absent;            /* stands for every number that the map lacks */
    struct list written_paths;     /* those that it has written or flushed, which status shows */
    bool map_changed;              /* EVENT_MAP_CHANGED is due, on whichever disk is used next */
    struct timer disconnect_timer; /* see path.c */

    /* One mapping holds the first buffers and then the tasks, and is resident only where used.
     * There are two tasks for each command, so that an aborted read can stay with a stalled store,
     * as an orphan, while its command is reused. */
    uint8_t *mapping;
    size_t mapping_bytes;
    struct block_task *tasks, *free_tasks;
    uint32_t commands_max;
    uint32_t used_tasks;               /* how many of `tasks` have ever been taken */
    uint32_t task_count, orphan_count; /* now; the first includes the second */

    /* See buffers.c. */
    struct pool *pool;
    struct memory_account *account;
    size_t pool_bytes; /* held or asked for */
    uint8_t *spare_window;
    uint32_t last_borrower; /* of the spare window: an index in `tasks` */
    uint32_t window_bytes, memory_window_bytes;
    bool spare_is_lent, is_stream;
    size_t reserved_heap_bytes; /* in use */
    size_t first_buffer_bytes;
    uint32_t used_first_buffers, free_first_count;
    uint32_t *free_first_buffers;

    /* See quota.c. */
    struct timer stall_timer;
    uint32_t enabled_count;
    bool has_stalled_disk;

    /* See late_writes.c. */
    struct timer late_timer;
    struct list following_tasks;

    /* See routes.c. */
    struct route *route; /* or NULL */
    struct listed_write unlisted_writes;
    struct timer route_timer;
    struct list route_waiters;

    /* See zero_copy.c. */
    struct timer zero_copy_timer;
    bool host_has_read;

    /* See counters.c. */
    struct block_traffic traffic;
    uint64_t clock_ns;
    unsigned clock_uses;

    /* See session/remap.c. */
    struct list retired_paths;
    struct former_mapping *former_mappings;
    size_t former_mapping_count;

    void (*disks_changed)(struct block_session *session); /* see session/watch.h */

    /* See session/session.c. */
    struct list functions;            /* management functions in progress */
    struct deferred completion_check; /* finishes those functions, and then a close */
    void (*closed)(void *context);    /* not NULL once it is closing */
    void *closed_context;
    struct update_waiter logout_wait;
    struct timer logout_timer;
};

static inline uint64_t session_now_ns(const struct block_session *session) {
    return loop_now_ns(session->shard->loop);
}

/* For when something has ended that a management function or a close may be waiting for. */
static inline void session_check_completions(struct block_session *session) {
    loop_defer(session->shard->loop, &session->completion_check);
}

static inline void session_note_write(struct path *path) {
    if (!list_is_linked(&path->written_node))
        list_append(&path->session->written_paths, &path->written_node);
}
