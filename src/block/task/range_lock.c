/* Each disk has one queue of claims, oldest first. A claim is a lock, held or wanted, or an
 * ordinary access that has found a lock in its way. A lock is granted once no claim ahead of it and
 * no tracked access overlaps it. An access waits only for the locks ahead of it.
 *
 * A lock joins the queue before it looks at the I/O channels. An access looks at the queue and
 * lists itself within one hold of its channel's mutex. So either the lock sees the access, or the
 * access sees the lock. A channel's mutex is always taken before the queue's.
 *
 * Whoever ends a claim or an access sends a message to the tasks that may have waited for it, and
 * they look again on their own shards. */
#include "block/task/range_lock.h"

#include "block/task/zero_copy.h"

static struct range_claim *claim_of(struct list_node *node) {
    return container_of(node, struct range_claim, node);
}

void range_locks_init(struct block_disk *disk) {
    pthread_mutex_init(&disk->range_locks.lock, NULL);
    list_init(&disk->range_locks.queue);
    for (unsigned i = 0; i < disk->server->shard_count; i++) {
        pthread_mutex_init(&disk->io_channels[i].tracked_lock, NULL);
        list_init(&disk->io_channels[i].tracked_accesses);
    }
}

void range_locks_destroy(struct block_disk *disk) {
    pthread_mutex_destroy(&disk->range_locks.lock);
    for (unsigned i = 0; i < disk->server->shard_count; i++)
        pthread_mutex_destroy(&disk->io_channels[i].tracked_lock);
}

/* ---- Waking a task from any shard ---- */

/* A zero-copy send lasts for as long as its host likes, so one that blocks a lock gets a deadline.
 */
static void limit_zero_copy(struct access *access) {
    if (access->state != ACCESS_ZERO_COPY)
        return;
    struct io_channel *channel = access->path->io_channel;
    pthread_mutex_lock(&channel->tracked_lock);
    access->blocks_lock = access->tracked.is_awaited;
    pthread_mutex_unlock(&channel->tracked_lock);
    if (access->blocks_lock)
        zero_copy_set_deadline(access->task->session);
}

static void deliver_wake(struct message *message) {
    struct block_task *task = container_of(message, struct block_task, claim.wake);
    struct range_claim *claim = &task->claim;
    atomic_store(&claim->is_wake_posted, false);
    limit_zero_copy(&task->accesses[0]);
    if (claim->state == CLAIM_ACCESS_WAITING)
        claim->state = CLAIM_ACCESS_RETRYING;
    task_wake(task);
    /* If the task did not retry, it is now waiting for something else, perhaps for its host. The
     * locks behind it must not wait for that too. */
    if (claim->state == CLAIM_ACCESS_RETRYING)
        range_unlock(task);
}

/* The caller holds the mutex of the list in which it found the task, so the task still exists. */
static void post_wake(struct block_task *task) {
    if (atomic_exchange(&task->claim.is_wake_posted, true))
        return;
    task->claim.wake.deliver = deliver_wake;
    loop_post(task->session->shard->loop, &task->claim.wake);
}

/* ---- The queue: these need its mutex ---- */

/* Wakes the claims from `first` onwards that a lock, or an access, of this range may have blocked.
 */
static void wake_blocked(struct range_locks *locks, struct list_node *first,
                         struct byte_range range, bool was_exclusive) {
    for (struct list_node *node = first; node != &locks->queue.ends; node = node->next) {
        struct range_claim *claim = claim_of(node);
        if (!(was_exclusive || claim->is_exclusive) || !ranges_overlap(claim->range, range))
            continue;
        post_wake(container_of(claim, struct block_task, claim));
        /* If this claim locks the whole range, it blocks every later claim that overlaps the range.
         * It will wake them when it ends. */
        if (claim->is_exclusive && claim->range.offset_bytes <= range.offset_bytes &&
            range_end_bytes(claim->range) >= range_end_bytes(range))
            return;
    }
}

/* For a claim that is not in the queue, every claim there is ahead of it. */
static bool is_blocked_in_queue(struct range_locks *locks, const struct range_claim *own,
                                struct byte_range range, bool is_exclusive) {
    list_each (node, &locks->queue) {
        const struct range_claim *claim = claim_of(node);
        if (claim == own)
            break;
        if ((is_exclusive || claim->is_exclusive) && ranges_overlap(claim->range, range))
            return true;
    }
    return false;
}

static void join_queue(struct range_claim *claim, struct io_channel *channel,
                       struct byte_range range, bool is_exclusive) {
    struct range_locks *locks = &channel->disk->range_locks;
    claim->io_channel = channel;
    claim->range = range;
    claim->is_exclusive = is_exclusive;
    list_append(&locks->queue, &claim->node);
    if (is_exclusive)
        atomic_fetch_add(&locks->count, 1);
    /* The store may have stalled under another shard's request. This wait is how we would know. */
    if (!channel->range_waiter_count++ && !channel->store_count && !channel->is_holding)
        channel->progress_ns = loop_now_ns(channel->shard->loop);
}

/* ---- Locks ---- */

/* Marks every tracked access that overlaps the range, so that its end wakes the lock. */
static bool await_accesses(struct io_channel *channel, struct byte_range range) {
    bool has_any = false;
    pthread_mutex_lock(&channel->tracked_lock);
    list_each (node, &channel->tracked_accesses) {
        struct access *access = container_of(node, struct access, tracked.node);
        if (!ranges_overlap(access->tracked.range, range))
            continue;
        has_any = true;
        if (access->tracked.is_memory_read && !access->tracked.is_awaited)
            post_wake(access->task); /* for limit_zero_copy */
        access->tracked.is_awaited = true;
    }
    pthread_mutex_unlock(&channel->tracked_lock);
    return has_any;
}

bool range_lock(struct block_task *task, struct byte_range range) {
    struct range_claim *claim = &task->claim;
    struct block_disk *disk = task->path->disk;
    struct range_locks *locks = &disk->range_locks;
    pthread_mutex_lock(&locks->lock);
    if (claim->state == CLAIM_NONE)
        join_queue(claim, task->path->io_channel, range, true);
    claim->state = CLAIM_LOCK_WAITING;
    bool is_blocked = is_blocked_in_queue(locks, claim, range, true);
    pthread_mutex_unlock(&locks->lock);
    if (is_blocked)
        return false;

    for (unsigned i = 0; i < disk->server->shard_count; i++)
        is_blocked |= await_accesses(&disk->io_channels[i], range);
    if (is_blocked)
        return false;
    claim->state = CLAIM_LOCK_HELD;
    claim->io_channel->range_waiter_count--;
    return true;
}

void range_unlock(struct block_task *task) {
    struct range_claim *claim = &task->claim;
    if (claim->state == CLAIM_NONE)
        return;
    struct range_locks *locks = &claim->io_channel->disk->range_locks;
    if (claim->state != CLAIM_LOCK_HELD)
        claim->io_channel->range_waiter_count--;
    claim->state = CLAIM_NONE;
    pthread_mutex_lock(&locks->lock);
    wake_blocked(locks, claim->node.next, claim->range, claim->is_exclusive);
    list_remove(&claim->node);
    if (claim->is_exclusive)
        atomic_fetch_sub(&locks->count, 1);
    pthread_mutex_unlock(&locks->lock);
}

/* ---- Accesses ---- */

/* Needs the channel's mutex. */
static void track(struct access *access, struct byte_range range) {
    access->tracked.range = range;
    access->tracked.is_memory_read =
        access->path->medium.memory && access->request.action == STORE_READ;
    list_append(&access->path->io_channel->tracked_accesses, &access->tracked.node);
}

void range_tracking_update(struct io_channel *channel) {
    if (channel->is_tracked || !atomic_load(&channel->disk->range_locks.are_wanted))
        return;
    channel->is_tracked = true;
    pthread_mutex_lock(&channel->tracked_lock);
    list_each (node, &channel->accesses) {
        struct access *access = container_of(node, struct access, node);
        track(access, access_range(access));
    }
    pthread_mutex_unlock(&channel->tracked_lock);
}

/* True if a lock is in the way. The task then has a place in the queue. */
static bool wait_for_locks(struct block_task *task, struct io_channel *channel,
                           struct byte_range range) {
    struct range_claim *claim = &task->claim;
    struct range_locks *locks = &channel->disk->range_locks;
    if (atomic_load(&locks->count) == 0)
        return false;
    pthread_mutex_lock(&locks->lock);
    bool is_blocked = is_blocked_in_queue(locks, claim, range, false);
    if (is_blocked) {
        if (claim->state == CLAIM_NONE)
            join_queue(claim, channel, range, false);
        claim->state = CLAIM_ACCESS_WAITING;
    }
    pthread_mutex_unlock(&locks->lock);
    return is_blocked;
}

static bool is_claim_for(const struct range_claim *claim, const struct io_channel *channel,
                         struct byte_range range) {
    return claim->io_channel == channel && claim->range.offset_bytes == range.offset_bytes &&
           claim->range.length_bytes == range.length_bytes;
}

bool range_access_begin(struct access *access, struct byte_range range) {
    struct block_task *task = access->task;
    struct io_channel *channel = access->path->io_channel;
    if (task->claim.state == CLAIM_LOCK_HELD) /* the lock itself keeps others out */
        return true;
    if (!is_claim_for(&task->claim, channel, range))
        range_unlock(task);
    pthread_mutex_lock(&channel->tracked_lock);
    bool is_blocked = wait_for_locks(task, channel, range);
    if (!is_blocked)
        track(access, range);
    pthread_mutex_unlock(&channel->tracked_lock);
    if (!is_blocked)
        range_unlock(task);
    return !is_blocked;
}

void range_access_end(struct access *access) {
    struct io_channel *channel = access->path->io_channel;
    struct range_locks *locks = &channel->disk->range_locks;
    pthread_mutex_lock(&channel->tracked_lock);
    list_remove(&access->tracked.node);
    bool was_awaited = access->tracked.is_awaited;
    access->tracked.is_awaited = false;
    pthread_mutex_unlock(&channel->tracked_lock);
    access->blocks_lock = false;
    if (!was_awaited)
        return;
    pthread_mutex_lock(&locks->lock);
    wake_blocked(locks, locks->queue.ends.next, access->tracked.range, false);
    pthread_mutex_unlock(&locks->lock);
}
