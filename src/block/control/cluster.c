/* A disk that several gateways serve: joining them, and acting on what they announce. */
#include "base/log.h"
#include "block/session/session.h"
#include "block/state/draft.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

bool sharing_adopt(struct block_disk *disk, const struct draft *draft, uint64_t generation) {
    if (generation <= disk->record_generation && disk->has_record)
        return true;
    struct reservations *reservations = reservations_copy(draft->reservations);
    if (!reservations)
        return false;
    disk->record_generation = generation;
    disk->has_record = true;
    state_publish(disk, draft, reservations);
    return true;
}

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

struct hearing {
    struct barrier barrier;
    struct cluster *cluster;
    struct draft *state, *news; /* either is NULL if it could not be had */
    uint64_t generation;
    sem_t is_done;
};

static enum abort_manner choose_victims(const struct barrier *barrier, const struct path *path) {
    const struct draft *news = container_of(barrier, struct hearing, barrier)->news;
    return !news || news->notice.aborts_all || draft_aborts_path(news, path) ? ABORT_WITH_STATUS
                                                                             : ABORT_NONE;
}

/* A gateway that cannot follow a change must not go on by the old rules. */
static void apply_news(struct barrier *barrier) {
    const struct hearing *hearing = container_of(barrier, struct hearing, barrier);
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    if (hearing->state && hearing->news &&
        sharing_adopt(disk, hearing->state, hearing->generation)) {
        state_notify(disk, hearing->news, NULL);
    } else {
        disk->is_out_of_step = true;
        atomic_store(&hearing->cluster->is_lost, true);
        disk_changed(disk);
    }
    server_unlock(disk->server);
    barrier->aborts = choose_victims; /* only now, so that none slips in before the news applies */
    barrier->entered = barrier_leave;
    barrier_sweep(barrier);
}

static void finish_hearing(struct barrier *barrier) {
    sem_post(&container_of(barrier, struct hearing, barrier)->is_done);
}

static void heard(void *context, const uint8_t *bytes, size_t length_bytes) {
    struct block_disk *disk = context;
    struct error error;
    struct hearing hearing = {.barrier = {.disk = disk,
                                          .shard = disk->sides[0].shard,
                                          .hold = HOLD_WRITES,
                                          .entered = apply_news,
                                          .left = finish_hearing},
                              .cluster = disk->cluster,
                              .news = draft_create()};
    hearing.state = load(hearing.cluster, &hearing.generation, &error);
    if (!hearing.state)
        log_error("disk %s: %s", disk->name, error.message);
    if (hearing.news)
        announcement_decode(bytes, length_bytes, hearing.news);
    sem_init(&hearing.is_done, 0, 0);
    barrier_enter(&hearing.barrier);
    while (sem_wait(&hearing.is_done) != 0) {
    }
    sem_destroy(&hearing.is_done);
    draft_destroy(hearing.state);
    draft_destroy(hearing.news);
}

static void resized(void *disk, uint64_t size_bytes) {
    block_disk_grow(disk, size_bytes);
}

static uint64_t writing_since_ns(void *disk) {
    return late_writes_running_since_ns(disk);
}

bool sharing_join(struct block_disk *disk, struct cluster *cluster, struct error *error) {
    static const struct cluster_listener listener = {heard, resized, writing_since_ns};
    server_lock(disk->server);
    disk->cluster = cluster;
    if (disk->slot != cluster->gateway_number) /* others read it without the lock */
        disk->slot = (uint8_t)cluster->gateway_number;
    disk->has_record = disk->is_out_of_step = false;
    server_unlock(disk->server);
    cluster->operations->listen(cluster, &listener, disk);

    uint64_t generation;
    struct draft *draft = load(cluster, &generation, error);
    server_lock(disk->server);
    bool has_joined = draft && (sharing_adopt(disk, draft, generation) ||
                                fail(error, ENOMEM, "no memory for its reservations"));
    disk->owes_release = has_joined && draft->is_reserved && !disk->is_reserved;
    server_unlock(disk->server);
    draft_destroy(draft);
    if (!has_joined)
        cluster->operations->listen(cluster, NULL, NULL);
    return has_joined;
}

/* ---- Changes that no command waits for ---- */

struct errand {
    struct state_change change;
    struct group_state group;
    struct errand_waiter *waiter;
};

static void finish_errand(struct state_change *change) {
    struct errand *errand = container_of(change, struct errand, change);
    struct errand_waiter *waiter = errand->waiter;
    free(errand);
    if (waiter && --waiter->errand_count == 0)
        waiter->done(waiter);
}

static void start_errand(struct block_disk *disk,
                         bool (*edit)(struct state_change *, struct draft *),
                         const struct group_state *group, struct errand_waiter *waiter) {
    if (!disk->is_shared || !disk->store || disk->is_detaching)
        return;
    struct errand *errand = malloc(sizeof *errand);
    if (!errand) {
        log_error("disk %s: no memory to tell the other gateways of a change", disk->name);
        return;
    }
    *errand = (struct errand){
        .change = {.barrier = {.disk = disk,
                               .shard = waiter ? waiter->shard : disk->sides[0].shard,
                               .hold = HOLD_NOTHING},
                   .edit = edit,
                   .done = finish_errand},
        .group = *group,
        .waiter = waiter,
    };
    if (waiter)
        waiter->errand_count++;
    state_change_init(&errand->change);
    barrier_enter_with_lock(&errand->change.barrier);
}

/* Loading has already dropped a RESERVE whose nexus is gone, so storing the draft is enough. */
static bool store_as_it_is(UNUSED struct state_change *change, UNUSED struct draft *draft) {
    return true;
}

void share_release(struct block_disk *disk, struct errand_waiter *waiter) {
    start_errand(disk, store_as_it_is, &(struct group_state){0}, waiter);
}

static bool set_group(struct state_change *change, struct draft *draft) {
    const struct group_state *group = &container_of(change, struct errand, change)->group;
    if (group->state != PORT_TRANSITIONING)
        draft->notice.attentions = 1U << ATTENTION_ACCESS_STATE_CHANGED;
    return draft_set_group(draft, group);
}

void share_group(struct block_disk *disk, const struct group_state *group) {
    start_errand(disk, set_group, group, NULL);
}

/* ---- The other gateways ---- */

static bool has_stopped(struct cluster *cluster, unsigned slot) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    size_t count = cluster->operations->gateways(cluster, gateways);
    for (size_t i = 0; i < count; i++)
        if (gateways[i].number == slot)
            return !gateways[i].is_serving;
    return false;
}

/* A RESERVE ends with its nexus, and a nexus with its gateway. */
static void lapse_reserve(struct path *path) {
    struct block_disk *disk = path->disk;
    server_lock(disk->server);
    if (disk->is_reserved && disk->reserver.slot != disk->slot &&
        monotonic_ns() - disk->reserved_ns >= RESERVE_GRACE_NS &&
        has_stopped(path->cluster, disk->reserver.slot)) {
        disk->is_reserved = false;
        disk_changed(disk);
        share_release(disk, NULL);
    }
    server_unlock(disk->server);
    path_update(path);
}

bool sharing_is_current(struct path *path) {
    if (!path->cluster->operations->holds_lease(path->cluster))
        return false;
    if (path->conditions & STOP_RESERVED)
        lapse_reserve(path);
    return true;
}

size_t sharing_slots(const struct block_disk *disk, uint8_t slots[CLUSTER_GATEWAYS_MAX]) {
    struct cluster_gateway gateways[CLUSTER_GATEWAYS_MAX];
    struct cluster *cluster = disk->store ? disk->cluster : NULL;
    size_t count = cluster ? cluster->operations->gateways(cluster, gateways) : 0;
    for (size_t i = 0; i < count; i++)
        slots[i] = (uint8_t)gateways[i].number;
    if (!memchr(slots, disk->slot, count) && count < CLUSTER_GATEWAYS_MAX)
        slots[count++] = disk->slot;
    return count;
}
