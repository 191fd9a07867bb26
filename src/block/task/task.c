/* A task's life, from submission to release. */
#include "block/task/barrier.h"
#include "block/task/counters.h"
#include "scsi/target/dispatch.h"

#include <stdlib.h>

static void give_windows(struct block_task *task) {
    if (task->wire.length_bytes && !task->stepping)
        window_give(task, &task->wire);
    if (task->disk.length_bytes && task->access.state != ACCESS_IN_STORE)
        window_give(task, &task->disk);
}

static void free_task(struct block_task *task) {
    struct block_session *session = task->session;
    if (task->buffer || task->work) {
        free(task->buffer);
        free(task->work);
        task->buffer = NULL;
        task->work = NULL;
    }
    late_write_end(task);
    share_disable(task);
    session_give_task(session, task);
}

/* The task stays, as an orphan, if the store still has its read. */
static void release(struct block_task *task) {
    struct block_session *session = task->session;
    struct scsi_command *command = task->command;
    if (task->reported_resets && !task->silent)
        task_reset_delivered(task);
    count_release(task);
    if (task->is_traced)
        trace_release(task);
    task->command = NULL;
    task->running = false;
    command->task = NULL;
    list_remove(&task->wait_node);
    if (task->first_buffer)
        block_give_first_buffer(session, task->first_buffer);
    if (task->silent)
        loop_defer(session->shard->loop, &session->settle);
    if (task->access.state == ACCESS_IN_STORE)
        session->orphan_count++;
    else
        free_task(task);
    session->transport->release(command);
}

static void bury_orphan(struct block_task *task) {
    struct block_session *session = task->session;
    give_windows(task);
    session->orphan_count--;
    free_task(task);
    loop_defer(session->shard->loop, &session->settle);
}

static bool may_orphan(const struct block_task *task) {
    return !action_writes(task->access.request.action) &&
           task->session->orphan_count < task->session->commands_max;
}

static void set_residual(const struct block_task *task) {
    struct scsi_command *command = task->command;
    uint64_t bytes = command->status == SCSI_STATUS_GOOD ? task->wanted_bytes : task->moved_bytes;
    uint32_t expected_bytes = command->expected_bytes;
    command->overflow = bytes > expected_bytes;
    command->residual_bytes = command->overflow
                                  ? (uint32_t)min64(bytes - expected_bytes, UINT32_MAX)
                                  : expected_bytes - (uint32_t)bytes;
}

/* True once the task can be released. */
static bool wind_up(struct block_task *task) {
    give_windows(task);
    if (task->access.state == ACCESS_IN_STORE && action_writes(task->access.request.action))
        late_write_note(task);
    else if (task->late.disk)
        late_write_end(task);
    task->held_disk = NULL;
    if (task->stepping || (task->access.state == ACCESS_IN_STORE && !may_orphan(task)))
        return false;
    if (task->change || (task->barrier && !task_quit_barrier(task)))
        return false;
    if (task->conclude) {
        task->conclude(task);
        task->conclude = NULL;
    }
    if (task->silent || task->answered)
        return true;
    set_residual(task);
    task->answered = task->stepping = true;
    task->session->transport->respond(task->command);
    return !task->stepping;
}

static void run(struct block_task *task) {
    task->running = true;
    if (task->is_traced)
        trace_state(task, AWAITS_NOTHING);
    do {
        task->again = false;
        list_remove(&task->wait_node);
        if (!task->ending)
            task->advance(task);
        if (task->ending && wind_up(task)) {
            release(task);
            return;
        }
    } while (task->again);
    task->running = false;
    if (task->first_data && !task->ending)
        task_keep_first_data(task);
    if (task->is_traced)
        trace_state(task, task_state(task));
}

void task_wake(struct block_task *task) {
    if (task->running)
        task->again = true;
    else if (task->command)
        run(task);
    else
        bury_orphan(task);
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

void task_abort(struct block_task *task, bool silently) {
    if (silently && !task->cancelled) {
        task->silent = task->cancelled = true;
        bool suppressed = task->stepping && task->session->transport->cancel(task->command);
        task->status_escaped = task->answered && !suppressed;
    }
    /* What a task has begun inside the barrier is indivisible, so it runs to its end. */
    if (!task_is_inside_barrier(task) && task->change != CHANGE_INDIVISIBLE)
        task_end(task, SCSI_STATUS_TASK_ABORTED);
}

void task_keep_first_data(struct block_task *task) {
    if (task->first_buffer)
        return;
    task->first_buffer = block_take_first_buffer(task->session, task->first_bytes);
    task->first_data = memcpy(task->first_buffer, task->first_data, task->first_bytes);
}

bool task_want(struct block_task *task, enum scsi_direction direction, uint64_t wanted_bytes) {
    const struct scsi_command *command = task->command;
    /* A host that gave no room for a reply gets none, and a residual that says so. */
    if (direction == SCSI_DATA_IN && command->direction == SCSI_DATA_OUT)
        wanted_bytes = 0;
    task->wanted_bytes = wanted_bytes;
    task->total_bytes = (uint32_t)min64(wanted_bytes, command->expected_bytes);
    return command->direction == direction || !task->total_bytes ||
           task_fail(task, SENSE_INVALID_INFORMATION_UNIT);
}

void task_send_step(struct block_task *task, const uint8_t *data, uint32_t length_bytes) {
    uint32_t offset_bytes = task->moved_bytes;
    task->moved_bytes += length_bytes;
    task->stepping = true;
    /* A pass-through command may have data and a status other than GOOD. */
    bool last = task->moved_bytes == task->total_bytes;
    bool with_status = last && task->command->status == SCSI_STATUS_GOOD;
    task->ending = last;
    task->answered = with_status;
    if (with_status)
        set_residual(task);
    task->session->transport->send(task->command, data, offset_bytes, length_bytes, with_status);
}

void task_receive_step(struct block_task *task, uint8_t *buffer, uint32_t length_bytes) {
    uint32_t offset_bytes = task->moved_bytes;
    task->moved_bytes += length_bytes;
    task->stepping = true;
    task->session->transport->receive(task->command, buffer, offset_bytes, length_bytes);
}

void scsi_step_done(struct scsi_command *command, enum scsi_step_result result) {
    struct block_task *task = command->task;
    task->stepping = false;
    task->received_ns = loop_now_ns(task->session->shard->loop);
    task->session->host_has_read |= command->direction == SCSI_DATA_IN;
    if (task->access.state == ACCESS_LENT)
        access_end(&task->access);
    if (result == SCSI_STEP_LOST)
        task->silent = task->ending = true;
    else if (result == SCSI_STEP_CORRUPT)
        task_fail(task, SENSE_DATA_CORRUPT);
    task_wake(task);
}

static void begin(struct block_task *task) {
    path_update(task->path);
    if (share_enable(task))
        operation_dispatch(task);
}

void scsi_submit(struct block_session *session, struct scsi_command *command,
                 const uint8_t *first_data, uint32_t first_data_bytes) {
    struct block_task *task = session_take_task(session);
    memset(task, 0, offsetof(struct block_task, wire));
    command->task = task;
    command->status = SCSI_STATUS_GOOD;
    command->sense_bytes = 0;
    task->command = command;
    task->advance = begin;
    task->arrival_ns = task->received_ns = loop_now_ns(session->shard->loop);
    if (session->home->tracer)
        trace_begin(task);
    task->first_bytes = first_data_bytes;
    task->first_data = first_data_bytes ? first_data : NULL;
    if (session_owns_buffer(session, first_data))
        task->first_buffer = session->mapping + (first_data - session->mapping);
    task->path = path_find(session, command->lun);
    if (!task->path) {
        task->path = &session->absent;
        task_end(task, SCSI_STATUS_BUSY);
    }
    if (command->first_data_is_corrupt) {
        command->first_data_is_corrupt = false;
        task_fail(task, SENSE_DATA_CORRUPT);
    }
    if (session->closed)
        task_abort(task, true);
    run(task);
}
