/* The active barrier sends a message to every shard, and the last to answer tells its owner. There
 * is one such round to enter, one for each sweep, and one to leave. */
#include "block/task/barrier.h"

#include "block/task/quota.h"
#include "block/task/range_lock.h"
#include "block/task/zero_copy.h"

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

static void answer(struct io_channel *channel, void (*all_answered)(struct message *)) {
    struct barrier *barrier = channel->disk->barrier;
    if (atomic_fetch_sub(&channel->disk->shards_pending, 1) == 1) {
        barrier->message.deliver = all_answered;
        loop_post(barrier->shard->loop, &barrier->message);
    }
}

static void all_drained(struct message *message) {
    struct barrier *barrier = container_of(message, struct barrier, message);
    barrier->entered(barrier);
}

void barrier_access_ended(struct io_channel *channel) {
    if (--channel->awaited_count == 0)
        answer(channel, all_drained);
}

static void abort_chosen_paths(struct io_channel *channel, const struct barrier *barrier) {
    list_each (node, &channel->paths) {
        struct path *path = container_of(node, struct path, io_channel_node);
        enum abort_manner manner = barrier->aborts(barrier, path);
        if (manner != ABORT_NONE)
            session_abort_tasks(path->session, path, manner == ABORT_SILENTLY);
    }
}

static void drain(struct io_channel *channel) {
    channel->awaited_count = 1; /* for this function itself, so that it answers if there is none */
    list_each (node, &channel->accesses) {
        struct access *access = container_of(node, struct access, node);
        access->blocks_barrier = hold_covers(channel->hold, access->request.action);
        channel->awaited_count += access->blocks_barrier;
        if (access->blocks_barrier && access->state == ACCESS_ZERO_COPY)
            zero_copy_set_deadline(access->task->session);
    }
    barrier_access_ended(channel);
}

static void hold_shard(struct message *message) {
    struct io_channel *channel = container_of(message, struct io_channel, message);
    const struct barrier *barrier = channel->disk->barrier;
    channel->is_holding = true;
    channel->hold = barrier->hold;
    channel->is_guarded = true;
    if (!channel->store_count)
        channel->progress_ns = loop_now_ns(channel->shard->loop);
    range_tracking_update(channel);
    if (barrier->aborts)
        abort_chosen_paths(channel, barrier);
    drain(channel);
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

bool barrier_withdraw(struct barrier *barrier) {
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

/* A frozen disk has no quota, and no write will end to tell that to its dormant tasks. */
static void wake_dormant_tasks(struct io_channel *channel) {
    list_each (node, &channel->paths)
        quota_retry_soon(container_of(node, struct path, io_channel_node));
}

static void resume_shard(struct message *message) {
    struct io_channel *channel = container_of(message, struct io_channel, message);
    channel->is_holding = false;
    channel->hold = HOLD_NOTHING;
    channel->is_frozen = channel->disk->freeze_count > 0;
    channel->is_guarded = channel->is_frozen || !list_is_empty(&channel->disk->snapshots);
    task_wake_all(&channel->held_tasks);
    if (channel->is_frozen)
        wake_dormant_tasks(channel);
    answer(channel, all_resumed);
}

void barrier_leave(struct barrier *barrier) {
    post_to_shards(barrier, resume_shard);
}
