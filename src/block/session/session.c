/* Opening and closing a session, and its supply of tasks and first buffers. */
#include "block/session/session.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define LOGOUT_WAIT_NS (2 * SECOND_NS)

static void session_empty(struct block_session *session) {
    if (session->mapping)
        munmap(session->mapping, session->mapping_bytes);
    if (session->nexus)
        nexus_leave(session->server, session->nexus, &session->logout_wait);
    list_remove(&session->node);
    free(session->free_first_buffers);
    free((void *)session->paths);
    free(session->former_mappings);
}

void session_free_retired_paths(struct block_session *session) {
    for (struct list_node *node; (node = list_pop(&session->retired_paths));)
        path_destroy(container_of(node, struct path, retired_node), true);
}

/* A nexus that ends gives up its RESERVE. Its logout is answered once the other gateways know, or
 * have had LOGOUT_WAIT_NS to learn of it. */
static void give_up_logout_wait(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, logout_timer);
    session->closed(session->closed_context);
    session->closed = NULL;
}

static void finish_logout(struct update_waiter *logout_wait) {
    struct block_session *session = container_of(logout_wait, struct block_session, logout_wait);
    timer_cancel(session->shard->loop, &session->logout_timer);
    if (session->closed)
        session->closed(session->closed_context);
    free(session);
}

static void finish_closing(struct block_session *session) {
    struct loop *loop = session->shard->loop;
    timer_cancel(loop, &session->stall_timer);
    timer_cancel(loop, &session->recall_timer);
    timer_cancel(loop, &session->ending_timer);
    timer_cancel(loop, &session->late_timer);
    deferred_cancel(&session->settle);
    deferred_cancel(&session->absent.retry);
    for (size_t i = 0; i < session->luns.count; i++)
        if (session->paths[i])
            path_destroy(session->paths[i], false);
    session_free_retired_paths(session);
    session_empty(session);
    if (session->logout_wait.update_count)
        timer_start(loop, &session->logout_timer, LOGOUT_WAIT_NS);
    else
        finish_logout(&session->logout_wait);
}

static void settle(struct deferred *deferred) {
    struct block_session *session = container_of(deferred, struct block_session, settle);
    management_settle(session);
    if (session->closed && !session->task_count && list_is_empty(&session->functions))
        finish_closing(session);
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
                         const struct scsi_session_options *options) {
    *session = (struct block_session){
        .transport = options->transport,
        .shard = options->shard,
        .peer = options->peer,
        .pool = options->pool,
        .luns = *options->luns,
        .paths = (struct path **)calloc(options->luns->count + 1, sizeof(struct path *)),
        .first_buffer_bytes = round_up(max32(options->first_data_bytes_max, 1), PAGE_BYTES),
        .commands_max = options->commands_max,
        .free_first_buffers = calloc(options->commands_max, sizeof(uint32_t)),
        .home = &server->shards[options->shard->index],
        .server = server,
        .nexus = nexus_join(server, options),
        .target = options->target,
        .portal = options->portal,
        .settle.run = settle,
        .logout_wait = {.shard = options->shard, .done = finish_logout},
        .logout_timer.expired = give_up_logout_wait,
    };
    list_init(&session->functions);
    list_init(&session->written_paths);
    list_init(&session->retired_paths);
    list_append(&session->home->sessions, &session->node);
    path_init_absent(&session->absent, session);
    share_init(session);
    late_writes_init(session);
    return session->paths && session->free_first_buffers && session->nexus && map_memory(session);
}

struct block_session *scsi_session_open(struct block_server *server,
                                        const struct scsi_session_options *options,
                                        struct error *error) {
    struct block_session *session = malloc(sizeof *session);
    if (session && session_init(session, server, options))
        return session;
    if (session)
        session_empty(session);
    if (!session || !session->logout_wait.update_count) /* else finish_logout frees it */
        free(session);
    fail(error, ENOMEM, "no memory for another SCSI session");
    return NULL;
}

/* Marks them all before it wakes any, because a release may submit a new command. */
void session_abort_chosen(struct block_session *session,
                          bool (*is_chosen)(const struct block_task *, const void *context),
                          const void *context, bool silently) {
    struct list aborted;
    list_init(&aborted);
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (!task->command || !is_chosen(task, context))
            continue;
        task_abort(task, silently);
        task_wait_in(task, &aborted);
    }
    task_wake_all(&aborted);
}

static bool is_on_path(const struct block_task *task, const void *path) {
    return !path || task->path == path;
}

void session_abort_tasks(struct block_session *session, const struct path *path, bool silently) {
    session_abort_chosen(session, is_on_path, path, silently);
}

void block_session_close(struct block_session *session, void (*closed)(void *context),
                         void *context) {
    session->closed = closed;
    session->closed_context = context;
    session_abort_tasks(session, NULL, true);
    loop_defer(session->shard->loop, &session->settle);
}

void block_session_trim(struct block_session *session) {
    if (session->task_count || !(session->used_tasks || session->used_first_buffers) ||
        session->free_first_count != session->used_first_buffers)
        return;
    madvise(session->mapping, session->mapping_bytes, MADV_DONTNEED);
    session->free_tasks = NULL;
    session->used_tasks = session->used_first_buffers = session->free_first_count = 0;
}

struct block_task *session_take_task(struct block_session *session) {
    struct block_task *task = session->free_tasks;
    if (task) {
        session->free_tasks = task->next_free;
    } else {
        assert(session->used_tasks < 2 * session->commands_max);
        task = &session->tasks[session->used_tasks++];
        task->session = session;
    }
    session->task_count++;
    return task;
}

void session_give_task(struct block_session *session, struct block_task *task) {
    task->next_free = session->free_tasks;
    session->free_tasks = task;
    session->task_count--;
}

uint8_t *block_take_first_buffer(struct block_session *session, uint32_t length_bytes) {
    assert(length_bytes <= session->first_buffer_bytes);
    uint32_t index = session->free_first_count
                         ? session->free_first_buffers[--session->free_first_count]
                         : session->used_first_buffers++;
    assert(index < session->commands_max);
    return session->mapping + index * session->first_buffer_bytes;
}

void block_give_first_buffer(struct block_session *session, uint8_t *buffer) {
    session->free_first_buffers[session->free_first_count++] =
        (uint32_t)((size_t)(buffer - session->mapping) / session->first_buffer_bytes);
}
