#include "block/task/routes.h"

#include <stdlib.h>

/* A write that waits for another polls, which is rare, and needs no message between shards. */
#define RETRY_NS (2 * MILLISECOND_NS)
#define CHECK_NS (200 * MILLISECOND_NS)
#define ABANDONED_NS (600 * MILLISECOND_NS)

/* Under its nexus's `route_lock`. */
struct route {
    uint32_t number;
    unsigned session_count;
    struct list writes;
    struct list_node node;
};

/* ---- The lists ---- */

enum write_stage { STAGE_PARKED, STAGE_NEW, STAGE_BEGUN };

static void check_soon(struct block_session *session) {
    if (!session->route_timer.running)
        timer_start(session->shard->loop, &session->route_timer, CHECK_NS);
}

/* A write that has already been let through has sequence 0, so that it comes before all others. */
static void list_write(struct block_session *session, struct listed_write *write,
                       const struct block_disk *disk, struct byte_range range,
                       enum write_stage stage) {
    struct nexus *nexus = session->nexus;
    *write = (struct listed_write){.is_listed = true,
                                   .is_parked = stage == STAGE_PARKED,
                                   .active_ns = session_now_ns(session),
                                   .disk = disk,
                                   .range = range};
    pthread_mutex_lock(&nexus->route_lock);
    write->sequence = stage == STAGE_BEGUN ? 0 : ++nexus->write_sequence;
    list_append(&session->route->writes, &write->node);
    atomic_fetch_add(&nexus->listed_count, 1);
    pthread_mutex_unlock(&nexus->route_lock);
    check_soon(session);
}

static void unlist_write(struct nexus *nexus, struct listed_write *write) {
    pthread_mutex_lock(&nexus->route_lock);
    list_remove(&write->node);
    atomic_fetch_sub(&nexus->listed_count, 1);
    pthread_mutex_unlock(&nexus->route_lock);
    write->is_listed = false;
}

static bool may_write(const struct block_task *task, struct byte_range *range) {
    return task->path->disk && task->session->front_end->written_range(task, range);
}

/* One that is ending writes nothing new, but the store may still have some of it. */
static void list_if_writing(struct block_task *task) {
    struct byte_range range;
    if ((!task_is_ending(task) || task_has_write_in_store(task)) && may_write(task, &range))
        list_write(task->session, &task->listed, task->path->disk, range, STAGE_BEGUN);
}

void route_list_waiting(struct block_task *task) {
    struct block_session *session = task->session;
    struct byte_range range;
    if (has_several_routes(session))
        list_if_writing(task);
    else if (!session->unlisted_writes.is_listed && may_write(task, &range))
        list_write(session, &session->unlisted_writes, NULL, range, STAGE_BEGUN);
}

void route_end_write(struct block_task *task) {
    unlist_write(task->session->nexus, &task->listed);
}

/* ---- Writes that have no task yet ---- */

void route_park(struct path *path, struct listed_write *write, struct byte_range range) {
    list_write(path->session, write, path->disk, range, STAGE_PARKED);
}

void route_drop_parked(struct block_session *session, struct listed_write *write) {
    unlist_write(session->nexus, write);
}

/* In one hold of the lock, so that a newer write finds either the parked write or its task. */
bool route_unpark(struct block_task *task, struct listed_write *write) {
    struct block_session *session = task->session;
    task->listed = (struct listed_write){.is_listed = true,
                                         .active_ns = session_now_ns(session),
                                         .disk = write->disk,
                                         .range = write->range,
                                         .sequence = write->sequence};
    pthread_mutex_lock(&session->nexus->route_lock);
    list_remove(&write->node);
    list_append(&session->route->writes, &task->listed.node);
    pthread_mutex_unlock(&session->nexus->route_lock);
    write->is_listed = false;
    check_soon(session);
    return !atomic_load(&write->is_awaited);
}

/* ---- Waiting ---- */

/* Marks the route's writes that `own` must follow, and says whether there are any. */
static bool await_writes_of(struct route *route, const struct listed_write *own) {
    bool must_wait = false;
    list_each (node, &route->writes) {
        struct listed_write *other = container_of(node, struct listed_write, node);
        bool overlaps =
            !other->disk || (other->disk == own->disk && ranges_overlap(other->range, own->range));
        if (overlaps && other->sequence < own->sequence) {
            atomic_store(&other->is_awaited, true);
            must_wait |= !other->is_parked;
        }
    }
    return must_wait;
}

bool route_follow_others(struct block_task *task) {
    struct block_session *session = task->session;
    struct nexus *nexus = session->nexus;
    if (!task->listed.is_listed) {
        struct byte_range range;
        if (!may_write(task, &range))
            return true;
        list_write(session, &task->listed, task->path->disk, range, STAGE_NEW);
    }
    bool must_wait = false;
    pthread_mutex_lock(&nexus->route_lock);
    list_each (node, &nexus->routes) {
        struct route *route = container_of(node, struct route, node);
        must_wait |= route != session->route && await_writes_of(route, &task->listed);
    }
    pthread_mutex_unlock(&nexus->route_lock);
    if (!must_wait)
        return true;
    if (list_is_empty(&session->route_waiters))
        timer_start(session->shard->loop, &session->route_timer, RETRY_NS);
    task_wait_in(task, &session->route_waiters);
    return false;
}

/* ---- The session's timer ---- */

/* Whether it waits for something that a write of another route would have to wait for too. A write
 * that was held keeps its `held_disk` while it then fetches its data. */
static bool is_held_by_disk(const struct block_task *task) {
    return task->in_store_count || (task->held_disk && task->wire_state != WIRE_RECEIVING) ||
           task_waits_in(task, &task->session->route_waiters);
}

/* The data that it waits for, or that the tasks ahead of it wait for, may never come. */
static bool is_abandoned(const struct block_task *task, UNUSED const void *context) {
    uint64_t active_ns = max64(task->listed.active_ns, task->received_ns);
    return task->listed.is_listed && atomic_load(&task->listed.is_awaited) &&
           !task_is_ending(task) && session_now_ns(task->session) - active_ns >= ABANDONED_NS;
}

static void check_session(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, route_timer);
    bool lists_each = has_several_routes(session), has_writes = false;
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        struct block_task *task = &session->tasks[i];
        struct byte_range range;
        if (!task->command || !may_write(task, &range))
            continue;
        has_writes = true;
        if (lists_each && !task->listed.is_listed)
            list_if_writing(task);
        if (is_held_by_disk(task))
            task->listed.active_ns = session_now_ns(session);
    }
    if (session->unlisted_writes.is_listed && (lists_each || !has_writes))
        unlist_write(session->nexus, &session->unlisted_writes);
    if (has_writes)
        timer_start(session->shard->loop, timer, CHECK_NS);
    task_wake_all(&session->route_waiters);
    session_abort_chosen(session, is_abandoned, NULL, false);
}

/* ---- Joining and leaving ---- */

static struct route *obtain_route(struct nexus *nexus, uint32_t number) {
    list_each (node, &nexus->routes) {
        struct route *route = container_of(node, struct route, node);
        if (route->number == number)
            return route;
    }
    struct route *route = malloc(sizeof *route);
    if (!route)
        return NULL;
    *route = (struct route){.number = number};
    list_init(&route->writes);
    list_append(&nexus->routes, &route->node);
    atomic_fetch_add(&nexus->route_count, 1);
    return route;
}

bool route_join(struct block_session *session, uint32_t number) {
    if (!number)
        return true;
    list_init(&session->route_waiters);
    session->route_timer.expired = check_session;
    pthread_mutex_lock(&session->nexus->route_lock);
    session->route = obtain_route(session->nexus, number);
    if (session->route)
        session->route->session_count++;
    pthread_mutex_unlock(&session->nexus->route_lock);
    return session->route != NULL;
}

void route_leave(struct block_session *session) {
    struct nexus *nexus = session->nexus;
    struct route *route = session->route;
    if (!route)
        return;
    timer_cancel(session->shard->loop, &session->route_timer);
    if (session->unlisted_writes.is_listed)
        unlist_write(nexus, &session->unlisted_writes);
    pthread_mutex_lock(&nexus->route_lock);
    if (--route->session_count == 0) {
        list_remove(&route->node);
        atomic_fetch_sub(&nexus->route_count, 1);
        free(route);
    }
    pthread_mutex_unlock(&nexus->route_lock);
}
