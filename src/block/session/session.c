/* Opening and closing a session. */
#include "block/control/nexus_end.h"
#include "block/control/ownership.h"
#include "block/session/management.h"
#include "block/session/paths.h"
#include "block/session/watch.h"
#include "block/task/late_writes.h"
#include "block/task/lifecycle.h"
#include "block/task/quota.h"
#include "block/task/routes.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A nexus that ends gives up its transient reservations. Its host may then expect another host to
 * get in through any gateway. So a close completes only once the other gateways know of that, or
 * have had this long to learn of it. */
#define LOGOUT_WAIT_NS (2 * SECOND_NS)

/* ---- Closing ---- */

static void give_up_logout_wait(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, logout_timer);
    session->closed(session->closed_context);
    session->closed = NULL;
}

static void free_session(struct update_waiter *logout_wait) {
    struct block_session *session = container_of(logout_wait, struct block_session, logout_wait);
    timer_cancel(session->shard->loop, &session->logout_timer);
    if (session->closed)
        session->closed(session->closed_context);
    free(session);
}

/* For a session that has no paths left, or that failed to open. */
static void destroy(struct block_session *session) {
    if (session->mapping)
        munmap(session->mapping, session->mapping_bytes);
    route_leave(session);
    if (session->nexus)
        nexus_leave(session->server, session->nexus, &session->logout_wait);
    list_remove(&session->node);
    free(session->free_first_buffers);
    free((void *)session->paths);
    free(session->former_mappings);
    if (!session->logout_wait.update_count)
        free_session(&session->logout_wait);
    else if (session->closed)
        timer_start(session->shard->loop, &session->logout_timer, LOGOUT_WAIT_NS);
}

static void finish_closing(struct block_session *session) {
    struct loop *loop = session->shard->loop;
    timer_cancel(loop, &session->stall_timer);
    timer_cancel(loop, &session->zero_copy_timer);
    timer_cancel(loop, &session->disconnect_timer);
    timer_cancel(loop, &session->late_timer);
    deferred_cancel(&session->completion_check);
    deferred_cancel(&session->absent.retry);
    for (size_t i = 0; i < session->map.count; i++)
        if (session->paths[i])
            path_destroy(session->paths[i], false);
    paths_destroy_retired(session);
    destroy(session);
}

static void check_completions(struct deferred *deferred) {
    struct block_session *session = container_of(deferred, struct block_session, completion_check);
    functions_complete(session);
    if (session->closed && !session->task_count && list_is_empty(&session->functions) &&
        session_end_watch(session))
        finish_closing(session);
}

void block_session_close(struct block_session *session, void (*closed)(void *context),
                         void *context) {
    session->closed = closed;
    session->closed_context = context;
    for (size_t i = 0; i < session->map.count; i++)
        if (session->paths[i])
            ownership_remove_path(session->paths[i]);
    session_abort_tasks(session, NULL, true);
    session_check_completions(session);
}

/* ---- Opening ---- */

static void check_for_stalls(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, stall_timer);
    quota_find_stalls(session);
    if (session->has_stalled_disk)
        windows_shrink_requests(session);
}

size_t block_command_bytes(uint32_t first_data_bytes_max) {
    return round_up(first_data_bytes_max, PAGE_BYTES) + 2 * sizeof(struct block_task);
}

static bool map_memory(struct block_session *session) {
    size_t buffers_bytes = session->commands_max * session->first_buffer_bytes;
    session->mapping_bytes =
        buffers_bytes + round_up(2 * sizeof(struct block_task) * session->commands_max, PAGE_BYTES);
    uint8_t *mapping = mmap(NULL, session->mapping_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return false;
    madvise(mapping, session->mapping_bytes, MADV_NOHUGEPAGE);
    session->mapping = mapping;
    session->tasks = (struct block_task *)(void *)(mapping + buffers_bytes);
    return true;
}

static bool session_init(struct block_session *session, struct block_server *server,
                         const struct block_session_options *options) {
    *session = (struct block_session){
        .front_end = options->front_end,
        .context = options->context,
        .run_task = task_run,
        .server = server,
        .shard = options->shard,
        .server_shard = &server->shards[options->shard->index],
        .peer = options->peer,
        .nexus = nexus_join(server, options),
        .target = options->target,
        .portal = options->portal,
        .map = *options->map,
        .paths = (struct path **)calloc(options->map->count + 1, sizeof(struct path *)),
        .commands_max = options->commands_max,
        .pool = options->pool,
        .account = options->account,
        .is_stream = options->is_stream,
        .first_buffer_bytes = round_up(max32(options->first_data_bytes_max, 1), PAGE_BYTES),
        .free_first_buffers = calloc(options->commands_max, sizeof(uint32_t)),
        .stall_timer.expired = check_for_stalls,
        .completion_check.run = check_completions,
        .logout_wait = {.shard = options->shard, .done = free_session},
        .logout_timer.expired = give_up_logout_wait,
    };
    list_init(&session->functions);
    list_init(&session->written_paths);
    list_init(&session->retired_paths);
    list_append(&session->server_shard->sessions, &session->node);
    path_init_absent(&session->absent, session);
    buffers_init(session);
    late_writes_init(session);
    return session->paths && session->free_first_buffers && session->nexus &&
           route_join(session, options->route) && map_memory(session);
}

struct block_session *block_session_open(struct block_server *server,
                                         const struct block_session_options *options) {
    struct block_session *session = malloc(sizeof *session);
    if (!session || session_init(session, server, options))
        return session;
    destroy(session);
    return NULL;
}

void block_session_trim(struct block_session *session) {
    bool is_idle = !session->task_count && session->free_first_count == session->used_first_buffers;
    bool has_resident_memory = session->used_tasks || session->used_first_buffers;
    if (!is_idle || !has_resident_memory)
        return;
    madvise(session->mapping, session->mapping_bytes, MADV_DONTNEED);
    session->free_tasks = NULL;
    session->used_tasks = session->used_first_buffers = session->free_first_count = 0;
}
