#include "block/task/late_writes.h"

/* A write must be listed within a second, before any host fails over. So the age at which it is
 * late and the interval between checks add up to less than that. */
#define LATE_NS (600 * MILLISECOND_NS)
#define CHECK_NS (200 * MILLISECOND_NS)
/* A write that waits for a late one polls, which is rare, and needs no message between shards. */
#define RETRY_NS (5 * MILLISECOND_NS)
/* A command that pauses for longer than this between store requests is no longer under way. */
#define PAUSE_NS_MAX SECOND_NS

static void publish(struct block_task *task, struct block_disk *disk, struct byte_range range,
                    bool is_in_store) {
    struct late_write *late = &task->late;
    if (late->disk != disk) {
        if (late->disk)
            late_write_end(task);
        task->progress_ns = 0;
    }
    bool is_between_requests =
        task->progress_ns && session_now_ns(task->session) < task->progress_ns + PAUSE_NS_MAX;
    bool is_running = is_in_store || is_between_requests;
    pthread_mutex_lock(&disk->late_lock);
    if (!late->disk) {
        late->disk = disk;
        late->is_superseded = false;
        list_append(&disk->late_writes, &late->node);
        atomic_fetch_add(&disk->late_count, 1);
    }
    late->range = range;
    late->writes_to = task->writes_to;
    late->is_in_store = is_in_store;
    late->running_since_ns = is_running ? task->received_ns : 0;
    pthread_mutex_unlock(&disk->late_lock);
}

/* It lists one range that spans them all. They are nearly always adjacent. */
void late_write_note_in_store(struct block_task *task) {
    uint64_t start_bytes = UINT64_MAX, end_bytes = 0;
    for (size_t i = 0; i < TASK_ACCESSES_MAX; i++) {
        const struct store_request *request = &task->accesses[i].request;
        if (task->accesses[i].state != ACCESS_IN_STORE)
            continue;
        start_bytes = min64(start_bytes, request->offset_bytes);
        end_bytes = max64(end_bytes, request->offset_bytes + request->length_bytes);
    }
    publish(task, task->accesses[task->oldest_access].path->disk,
            (struct byte_range){start_bytes, end_bytes - start_bytes}, true);
}

void late_write_note_completed(struct block_task *task, const struct access *access) {
    task->progress_ns = session_now_ns(task->session);
    if (task_has_write_in_store(task))
        late_write_note_in_store(task);
    else if (action_writes(access->request.action))
        publish(task, access->path->disk, access_range(access), false);
}

void late_write_end(struct block_task *task) {
    struct block_disk *disk = task->late.disk;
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

/* Needs the disk's `late_lock`. True if the store still has a write that this one must follow. */
static bool supersede_overlapping(const struct block_task *task, struct block_disk *disk,
                                  struct byte_range range) {
    bool must_wait = false;
    list_each (node, &disk->late_writes) {
        struct block_task *other = container_of(node, struct block_task, late.node);
        struct late_write *late = &other->late;
        if (other == task)
            continue;
        bool overlaps = ranges_overlap(late->range, range);
        must_wait |= overlaps && late->is_in_store;
        if (other->session == task->session || other->arrival_ns > task->arrival_ns)
            continue;
        if (overlaps || (late->writes_to && late->writes_to(other, disk, range)))
            late->is_superseded = true;
    }
    return must_wait;
}

void late_write_retry_soon(struct block_task *task) {
    struct block_session *session = task->session;
    if (list_is_empty(&session->following_tasks))
        timer_start(session->shard->loop, &session->late_timer, RETRY_NS);
    task_wait_in(task, &session->following_tasks);
}

bool late_writes_stop(struct block_task *task, const struct path *path, struct byte_range range) {
    struct block_disk *disk = path->disk;
    struct late_write *own = task->late.disk == disk ? &task->late : NULL;
    pthread_mutex_lock(&disk->late_lock);
    bool is_superseded = own && own->is_superseded;
    bool must_wait = supersede_overlapping(task, disk, range);
    /* This must happen in the same hold of the lock as the check. Otherwise another shard could
     * supersede the write, and not wait for it, just as it went to the store. */
    if (own && !is_superseded) {
        own->range = range;
        own->writes_to = task->writes_to;
        own->is_in_store = !must_wait && !path->medium.memory;
        own->running_since_ns = own->is_in_store ? task->received_ns : 0;
    }
    pthread_mutex_unlock(&disk->late_lock);

    /* A superseded write is not aborted while the store is still stalled. Its host would send it
     * again and supersede the other, and the two hosts would use up their retries. */
    if (is_superseded && !must_wait) {
        task_end(task, BLOCK_ABORTED);
        return true;
    }
    if (must_wait)
        late_write_retry_soon(task);
    return must_wait;
}

static void list_as_late(struct block_task *task) {
    struct path *path = task->path;
    struct byte_range range;
    if (!path->disk)
        return;
    if (task_has_write_in_store(task))
        late_write_note_in_store(task);
    else if (task->held_disk)
        publish(task, task->held_disk, task->held_range, false);
    else if (task_waits_in(task, &path->dormant_tasks) &&
             task->session->front_end->written_range(task, &range))
        publish(task, path->disk, range, false);
    else if (task->late.disk)
        publish(task, task->late.disk, task->late.range, false);
    else if (task->writes_to && task->in_store_count) /* it is reading between its writes */
        publish(task, path->disk, (struct byte_range){0}, false);
}

static void check_session(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, late_timer);
    uint64_t now_ns = session_now_ns(session);
    bool has_writes = false;
    task_wake_all(&session->following_tasks);
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        if (!task->command || task->kind == TASK_READ)
            continue;
        has_writes = true;
        if (now_ns - task->arrival_ns >= LATE_NS)
            list_as_late(task);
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
