#include "block/task/gate.h"

#include "block/task/session_state.h"

enum { RESETS = 1U << EVENT_POWER_ON | 1U << EVENT_DISK_RESET };

enum block_result condition_result(unsigned conditions) {
    unsigned first = conditions & -conditions;
    if (first & STOPS_UNSUPPORTED)
        return BLOCK_UNSUPPORTED;
    switch (first) {
    case 0:
        return BLOCK_OK;
    case STOP_ABSENT:
        return BLOCK_NO_SUCH_DISK;
    case STOP_TRANSITIONING:
        return BLOCK_PORT_TRANSITIONING;
    case STOP_UNAVAILABLE:
        return BLOCK_PORT_UNAVAILABLE;
    case STOP_STANDBY:
        return BLOCK_PORT_STANDBY;
    case STOP_OFFLINE:
        return BLOCK_OFFLINE;
    case STOP_READ_ONLY:
    case STOP_READER:
        return BLOCK_READ_ONLY;
    case STOP_SOFTWARE_PROTECTED:
        return BLOCK_WRITE_PROTECTED;
    default:
        return BLOCK_CONFLICT;
    }
}

static bool blames_the_path(enum block_result result) {
    return result == BLOCK_PORT_TRANSITIONING || result == BLOCK_PORT_UNAVAILABLE ||
           result == BLOCK_PORT_STANDBY || result == BLOCK_OFFLINE;
}

bool task_refuse(struct block_task *task, const struct path *path, unsigned conditions) {
    enum block_result result = condition_result(conditions);
    /* The host would take that result for the path on which it sent the copy, and give it up. */
    if (path != task->path && blames_the_path(result))
        result = BLOCK_COPY_UNREACHABLE;
    return task_end(task, result);
}

bool task_admit_despite(struct block_task *task, unsigned conditions) {
    if (conditions & STOP_EVENT) {
        enum block_event event = task_take_event(task);
        if (event != EVENT_NONE)
            return task_end_with_detail(task, BLOCK_EVENT, event);
        conditions &= ~(unsigned)STOP_EVENT;
    }
    return !conditions || task_refuse(task, task->path, conditions);
}

bool task_readmit(struct block_task *task) {
    path_update(task->path);
    unsigned conditions = task->path->conditions & task->stopped_by;
    return !conditions || task_refuse(task, task->path, conditions);
}

/* A host resets a disk to fence off a path that has died, and then sends its writes again by
 * another. Commands of the dead path may still be unread here, and must not land on top of those.
 * So a reset stays pending, and the commands behind this task wait, until the host has been told.
 * Any other event is cleared as soon as it is taken. */
static enum block_event take_from_nexus(struct block_task *task, struct itl_nexus *itl) {
    if (!itl->events)
        return EVENT_NONE;
    enum block_event event = (enum block_event)__builtin_ctz(itl->events);
    task->reported_resets = itl->events & RESETS;
    task->reset_count = itl->reset_count;
    if (!task->reported_resets) {
        itl->events &= ~(1U << event);
    } else if (task->turn != TURN_BLOCKING) {
        task->turn = TURN_BLOCKING;
        task->path->blocking_count++;
    }
    return event;
}

/* Taking an event does not change the disk's generation, or each login would make every other path
 * refresh itself. Another session of this nexus may therefore come here and find none. */
enum block_event task_take_event(struct block_task *task) {
    struct path *path = task->path;
    struct block_session *session = task->session;
    server_lock(session->server);
    enum block_event event = take_from_nexus(task, path->itl);
    if (event == EVENT_NONE && session->map_changed) {
        event = EVENT_MAP_CHANGED;
        session->map_changed = false;
    }
    if (!path->itl->events && !session->map_changed)
        path->conditions &= ~(unsigned)STOP_EVENT;
    server_unlock(session->server);
    return event;
}

/* If the disk was reset again meanwhile, the host has yet to learn of that one. */
void task_confirm_resets(struct block_task *task) {
    struct itl_nexus *itl = task->path->itl;
    server_lock(task->session->server);
    if (itl->reset_count == task->reset_count)
        itl->events &= ~task->reported_resets;
    server_unlock(task->session->server);
}
