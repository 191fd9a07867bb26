/* Keeps an old write from landing on a newer one.
 *
 * A host that gives up on a path sends its writes again on another, and the first copies may still
 * be here. So a write becomes late when it is aborted in the store, or has waited for most of a
 * second, since a pulled cable ends no session. Late writes are listed at their disk, for all
 * shards to see. A write that overlaps one waits until the store has finished with it. If it is a
 * younger write of another session, it may be the second copy, so the late one writes no more.
 *
 * Other gateways learn the age of the late writes that are under way, so that a command is known to
 * them between its pieces too. One that waits for its host or for a barrier must not hold them up.
 *
 * While a disk has no late write, all that a write pays is one load. */
#include "block/session/session.h"
#include "scsi/target/dispatch.h"

/* Together these stay under a second. */
#define LATE_NS (600 * MILLISECOND_NS)
#define CHECK_NS (200 * MILLISECOND_NS)
/* Those who wait look again this often, so that no message can outlive a disk or a session. */
#define RETRY_NS (5 * MILLISECOND_NS)
#define BETWEEN_PIECES_NS SECOND_NS /* a command that pauses for longer is no longer under way */

static void publish(struct block_task *task, struct block_disk *disk, struct byte_range range,
                    bool is_in_store) {
    struct late_write *late = &task->late;
    if (late->disk != disk) {
        late_write_end(task);
        task->progress_ns = 0;
    }
    bool is_running =
        is_in_store || (task->progress_ns && loop_now_ns(task->session->shard->loop) <
                                                 task->progress_ns + BETWEEN_PIECES_NS);
    pthread_mutex_lock(&disk->late_lock);
    if (!late->disk) {
        late->disk = disk;
        late->is_superseded = false;
        list_append(&disk->late_writes, &late->node);
        atomic_fetch_add(&disk->late_count, 1);
    }
    late->range = range;
    late->is_in_store = is_in_store;
    late->running_since_ns = is_running ? task->received_ns : 0;
    pthread_mutex_unlock(&disk->late_lock);
}

static struct byte_range range_in_store(const struct block_task *task) {
    const struct store_request *request = &task->access.request;
    return (struct byte_range){request->offset_bytes, request->length_bytes};
}

void late_write_note(struct block_task *task) {
    if (action_writes(task->access.request.action))
        publish(task, task->access.path->disk, range_in_store(task),
                task->access.state == ACCESS_IN_STORE);
}

void late_write_end(struct block_task *task) {
    struct block_disk *disk = task->late.disk;
    if (!disk)
        return;
    pthread_mutex_lock(&disk->late_lock);
    list_remove(&task->late.node);
    atomic_fetch_sub(&disk->late_count, 1);
    pthread_mutex_unlock(&disk->late_lock);
    task->late.disk = NULL;
}

void late_write_expect(struct block_task *task, struct block_disk *disk, struct byte_range range) {
    task->held_disk = disk;
    task->held_range = range;
    late_writes_watch(task->session);
}

uint64_t late_writes_running_since_ns(struct block_disk *disk) {
    uint64_t since_ns = UINT64_MAX;
    pthread_mutex_lock(&disk->late_lock);
    list_each (node, &disk->late_writes) {
        const struct late_write *late = container_of(node, struct late_write, node);
        if (late->running_since_ns)
            since_ns = min64(since_ns, late->running_since_ns);
    }
    pthread_mutex_unlock(&disk->late_lock);
    return since_ns;
}

static bool overlaps(struct byte_range a, struct byte_range b) {
    return a.length_bytes && b.length_bytes && a.offset_bytes < b.offset_bytes + b.length_bytes &&
           b.offset_bytes < a.offset_bytes + a.length_bytes;
}

/* With the disk's lock. True if the store still has a write that this one must follow. */
static bool supersede_overlapping(const struct block_task *task, struct block_disk *disk,
                                  struct byte_range range) {
    bool must_wait = false;
    list_each (node, &disk->late_writes) {
        struct block_task *other = container_of(node, struct block_task, late.node);
        if (other == task || !overlaps(other->late.range, range))
            continue;
        must_wait |= other->late.is_in_store;
        if (other->session != task->session && other->arrival_ns <= task->arrival_ns)
            other->late.is_superseded = true;
    }
    return must_wait;
}

bool late_writes_stop(struct block_task *task, const struct path *path, struct byte_range range) {
    struct block_disk *disk = path->disk;
    struct late_write *own = task->late.disk == disk ? &task->late : NULL;
    pthread_mutex_lock(&disk->late_lock);
    bool is_superseded = own && own->is_superseded;
    bool must_wait = supersede_overlapping(task, disk, range);
    /* Within the same lock, or another shard could supersede it just too late. */
    if (own && !is_superseded) {
        own->range = range;
        own->is_in_store = !must_wait && !path->medium.memory;
        own->running_since_ns = own->is_in_store ? task->received_ns : 0;
    }
    pthread_mutex_unlock(&disk->late_lock);

    struct block_session *session = task->session;
    /* Not while the stall lasts, or two hosts would use up their retries on each other. */
    if (is_superseded && !must_wait)
        return !task_end(task, SCSI_STATUS_TASK_ABORTED);
    if (!must_wait)
        return false;
    if (list_is_empty(&session->following_tasks))
        timer_start(session->shard->loop, &session->late_timer, RETRY_NS);
    task_wait_in(task, &session->following_tasks);
    return true;
}

static void check_task(struct block_task *task) {
    bool is_waiting = list_is_linked(&task->wait_node);
    if (task->access.state == ACCESS_IN_STORE && action_writes(task->access.request.action))
        late_write_note(task);
    else if (task->held_disk)
        publish(task, task->held_disk, task->held_range, false);
    else if (is_waiting && task->waits_in == &task->path->dormant_tasks && task->path->disk &&
             task->command->direction == SCSI_DATA_OUT)
        publish(task, task->path->disk, task_written_range(task), false);
    else if (task->late.disk)
        publish(task, task->late.disk, task->late.range, false);
}

static void check_session(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, late_timer);
    uint64_t now_ns = loop_now_ns(session->shard->loop);
    bool has_writes = false;
    task_wake_all(&session->following_tasks);
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (!task->command || task->kind == TASK_READ)
            continue;
        has_writes = true;
        if (now_ns - task->arrival_ns >= LATE_NS)
            check_task(task);
    }
    if (has_writes)
        late_writes_watch(session);
}

void late_writes_watch(struct block_session *session) {
    if (!session->late_timer.running)
        timer_start(session->shard->loop, &session->late_timer, CHECK_NS);
}

void late_writes_init(struct block_session *session) {
    list_init(&session->following_tasks);
    session->late_timer.expired = check_session;
}
