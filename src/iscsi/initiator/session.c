/* The initiator's full-feature phase: sequence numbers, tasks, task management and pings. */
#include "iscsi/initiator/session.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

enum { TAG_INDEX_MASK = 0xff, TAG_STEP = 0x100 };

/* Events 1 to 3 end the connection. Event 4 asks to negotiate, which the next login does. */
enum { ASYNC_LAST_DISCONNECTING_EVENT = 4 };

static struct iscsi_session *session_of(struct initiator *initiator) {
    return container_of(initiator, struct iscsi_session, initiator);
}

void iscsi_session_fail(struct iscsi_session *session, int code, const char *format, ...) {
    if (session->state == SESSION_CLOSING)
        return;
    session->state = SESSION_CLOSING;
    session->error.code = code;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(session->error.message, sizeof session->error.message, format, arguments);
    va_end(arguments);
    session->mover->close(session);
}

void iscsi_session_fail_protocol(struct iscsi_session *session, const char *what) {
    iscsi_session_fail(session, EPROTO, "the target broke the protocol: it sent %s", what);
}

void iscsi_session_stamp(const struct iscsi_session *session, uint8_t *header) {
    put_be32(header + ISCSI_CMD_SN, session->cmd_sn);
    put_be32(header + ISCSI_EXP_STAT_SN, session->exp_stat_sn);
}

/* ---- Tasks ---- */

void iscsi_session_compose_command(struct iscsi_session *session, struct iscsi_initiator_task *task,
                                   uint8_t *header) {
    static const uint8_t directions[] = {
        [SCSI_DATA_IN] = ISCSI_READS, [SCSI_DATA_OUT] = ISCSI_WRITES};
    const struct initiator_command *command = task->command;
    iscsi_start_header(header, ISCSI_COMMAND,
                       ISCSI_FINAL | ISCSI_SIMPLE | directions[command->direction], task->tag);
    put_be64(header + ISCSI_LUN, command->lun);
    put_be32(header + ISCSI_EXPECTED_LENGTH, command->length_bytes);
    memcpy(header + ISCSI_CDB, command->cdb, SCSI_CDB_BYTES);
    iscsi_session_stamp(session, header);
    task->cmd_sn = session->cmd_sn++;
    task->state = TASK_SENT;
}

static void start_waiting_tasks(struct iscsi_session *session) {
    while (!list_is_empty(&session->waiting_tasks) && session->state == SESSION_READY &&
           !iscsi_serial_before(session->max_cmd_sn, session->reserved_cmd_sn)) {
        struct iscsi_initiator_task *task =
            container_of(list_pop(&session->waiting_tasks), struct iscsi_initiator_task, node);
        session->reserved_cmd_sn++;
        task->state = TASK_STARTED;
        session->mover->start_task(session, task);
    }
}

static void submit(struct initiator *initiator, struct initiator_command *command) {
    struct iscsi_session *session = session_of(initiator);
    struct iscsi_initiator_task *task =
        container_of(list_pop(&session->free_tasks), struct iscsi_initiator_task, node);
    task->command = command;
    task->state = TASK_WAITING;
    task->tag += TAG_STEP;
    task->moved_bytes = 0;
    command->task = task;
    command->transferred_bytes = 0;
    command->sense_bytes = 0;
    list_append(&session->waiting_tasks, &task->node);
    start_waiting_tasks(session);
}

void iscsi_session_finish_task(struct iscsi_session *session, struct iscsi_initiator_task *task) {
    task->state = TASK_FREE;
    list_prepend(&session->free_tasks, &task->node);
    task->command->done(task->command, task->outcome);
}

static void end_task(struct iscsi_session *session, struct iscsi_initiator_task *task,
                     enum initiator_outcome outcome) {
    bool was_started = task->state != TASK_WAITING;
    session->reserved_cmd_sn -= task->state == TASK_STARTED;
    list_remove(&task->node);
    task->state = TASK_ENDING;
    task->outcome = outcome;
    if (!was_started || session->mover->release_task(session, task))
        iscsi_session_finish_task(session, task);
}

static struct iscsi_initiator_task *live_task(struct iscsi_session *session, uint32_t tag) {
    if ((tag & TAG_INDEX_MASK) >= INITIATOR_COMMANDS_MAX)
        return NULL;
    struct iscsi_initiator_task *task = &session->tasks[tag & TAG_INDEX_MASK];
    return task->tag == tag && task->state != TASK_FREE && task->state != TASK_ENDING ? task : NULL;
}

struct iscsi_initiator_task *iscsi_session_find_task(struct iscsi_session *session,
                                                     const uint8_t *header) {
    struct iscsi_initiator_task *task = live_task(session, get_be32(header + ISCSI_TASK_TAG));
    if (task && task->state == TASK_SENT)
        return task;
    iscsi_session_fail_protocol(session, "an answer to no command");
    return NULL;
}

void iscsi_session_take_status(struct iscsi_session *session, struct iscsi_initiator_task *task,
                               const uint8_t *header) {
    struct initiator_command *command = task->command;
    uint32_t missing_bytes =
        header[ISCSI_FLAGS] & ISCSI_UNDERFLOW ? get_be32(header + ISCSI_RESIDUAL) : 0;
    command->status = header[ISCSI_STATUS];
    command->transferred_bytes =
        command->length_bytes - min32(missing_bytes, command->length_bytes);
    if (!session->mover->is_iser)
        command->transferred_bytes = min32(command->transferred_bytes, task->moved_bytes);
    session->exp_stat_sn = get_be32(header + ISCSI_STAT_SN) + 1;
    end_task(session, task, OUTCOME_ANSWERED);
}

static void receive_response(struct iscsi_session *session, const uint8_t *header,
                             const uint8_t *data, uint32_t data_bytes) {
    struct iscsi_initiator_task *task = iscsi_session_find_task(session, header);
    if (!task)
        return;
    if (header[ISCSI_RESULT]) {
        iscsi_session_fail(session, EIO, "the target reported a failure of its own (response %#x)",
                           header[ISCSI_RESULT]);
        return;
    }
    if (data_bytes >= sizeof(uint16_t)) {
        uint32_t sense_bytes = min32(get_be16(data), data_bytes - (uint32_t)sizeof(uint16_t));
        task->command->sense_bytes = (uint8_t)min32(sense_bytes, INITIATOR_SENSE_BYTES_MAX);
        memcpy(task->command->sense, data + sizeof(uint16_t), task->command->sense_bytes);
    }
    iscsi_session_take_status(session, task, header);
}

/* ---- Task management ---- */

static void send_management(struct iscsi_session *session, enum iscsi_function function,
                            uint64_t lun, const struct iscsi_initiator_task *task) {
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_MANAGEMENT | ISCSI_IMMEDIATE, ISCSI_FINAL | function,
                       CONTROL_TAG(CONTROL_MANAGEMENT));
    put_be64(header + ISCSI_LUN, lun);
    put_be32(header + ISCSI_REFERENCED_TAG, task ? task->tag : ISCSI_NO_TAG);
    put_be32(header + ISCSI_REF_CMD_SN, task ? task->cmd_sn : 0);
    session->managing = true;
    session->mover->send_control(session, CONTROL_MANAGEMENT, header, NULL, 0);
}

static void end_management(struct iscsi_session *session, bool succeeded) {
    struct iscsi_initiator_task *task = live_task(session, session->aborted_tag);
    session->managing = false;
    if (task && succeeded)
        end_task(session, task, OUTCOME_ABORTED);
    session->request.handler->managed(session->request.owner, succeeded);
}

/* A command that the target has not been sent needs no word to it. */
static void abort_task(struct deferred *deferred) {
    struct iscsi_session *session = container_of(deferred, struct iscsi_session, local_abort);
    struct iscsi_initiator_task *task = live_task(session, session->aborted_tag);
    if (session->state != SESSION_READY)
        return;
    if (task && task->state == TASK_SENT)
        send_management(session, ISCSI_ABORT_TASK, task->command->lun, task);
    else
        end_management(session, true);
    start_waiting_tasks(session);
}

static void manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                   struct initiator_command *command) {
    struct iscsi_session *session = session_of(initiator);
    if (session->state != SESSION_READY)
        return;
    if (function == SCSI_ABORT_TASK) {
        session->aborted_tag = ((struct iscsi_initiator_task *)command->task)->tag;
        loop_defer(session->request.loop, &session->local_abort);
    } else {
        session->aborted_tag = ISCSI_NO_TAG;
        send_management(session, ISCSI_LUN_RESET, lun, NULL);
    }
}

static void receive_management_response(struct iscsi_session *session, const uint8_t *header) {
    if (!session->managing ||
        get_be32(header + ISCSI_TASK_TAG) != CONTROL_TAG(CONTROL_MANAGEMENT)) {
        iscsi_session_fail_protocol(session, "an answer to no task management request");
        return;
    }
    bool was_abort = session->aborted_tag != ISCSI_NO_TAG;
    end_management(session, header[ISCSI_RESULT] == ISCSI_FUNCTION_COMPLETE ||
                                (was_abort && header[ISCSI_RESULT] == ISCSI_FUNCTION_NO_SUCH_TASK));
}

/* ---- Pings and logout ---- */

static void ping(struct initiator *initiator) {
    struct iscsi_session *session = session_of(initiator);
    if (session->pinging || session->state != SESSION_READY)
        return;
    session->pinging = true;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL,
                       CONTROL_TAG(CONTROL_PING));
    put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
    session->mover->send_control(session, CONTROL_PING, header, NULL, 0);
}

static void receive_nop(struct iscsi_session *session, const uint8_t *nop) {
    if (get_be32(nop + ISCSI_TASK_TAG) == CONTROL_TAG(CONTROL_PING))
        session->pinging = false;
    if (get_be32(nop + ISCSI_TRANSFER_TAG) == ISCSI_NO_TAG)
        return;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL, ISCSI_NO_TAG);
    put_be64(header + ISCSI_LUN, get_be64(nop + ISCSI_LUN));
    put_be32(header + ISCSI_TRANSFER_TAG, get_be32(nop + ISCSI_TRANSFER_TAG));
    session->mover->send_control(session, CONTROL_PING_REPLY, header, NULL, 0);
}

static void logout(struct initiator *initiator) {
    struct iscsi_session *session = session_of(initiator);
    if (session->state != SESSION_READY)
        return;
    session->state = SESSION_LOGOUT;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_start_header(header, ISCSI_LOGOUT | ISCSI_IMMEDIATE, ISCSI_FINAL | ISCSI_CLOSE_SESSION,
                       CONTROL_TAG(CONTROL_SESSION));
    session->mover->send_control(session, CONTROL_SESSION, header, NULL, 0);
}

/* ---- Receiving ---- */

bool iscsi_session_accept_header(struct iscsi_session *session, const uint8_t *header) {
    if (session->state == SESSION_CLOSING)
        return false;
    if ((session->state == SESSION_LOGIN) != (iscsi_opcode(header) == ISCSI_LOGIN_RESPONSE)) {
        iscsi_session_fail_protocol(session, session->state == SESSION_LOGIN
                                                 ? "something other than an iSCSI login response"
                                                 : "a login response after the login");
        return false;
    }
    session->initiator.messages_received++;
    uint32_t max_cmd_sn = get_be32(header + ISCSI_MAX_CMD_SN);
    if (iscsi_serial_before(session->max_cmd_sn, max_cmd_sn) &&
        !iscsi_serial_before(max_cmd_sn + 1, get_be32(header + ISCSI_EXP_CMD_SN))) {
        session->max_cmd_sn = max_cmd_sn;
        start_waiting_tasks(session);
    }
    return true;
}

void iscsi_session_receive(struct iscsi_session *session, const uint8_t *header,
                           const uint8_t *data, uint32_t data_bytes) {
    enum iscsi_opcode opcode = iscsi_opcode(header);
    if (opcode != ISCSI_NOP_IN || get_be32(header + ISCSI_TASK_TAG) != ISCSI_NO_TAG)
        session->exp_stat_sn = get_be32(header + ISCSI_STAT_SN) + 1;
    if (opcode == ISCSI_RESPONSE) {
        receive_response(session, header, data, data_bytes);
    } else if (opcode == ISCSI_NOP_IN) {
        receive_nop(session, header);
    } else if (opcode == ISCSI_MANAGEMENT_RESPONSE) {
        receive_management_response(session, header);
    } else if (opcode == ISCSI_LOGIN_RESPONSE) {
        iscsi_session_receive_login(session, header, data, data_bytes);
    } else if (opcode == ISCSI_TEXT_RESPONSE && session->state == SESSION_DISCOVERY) {
        iscsi_session_receive_text(session, header, data, data_bytes);
    } else if (opcode == ISCSI_LOGOUT_RESPONSE && session->state == SESSION_LOGOUT) {
        iscsi_session_fail(session, 0, "logged out");
    } else if (opcode == ISCSI_ASYNC_MESSAGE) {
        uint8_t event = header[ISCSI_ASYNC_EVENT];
        if (event && event <= ASYNC_LAST_DISCONNECTING_EVENT)
            iscsi_session_fail(session, ECONNRESET, "the target asked for the connection to end");
    } else if (opcode == ISCSI_REJECT) {
        iscsi_session_fail(session,
                           header[ISCSI_RESULT] == ISCSI_REJECT_DATA_DIGEST ? EBADMSG : EPROTO,
                           "the target rejected a PDU (reason %#x)", header[ISCSI_RESULT]);
    } else {
        iscsi_session_fail_protocol(session, "a PDU of an unexpected kind");
    }
}

/* ---- Lifetime ---- */

void iscsi_session_closed(struct iscsi_session *session, int code, const char *reason) {
    if (session->state != SESSION_CLOSING) {
        bool expected = session->state == SESSION_LOGOUT;
        fail(&session->error, expected ? 0 : code ? code : ECONNRESET, "%s", reason);
        session->state = SESSION_CLOSING;
    }
    deferred_cancel(&session->local_abort);
    for (size_t i = 0; i < array_length(session->tasks); i++) {
        struct iscsi_initiator_task *task = live_task(session, session->tasks[i].tag);
        if (task)
            end_task(session, task, task->state == TASK_SENT ? OUTCOME_LOST : OUTCOME_UNSENT);
    }
    for (struct list_node *node; (node = list_first(&session->waiting_tasks));)
        end_task(session, container_of(node, struct iscsi_initiator_task, node), OUTCOME_UNSENT);
    struct error error = session->error;
    session->request.handler->closed(session->request.owner, &error);
}

static void close_session(struct initiator *initiator, int code, const char *reason) {
    iscsi_session_fail(session_of(initiator), code, "%s", reason);
}

static void destroy(struct initiator *initiator) {
    struct iscsi_session *session = session_of(initiator);
    keys_free(&session->login.request);
    keys_free(&session->login.response);
    session->mover->destroy(session);
}

void iscsi_session_init(struct iscsi_session *session, const struct iscsi_initiator_mover *mover,
                        const struct initiator_request *request,
                        const struct iscsi_initiator_options *options) {
    static const struct initiator_operations operations = {submit, manage,        ping,
                                                           logout, close_session, destroy};
    session->initiator.operations = &operations;
    session->mover = mover;
    session->request = *request;
    session->options = *options;
    session->parameters = ISCSI_DEFAULT_PARAMETERS;
    session->cmd_sn = session->reserved_cmd_sn = 1;
    session->local_abort.run = abort_task;
    list_init(&session->free_tasks);
    list_init(&session->waiting_tasks);
    for (uint32_t i = 0; i < INITIATOR_COMMANDS_MAX; i++) {
        session->tasks[i].index = session->tasks[i].tag = i;
        list_append(&session->free_tasks, &session->tasks[i].node);
    }
}

struct initiator *iscsi_initiator_connect(const struct initiator_request *request,
                                          const struct iscsi_initiator_options *options,
                                          struct error *error) {
    return request->provider ? iscsi_connect_iser(request, options, error)
                             : iscsi_connect_tcp(request, options, error);
}
