/* What the engine's files offer each other, from the lowest to the highest. */
#pragma once

#include "nvme/target/controller.h"

#define NVME_TICK_NS SECOND_NS
#define NVME_REPLY_BYTES_MAX MIB /* of an admin command */

/* ---- connection.c ---- */

/* Refuses all further commands, and ends the queue once its host has had time to read why. */
void nvme_queue_refuse(struct nvme_queue *queue, const char *reason);

/* Restarts an admin queue's keep-alive timeout, unless that has already run out. */
void nvme_queue_keep_alive(struct nvme_queue *queue);

/* Closes the queue, and returns false, if its controller is lost. */
bool nvme_queue_may_write(struct nvme_queue *queue);

/* ---- command.c ---- */

static inline uint32_t nvme_dword(const struct nvme_command *command, size_t offset_bytes) {
    return get_le32(command->entry + offset_bytes);
}

/* Whether it goes to a namespace, through an I/O queue that is ready for that. */
static inline bool nvme_is_io(const struct nvme_command *command) {
    return command->queue->id && command->queue->phase == QUEUE_CONNECTED &&
           command->entry[NVME_OPCODE] != NVME_FABRICS;
}

void nvme_command_free(struct nvme_command *command);
void nvme_commands_drop(struct list *commands);    /* frees them, with no status */
void nvme_respond(struct nvme_command *command);   /* for one that has no task; it is then freed */
void nvme_commands_trim(struct nvme_queue *queue); /* all of them, if none is in use */
void nvme_commands_destroy(struct nvme_queue *queue);

/* Keeps in-capsule data beyond the call that submitted it. */
void nvme_command_keep_data(struct nvme_command *command, const uint8_t *capsule_data);

/* ---- status.c ---- */

uint16_t nvme_task_status(const struct block_task *task);
const char *nvme_operation_name(const struct nvme_command *command);

/* Whether it ended for a reason that will pass, and that the host cannot help. */
static inline bool nvme_task_was_busy(const struct block_task *task) {
    return task->result == BLOCK_BUSY || task->result == BLOCK_QUEUE_FULL ||
           task->result == BLOCK_NOT_READY;
}

/* ---- transfer.c ---- */

/* `serve` gets every command that goes this way. */
void nvme_transfer_init(struct nvme_queue *queue, nvme_server *serve);

/* Fetches the command's data if need be, has it served, and sends its data and its status. */
void nvme_transfer_start(struct nvme_command *command, const uint8_t *capsule_data);
void nvme_transfer_stop(struct nvme_queue *queue); /* for a closing queue; it may repeat */

/* ---- shutdown.c ---- */

task_step nvme_serve_shutdown;

/* ---- io_commands.c ---- */

task_step nvme_dispatch;
struct byte_range nvme_block_range(const struct nvme_command *command, const struct path *path);
bool nvme_written_range(const struct block_task *task, struct byte_range *range);

/* The command's entry in the log of effects; 0 if it is not served. */
uint32_t nvme_io_effects(uint8_t opcode);

/* ---- fused.c: the task of a fused pair has the first half as its command ---- */

/* Returns the command that should now become a task, or NULL if this one is kept or refused. */
struct nvme_command *nvme_fuse(struct nvme_command *command, const uint8_t *capsule_data);
bool nvme_fused_tick(struct nvme_queue *queue); /* true while a first half waits */
void nvme_fused_receive(struct block_task *task, uint8_t *buffer, uint32_t offset_bytes,
                        uint32_t length_bytes);
void nvme_fused_respond(struct block_task *task);
bool nvme_fused_cancel(struct block_task *task);

/* ---- front_end.c ---- */

bool nvme_session_open(struct nvme_queue *queue);
void nvme_task_start(struct nvme_command *command, const uint8_t *capsule_data);
void nvme_drop_parked_commands(struct nvme_queue *queue);

/* ---- connect.c ---- */

nvme_server nvme_serve_connect, nvme_serve_authentication;
void nvme_connect_resume(struct nvme_queue *queue); /* a waiting Connect looks again */

/* ---- submit.c ---- */

nvme_server nvme_serve_control;
