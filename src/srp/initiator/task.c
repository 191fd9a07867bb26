/* SCSI commands, from their submission through the wait for a credit to their end. */
#include "srp/initiator/session.h"

#include "srp/initiator/command.h"

enum { TAG_INDEX_MASK = 0xff, TAG_STEP = 0x100 };

static uint32_t compose_command(struct channel_work *work, uint8_t *message) {
    struct srp_initiator_task *task = container_of(work, struct srp_initiator_task, work);
    const struct initiator_command *command = task->command;
    task->state = TASK_SENT;
    work->immediate_data = (struct vector_cursor){command->vector, command->skip_bytes};
    work->immediate_bytes = task->is_registered ? 0 : command->length_bytes;
    return srp_write_command(message, task->tag, command,
                             task->is_registered ? &task->registration : NULL);
}

static void send_command(struct memory_registration *registration) {
    struct srp_initiator_task *task =
        container_of(registration, struct srp_initiator_task, registration);
    task->is_sending = true;
    channel_submit(task->session->channel, &task->work);
}

static void start_task(struct srp_session *session, struct srp_initiator_task *task) {
    const struct initiator_command *command = task->command;
    struct memory_registration *registration = &task->registration;
    session->credits--;
    task->state = TASK_STARTED;
    registration->vector = command->vector;
    registration->skip_bytes = command->skip_bytes;
    registration->length_bytes = command->length_bytes;
    registration->peer_writes = command->direction == SCSI_DATA_IN;
    registration->segments_max = session->grant.descriptors_max;
    task->is_registered =
        registration->peer_writes || command->length_bytes > session->grant.immediate_bytes_max;
    if (!task->is_registered || channel_register(session->channel, registration))
        send_command(registration);
}

void srp_session_start_waiting_tasks(struct srp_session *session) {
    /* One credit is kept for task management, unless that is using it now. */
    uint32_t kept_credits = session->pending_request == PENDING_NOTHING ? 1 : 0;
    while (session->credits > kept_credits && session->state == SESSION_READY &&
           !list_is_empty(&session->waiting_tasks))
        start_task(session, container_of(list_pop(&session->waiting_tasks),
                                         struct srp_initiator_task, node));
}

void srp_session_submit(struct initiator *initiator, struct initiator_command *command) {
    struct srp_session *session = srp_session_of(initiator);
    struct srp_initiator_task *task =
        container_of(list_pop(&session->free_tasks), struct srp_initiator_task, node);
    task->command = command;
    task->state = TASK_WAITING;
    task->tag += TAG_STEP;
    command->task = task;
    command->transferred_bytes = 0;
    command->sense_bytes = 0;
    session->lun = command->lun;
    list_append(&session->waiting_tasks, &task->node);
    srp_session_start_waiting_tasks(session);
}

static void finish_if_released(struct srp_initiator_task *task) {
    if (task->state != TASK_ENDING || task->is_sending || task->is_registered)
        return;
    task->state = TASK_FREE;
    list_prepend(&task->session->free_tasks, &task->node);
    task->command->done(task->command, task->outcome);
}

static void command_sent(struct channel_work *work, UNUSED bool complete) {
    struct srp_initiator_task *task = container_of(work, struct srp_initiator_task, work);
    task->is_sending = false;
    finish_if_released(task);
}

static void registration_released(struct memory_registration *registration) {
    struct srp_initiator_task *task =
        container_of(registration, struct srp_initiator_task, registration);
    task->is_registered = false;
    finish_if_released(task);
}

void srp_session_end_task(struct srp_session *session, struct srp_initiator_task *task,
                          enum initiator_outcome outcome) {
    if (task->state == TASK_STARTED)
        session->credits++;
    list_remove(&task->node);
    task->state = TASK_ENDING;
    task->outcome = outcome;
    if (task->is_sending)
        channel_cancel(session->channel, &task->work);
    if (task->is_registered &&
        channel_deregister(&task->registration, task->command->transferred_bytes))
        task->is_registered = false;
    finish_if_released(task);
}

struct srp_initiator_task *srp_session_live_task(struct srp_session *session, uint64_t tag) {
    if ((tag & TAG_INDEX_MASK) >= INITIATOR_COMMANDS_MAX)
        return NULL;
    struct srp_initiator_task *task = &session->tasks[tag & TAG_INDEX_MASK];
    return task->tag == tag && task->state != TASK_FREE && task->state != TASK_ENDING ? task : NULL;
}

void srp_session_end_all_tasks(struct srp_session *session) {
    for (size_t i = 0; i < array_length(session->tasks); i++) {
        struct srp_initiator_task *task = srp_session_live_task(session, session->tasks[i].tag);
        if (task)
            srp_session_end_task(session, task,
                                 task->state == TASK_SENT ? OUTCOME_LOST : OUTCOME_UNSENT);
    }
    for (struct list_node *node; (node = list_first(&session->waiting_tasks));)
        srp_session_end_task(session, container_of(node, struct srp_initiator_task, node),
                             OUTCOME_UNSENT);
}

void srp_session_init_tasks(struct srp_session *session) {
    list_init(&session->free_tasks);
    list_init(&session->waiting_tasks);
    for (size_t i = 0; i < array_length(session->tasks); i++) {
        session->tasks[i] = (struct srp_initiator_task){
            .session = session,
            .tag = i,
            .work = {.compose = compose_command, .done = command_sent},
            .registration = {.ready = send_command, .deregistered = registration_released},
        };
        list_append(&session->free_tasks, &session->tasks[i].node);
    }
}
