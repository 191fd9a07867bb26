/* SCSI commands, from their submission through the target's command window to their status. */
#include "iscsi/initiator/session.h"

#include <errno.h>

enum { TAG_INDEX_MASK = 0xff, TAG_STEP = 0x100 };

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

void iscsi_session_start_waiting_tasks(struct iscsi_session *session) {
    while (!list_is_empty(&session->waiting_tasks) && session->state == SESSION_READY &&
           !iscsi_serial_before(session->max_cmd_sn, session->reserved_cmd_sn)) {
        struct iscsi_initiator_task *task =
            container_of(list_pop(&session->waiting_tasks), struct iscsi_initiator_task, node);
        session->reserved_cmd_sn++;
        task->state = TASK_STARTED;
        session->mover->start_task(session, task);
    }
}

void iscsi_session_submit(struct initiator *initiator, struct initiator_command *command) {
    struct iscsi_session *session = iscsi_session_of(initiator);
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
    iscsi_session_start_waiting_tasks(session);
}

void iscsi_session_finish_task(struct iscsi_session *session, struct iscsi_initiator_task *task) {
    task->state = TASK_FREE;
    list_prepend(&session->free_tasks, &task->node);
    task->command->done(task->command, task->outcome);
}

void iscsi_session_end_task(struct iscsi_session *session, struct iscsi_initiator_task *task,
                            enum initiator_outcome outcome) {
    bool was_started = task->state != TASK_WAITING;
    if (task->state == TASK_STARTED)
        session->reserved_cmd_sn--;
    list_remove(&task->node);
    task->state = TASK_ENDING;
    task->outcome = outcome;
    if (!was_started || session->mover->release_task(session, task))
        iscsi_session_finish_task(session, task);
}

struct iscsi_initiator_task *iscsi_session_live_task(struct iscsi_session *session, uint32_t tag) {
    if ((tag & TAG_INDEX_MASK) >= INITIATOR_COMMANDS_MAX)
        return NULL;
    struct iscsi_initiator_task *task = &session->tasks[tag & TAG_INDEX_MASK];
    return task->tag == tag && task->state != TASK_FREE && task->state != TASK_ENDING ? task : NULL;
}

void iscsi_session_end_all_tasks(struct iscsi_session *session) {
    for (size_t i = 0; i < array_length(session->tasks); i++) {
        struct iscsi_initiator_task *task = iscsi_session_live_task(session, session->tasks[i].tag);
        if (task)
            iscsi_session_end_task(session, task,
                                   task->state == TASK_SENT ? OUTCOME_LOST : OUTCOME_UNSENT);
    }
    for (struct list_node *node; (node = list_first(&session->waiting_tasks));)
        iscsi_session_end_task(session, container_of(node, struct iscsi_initiator_task, node),
                               OUTCOME_UNSENT);
}

struct iscsi_initiator_task *iscsi_session_find_task(struct iscsi_session *session,
                                                     const uint8_t *header) {
    struct iscsi_initiator_task *task =
        iscsi_session_live_task(session, get_be32(header + ISCSI_TASK_TAG));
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
    iscsi_session_end_task(session, task, OUTCOME_ANSWERED);
}

void iscsi_session_receive_response(struct iscsi_session *session, const uint8_t *header,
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
