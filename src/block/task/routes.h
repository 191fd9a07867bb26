/* Keeps a write in order with its second copy, for hosts that resend one without any delay.
 *
 * A route is a group of a nexus's sessions that its host gives up together. The host then sends
 * their writes again by another route, at once, perhaps without this server having seen anything
 * fail. That is too soon for late_writes.h. So while a nexus has several routes, its writes are
 * listed from the start, and each waits for the older ones of other routes that it overlaps.
 *
 * Waiting aborts nothing, so a sound host may overlap its writes as it likes. Only a write that
 * holds up another, and has itself done nothing for most of a second, is aborted.
 *
 * While a nexus has one route its writes are not listed. Each session that is writing has a single
 * entry that stands for them all, and is replaced by them soon after a second route appears. A
 * write to a RAM disk is listed only if it has to wait for something. */
#pragma once

#include "block/task/session_state.h"

/* A session whose `number` is 0 has no route. False without memory. */
bool route_join(struct block_session *session, uint32_t number);
void route_leave(struct block_session *session); /* once it has no tasks */

static inline bool has_several_routes(const struct block_session *session) {
    return atomic_load(&session->nexus->route_count) > 1;
}

/* The slow halves of the next two functions. */
bool route_follow_others(struct block_task *task);
void route_list_waiting(struct block_task *task);

/* For a task that has not been dispatched. If it must wait, it is woken to ask again. */
static inline bool route_admits(struct block_task *task) {
    const struct block_session *session = task->session;
    if (!session->route || !has_several_routes(session))
        return true;
    if (task->path->medium.memory && !atomic_load(&session->nexus->listed_count))
        return true;
    return route_follow_others(task);
}

/* For a task that has run, and now waits for anything. */
static inline void route_note_waiting(struct block_task *task) {
    const struct block_session *session = task->session;
    if (session->route && task->kind != TASK_READ && !task->listed.is_listed &&
        (!session->unlisted_writes.is_listed || has_several_routes(session)))
        route_list_waiting(task);
}

/* For a listed task that can write no more. */
void route_end_write(struct block_task *task);

/* For a write that its front end keeps until a task is free. Its task then takes over its place in
 * the order, before task_start, and must not write if route_unpark returns false: a newer write of
 * another route has overtaken it. */
void route_park(struct path *path, struct listed_write *write, struct byte_range range);
bool route_unpark(struct block_task *task, struct listed_write *write);
void route_drop_parked(struct block_session *session, struct listed_write *write);
