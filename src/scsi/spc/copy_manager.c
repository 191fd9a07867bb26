#include "scsi/spc/copy_manager.h"

#include "scsi/command/status.h"

#include <stdlib.h>

struct copy_result *copy_find_result(const struct itl_nexus *itl, uint32_t list_id) {
    list_each (node, &itl->records) {
        struct copy_result *result = container_of(node, struct copy_result, node);
        if (result->list_id == list_id)
            return result;
    }
    return NULL;
}

/* A new result while the nexus has room for one, and otherwise its oldest finished one, if any. */
static struct copy_result *spare_result(const struct itl_nexus *itl) {
    struct copy_result *oldest = NULL;
    size_t count = 0;
    list_each (node, &itl->records) {
        struct copy_result *result = container_of(node, struct copy_result, node);
        if (!oldest && !result->is_running)
            oldest = result;
        count++;
    }
    return count < COPY_RESULTS_MAX ? calloc(1, sizeof *oldest) : oldest;
}

static struct copy_result *start_result(struct block_task *task, uint32_t list_id) {
    struct itl_nexus *itl = task->path->itl;
    struct copy_result *result = copy_find_result(itl, list_id);
    if (result && result->is_running) {
        task_fail(task, SENSE_OPERATION_IN_PROGRESS);
        return NULL;
    }
    if (!result)
        result = spare_result(itl);
    if (!result) {
        task_end(task, BLOCK_BUSY);
        return NULL;
    }
    list_remove(&result->node);
    *result = (struct copy_result){.list_id = list_id,
                                   .action = cdb_of(task)[1],
                                   .block_shift = task->path->medium.block_shift,
                                   .is_running = true};
    list_append(&itl->records, &result->node);
    return result;
}

static void record_status(struct block_task *task) {
    const struct scsi_command *command = command_of(task);
    struct copy_result *result = copy_result_of(task->work);
    status_encode(task);
    server_lock(task->session->server);
    result->is_running = false;
    result->was_aborted = result->progress.was_stopped || task_is_aborted(task);
    result->status = command->status;
    result->sense_bytes = command->sense_bytes;
    memcpy(result->sense, command->sense, command->sense_bytes);
    server_unlock(task->session->server);
}

struct copy *copy_begin(struct block_task *task, const uint32_t *list_id) {
    struct copy *copy = copy_create(task);
    if (!copy || !list_id)
        return copy;
    server_lock(task->session->server);
    struct copy_result *result = start_result(task, *list_id);
    server_unlock(task->session->server);
    if (!result)
        return NULL;
    copy->progress = &result->progress;
    task->conclude = record_status;
    return copy;
}
