/* SCSI commands on their way to the device server, and their statuses on the way back. */
#include "iscsi/target/connection.h"

#include <stdlib.h>

/* Tasks are allocated as the host's queue first deepens, and then kept. */
static struct iscsi_task *take_task(struct iscsi_connection *connection) {
    struct list_node *spare = list_pop(&connection->spare_tasks);
    if (spare)
        return container_of(spare, struct iscsi_task, node);
    if (!iscsi_task_is_available(connection)) {
        iscsi_connection_fail(connection, "it sent more commands than its window allows");
        return NULL;
    }
    struct iscsi_task *task = calloc(1, connection->mover->task_bytes);
    if (!task) {
        iscsi_connection_close(connection, "the server is out of memory");
        return NULL;
    }
    task->connection = connection;
    connection->task_count++;
    return task;
}

static void read_command(struct scsi_command *command, const uint8_t *header) {
    static const enum scsi_attribute attributes[ISCSI_ATTRIBUTE_MASK + 1] = {
        [ISCSI_ORDERED] = SCSI_ORDERED,
        [ISCSI_HEAD_OF_QUEUE] = SCSI_HEAD_OF_QUEUE,
        [ISCSI_ACA] = SCSI_ACA};
    unsigned flags = header[ISCSI_FLAGS];
    command->tag = get_be32(header + ISCSI_TASK_TAG);
    command->lun = get_be64(header + ISCSI_LUN);
    memcpy(command->cdb, header + ISCSI_CDB, SCSI_CDB_BYTES);
    command->attribute = attributes[flags & ISCSI_ATTRIBUTE_MASK];
    if (flags & ISCSI_WRITES)
        command->direction = SCSI_DATA_OUT;
    else
        command->direction = flags & ISCSI_READS ? SCSI_DATA_IN : SCSI_NO_DATA;
    command->expected_bytes =
        command->direction == SCSI_NO_DATA ? 0 : get_be32(header + ISCSI_EXPECTED_LENGTH);
}

static bool immediate_data_is_allowed(const struct iscsi_connection *connection,
                                      const uint8_t *header, uint32_t data_bytes) {
    const struct iscsi_parameters *parameters = &connection->parameters;
    return parameters->immediate_data && header[ISCSI_FLAGS] & ISCSI_WRITES &&
           data_bytes <= parameters->first_burst_bytes &&
           data_bytes <= get_be32(header + ISCSI_EXPECTED_LENGTH);
}

struct iscsi_task *iscsi_task_accept(struct iscsi_connection *connection, const uint8_t *header,
                                     uint32_t data_bytes) {
    bool is_immediate = header[ISCSI_OPCODE] & ISCSI_IMMEDIATE;
    if (data_bytes && !immediate_data_is_allowed(connection, header, data_bytes)) {
        iscsi_connection_fail(connection, "it sent more immediate data than was agreed");
        return NULL;
    }
    if (is_immediate && connection->immediate_commands == ISCSI_IMMEDIATE_COMMANDS_MAX) {
        iscsi_connection_reject(connection, header, ISCSI_REJECT_TOO_MANY_IMMEDIATE);
        return NULL;
    }
    if (!iscsi_accept_cmd_sn(connection, header))
        return NULL;
    struct iscsi_task *task = take_task(connection);
    if (!task)
        return NULL;
    read_command(&task->command, header);
    task->is_immediate = is_immediate;
    task->is_counted = true;
    task->data_sn = 0;
    if (is_immediate)
        connection->immediate_commands++;
    else
        connection->command_window_used++;
    connection->command_count++;
    connection->largest_command_bytes =
        max32(connection->largest_command_bytes, task->command.expected_bytes);
    if (!connection->was_active)
        iscsi_connection_note_activity(connection);
    return task;
}

void iscsi_task_hold(struct iscsi_task *task, uint32_t buffer_bytes) {
    struct iscsi_connection *connection = task->connection;
    task->first_buffer =
        buffer_bytes ? block_take_first_buffer(connection->session, buffer_bytes) : NULL;
    task->first_bytes = 0;
    task->first_data_is_whole = false;
    list_append(&connection->held_tasks, &task->node);
}

/* Commands must reach the device server in CmdSN order (RFC 7143 section 4.2.2.1). */
static void submit_held_tasks(struct iscsi_connection *connection) {
    for (struct list_node *node; (node = list_first(&connection->held_tasks));) {
        struct iscsi_task *task = container_of(node, struct iscsi_task, node);
        if (!task->first_data_is_whole || connection->phase != PHASE_FULL_FEATURE)
            return;
        list_remove(node);
        if (task->first_buffer && !task->first_bytes)
            block_give_first_buffer(connection->session, task->first_buffer);
        scsi_submit(connection->session, &task->command,
                    task->first_bytes ? task->first_buffer : NULL, task->first_bytes);
    }
}

void iscsi_task_first_data_arrived(struct iscsi_task *task) {
    task->first_data_is_whole = true;
    submit_held_tasks(task->connection);
}

void iscsi_task_submit(struct iscsi_task *task, const uint8_t *data, uint32_t data_bytes) {
    if (list_is_empty(&task->connection->held_tasks)) {
        scsi_submit(task->connection->session, &task->command, data, data_bytes);
        return;
    }
    iscsi_task_hold(task, data_bytes);
    if (data_bytes)
        memcpy(task->first_buffer, data, data_bytes);
    task->first_bytes = data_bytes;
    task->first_data_is_whole = true;
}

static bool is_affected(const struct scsi_command *command,
                        const struct scsi_management *management) {
    switch (management->function) {
    case SCSI_ABORT_TASK:
        return command->tag == management->tag;
    case SCSI_ABORT_TASK_SET:
    case SCSI_CLEAR_TASK_SET:
    case SCSI_LUN_RESET:
        return command->lun == management->lun;
    case SCSI_TARGET_RESET:
    case SCSI_NEXUS_RESET:
        return true;
    default:
        return false;
    }
}

bool iscsi_task_drop_held(struct iscsi_connection *connection,
                          const struct scsi_management *management) {
    bool dropped = false;
    list_each (node, &connection->held_tasks) {
        struct iscsi_task *task = container_of(node, struct iscsi_task, node);
        if (management && !is_affected(&task->command, management))
            continue;
        list_remove(node);
        connection->mover->drop_task(task);
        if (task->first_buffer)
            block_give_first_buffer(connection->session, task->first_buffer);
        iscsi_task_release(&task->command);
        dropped = true;
    }
    submit_held_tasks(connection);
    return dropped;
}

static void stop_counting(struct iscsi_task *task) {
    task->is_counted = false;
    if (task->is_immediate)
        task->connection->immediate_commands--;
    else
        task->connection->command_window_used--;
}

void iscsi_task_add_status(struct iscsi_task *task, uint8_t *header) {
    const struct scsi_command *command = &task->command;
    header[ISCSI_STATUS] = command->status;
    if (command->residual_bytes) {
        header[ISCSI_FLAGS] |= command->overflow ? ISCSI_OVERFLOW : ISCSI_UNDERFLOW;
        put_be32(header + ISCSI_RESIDUAL, command->residual_bytes);
    }
    stop_counting(task);
}

uint32_t iscsi_task_write_response(struct iscsi_task *task, uint8_t *header,
                                   uint8_t *sense_segment) {
    const struct scsi_command *command = &task->command;
    iscsi_start_header(header, ISCSI_RESPONSE, ISCSI_FINAL, (uint32_t)command->tag);
    put_be32(header + ISCSI_DATA_SN, command->direction == SCSI_DATA_IN ? task->data_sn : 0);
    iscsi_task_add_status(task, header);
    iscsi_connection_stamp(task->connection, header);
    if (!command->sense_bytes)
        return 0;
    put_be16(sense_segment, command->sense_bytes);
    memcpy(sense_segment + 2, command->sense, command->sense_bytes);
    return 2U + command->sense_bytes;
}

bool iscsi_task_step_is_lost(struct iscsi_task *task) {
    if (task->connection->phase == PHASE_FULL_FEATURE)
        return false;
    scsi_step_done(&task->command, SCSI_STEP_LOST);
    return true;
}

void iscsi_task_release(struct scsi_command *command) {
    struct iscsi_task *task = iscsi_task_of(command);
    struct iscsi_connection *connection = task->connection;
    list_prepend(&connection->spare_tasks, &task->node);
    if (!task->is_counted)
        return;
    /* It ended with no status, so some other PDU must tell the host that MaxCmdSN has grown. If a
     * management request is in progress, its response will. */
    stop_counting(task);
    if (list_is_empty(&connection->managements))
        iscsi_announce_command_window(connection);
}
