/* The active barrier sends a message to every shard, and the last to answer tells its owner. There
 * is one such round to enter, and one to leave. */
#include "block/task/barrier.h"

#include "block/session/session.h"

#include <stdlib.h>

static void post_to_shards(struct barrier *barrier, void (*deliver)(struct message *)) {
    struct block_disk *disk = barrier->disk;
    unsigned shard_count = disk->server->shard_count;
    disk->barrier = barrier;
    atomic_store(&disk->shards_pending, shard_count);
    for (unsigned i = 0; i < shard_count; i++) {
        disk->io_channels[i].message.deliver = deliver;
        loop_post(disk->io_channels[i].shard->loop, &disk->io_channels[i].message);
    }
}

static void answer(struct io_channel *io_channel, void (*all_answered)(struct message *)) {
    struct barrier *barrier = io_channel->disk->barrier;
    if (atomic_fetch_sub(&io_channel->disk->shards_pending, 1) == 1) {
        barrier->message.deliver = all_answered;
        loop_post(barrier->shard->loop, &barrier->message);
    }
}

static void all_drained(struct message *message) {
    struct barrier *barrier = container_of(message, struct barrier, message);
    barrier->entered(barrier);
}

void barrier_access_ended(struct io_channel *io_channel) {
    if (--io_channel->awaited_count == 0)
        answer(io_channel, all_drained);
}

static void hold_shard(struct message *message) {
    struct io_channel *io_channel = container_of(message, struct io_channel, message);
    const struct barrier *barrier = io_channel->disk->barrier;
    io_channel->holding = true;
    io_channel->hold = barrier->hold;
    if (!io_channel->store_count)
        io_channel->progress_ns = loop_now_ns(io_channel->shard->loop);
    if (barrier->aborts) {
        list_each (node, &io_channel->paths) {
            struct path *path = container_of(node, struct path, io_channel_node);
            enum abort_manner manner = barrier->aborts(barrier, path);
            if (manner != ABORT_NONE)
                session_abort_tasks(path->session, path, manner == ABORT_SILENTLY);
        }
    }
    io_channel->awaited_count = 1; /* for this function itself */
    list_each (node, &io_channel->accesses) {
        struct access *access = container_of(node, struct access, node);
        const struct store_request *request = &access->request;
        access->awaited = hold_covers(&io_channel->hold, request->action, request->offset_bytes,
                                      request->length_bytes);
        io_channel->awaited_count += access->awaited;
        if (access->awaited && access->state == ACCESS_LENT)
            recall_loans(container_of(access, struct block_task, access)->session);
    }
    barrier_access_ended(io_channel);
}

void barrier_enter_with_lock(struct barrier *barrier) {
    bool is_first = list_is_empty(&barrier->disk->barriers);
    list_append(&barrier->disk->barriers, &barrier->node);
    if (is_first)
        post_to_shards(barrier, hold_shard);
}

void barrier_enter(struct barrier *barrier) {
    struct block_server *server = barrier->disk->server;
    server_lock(server);
    barrier_enter_with_lock(barrier);
    server_unlock(server);
}

void barrier_sweep(struct barrier *barrier) {
    post_to_shards(barrier, hold_shard);
}

/* False if it is the active one. */
static bool barrier_withdraw(struct barrier *barrier) {
    server_lock(barrier->disk->server);
    bool is_active = list_first(&barrier->disk->barriers) == &barrier->node;
    if (!is_active)
        list_remove(&barrier->node);
    server_unlock(barrier->disk->server);
    return !is_active;
}

static void all_resumed(struct message *message) {
    struct barrier *barrier = container_of(message, struct barrier, message);
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    list_remove(&barrier->node);
    struct list_node *next = list_first(&disk->barriers);
    server_unlock(disk->server);
    if (next)
        post_to_shards(container_of(next, struct barrier, node), hold_shard);
    barrier->left(barrier);
}

static void resume_shard(struct message *message) {
    struct io_channel *io_channel = container_of(message, struct io_channel, message);
    io_channel->holding = false;
    task_wake_all(&io_channel->held_tasks);
    answer(io_channel, all_resumed);
}

void barrier_leave(struct barrier *barrier) {
    post_to_shards(barrier, resume_shard);
}

static void task_entered(struct barrier *barrier) {
    struct task_barrier *own = container_of(barrier, struct task_barrier, barrier);
    own->state = BARRIER_INSIDE;
    task_wake(own->task);
}

static void task_left(struct barrier *barrier) {
    struct block_task *task = container_of(barrier, struct task_barrier, barrier)->task;
    free(task->barrier);
    task->barrier = NULL;
    task_wake(task);
}

static void await_inside(struct block_task *task) {
    if (task->barrier->state != BARRIER_INSIDE)
        return;
    /* The barriers before this one may have changed what the task is allowed. */
    path_update(task->path);
    unsigned conditions = task->path->conditions & task->stopped_by;
    if (conditions)
        task_refuse(task, conditions);
    else
        task_then(task, task->next);
}

void task_enter_barrier(struct block_task *task, struct hold hold, task_step *next) {
    task->barrier = malloc(sizeof *task->barrier);
    if (!task->barrier) {
        task_end(task, SCSI_STATUS_BUSY);
        return;
    }
    *task->barrier = (struct task_barrier){
        .barrier = {.disk = task->path->disk,
                    .shard = task->session->shard,
                    .hold = hold,
                    .entered = task_entered,
                    .left = task_left},
        .task = task,
    };
    task->next = next;
    task->advance = await_inside;
    barrier_enter(&task->barrier->barrier);
}

static void await_outside(struct block_task *task) {
    if (!task->barrier)
        task_then(task, task->silent ? task_finish : task->next);
}

void task_leave_barrier(struct block_task *task, task_step *next) {
    task->next = next;
    task->advance = await_outside;
    task_quit_barrier(task);
}

bool task_quit_barrier(struct block_task *task) {
    struct task_barrier *own = task->barrier;
    if (own->state == BARRIER_ENTERING && barrier_withdraw(&own->barrier)) {
        free(own);
        task->barrier = NULL;
        return true;
    }
    if (own->state == BARRIER_INSIDE) {
        own->state = BARRIER_LEAVING;
        barrier_leave(&own->barrier);
    }
    return false;
}
