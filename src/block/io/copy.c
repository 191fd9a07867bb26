#include "block/io/copy.h"

#include "block/session/session.h"
#include "block/state/token.h"

#include <stdlib.h>

struct copy_result *copy_find_result(const struct itl_nexus *itl, uint32_t list_id) {
    list_each (node, &itl->copy_results) {
        struct copy_result *result = container_of(node, struct copy_result, node);
        if (result->list_id == list_id)
            return result;
    }
    return NULL;
}

/* A new result, or else the oldest finished one. */
static struct copy_result *spare_result(const struct itl_nexus *itl) {
    struct copy_result *oldest = NULL;
    size_t count = 0;
    list_each (node, &itl->copy_results) {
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
        task_end(task, SCSI_STATUS_BUSY);
        return NULL;
    }
    list_remove(&result->node);
    *result = (struct copy_result){.list_id = list_id,
                                   .action = task->command->cdb[1],
                                   .block_shift = task->path->medium.block_shift,
                                   .is_running = true};
    list_append(&itl->copy_results, &result->node);
    return result;
}

static void record_status(struct block_task *task) {
    const struct scsi_command *command = task->command;
    struct copy_result *result = ((struct copy *)task->work)->result;
    server_lock(task->session->server);
    result->is_running = false;
    result->was_aborted |= command->status == SCSI_STATUS_TASK_ABORTED || task->silent;
    result->status = command->status;
    result->sense_bytes = command->sense_bytes;
    memcpy(result->sense, command->sense, command->sense_bytes);
    server_unlock(task->session->server);
}

struct copy *copy_begin(struct block_task *task, const uint32_t *list_id) {
    struct copy *copy = task_work(task, sizeof *copy);
    task->reaches_other_paths = true;
    if (!copy || !list_id)
        return copy;
    server_lock(task->session->server);
    copy->result = start_result(task, *list_id);
    server_unlock(task->session->server);
    if (!copy->result)
        return NULL;
    task->conclude = record_status;
    return copy;
}

static unsigned end_stops(bool writes) {
    return (writes ? STOPS_WRITE : STOPS_READ) & ~(unsigned)STOP_EVENT;
}

bool copy_open_end(struct block_task *task, struct path *path, bool writes, struct copy_end *end) {
    if (!path)
        return task_end(task, SCSI_STATUS_BUSY);
    path_update(path);
    *end = (struct copy_end){.path = path, .medium_serial = path->medium.serial};
    unsigned conditions = path->conditions & end_stops(writes);
    return !conditions || task_refuse_path(task, path, conditions);
}

/* An extent that overlaps its own source is copied from its end. */
static uint64_t chunk_offset(const struct copy *copy) {
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    bool is_backwards = extent->from.path && extent->from.path->disk == extent->to.path->disk &&
                        extent->to.offset_bytes - extent->from.offset_bytes < extent->length_bytes;
    return is_backwards ? extent->length_bytes - copy->extent_done_bytes - copy->chunk_bytes
                        : copy->extent_done_bytes;
}

static void end_io(struct block_task *task, const struct copy_end *end, enum store_action action,
                   task_step *next) {
    const struct copy *copy = task->work;
    task->stopped_by = end_stops(action_writes(action));
    task->medium_serial = end->medium_serial;
    task_io(task, end->path, action, end->offset_bytes + chunk_offset(copy), copy->chunk_bytes,
            task->buffer, next);
}

static task_step start_chunk;

static void finish_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    copy->extent_done_bytes += copy->chunk_bytes;
    if (copy->extent_done_bytes == copy->extents[copy->extent_index].length_bytes) {
        copy->extent_index++;
        copy->extent_done_bytes = 0;
    }
    bool must_stop = false;
    if (copy->result) {
        server_lock(task->session->server);
        copy->result->copied_bytes += copy->chunk_bytes;
        copy->result->segment_count = (uint16_t)copy->extent_index;
        must_stop = copy->result->was_aborted = copy->result->must_stop;
        server_unlock(task->session->server);
    }
    if (must_stop)
        task_fail(task, SENSE_COPY_ABORTED);
    else
        task_then(task, start_chunk);
}

/* A write revokes a token before it changes anything. So if the token is alive after the read, the
 * chunk is what the token stands for. */
static void write_chunk(struct block_task *task) {
    const struct copy *copy = task->work;
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    enum scsi_sense_code fate = copy->token
                                    ? token_use(extent->from.path->disk, copy->token,
                                                loop_now_ns(task->session->shard->loop), NULL)
                                    : SENSE_NONE;
    if (fate)
        task_fail(task, fate);
    else
        end_io(task, &extent->to, STORE_WRITE, finish_chunk);
}

static void start_chunk(struct block_task *task) {
    struct copy *copy = task->work;
    if (copy->extent_index == copy->extent_count) {
        task_then(task, copy->finished);
        return;
    }
    const struct copy_extent *extent = &copy->extents[copy->extent_index];
    copy->chunk_bytes = (uint32_t)min64(extent->length_bytes - copy->extent_done_bytes,
                                        extent->from.path ? CHUNK_BYTES : SLICE_BYTES);
    if (!copy->chunk_bytes) {
        finish_chunk(task);
    } else if (extent->from.path) {
        late_write_expect(
            task, extent->to.path->disk,
            (struct byte_range){extent->to.offset_bytes + chunk_offset(copy), copy->chunk_bytes});
        end_io(task, &extent->from, STORE_READ, write_chunk);
    } else {
        end_io(task, &extent->to, STORE_ZERO, finish_chunk);
    }
}

void copy_run(struct block_task *task, task_step *finished) {
    ((struct copy *)task->work)->finished = finished;
    if (task_buffer(task, CHUNK_BYTES))
        start_chunk(task);
}
