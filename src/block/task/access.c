/* Every access to a store passes here, where the barrier can hold it back or await it. */
#include "base/log.h"
#include "block/session/session.h"
#include "block/state/token.h"
#include "block/task/barrier.h"
#include "store/cluster.h"

#include <errno.h>

static bool must_follow_late_write(struct block_task *task, struct path *path,
                                   struct byte_range range) {
    if (__builtin_expect(atomic_load(&path->disk->late_count) == 0, true) ||
        !late_writes_stop(task, path, range))
        return false;
    late_write_expect(task, path->disk, range);
    return true;
}

/* Other gateways were not told of a write that waited here, and its host may have gone to one. */
static bool has_waited_too_long(const struct block_task *task, const struct path *path) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    return loop_now_ns(task->session->shard->loop) - task->received_ns >
               CLUSTER_WRITE_DELAY_NS_MAX &&
           !(task->late.disk == path->disk && task->late.running_since_ns) &&
           path->cluster->operations->gateways(path->cluster, gateways) > 1;
}

bool access_is_held(struct block_task *task, struct path *path, enum store_action action,
                    uint64_t offset_bytes, uint64_t length_bytes) {
    struct io_channel *io_channel = path->io_channel;
    if (!io_channel->holding ||
        !hold_covers(&io_channel->hold, action, offset_bytes, length_bytes) ||
        task_is_inside_barrier(task))
        return false;
    task_wait_in(task, &io_channel->held_tasks);
    if (action_writes(action))
        late_write_expect(task, path->disk, (struct byte_range){offset_bytes, length_bytes});
    return true;
}

bool access_admit(struct block_task *task, struct path *path, enum store_action action,
                  uint64_t offset_bytes, uint64_t length_bytes) {
    if (access_is_held(task, path, action, offset_bytes, length_bytes))
        return false;
    path_update(path);
    if (path->conditions & task->stopped_by)
        return task_refuse_path(task, path, path->conditions & task->stopped_by);
    if (path->medium.serial != task->medium_serial)
        return task_end(task, SCSI_STATUS_TASK_ABORTED);
    if (action_writes(action)) {
        if (path->cluster && has_waited_too_long(task, path))
            return task_end(task, SCSI_STATUS_BUSY);
        if (must_follow_late_write(task, path, (struct byte_range){offset_bytes, length_bytes}))
            return false;
        task->held_disk = NULL;
    }
    /* A command that has reached the medium is not refused for a later reservation. */
    task->stopped_by &= STOP_OFFLINE | STOP_SOFTWARE_PROTECTED;
    if (action_writes(action))
        session_note_write(path);
    if (action_writes(action) && tokens_may_cover(path->disk, offset_bytes, length_bytes))
        tokens_revoke(path->disk, offset_bytes, length_bytes,
                      loop_now_ns(task->session->shard->loop));
    task->access.path = path;
    task->access.request.action = action;
    task->access.request.offset_bytes = offset_bytes;
    task->access.request.length_bytes = length_bytes;
    return true;
}

void access_lend(struct block_task *task) {
    task->access.state = ACCESS_LENT;
    list_append(&task->access.path->io_channel->accesses, &task->access.node);
}

void access_end(struct access *access) {
    access->state = ACCESS_IDLE;
    list_remove(&access->node);
    if (access->awaited) {
        access->awaited = false;
        barrier_access_ended(access->path->io_channel);
    }
}

static void report_failure(struct block_task *task, int code) {
    const struct store_request *request = &task->access.request;
    struct block_disk *disk = task->access.path->disk;
    bool reading = request->action == STORE_READ || request->action == STORE_MAP_EXTENT;
    const char *verb = reading ? "read" : "write";
    atomic_fetch_add(reading ? &disk->read_errors : &disk->write_errors, 1);
    if (code == EMEDIUMTYPE)
        log_error("disk %s: its store no longer holds what it did", disk->name);
    else if (request->action == STORE_FLUSH)
        log_error("disk %s: cannot flush: %s", disk->name, errno_text(code));
    else
        log_error("disk %s: cannot %s %ju bytes at offset %ju: %s", disk->name, verb,
                  (uintmax_t)request->length_bytes, (uintmax_t)request->offset_bytes,
                  errno_text(code));

    bool is_fenced = code == ESHUTDOWN && disk->is_shared; /* the host must try another gateway */
    if (is_fenced || code == EMEDIUMTYPE)
        task_fail(task, SENSE_OFFLINE);
    else if (disk->passthrough)
        task_fail(task, SENSE_COMMUNICATION_FAILURE);
    else if (reading)
        task_fail(task, SENSE_READ_ERROR);
    else if (code == ENOSPC || code == EDQUOT)
        task_fail(task, SENSE_SPACE_ALLOCATION_FAILED);
    else
        task_fail(task, code == EROFS ? SENSE_WRITE_PROTECTED : SENSE_WRITE_ERROR);
}

static void store_done(struct store_request *request, int code) {
    struct block_task *task = container_of(request, struct block_task, access.request);
    struct io_channel *io_channel = task->access.path->io_channel;
    io_channel->store_count--;
    io_channel->progress_ns = loop_now_ns(io_channel->shard->loop);
    access_end(&task->access);
    if (task->late.disk) {
        task->progress_ns = io_channel->progress_ns;
        late_write_note(task);
    }
    if (code == EILSEQ && request->action == STORE_COMPARE_AND_WRITE)
        task_miscompare(task, request->miscompare_bytes);
    else if (code)
        report_failure(task, code);
    task_wake(task);
}

void access_submit(struct block_task *task, uint8_t *buffer) {
    struct access *access = &task->access;
    struct path *path = access->path;
    if (!path->io_channel->store_count++)
        path->io_channel->progress_ns = loop_now_ns(path->io_channel->shard->loop);
    access->state = ACCESS_IN_STORE;
    list_append(&path->io_channel->accesses, &access->node);
    access->request.buffer = buffer;
    access->request.done = store_done;
    access->request.received_ns = task->received_ns;
    access->request.durable = action_writes(access->request.action) &&
                              path->medium.has_write_cache && (task->durable || !path->write_cache);
    if (action_writes(access->request.action))
        late_writes_watch(task->session);
    path->queue->submit(path->queue, &access->request);
}

static void await_io(struct block_task *task) {
    if (task->access.state == ACCESS_IDLE)
        task_then(task, task->next);
}

static void start_io(struct block_task *task) {
    const struct store_request *request = &task->access.request;
    if (!access_admit(task, task->access.path, request->action, request->offset_bytes,
                      request->length_bytes))
        return;
    task->advance = await_io;
    access_submit(task, request->buffer);
}

void task_io(struct block_task *task, struct path *path, enum store_action action,
             uint64_t offset_bytes, uint64_t length_bytes, uint8_t *buffer, task_step *next) {
    task->access.path = path;
    task->access.request.action = action;
    task->access.request.offset_bytes = offset_bytes;
    task->access.request.length_bytes = length_bytes;
    task->access.request.buffer = buffer;
    task->next = next;
    task_then(task, start_io);
}

void task_flush(struct block_task *task, task_step *next) {
    if (task->path->medium.has_write_cache)
        task_io(task, task->path, STORE_FLUSH, 0, 0, NULL, next);
    else
        task_then(task, next);
}
