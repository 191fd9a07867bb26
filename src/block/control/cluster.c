#include "block/control/cluster.h"

#include "base/log.h"
#include "block/control/ownership.h"
#include "block/control/state_change.h"
#include "block/state/cluster_record.h"
#include "block/task/late_writes.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* NULL on failure. */
static struct draft *load(struct cluster *cluster, uint64_t *generation, struct error *error) {
    struct cluster_record record = {0};
    struct draft *draft = draft_create();
    int code = draft ? cluster->operations->load(cluster, &record) : ENOMEM;
    if (code)
        fail(error, code, "cannot read the state that its gateways share: %s", errno_text(code));
    if (code || !record_decode(&record, draft, error)) {
        draft_destroy(draft);
        draft = NULL;
    }
    *generation = record.generation;
    free(record.bytes);
    return draft;
}

/* ---- Announcements ---- */

/* Another gateway's change, while this one applies it. The cluster's thread waits meanwhile, and so
 * does the gateway that made the change. */
struct notification {
    struct barrier barrier;
    struct cluster *cluster;
    struct draft *state, *announcement; /* either is NULL if it could not be had */
    uint64_t generation;
    sem_t is_done;
};

static enum abort_manner choose_victims(const struct barrier *barrier, const struct path *path) {
    const struct draft *announcement =
        container_of(barrier, struct notification, barrier)->announcement;
    if (!announcement || announcement->notice.aborts_all ||
        draft_aborts_nexus(announcement, path->itl))
        return ABORT_WITH_STATUS;
    return ABORT_NONE;
}

/* A gateway that cannot follow a change must not go on by the old rules. */
static void apply_notification(struct barrier *barrier) {
    const struct notification *notification = container_of(barrier, struct notification, barrier);
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    if (notification->state && notification->announcement &&
        draft_adopt(disk, notification->state, notification->generation)) {
        draft_raise_events(disk, notification->announcement, NULL);
    } else {
        disk->is_out_of_step = true;
        atomic_store(&notification->cluster->is_lost, true);
        disk_changed(disk);
    }
    server_unlock(disk->server);
    /* Tasks are aborted only now. Any earlier, a new one could still be admitted by the old rules.
     */
    barrier->aborts = choose_victims;
    barrier->entered = barrier_leave;
    barrier_sweep(barrier);
}

static void finish_notification(struct barrier *barrier) {
    sem_post(&container_of(barrier, struct notification, barrier)->is_done);
}

static void notified(void *context, const uint8_t *bytes, size_t length_bytes) {
    struct block_disk *disk = context;
    struct error error;
    struct notification notification = {.barrier = {.disk = disk,
                                                    .shard = disk->io_channels[0].shard,
                                                    .hold = HOLD_WRITES,
                                                    .entered = apply_notification,
                                                    .left = finish_notification},
                                        .cluster = disk->cluster,
                                        .announcement = draft_create()};
    notification.state = load(notification.cluster, &notification.generation, &error);
    if (!notification.state)
        log_error("disk %s: %s", disk->name, error.message);
    if (notification.announcement)
        announcement_decode(bytes, length_bytes, notification.announcement);
    sem_init(&notification.is_done, 0, 0);
    barrier_enter(&notification.barrier);
    while (sem_wait(&notification.is_done) != 0) {
    }
    sem_destroy(&notification.is_done);
    draft_destroy(notification.state);
    draft_destroy(notification.announcement);
}

static void resized(void *disk, uint64_t size_bytes) {
    block_disk_grow(disk, size_bytes);
}

static uint64_t writing_since_ns(void *disk) {
    return late_writes_running_since_ns(disk);
}

bool cluster_join(struct block_disk *disk, struct cluster *cluster, struct error *error) {
    static const struct cluster_listener listener = {.notified = notified,
                                                     .resized = resized,
                                                     .writing_since_ns = writing_since_ns,
                                                     .make_bid = ownership_make_bid,
                                                     .answer_bid = ownership_answer_bid,
                                                     .bid_ended = ownership_bid_ended};
    server_lock(disk->server);
    disk->cluster = cluster;
    /* Shards read the number without the lock, so it is written only if it has changed. */
    if (disk->gateway != cluster->gateway_number)
        disk->gateway = (uint8_t)cluster->gateway_number;
    disk->has_record = disk->is_out_of_step = false;
    server_unlock(disk->server);
    cluster->operations->listen(cluster, &listener, disk);

    uint64_t generation;
    struct draft *draft = load(cluster, &generation, error);
    server_lock(disk->server);
    bool has_joined = draft && (draft_adopt(disk, draft, generation) ||
                                fail(error, ENOMEM, "no memory for its reservations"));
    disk->owes_release = has_joined && draft->is_reserved && !disk->is_reserved;
    server_unlock(disk->server);
    draft_destroy(draft);
    if (!has_joined)
        cluster->operations->listen(cluster, NULL, NULL);
    return has_joined;
}

/* ---- Changes that no command waits for ---- */

struct cluster_update {
    struct state_change change;
    struct group_state group;
    struct update_waiter *waiter;
};

static void finish_update(struct state_change *change) {
    struct cluster_update *update = container_of(change, struct cluster_update, change);
    struct update_waiter *waiter = update->waiter;
    free(update);
    if (waiter && --waiter->update_count == 0)
        waiter->done(waiter);
}

static void start_update(struct block_disk *disk,
                         bool (*edit)(struct state_change *, struct draft *),
                         const struct group_state *group, struct update_waiter *waiter) {
    if (!disk->is_shared || !disk->store || disk->is_detaching)
        return;
    struct cluster_update *update = malloc(sizeof *update);
    if (!update) {
        log_error("disk %s: no memory to tell the other gateways of a change", disk->name);
        return;
    }
    *update = (struct cluster_update){
        .change = {.barrier = {.disk = disk,
                               .shard = waiter ? waiter->shard : disk->io_channels[0].shard,
                               .hold = HOLD_NOTHING},
                   .edit = edit,
                   .done = finish_update},
        .group = *group,
        .waiter = waiter,
    };
    if (waiter)
        waiter->update_count++;
    state_change_start_with_lock(&update->change);
}

/* Loading has already dropped a transient reservation whose nexus is gone, so storing the draft is
 * enough. */
static bool store_as_it_is(UNUSED struct state_change *change, UNUSED struct draft *draft) {
    return true;
}

void cluster_update_release(struct block_disk *disk, struct update_waiter *waiter) {
    start_update(disk, store_as_it_is, &(struct group_state){0}, waiter);
}

static bool set_group(struct state_change *change, struct draft *draft) {
    const struct group_state *group = &container_of(change, struct cluster_update, change)->group;
    if (group->state != PORT_TRANSITIONING)
        draft->notice.events = 1U << EVENT_PORT_STATE_CHANGED;
    return draft_set_group(draft, group);
}

void cluster_update_group(struct block_disk *disk, const struct group_state *group) {
    start_update(disk, set_group, group, NULL);
}

/* ---- The other gateways ---- */

static bool has_stopped(struct cluster *cluster, unsigned gateway) {
    struct cluster_gateway members[CLUSTER_GATEWAYS_MAX];
    size_t count = cluster->operations->gateways(cluster, members);
    for (size_t i = 0; i < count; i++)
        if (members[i].number == gateway)
            return !members[i].is_serving;
    return false;
}

/* A transient reservation ends with its nexus, and a nexus ends with its gateway. */
static void drop_reservation_of_stopped_gateway(struct path *path) {
    struct block_disk *disk = path->disk;
    server_lock(disk->server);
    if (disk->is_reserved && disk->reserver.gateway != disk->gateway &&
        monotonic_ns() - disk->reserved_ns >= RESERVE_GRACE_NS &&
        has_stopped(path->cluster, disk->reserver.gateway)) {
        disk->is_reserved = false;
        disk_changed(disk);
        cluster_update_release(disk, NULL);
    }
    server_unlock(disk->server);
    path_update(path);
}

/* One hung OSD ends every gateway's lease for a while. So unless this gateway is known to be
 * fenced, the host is told to try again, and not that its path has failed. */
bool cluster_confirm_task(struct block_task *task) {
    struct path *path = task->path;
    if (!path->cluster->operations->holds_lease(path->cluster))
        return task_end(task, path->cluster->is_lost ? BLOCK_OFFLINE : BLOCK_NOT_READY);
    if (path->conditions & STOP_RESERVED)
        drop_reservation_of_stopped_gateway(path);
    return true;
}

size_t cluster_gateway_numbers(const struct block_disk *disk,
                               uint8_t numbers[CLUSTER_GATEWAYS_MAX]) {
    struct cluster_gateway members[CLUSTER_GATEWAYS_MAX];
    struct cluster *cluster = disk->store ? disk->cluster : NULL;
    size_t count = cluster ? cluster->operations->gateways(cluster, members) : 0;
    for (size_t i = 0; i < count; i++)
        numbers[i] = (uint8_t)members[i].number;
    if (!memchr(numbers, disk->gateway, count) && count < CLUSTER_GATEWAYS_MAX)
        numbers[count++] = disk->gateway;
    return count;
}

size_t block_disk_other_gateways(struct block_disk *disk, uint32_t *id_digests) {
    struct cluster_gateway members[CLUSTER_GATEWAYS_MAX];
    if (!disk->is_shared)
        return 0;
    server_lock(disk->server);
    size_t count = disk->store ? disk->cluster->operations->gateways(disk->cluster, members) : 0;
    size_t other_count = 0;
    for (size_t i = 0; i < count; i++)
        if (members[i].number != disk->gateway)
            id_digests[other_count++] = members[i].id_digest;
    server_unlock(disk->server);
    return other_count;
}
