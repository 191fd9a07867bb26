#include "block/task/access.h"

#include "base/log.h"
#include "block/state/token.h"
#include "block/task/counters.h"
#include "block/task/gate.h"
#include "block/task/late_writes.h"
#include "block/task/quota.h"
#include "block/task/snapshot_state.h"
#include "block/task/throttle.h"
#include "store/cluster.h"

#include <errno.h>

/* ---- Admission ---- */

bool access_must_wait(struct block_task *task, struct path *path, enum store_action action,
                      struct byte_range range) {
    struct io_channel *channel = path->io_channel;
    bool is_held =
        hold_covers(channel->hold, action) ||
        (action_writes(action) && (channel->is_frozen || snapshots_hold(channel, range)));
    if (!is_held)
        return false;
    if (channel->is_frozen && action_writes(action) && !task->has_written &&
        quota_is_needed_elsewhere(task)) {
        quota_refuse(task);
        return true;
    }
    task_wait_in(task, &channel->held_tasks);
    if (action_writes(action))
        late_write_expect(task, path->disk, range);
    return true;
}

static bool may_use_medium(struct block_task *task, struct path *path) {
    path_update(path);
    if (path->conditions & task->stopped_by)
        return task_refuse(task, path, path->conditions & task->stopped_by);
    return path->medium.serial == task->medium_serial || task_end(task, BLOCK_ABORTED);
}

/* The other gateways do not know of a write that has been waiting here. If it has waited long, its
 * host may have sent it again through one of them, and newer data after it. */
static bool has_waited_too_long(const struct block_task *task, const struct path *path) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    if (session_now_ns(task->session) - task->received_ns <= CLUSTER_WRITE_DELAY_NS_MAX)
        return false;
    bool is_known_to_them = task->late.disk == path->disk && task->late.running_since_ns;
    return !is_known_to_them && path->cluster->operations->gateways(path->cluster, gateways) > 1;
}

/* While the disk has late writes, each task has one write in the store at a time. That keeps the
 * range for which a task is listed exact. */
static bool must_follow_late_writes(struct block_task *task, struct path *path,
                                    struct byte_range range) {
    if (task->in_store_count)
        return true;
    if (!late_writes_stop(task, path, range))
        return false;
    late_write_expect(task, path->disk, range);
    return true;
}

static bool admit_write(struct block_task *task, struct path *path, struct byte_range range) {
    if (path->cluster && has_waited_too_long(task, path))
        return task_end(task, BLOCK_BUSY);
    if (__builtin_expect(atomic_load(&path->disk->late_count) != 0, false) &&
        must_follow_late_writes(task, path, range))
        return false;
    if (tokens_may_cover(path->disk, range) &&
        !tokens_revoke(path->disk, range, session_now_ns(task->session))) {
        late_write_retry_soon(task);
        late_write_expect(task, path->disk, range);
        return false;
    }
    task->held_disk = NULL;
    task->has_written = true;
    session_note_write(path);
    return true;
}

static inline struct access *admit(struct access *access, struct path *path,
                                   enum store_action action, struct byte_range range) {
    struct block_task *task = access->task;
    if (access_is_held(task, path, action, range) || !may_use_medium(task, path))
        return NULL;
    access->path = path;
    access->request.action = action;
    access->request.offset_bytes = range.offset_bytes;
    access->request.length_bytes = range.length_bytes;
    if (__builtin_expect(path->io_channel->is_tracked, false) &&
        !range_access_begin(access, range)) {
        if (action_writes(action))
            late_write_expect(task, path->disk, range);
        return NULL;
    }
    if (action_writes(action) && !admit_write(task, path, range)) {
        access_end_at_once(access);
        return NULL;
    }
    /* A command that has reached the medium is not refused for a later reservation or port state.
     */
    task->stopped_by &= STOP_OFFLINE | STOP_SOFTWARE_PROTECTED;
    return access;
}

struct access *access_admit(struct block_task *task, struct path *path, enum store_action action,
                            struct byte_range range) {
    unsigned index = (unsigned)(task->oldest_access + task->access_count) % TASK_ACCESSES_MAX;
    return admit(&task->accesses[index], path, action, range);
}

/* ---- In flight ---- */

static void enter_channel(struct access *access, enum access_state state) {
    access->state = state;
    list_append(&access->path->io_channel->accesses, &access->node);
}

static void leave_channel(struct access *access, enum access_state state) {
    access->state = state;
    list_remove(&access->node);
    access_end_at_once(access);
    if (access->blocks_barrier) {
        access->blocks_barrier = false;
        barrier_access_ended(access->path->io_channel);
    }
}

void access_begin_zero_copy(struct access *access) {
    enter_channel(access, ACCESS_ZERO_COPY);
}

void access_end_zero_copy(struct access *access) {
    leave_channel(access, ACCESS_IDLE);
}

static void enter_store(struct access *access, enum access_state state) {
    struct io_channel *channel = access->path->io_channel;
    if (!channel->store_count++)
        channel->progress_ns = session_now_ns(access->task->session);
    enter_channel(access, state);
}

static void leave_store(struct access *access, enum access_state state) {
    struct io_channel *channel = access->path->io_channel;
    uint64_t now_ns = loop_now_ns(channel->shard->loop);
    count_any_stall(channel, now_ns);
    channel->store_count--;
    channel->progress_ns = now_ns;
    leave_channel(access, state);
}

/* The request itself is the task's first access. */
static struct access *source_of(struct block_task *task) {
    return &task->accesses[1];
}

bool access_admit_source(struct block_task *task, struct path *path, struct byte_range range) {
    return admit(source_of(task), path, STORE_READ, range) != NULL;
}

void access_end_source(struct block_task *task) {
    struct access *source = source_of(task);
    if (task->pin)
        token_unpin(source->path->disk, task->pin);
    task->pin = NULL;
    if (source->state == ACCESS_SOURCE)
        leave_store(source, ACCESS_IDLE);
    else
        access_end_at_once(source);
}

static bool is_reading(const struct store_request *request) {
    return request->action == STORE_READ || request->action == STORE_MAP_EXTENT;
}

static void log_failure(struct block_disk *disk, const struct store_request *request, int code) {
    atomic_fetch_add(is_reading(request) ? &disk->read_errors : &disk->write_errors, 1);
    count_store_failure(disk, code);
    if (code == EMEDIUMTYPE)
        log_error("disk %s: its store no longer holds what it did", disk->name);
    else if (request->action == STORE_FLUSH)
        log_error("disk %s: cannot flush: %s", disk->name, errno_text(code));
    else
        log_error("disk %s: cannot %s %ju bytes at offset %ju: %s", disk->name,
                  is_reading(request) ? "read" : "write", (uintmax_t)request->length_bytes,
                  (uintmax_t)request->offset_bytes, errno_text(code));
}

static enum block_result result_of_failure(const struct block_disk *disk,
                                           const struct store_request *request, int code) {
    bool is_fenced = code == ESHUTDOWN && disk->is_shared; /* the host must try another gateway */
    if (is_fenced || code == EMEDIUMTYPE)
        return BLOCK_OFFLINE;
    if (disk->passthrough)
        return BLOCK_DEVICE_UNREACHABLE;
    if (is_reading(request))
        return BLOCK_READ_FAILED;
    if (code == ENOSPC || code == EDQUOT)
        return BLOCK_NO_SPACE;
    return code == EROFS ? BLOCK_READ_ONLY : BLOCK_WRITE_FAILED;
}

static void store_done(struct store_request *request, int code) {
    struct access *access = container_of(request, struct access, request);
    struct block_task *task = access->task;
    struct io_channel *channel = access->path->io_channel;
    task->in_store_count--;
    leave_store(access, ACCESS_COMPLETED);
    if (request->action == STORE_SHARE)
        access_end_source(task);
    if (task->late.disk)
        late_write_note_completed(task, access);
    if (code == EILSEQ && request->action == STORE_COMPARE_AND_WRITE) {
        task_end_with_detail(task, BLOCK_MISCOMPARE, request->miscompare_bytes);
    } else if (code) {
        log_failure(channel->disk, request, code);
        task_end(task, result_of_failure(channel->disk, request, code));
    }
    task_wake(task);
}

void access_submit(struct access *access, uint8_t *buffer) {
    struct block_task *task = access->task;
    struct path *path = access->path;
    struct store_request *request = &access->request;
    task->access_count++;
    task->in_store_count++;
    enter_store(access, ACCESS_IN_STORE);
    request->buffer = buffer;
    request->done = store_done;
    request->received_ns = task->received_ns;
    request->durable = false;
    if (action_writes(request->action)) {
        request->durable = write_must_be_durable(task, path) && !task->syncs_at_end;
        late_writes_watch(task->session);
    }
    path->queue->submit(path->queue, request);
}

struct access *access_retire(struct block_task *task) {
    struct access *access = &task->accesses[task->oldest_access];
    if (access->state != ACCESS_COMPLETED)
        return NULL;
    access->state = ACCESS_IDLE;
    /* An empty ring starts again at its first access, which task_io and zero-copy sends rely on. */
    if (--task->access_count == 0)
        task->oldest_access = 0;
    else
        task->oldest_access = (uint8_t)((task->oldest_access + 1U) % TASK_ACCESSES_MAX);
    return access;
}

/* ---- One request at a time ---- */

static void await_io(struct block_task *task) {
    if (access_retire(task))
        task_then(task, task->next);
}

static void start_io(struct block_task *task) {
    const struct store_request *request = task_io_request(task);
    struct access *access = access_admit(task, task->accesses[0].path, request->action,
                                         access_range(&task->accesses[0]));
    if (!access)
        return;
    task->advance = await_io;
    access_submit(access, request->buffer);
}

static void await_limit(struct block_task *task) {
    const struct access *access = &task->accesses[0];
    if (throttle_admit(task, access->path, access->request.action, access_range(access)))
        task_then(task, start_io);
}

void task_io(struct block_task *task, struct path *path, enum store_action action,
             struct byte_range range, uint8_t *buffer, task_step *next) {
    struct store_request *request = task_io_request(task);
    task->accesses[0].path = path;
    request->action = action;
    request->offset_bytes = range.offset_bytes;
    request->length_bytes = range.length_bytes;
    request->buffer = buffer;
    task->next = next;
    task_then(task, path->is_limited && action != STORE_FLUSH ? await_limit : start_io);
}

void task_share(struct block_task *task, struct access *access, task_step *next) {
    struct access *source = source_of(task);
    enter_store(source, ACCESS_SOURCE);
    access->request.source = source->path->queue;
    access->request.source_offset_bytes = source->request.offset_bytes;
    task->next = next;
    task->advance = await_io;
    access_submit(access, NULL);
}

void task_flush(struct block_task *task, task_step *next) {
    if (task->path->medium.has_write_cache)
        task_io(task, task->path, STORE_FLUSH, (struct byte_range){0}, NULL, next);
    else
        task_then(task, next);
}
