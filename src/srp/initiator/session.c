/* One SRP channel: tasks, credits and task management. Any fault ends the channel. */
#include "srp/initiator/connect.h"

#include "srp/initiator/command.h"
#include "srp/initiator/login.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    SPARE_RECEIVES = 3, /* a management response, a credit request and a logout */
    RESPONSE_BYTES_MAX = 1024,
    /* A tag's low byte is its task's index, or one of these. The rest counts the task's uses. */
    TAG_INDEX_MASK = 0xff,
    TAG_STEP = 0x100,
    MANAGEMENT_TAG = INITIATOR_COMMANDS_MAX,
    NO_TASK_TAG,
};
#define BOUNCE_POOL_BYTES (16 * MIB)

struct srp_initiator_task {
    struct list_node node;
    struct srp_session *session;
    struct initiator_command *command;
    uint64_t tag;
    enum {
        TASK_FREE,
        TASK_WAITING, /* for a credit */
        TASK_STARTED, /* it has one, and waits for regions or a send slot */
        TASK_SENT,
        TASK_ENDING, /* the channel is letting go of its buffers */
    } state;
    enum initiator_outcome outcome;
    bool is_registered, is_sending;
    struct channel_work work;
    struct memory_registration registration;
};

/* A unit outside the commands. It may be wanted again before its last send has completed. */
struct srp_control_iu {
    struct srp_session *session;
    struct channel_work work;
    bool is_wanted, is_sending;
    uint32_t length_bytes;
    uint8_t iu[SRP_MANAGEMENT_BYTES];
};

struct srp_session {
    struct initiator initiator;
    struct initiator_request request;
    struct channel *channel;
    enum { SESSION_LOGIN, SESSION_READY, SESSION_CLOSING } state;
    struct error error; /* from SESSION_CLOSING */
    uint32_t iu_bytes;
    struct srp_grant grant;
    uint32_t credits;
    uint64_t lun; /* the last one addressed */

    /* Management and pings share one credit, so they take turns. */
    enum { PENDING_NOTHING, PENDING_PING, PENDING_FUNCTION } pending_request;
    bool wants_function;
    uint64_t aborted_tag; /* NO_TASK_TAG for a LUN RESET */
    struct deferred start_function;

    struct srp_control_iu management, credit_response, logout;
    struct list free_tasks, waiting_tasks;
    struct srp_initiator_task tasks[INITIATOR_COMMANDS_MAX];
};

static struct srp_session *session_of(struct initiator *initiator) {
    return container_of(initiator, struct srp_session, initiator);
}

static void close_session(struct initiator *initiator, int code, const char *reason) {
    struct srp_session *session = session_of(initiator);
    if (session->state != SESSION_CLOSING)
        fail(&session->error, code, "%s", reason);
    session->state = SESSION_CLOSING;
    channel_close(session->channel, code, reason);
}

static void fail_protocol(struct srp_session *session, const char *what) {
    struct error error;
    fail(&error, EPROTO, "the target broke the protocol: it sent %s", what);
    close_session(&session->initiator, error.code, error.message);
}

/* ---- Control units ---- */

static uint32_t compose_control(struct channel_work *work, uint8_t *message) {
    struct srp_control_iu *control = container_of(work, struct srp_control_iu, work);
    control->is_wanted = false;
    memcpy(message, control->iu, control->length_bytes);
    return control->length_bytes;
}

static void control_sent(struct channel_work *work, bool complete) {
    struct srp_control_iu *control = container_of(work, struct srp_control_iu, work);
    control->is_sending = complete && control->is_wanted;
    if (control->is_sending)
        channel_submit(control->session->channel, work);
}

/* Returns the unit to finish, which is read once the loop's turn ends. */
static uint8_t *send_control(struct srp_session *session, struct srp_control_iu *control,
                             enum srp_opcode opcode, uint64_t tag) {
    control->length_bytes = opcode == SRP_TSK_MGMT ? SRP_MANAGEMENT_BYTES : SRP_HEADER_BYTES;
    srp_start_iu(control->iu, control->length_bytes, opcode, tag);
    control->is_wanted = true;
    if (!control->is_sending) {
        control->is_sending = true;
        control->session = session;
        control->work = (struct channel_work){
            .priority = PRIORITY_CONTROL, .compose = compose_control, .done = control_sent};
        channel_submit(session->channel, &control->work);
    }
    return control->iu;
}

/* ---- Tasks ---- */

static uint32_t compose_command(struct channel_work *work, uint8_t *message) {
    struct srp_initiator_task *task = container_of(work, struct srp_initiator_task, work);
    task->state = TASK_SENT;
    return srp_write_command(message, task->tag, task->command,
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

static void start_waiting_tasks(struct srp_session *session) {
    uint32_t kept_credits = session->pending_request == PENDING_NOTHING;
    while (session->credits > kept_credits && session->state == SESSION_READY &&
           !list_is_empty(&session->waiting_tasks))
        start_task(session, container_of(list_pop(&session->waiting_tasks),
                                         struct srp_initiator_task, node));
}

static void submit(struct initiator *initiator, struct initiator_command *command) {
    struct srp_session *session = session_of(initiator);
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
    start_waiting_tasks(session);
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

static void end_task(struct srp_session *session, struct srp_initiator_task *task,
                     enum initiator_outcome outcome) {
    session->credits += task->state == TASK_STARTED;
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

static struct srp_initiator_task *live_task(struct srp_session *session, uint64_t tag) {
    if ((tag & TAG_INDEX_MASK) >= INITIATOR_COMMANDS_MAX)
        return NULL;
    struct srp_initiator_task *task = &session->tasks[tag & TAG_INDEX_MASK];
    return task->tag == tag && task->state != TASK_FREE && task->state != TASK_ENDING ? task : NULL;
}

/* ---- Task management and pings ---- */

static void send_management(struct srp_session *session, enum srp_function function, uint64_t tag) {
    uint8_t *iu = send_control(session, &session->management, SRP_TSK_MGMT, MANAGEMENT_TAG);
    put_be64(iu + SRP_LUN, session->lun);
    iu[SRP_MANAGEMENT_FUNCTION] = (uint8_t)function;
    put_be64(iu + SRP_MANAGEMENT_TASK_TAG, tag);
    session->credits--;
}

/* LIO reports a failure for a task that it has already answered. */
static void end_function(struct srp_session *session, bool succeeded) {
    struct srp_initiator_task *task = live_task(session, session->aborted_tag);
    succeeded |= !task && session->aborted_tag != NO_TASK_TAG;
    if (task && succeeded)
        end_task(session, task, OUTCOME_ABORTED);
    session->request.handler->managed(session->request.owner, succeeded);
}

static void start_function(struct deferred *deferred) {
    struct srp_session *session = container_of(deferred, struct srp_session, start_function);
    if (session->state != SESSION_READY)
        return;
    bool aborts = session->aborted_tag != NO_TASK_TAG;
    struct srp_initiator_task *task = live_task(session, session->aborted_tag);
    if (aborts && (!task || task->state != TASK_SENT)) { /* the target need not hear of it */
        session->wants_function = false;
        end_function(session, true);
        start_waiting_tasks(session);
    } else if (session->pending_request == PENDING_NOTHING && session->credits) {
        session->wants_function = false;
        session->pending_request = PENDING_FUNCTION;
        if (aborts)
            session->lun = task->command->lun;
        send_management(session, aborts ? SRP_ABORT_TASK : SRP_LUN_RESET, aborts ? task->tag : 0);
    }
}

static void manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                   struct initiator_command *command) {
    struct srp_session *session = session_of(initiator);
    session->aborted_tag = function == SCSI_ABORT_TASK
                               ? ((struct srp_initiator_task *)command->task)->tag
                               : NO_TASK_TAG;
    session->lun = lun;
    session->wants_function = true;
    if (session->state == SESSION_READY)
        loop_defer(session->request.loop, &session->start_function);
}

/* SRP has no ping, but any target answers the abort of a task that it does not have. */
static void ping(struct initiator *initiator) {
    struct srp_session *session = session_of(initiator);
    if (session->state != SESSION_READY || session->pending_request != PENDING_NOTHING ||
        session->wants_function || !session->credits)
        return;
    session->pending_request = PENDING_PING;
    send_management(session, SRP_ABORT_TASK, NO_TASK_TAG);
}

/* A logout has no answer. */
static void logout(struct initiator *initiator) {
    struct srp_session *session = session_of(initiator);
    if (session->state != SESSION_READY)
        return;
    session->state = SESSION_CLOSING;
    fail(&session->error, 0, "logged out");
    if (session->credits)
        send_control(session, &session->logout, SRP_I_LOGOUT, MANAGEMENT_TAG);
    channel_finish(session->channel, session->error.message);
}

/* ---- Receiving ---- */

static void receive_response(struct srp_session *session, uint64_t tag,
                             const struct srp_response *response) {
    struct srp_initiator_task *task = live_task(session, tag);
    if (tag == MANAGEMENT_TAG && session->pending_request != PENDING_NOTHING) {
        bool was_function = session->pending_request == PENDING_FUNCTION;
        session->pending_request = PENDING_NOTHING;
        if (was_function)
            end_function(session, response->result == SRP_FUNCTION_COMPLETE && !response->status);
    } else if (!task || task->state != TASK_SENT) {
        fail_protocol(session, "a response to no command");
    } else if (response->result) {
        fail_protocol(session, "a refusal of a well-formed command");
    } else if (!srp_store_response(task->command, response)) {
        fail_protocol(session, "a residual larger than the command's data");
    } else {
        end_task(session, task, OUTCOME_ANSWERED);
    }
}

static void receive_iu(struct srp_session *session, const uint8_t *iu, uint32_t iu_bytes) {
    uint64_t tag = get_be64(iu + SRP_TAG);
    uint32_t added_credits = get_be32(iu + SRP_REQUEST_LIMIT_DELTA);
    struct srp_response response;
    if (iu[SRP_OPCODE] == SRP_T_LOGOUT) {
        struct error error;
        fail(&error, ECONNRESET, "the target logged out (reason %#x)", get_be32(iu + SRP_REASON));
        close_session(&session->initiator, error.code, error.message);
    } else if ((uint64_t)added_credits + session->credits > INT32_MAX) {
        fail_protocol(session, "an impossible number of credits");
    } else if (iu[SRP_OPCODE] == SRP_CRED_REQ) {
        session->credits += added_credits;
        send_control(session, &session->credit_response, SRP_CRED_RSP, tag);
    } else if (iu[SRP_OPCODE] == SRP_RSP && srp_read_response(&response, iu, iu_bytes)) {
        session->credits += added_credits;
        receive_response(session, tag, &response);
    } else {
        fail_protocol(session, "a unit that is malformed or of an unexpected kind");
    }
}

static bool received(void *owner, const struct channel_message *message) {
    struct srp_session *session = owner;
    if (session->state != SESSION_READY)
        return true;
    session->initiator.messages_received++;
    if (message->length_bytes < SRP_HEADER_BYTES || message->invalidated)
        fail_protocol(session, "a unit that is too short, or that invalidates a key");
    else
        receive_iu(session, message->bytes, message->length_bytes);
    if (session->wants_function)
        loop_defer(session->request.loop, &session->start_function);
    start_waiting_tasks(session);
    return true;
}

/* ---- Lifetime ---- */

static void resolved(void *owner) {
    struct srp_session *session = owner;
    uint8_t login[SRP_LOGIN_BYTES];
    srp_write_login(login, &session->request, session->iu_bytes);
    channel_connect(session->channel, login, sizeof login);
}

/* `reinstated` stays false: LIO accepts a login while the channel that it replaces still drains. */
static void established(void *owner) {
    struct srp_session *session = owner;
    struct initiator *initiator = &session->initiator;
    const struct queue_pair *pair = channel_pair(session->channel);
    struct error error;
    if (!srp_read_acceptance(pair, session->iu_bytes, &session->grant, &error)) {
        close_session(initiator, error.code, error.message);
        return;
    }
    session->state = SESSION_READY;
    session->credits = session->grant.credits;
    initiator->messages_received++;
    initiator->commands_max =
        min32(session->credits - 1, channel_budget(session->channel)->credits);
    initiator->transfer_bytes_max = registration_bytes_max(session->channel);
    (void)snprintf(initiator->transport, sizeof initiator->transport, "SRP on %s",
                   pair->device_name);
    session->request.handler->ready(session->request.owner);
}

static void closed(void *owner, int code, const char *reason);

static bool dial(struct srp_session *session, uint32_t iu_bytes, struct error *error) {
    static const struct channel_handler handler = {resolved, established, received, closed};
    const struct initiator_request *request = &session->request;
    struct channel_demand demand = {
        .credits = INITIATOR_COMMANDS_MAX,
        .spare_receives = SPARE_RECEIVES,
        .receive_bytes = RESPONSE_BYTES_MAX,
        .send_bytes = iu_bytes,
        .pool_bytes = BOUNCE_POOL_BYTES,
        .is_client = true,
    };
    struct channel *channel = channel_dial(request->loop, request->provider, &request->address,
                                           &demand, &handler, session, error);
    if (!channel)
        return false;
    channel_destroy(session->channel);
    session->channel = channel;
    session->iu_bytes = iu_bytes;
    return true;
}

static void closed(void *owner, int code, const char *reason) {
    struct srp_session *session = owner;
    struct error error = session->error;
    if (session->state != SESSION_CLOSING)
        fail(&error, code ? code : ECONNRESET, "%s", reason);
    if (session->state == SESSION_LOGIN &&
        srp_read_rejection(channel_pair(session->channel), &session->request, &error) ==
            SRP_REJECT_IU_TOO_LARGE &&
        session->iu_bytes > SRP_INITIATOR_SMALL_IU_BYTES &&
        dial(session, SRP_INITIATOR_SMALL_IU_BYTES, &error))
        return;
    session->state = SESSION_CLOSING;
    deferred_cancel(&session->start_function);
    for (size_t i = 0; i < array_length(session->tasks); i++) {
        struct srp_initiator_task *task = live_task(session, session->tasks[i].tag);
        if (task)
            end_task(session, task, task->state == TASK_SENT ? OUTCOME_LOST : OUTCOME_UNSENT);
    }
    for (struct list_node *node; (node = list_first(&session->waiting_tasks));)
        end_task(session, container_of(node, struct srp_initiator_task, node), OUTCOME_UNSENT);
    session->request.handler->closed(session->request.owner, &error);
}

static void destroy(struct initiator *initiator) {
    channel_destroy(session_of(initiator)->channel);
    free(session_of(initiator));
}

struct initiator *srp_initiator_connect(const struct initiator_request *request,
                                        struct error *error) {
    static const struct initiator_operations operations = {submit, manage,        ping,
                                                           logout, close_session, destroy};
    struct srp_session *session = calloc(1, sizeof *session);
    if (!session) {
        fail_errno(error, "cannot connect");
        return NULL;
    }
    session->initiator.operations = &operations;
    session->request = *request;
    session->start_function.run = start_function;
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
    if (dial(session, SRP_INITIATOR_IU_BYTES, error))
        return &session->initiator;
    free(session);
    return NULL;
}
