/* Each limit has a time by which it will have covered all that was granted. More is granted while
 * both times are at most BURST_NS ahead, so a disk that was idle has that much in hand.
 *
 * A waiting task has a ticket in its nexus's share, and the share that has been served least goes
 * next. Whichever shard looks first answers the tickets of all. Each shard that has tickets sets
 * its own timer for the time of the next answer, so shards need send each other no messages. */
#include "block/task/throttle.h"

#include "block/task/late_writes.h"
#include "block/task/quota.h"
#include "store/cluster.h"

#define BURST_NS (100 * MILLISECOND_NS)
/* A long transfer is granted in parts of this size, so that other hosts get turns meanwhile. */
#define PART_BYTES (256 * KIB)
/* A command is refused before its host would time out, which is usually after 30 s. */
#define WAIT_NS_MAX (20 * SECOND_NS)
#define TIMER_NS_MIN (MILLISECOND_NS / 10)
#define TIMER_NS_MAX (20 * MILLISECOND_NS) /* so that a change of the limits is noticed */

static struct ticket *ticket_of(struct list_node *node) {
    return container_of(node, struct ticket, node);
}

/* ---- Answering tickets: these need the throttle's lock ---- */

static uint64_t next_answer_ns(const struct throttle *throttle) {
    return max64(max64(throttle->operations_due_ns, throttle->bytes_due_ns), BURST_NS) - BURST_NS;
}

static void leave_share(struct ticket *ticket) {
    struct throttle_share *share = &ticket->path->itl->share;
    list_remove(&ticket->node);
    if (list_is_empty(&share->tickets))
        list_remove(&share->node);
}

static void answer(struct ticket *ticket, bool is_granted) {
    leave_share(ticket);
    ticket->state = is_granted ? TICKET_GRANTED : TICKET_EXPIRED;
    list_append(&ticket->path->io_channel->answered_tickets, &ticket->node);
}

/* Returns how long the stricter limit takes to cover it. */
static uint64_t charge(struct throttle *throttle, bool is_operation, uint64_t length_bytes,
                       uint64_t now_ns) {
    struct disk_limits limits = throttle->limits;
    uint64_t bytes_per_s = limits.mib_per_s * (uint64_t)MIB;
    uint64_t operation_ns =
        limits.iops && is_operation ? (SECOND_NS + limits.iops - 1) / limits.iops : 0;
    uint64_t bytes_ns =
        bytes_per_s ? (length_bytes * SECOND_NS + bytes_per_s - 1) / bytes_per_s : 0;
    throttle->operations_due_ns = max64(throttle->operations_due_ns, now_ns) + operation_ns;
    throttle->bytes_due_ns = max64(throttle->bytes_due_ns, now_ns) + bytes_ns;
    return max64(operation_ns, bytes_ns);
}

static struct throttle_share *least_served(struct throttle *throttle) {
    struct throttle_share *least = NULL;
    list_each (node, &throttle->shares) {
        struct throttle_share *share = container_of(node, struct throttle_share, node);
        if (!least || share->served_ns < least->served_ns)
            least = share;
    }
    return least;
}

static void expire_tickets(struct throttle_share *share, uint64_t now_ns) {
    list_each (node, &share->tickets) {
        struct ticket *ticket = ticket_of(node);
        if (ticket->state != TICKET_NEW)
            continue;
        if (now_ns < ticket->deadline_ns)
            return;
        answer(ticket, false);
    }
}

static void serve_part(struct throttle *throttle, struct throttle_share *share, uint64_t now_ns) {
    struct ticket *ticket = ticket_of(list_first(&share->tickets));
    uint64_t part_bytes =
        ticket->is_indivisible ? ticket->owed_bytes : min64(ticket->owed_bytes, PART_BYTES);
    throttle->served_ns = share->served_ns;
    share->served_ns += charge(throttle, ticket->state == TICKET_NEW, part_bytes, now_ns);
    ticket->state = TICKET_PARTLY_SERVED;
    ticket->owed_bytes -= part_bytes;
    if (!ticket->owed_bytes) {
        answer(ticket, true);
    } else if (ticket->takes_turns) {
        list_remove(&ticket->node);
        list_append(&share->tickets, &ticket->node);
    }
}

static void answer_tickets(struct throttle *throttle, uint64_t now_ns) {
    while (next_answer_ns(throttle) <= now_ns && !list_is_empty(&throttle->shares)) {
        struct throttle_share *share = least_served(throttle);
        expire_tickets(share, now_ns);
        if (!list_is_empty(&share->tickets))
            serve_part(throttle, share, now_ns);
    }
}

/* A host earns nothing while it is idle. Others may be waiting for a task that holds a range lock,
 * so that one goes first. */
static void join_share(struct throttle *throttle, struct block_task *task) {
    struct throttle_share *share = &task->ticket.path->itl->share;
    if (!list_is_linked(&share->node)) {
        list_init(&share->tickets);
        share->served_ns = max64(share->served_ns, throttle->served_ns);
        list_append(&throttle->shares, &share->node);
    }
    if (task->claim.state == CLAIM_LOCK_HELD)
        list_prepend(&share->tickets, &task->ticket.node);
    else
        list_append(&share->tickets, &task->ticket.node);
}

/* ---- Each shard's timer ---- */

static void start_timer(struct io_channel *channel, uint64_t due_ns) {
    struct loop *loop = channel->shard->loop;
    uint64_t delay_ns = max64(due_ns, loop_now_ns(loop) + TIMER_NS_MIN) - loop_now_ns(loop);
    timer_start(loop, &channel->throttle_timer, min64(delay_ns, TIMER_NS_MAX));
}

static void wake_answered(struct timer *timer) {
    struct io_channel *channel = container_of(timer, struct io_channel, throttle_timer);
    struct throttle *throttle = &channel->disk->throttle;
    struct list waking;
    list_init(&waking);
    pthread_mutex_lock(&throttle->lock);
    answer_tickets(throttle, loop_now_ns(channel->shard->loop));
    for (struct list_node *node; (node = list_pop(&channel->answered_tickets));)
        task_wait_in(container_of(node, struct block_task, ticket.node), &waking);
    uint64_t due_ns = next_answer_ns(throttle);
    pthread_mutex_unlock(&throttle->lock);
    start_timer(channel, due_ns);
    task_wake_all(&waking);
}

/* ---- A task's ticket ---- */

/* Such a write is refused if it reaches the store late: see has_waited_too_long in access.c. */
static bool races_other_gateways(const struct path *path, enum store_action action) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    return path->cluster && action_writes(action) &&
           path->cluster->operations->gateways(path->cluster, gateways) > 1;
}

static void make_ticket(struct block_task *task, struct path *path, enum store_action action,
                        struct byte_range range) {
    path_update(path);
    bool is_urgent = races_other_gateways(path, action);
    bool moves_data = action != STORE_DISCARD && action != STORE_MAP_EXTENT;
    task->ticket = (struct ticket){
        .path = path,
        .taken_ns = session_now_ns(task->session),
        .owed_bytes = moves_data ? range.length_bytes : 0,
        .deadline_ns = session_now_ns(task->session) +
                       (is_urgent ? CLUSTER_WRITE_DELAY_NS_MAX * 3 / 4 : WAIT_NS_MAX),
        .is_indivisible = is_urgent,
        /* One slice of a copy or a fill could keep its host's other commands waiting a minute. */
        .takes_turns = action != STORE_READ && action != STORE_WRITE,
    };
    if (task->has_passed_limit) /* it may have changed the disk, so it is not refused */
        task->ticket.deadline_ns = UINT64_MAX;
    task->path->throttled_count++;
    path->io_channel->ticket_count++;
}

/* For a ticket that is in no list. */
static void drop_ticket(struct block_task *task) {
    struct io_channel *channel = task->ticket.path->io_channel;
    channel->counts->limited_ns += session_now_ns(task->session) - task->ticket.taken_ns;
    task->ticket.path = NULL;
    task->path->throttled_count--;
    if (--channel->ticket_count == 0)
        timer_cancel(channel->shard->loop, &channel->throttle_timer);
}

void throttle_withdraw(struct block_task *task) {
    struct throttle *throttle = &task->ticket.path->disk->throttle;
    pthread_mutex_lock(&throttle->lock);
    if (task->ticket.state < TICKET_GRANTED)
        leave_share(&task->ticket);
    else
        list_remove(&task->ticket.node);
    pthread_mutex_unlock(&throttle->lock);
    drop_ticket(task);
}

/* The host may give up on this path meanwhile, and send the command again by another. */
static void start_waiting(struct block_task *task, struct path *path, enum store_action action,
                          struct byte_range range) {
    if (!task->has_passed_limit && quota_is_needed_elsewhere(task))
        quota_refuse(task);
    else if (action_writes(action))
        late_write_expect(task, path->disk, range);
    else if (task->writes_to && !task->held_disk)
        late_write_expect(task, path->disk, (struct byte_range){0});
}

/* Commands that were granted one by one must not fill the connection behind a stalled store. */
static bool take_answer(struct block_task *task) {
    bool is_refused = task->ticket.state == TICKET_EXPIRED ||
                      (!task->has_passed_limit && quota_is_stalled(task->path) &&
                       quota_is_needed_elsewhere(task));
    drop_ticket(task);
    task->has_passed_limit = true;
    return !is_refused || quota_refuse(task);
}

bool throttle_admit(struct block_task *task, struct path *path, enum store_action action,
                    struct byte_range range) {
    struct throttle *throttle = &path->disk->throttle;
    struct ticket *ticket = &task->ticket;
    bool is_new = !ticket->path;
    if (is_new)
        make_ticket(task, path, action, range);
    pthread_mutex_lock(&throttle->lock);
    if (is_new) {
        join_share(throttle, task);
        answer_tickets(throttle, session_now_ns(task->session));
    }
    bool is_answered = ticket->state >= TICKET_GRANTED;
    if (is_answered)
        list_remove(&ticket->node);
    uint64_t due_ns = next_answer_ns(throttle);
    pthread_mutex_unlock(&throttle->lock);
    if (is_answered)
        return take_answer(task);
    if (!path->io_channel->throttle_timer.running)
        start_timer(path->io_channel, due_ns);
    if (is_new)
        start_waiting(task, path, action, range);
    return false;
}

/* ---- The disk ---- */

void throttle_init(struct block_disk *disk, struct disk_limits limits) {
    pthread_mutex_init(&disk->throttle.lock, NULL);
    list_init(&disk->throttle.shares);
    disk->throttle.limits = limits;
    disk->is_limited = limits.iops || limits.mib_per_s;
    for (unsigned i = 0; i < disk->server->shard_count; i++) {
        list_init(&disk->io_channels[i].answered_tickets);
        disk->io_channels[i].throttle_timer.expired = wake_answered;
    }
}

/* What was counted at the old rates would mean nothing at the new ones. */
void block_disk_set_limits(struct block_disk *disk, struct disk_limits limits) {
    struct throttle *throttle = &disk->throttle;
    pthread_mutex_lock(&throttle->lock);
    if (limits.iops != throttle->limits.iops)
        throttle->operations_due_ns = 0;
    if (limits.mib_per_s != throttle->limits.mib_per_s)
        throttle->bytes_due_ns = 0;
    throttle->limits = limits;
    list_each (node, &throttle->shares)
        container_of(node, struct throttle_share, node)->served_ns = throttle->served_ns;
    pthread_mutex_unlock(&throttle->lock);
    server_lock(disk->server);
    disk->is_limited = limits.iops || limits.mib_per_s;
    disk_changed(disk);
    server_unlock(disk->server);
}
