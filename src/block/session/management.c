/* A function aborts its own session's tasks at once, and reaches other sessions through the barrier
 * of each disk concerned. */
#include "block/session/management.h"

#include "block/control/nexus_end.h"
#include "block/control/state_change.h"
#include "block/session/paths.h"

#include <stdlib.h>

/* A function's work at one disk. */
struct function_barrier {
    struct state_change change; /* all but a reset use only its barrier */
    struct function *function;
    struct path *path;
};

struct function {
    struct block_session *session;
    enum function_kind kind;
    const struct path *path; /* NULL for all */
    uint64_t tag;
    void *request;
    enum function_result result;
    size_t pending_count; /* of `barriers` */
    struct list_node node;
    struct function_barrier barriers[];
};

static const struct function_barrier *function_barrier_of(const struct barrier *barrier) {
    return container_of(barrier, struct function_barrier, change.barrier);
}

static bool is_disk_reset(const struct function *function) {
    return function->kind == FUNCTION_RESET_DISK || function->kind == FUNCTION_RESET_DISKS;
}

/* A host that may only read must not hinder those who write, so its reset is for its nexus alone.
 */
static bool resets_for_all_hosts(const struct function_barrier *own) {
    return is_disk_reset(own->function) && !path_is_reader(own->path);
}

/* ---- At each disk ---- */

static enum abort_manner choose_victims(const struct barrier *barrier, const struct path *path) {
    const struct function_barrier *own = function_barrier_of(barrier);
    const struct block_session *session = own->function->session;
    if (path->session == session)
        return ABORT_NONE; /* the tasks that it has now were sent after the function */
    if (path->session->nexus == session->nexus)
        return ABORT_SILENTLY;
    return resets_for_all_hosts(own) ? ABORT_WITH_STATUS : ABORT_NONE;
}

/* Inside the barrier, for a function that concerns only its own nexus. */
static void nexus_drained(struct barrier *barrier) {
    const struct function_barrier *own = function_barrier_of(barrier);
    struct itl_nexus *itl = own->path->itl;
    server_lock(barrier->disk->server);
    if (own->function->kind == FUNCTION_RESET_NEXUS) {
        itl_release(itl, NULL);
        itl_raise(itl, EVENT_NEXUS_LOSS);
    } else if (is_disk_reset(own->function)) {
        itl_raise(itl, EVENT_DISK_RESET);
    }
    server_unlock(barrier->disk->server);
    barrier_leave(barrier);
}

static bool reset(UNUSED struct state_change *change, struct draft *draft) {
    draft->is_reserved = false;
    draft->settings = (struct host_settings){0};
    draft->notice = (struct notice){.events = 1U << EVENT_DISK_RESET, .aborts_all = true};
    return true;
}

static void disk_finished(struct state_change *change) {
    struct function *function = container_of(change, struct function_barrier, change)->function;
    if (change->code)
        function->result = FUNCTION_FAILED;
    function->pending_count--;
    session_check_completions(function->session);
}

static void barrier_finished(struct barrier *barrier) {
    disk_finished(container_of(barrier, struct state_change, barrier));
}

static void reach_other_sessions(struct function *function, struct path *path) {
    struct function_barrier *own = &function->barriers[function->pending_count++];
    *own = (struct function_barrier){
        .change = {.barrier = {.disk = path->disk,
                               .shard = function->session->shard,
                               .hold = HOLD_WRITES,
                               .aborts = choose_victims,
                               .entered = nexus_drained,
                               .left = barrier_finished},
                   .edit = reset,
                   .done = disk_finished},
        .function = function,
        .path = path,
    };
    if (resets_for_all_hosts(own))
        state_change_start(&own->change);
    else
        barrier_enter(&own->change.barrier);
}

/* ---- Starting ---- */

/* The first task that the function concerns, or NULL. */
static struct block_task *find_task(const struct function *function, bool aborted_only) {
    const struct block_session *session = function->session;
    bool is_by_tag = function->kind == FUNCTION_ABORT_TASK || function->kind == FUNCTION_QUERY_TASK;
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (!task->command || (function->path && task->path != function->path))
            continue;
        if ((!is_by_tag || task->tag == function->tag) && (!aborted_only || task_is_silent(task)))
            return task;
    }
    return NULL;
}

static enum function_result abort_one(const struct function *function) {
    struct block_task *task = find_task(function, false);
    if (!task)
        return FUNCTION_NO_SUCH_TASK;
    task_abort(task, true);
    bool is_too_late = task->status_state == STATUS_ESCAPED;
    task_wake(task);
    return is_too_late ? FUNCTION_NO_SUCH_TASK : FUNCTION_COMPLETE;
}

static enum function_result start_on_all_disks(struct function *function) {
    struct block_session *session = function->session;
    for (size_t i = 0; i < session->map.count; i++)
        if (!path_at(session, i))
            return FUNCTION_FAILED;
    for (size_t i = 0; i < session->map.count; i++)
        reach_other_sessions(function, session->paths[i]);
    session_abort_tasks(session, NULL, true);
    return FUNCTION_COMPLETE;
}

static enum function_result start_on_disk(struct function *function, struct path *path) {
    function->path = path ? path : &function->session->absent;
    if (!path)
        return FUNCTION_FAILED;
    if (!path->disk)
        return FUNCTION_NO_SUCH_DISK;
    switch (function->kind) {
    case FUNCTION_ABORT_TASK:
        return abort_one(function);
    case FUNCTION_ABORT_TASKS:
    case FUNCTION_RESET_DISK:
        reach_other_sessions(function, path);
        session_abort_tasks(function->session, path, true);
        return FUNCTION_COMPLETE;
    case FUNCTION_QUERY_TASK:
    case FUNCTION_QUERY_TASKS:
        return find_task(function, false) ? FUNCTION_FOUND : FUNCTION_COMPLETE;
    case FUNCTION_QUERY_EVENT:
        path_refresh(path);
        return path->conditions & STOP_EVENT ? FUNCTION_FOUND : FUNCTION_COMPLETE;
    default:
        return FUNCTION_NOT_SUPPORTED;
    }
}

void function_start(struct block_session *session, enum function_kind kind, struct path *path,
                    uint64_t tag, void *request) {
    size_t barrier_count = function_is_for_all_disks(kind) ? session->map.count : 1;
    struct function *function =
        calloc(1, sizeof *function + barrier_count * sizeof function->barriers[0]);
    if (!function) {
        session->front_end->function_done(request, FUNCTION_FAILED);
        return;
    }
    *function = (struct function){.session = session, .kind = kind, .tag = tag, .request = request};
    list_append(&session->functions, &function->node);
    if (function_is_for_all_disks(kind))
        function->result = start_on_all_disks(function);
    else
        function->result = start_on_disk(function, path);
    session_check_completions(session);
}

/* ---- Finishing ---- */

static bool is_waiting(const struct function *function) {
    switch (function->kind) {
    case FUNCTION_QUERY_TASK:
    case FUNCTION_QUERY_TASKS:
    case FUNCTION_QUERY_EVENT:
    case FUNCTION_OTHER:
        return false;
    default:
        return function->pending_count || find_task(function, true);
    }
}

void functions_complete(struct block_session *session) {
    list_each (node, &session->functions) {
        struct function *function = container_of(node, struct function, node);
        if (is_waiting(function))
            continue;
        list_remove(node);
        session->front_end->function_done(function->request, function->result);
        free(function);
    }
}
