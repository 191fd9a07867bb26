/* Waking, ending and aborting tasks. */
#include "block/task/session_state.h"

void task_wake(struct block_task *task) {
    if (task->run == RUN_ASLEEP)
        task->session->run_task(task);
    else
        task->run = RUN_AGAIN;
}

void task_wait_in(struct block_task *task, struct list *list) {
    list_remove(&task->wait_node);
    list_append(list, &task->wait_node);
    task->waits_in = list;
}

void task_wake_all(struct list *list) {
    struct list waking;
    list_init(&waking);
    list_splice(&waking, list);
    for (struct list_node *node; (node = list_pop(&waking));)
        task_wake(container_of(node, struct block_task, wait_node));
}

void task_finish(struct block_task *task) {
    if (!task_is_ending(task))
        task->phase = TASK_ENDING;
}

bool task_end_with_detail(struct block_task *task, enum block_result result, uint32_t detail) {
    if (!task_is_ending(task)) {
        task->phase = TASK_ENDING;
        task->result = result;
        task->detail = detail;
    }
    return false;
}

bool task_end(struct block_task *task, enum block_result result) {
    return task_end_with_detail(task, result, 0);
}

static void suppress_status(struct block_task *task) {
    bool is_cancelled = task->wire_state != WIRE_IDLE && task->session->front_end->cancel(task);
    bool is_too_late = task->status_state == STATUS_GIVEN && !is_cancelled;
    task->status_state = is_too_late ? STATUS_ESCAPED : STATUS_SUPPRESSED;
}

/* A task that is already taking effect runs to its end and reports its true result. A host that was
 * told "aborted" would send it again, and the second one would be refused. */
static bool is_taking_effect(const struct block_task *task) {
    if (task->store_state == STORE_STATE_COMMITTING)
        return task->in_store_count != 0;
    return task->store_state == STORE_STATE_IN_BARRIER || task->store_state == STORE_STATE_CHANGING;
}

void task_abort(struct block_task *task, bool silently) {
    if (silently && !task_is_silent(task))
        suppress_status(task);
    if (!is_taking_effect(task))
        task_end(task, BLOCK_ABORTED);
}

/* It marks them all before it wakes any. Releasing one command can start a new one, which must not
 * be aborted with the rest. */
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
