#include "block/task/lifecycle.h"

#include "block/task/access.h"
#include "block/task/counters.h"
#include "block/task/gate.h"
#include "block/task/late_writes.h"
#include "block/task/quota.h"
#include "block/task/routes.h"
#include "block/task/task_barrier.h"
#include "block/task/throttle.h"
#include "block/task/trace.h"

#include <assert.h>

/* ---- Ending ---- */

/* Returns the windows that neither the front end nor the store is using. */
static void give_idle_windows(struct block_task *task) {
    if (task->wire_state == WIRE_IDLE)
        window_drop(task, &task->wire_window);
    window_drop(task, &task->store_window);
    for (struct access *access; (access = access_retire(task));)
        window_drop(task, &access->window);
}

static void free_task(struct block_task *task) {
    struct block_session *session = task->session;
    if (task->late.disk) /* first, because other shards may read a late task's `work` */
        late_write_end(task);
    if (task->reserved_heap_bytes || task->borrowed_heap_bytes)
        task_free_heap(task);
    quota_disable(task);
    task->next_free = session->free_tasks;
    session->free_tasks = task;
    session->task_count--;
}

static bool has_room_for_orphan(const struct block_session *session) {
    return session->orphan_count < session->commands_max;
}

/* Counts the command, takes it from the task and returns it. */
static inline void *take_command(struct block_task *task) {
    struct block_session *session = task->session;
    void *command = task->command;
    if (task->reported_resets && !task_is_silent(task))
        task_confirm_resets(task);
    count_release(task);
    if (task->is_traced)
        trace_release(task);
    task->command = NULL;
    task->phase = TASK_RELEASED;
    task->run = RUN_ASLEEP;
    list_remove(&task->wait_node);
    if (task->first_buffer)
        block_give_first_buffer(session, task->first_buffer);
    if (task_is_silent(task))
        session_check_completions(session);
    return command;
}

/* A task that is still referenced does not keep its command, because its status may already have
 * told the host that it can send another. */
__attribute__((cold, noinline)) static bool release_as_orphan(struct block_task *task) {
    struct block_session *session = task->session;
    if (!has_room_for_orphan(session))
        return false;
    session->orphan_count++;
    session->front_end->release(session, take_command(task));
    return true;
}

/* Hands the command back. False if the task must wait. */
static bool release(struct block_task *task) {
    if (task_is_referenced(task))
        return release_as_orphan(task);
    void *command = take_command(task);
    free_task(task);
    task->session->front_end->release(task->session, command);
    return true;
}

static void free_orphan_if_idle(struct block_task *task) {
    struct block_session *session = task->session;
    give_idle_windows(task);
    if (task_is_referenced(task))
        return;
    session->orphan_count--;
    free_task(task);
    session_check_completions(session);
}

/* A read can be left with the store, since it changes nothing. A write cannot: once the host has
 * its status, it may write those blocks again. */
static bool must_wait_for_store(struct block_task *task) {
    if (task_has_write_in_store(task)) {
        late_write_note_in_store(task);
        return true;
    }
    if (task->late.disk)
        late_write_end(task);
    return task->in_store_count && !has_room_for_orphan(task->session);
}

/* A lock holder's accesses are not tracked, so only the lock keeps others away from its write. */
static bool must_keep_lock(const struct block_task *task) {
    return task->claim.state == CLAIM_LOCK_HELD && task_has_write_in_store(task);
}

/* True once the store side has let go of everything that others may be waiting for. */
static bool end_store_side(struct block_task *task) {
    task->held_disk = NULL;
    if (task->ticket.path)
        throttle_withdraw(task);
    if (task->claim.state != CLAIM_NONE && !must_keep_lock(task))
        range_unlock(task);
    if ((task->in_store_count || task->late.disk) && must_wait_for_store(task))
        return false;
    if (task->listed.is_listed)
        route_end_write(task);
    if (task->store_state == STORE_STATE_IO || task->store_state == STORE_STATE_COMMITTING)
        return true;
    /* Otherwise it is in the barrier, or must wait for a change of state that it asked for. */
    return task->barrier && task_quit_barrier(task);
}

/* True once the task can be released. */
static bool wind_down(struct block_task *task) {
    if (task->window_count || task->access_count)
        give_idle_windows(task);
    if (!end_store_side(task) || task->wire_state != WIRE_IDLE)
        return false;
    if (task->conclude) {
        task->conclude(task);
        task->conclude = NULL;
    }
    if (task->status_state == STATUS_DUE) {
        task->status_state = STATUS_GIVEN;
        task->wire_state = WIRE_SENDING_STATUS;
        task->session->front_end->respond(task);
    }
    return task->wire_state == WIRE_IDLE;
}

/* ---- Running ---- */

void task_run(struct block_task *task) {
    if (task->phase == TASK_RELEASED) {
        free_orphan_if_idle(task);
        return;
    }
    if (task->is_traced)
        trace_state(task, AWAITS_NOTHING);
    do {
        task->run = RUN_RUNNING;
        list_remove(&task->wait_node);
        if (!task_is_ending(task))
            task->advance(task);
        if (task_is_ending(task) && wind_down(task) && release(task))
            return;
    } while (task->run == RUN_AGAIN);
    task->run = RUN_ASLEEP;
    if (task->first_data && !task_is_ending(task))
        task_keep_first_data(task);
    route_note_waiting(task);
    if (task->is_traced)
        trace_state(task, task_wait_reason(task));
}

void task_step_done(struct block_task *task, enum step_result result) {
    struct block_session *session = task->session;
    session->host_has_read |= task->wire_state == WIRE_SENDING_DATA;
    task->wire_state = WIRE_IDLE;
    task->received_ns = session_now_ns(session);
    if (task->accesses[0].state == ACCESS_ZERO_COPY)
        access_end_zero_copy(&task->accesses[0]);
    if (result == STEP_LOST) {
        if (!task_is_silent(task))
            task->status_state = STATUS_SUPPRESSED;
        task_finish(task);
    } else if (result == STEP_CORRUPT) {
        task_end(task, BLOCK_DATA_CORRUPT);
    }
    if (task->run == RUN_ASLEEP)
        task_run(task);
    else
        task->run = RUN_AGAIN;
}

/* ---- Starting ---- */

struct block_task *task_take_unused(struct block_session *session) {
    assert(session->used_tasks < 2 * session->commands_max);
    struct block_task *task = &session->tasks[session->used_tasks++];
    task->session = session;
    for (size_t i = 0; i < TASK_ACCESSES_MAX; i++)
        task->accesses[i].task = task;
    return task;
}

static void await_turn(struct block_task *task) {
    path_update(task->path);
    if (route_admits(task) && quota_enable(task))
        task->session->front_end->dispatch(task);
}

void task_start(struct block_task *task) {
    struct block_session *session = task->session;
    task->advance = await_turn;
    task->arrival_ns = task->received_ns = session_now_ns(session);
    if (session->server_shard->tracer)
        trace_begin(task);
    if (session->closed)
        task_abort(task, true);
    task_run(task);
}
