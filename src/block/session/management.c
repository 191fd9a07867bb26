/* Task management. A function aborts its own session's tasks at once, and reaches other sessions
 * through the barrier of each disk concerned. */
#include "block/session/session.h"
#include "block/state/draft.h"

#include <stdlib.h>

struct function_barrier {
    struct state_change change; /* all but a reset use only its barrier */
    struct function *function;
    struct path *path;
};

struct function {
    struct block_session *session;
    struct scsi_management *management;
    const struct path *path; /* NULL for all */
    enum scsi_function_result result;
    bool resets;
    size_t pending_count;
    struct list_node node;
    struct function_barrier barriers[];
};

static enum abort_manner choose_victims(const struct barrier *barrier, const struct path *path) {
    const struct function_barrier *own =
        container_of(barrier, struct function_barrier, change.barrier);
    const struct function *function = own->function;
    if (path->session == function->session)
        return ABORT_NONE; /* what it has now was sent after the function */
    if (path->session->nexus == function->session->nexus)
        return ABORT_SILENTLY;
    return function->resets && !path_is_reader(own->path) ? ABORT_WITH_STATUS : ABORT_NONE;
}

static void drained(struct barrier *barrier) {
    const struct function_barrier *own =
        container_of(barrier, struct function_barrier, change.barrier);
    if (own->function->management->function == SCSI_NEXUS_RESET) {
        server_lock(barrier->disk->server);
        itl_release(own->path->itl, NULL);
        itl_raise(own->path->itl, EVENT_NEXUS_LOSS);
        server_unlock(barrier->disk->server);
    }
    if (own->function->resets) {
        server_lock(barrier->disk->server);
        itl_raise(own->path->itl, EVENT_DISK_RESET);
        server_unlock(barrier->disk->server);
    }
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
        function->result = SCSI_FUNCTION_REJECTED;
    function->pending_count--;
    loop_defer(change->barrier.shard->loop, &function->session->settle);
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
                               .entered = drained,
                               .left = barrier_finished},
                   .edit = reset,
                   .done = disk_finished},
        .function = function,
        .path = path,
    };
    /* A reader's reset reaches only its own nexus. */
    if (function->resets && !path_is_reader(path))
        state_change_start(&own->change);
    else
        barrier_enter(&own->change.barrier);
}

/* `tag` may be NULL for any. */
static struct block_task *find_task(const struct block_session *session, const struct path *path,
                                    const uint64_t *tag, bool aborted_only) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (task->command && (!path || task->path == path) &&
            (!tag || task->command->tag == *tag) && (!aborted_only || task->silent))
            return task;
    }
    return NULL;
}

static enum scsi_function_result abort_one(struct function *function) {
    struct block_task *task =
        find_task(function->session, function->path, &function->management->tag, false);
    if (!task)
        return SCSI_FUNCTION_NO_SUCH_TASK;
    task_abort(task, true);
    bool too_late = task->status_escaped;
    task_wake(task);
    return too_late ? SCSI_FUNCTION_NO_SUCH_TASK : SCSI_FUNCTION_COMPLETE;
}

static enum scsi_function_result abort_everywhere(struct function *function) {
    struct block_session *session = function->session;
    for (size_t i = 0; i < session->luns.count; i++)
        if (!path_at(session, i))
            return SCSI_FUNCTION_REJECTED;
    for (size_t i = 0; i < session->luns.count; i++)
        reach_other_sessions(function, session->paths[i]);
    session_abort_tasks(session, NULL, true);
    return SCSI_FUNCTION_COMPLETE;
}

static bool has_attention(struct path *path) {
    path_refresh(path);
    return path->conditions & STOP_EVENT;
}

static enum scsi_function_result query_result(bool found) {
    return found ? SCSI_FUNCTION_SUCCEEDED : SCSI_FUNCTION_COMPLETE;
}

static enum scsi_function_result start_on_lun(struct function *function) {
    struct block_session *session = function->session;
    const struct scsi_management *management = function->management;
    struct path *path = path_find(session, management->lun);
    function->path = path ? path : &session->absent;
    if (!path)
        return SCSI_FUNCTION_REJECTED;
    if (!path->disk)
        return SCSI_FUNCTION_NO_SUCH_LUN;
    switch (management->function) {
    case SCSI_ABORT_TASK:
        return abort_one(function);
    case SCSI_ABORT_TASK_SET:
    case SCSI_CLEAR_TASK_SET: /* the same, since each nexus has its own task set */
    case SCSI_LUN_RESET:
        reach_other_sessions(function, path);
        session_abort_tasks(session, path, true);
        return SCSI_FUNCTION_COMPLETE;
    case SCSI_QUERY_TASK:
        return query_result(find_task(session, path, &management->tag, false));
    case SCSI_QUERY_TASK_SET:
        return query_result(find_task(session, path, NULL, false));
    case SCSI_QUERY_ASYNCHRONOUS_EVENT:
        return query_result(has_attention(path));
    default: /* CLEAR ACA: no command may ask for an ACA */
        return SCSI_FUNCTION_NOT_SUPPORTED;
    }
}

void scsi_manage(struct block_session *session, struct scsi_management *management) {
    enum scsi_function kind = management->function;
    bool everywhere = kind == SCSI_TARGET_RESET || kind == SCSI_NEXUS_RESET;
    size_t barrier_count = everywhere ? session->luns.count : 1;
    struct function *function =
        calloc(1, sizeof *function + barrier_count * sizeof function->barriers[0]);
    if (!function) {
        management->done(management, SCSI_FUNCTION_REJECTED);
        return;
    }
    function->session = session;
    function->management = management;
    function->resets = kind == SCSI_LUN_RESET || kind == SCSI_TARGET_RESET;
    list_append(&session->functions, &function->node);
    function->result = everywhere ? abort_everywhere(function) : start_on_lun(function);
    loop_defer(session->shard->loop, &session->settle);
}

static bool is_waiting(const struct function *function) {
    const struct scsi_management *management = function->management;
    if (management->function >= SCSI_QUERY_TASK || management->function == SCSI_CLEAR_ACA)
        return false;
    const uint64_t *tag = management->function == SCSI_ABORT_TASK ? &management->tag : NULL;
    return function->pending_count || find_task(function->session, function->path, tag, true);
}

void management_settle(struct block_session *session) {
    list_each (node, &session->functions) {
        struct function *function = container_of(node, struct function, node);
        if (is_waiting(function))
            continue;
        list_remove(node);
        function->management->done(function->management, function->result);
        free(function);
    }
}
