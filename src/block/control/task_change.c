#include "block/control/task_change.h"

#include "base/log.h"
#include "block/task/gate.h"
#include "block/task/session_state.h"

#include <errno.h>
#include <stdlib.h>

struct task_change {
    struct state_change change;
    struct block_task *task;
    bool (*edit)(struct block_task *task, struct draft *draft);
    void (*next)(struct block_task *task, const struct draft *draft);
};

static bool edit_for_task(struct state_change *change, struct draft *draft) {
    const struct task_change *own = container_of(change, struct task_change, change);
    struct block_task *task = own->task;
    if (!task_readmit(task) || task_is_ending(task))
        return false;
    task->store_state = STORE_STATE_CHANGING;
    return own->edit(task, draft);
}

static void done_for_task(struct state_change *change) {
    struct task_change *own = container_of(change, struct task_change, change);
    struct block_task *task = own->task;
    change->barrier.disk->server->change_count--;
    task->store_state = STORE_STATE_IO;
    if (change->code == ENOMEM)
        task_end(task, BLOCK_BUSY);
    else if (change->code)
        task_end(task, task->path->disk->is_shared ? BLOCK_OFFLINE : BLOCK_INTERNAL_ERROR);
    else if (change->is_refused || !own->next)
        task_finish(task);
    else
        own->next(task, change->draft);
    if (task_is_silent(task)) /* its abort was put off until now */
        task_finish(task);
    free(own);
    task_wake(task);
}

static void await_change(UNUSED struct block_task *task) {
}

void task_change_state(struct block_task *task, enum hold hold,
                       bool (*edit)(struct block_task *task, struct draft *draft),
                       void (*next)(struct block_task *task, const struct draft *draft)) {
    struct block_server *server = task->path->disk->server;
    server->change_count++; /* first, so that whoever sets the flag next sees this change */
    struct task_change *own = server->refuses_changes ? NULL : malloc(sizeof *own);
    if (!own) {
        server->change_count--;
        task_end(task, BLOCK_BUSY);
        return;
    }
    *own = (struct task_change){
        .change = {.barrier = {.disk = task->path->disk,
                               .shard = task->session->shard,
                               .hold = hold},
                   .nexus = task->session->nexus,
                   .edit = edit_for_task,
                   .done = done_for_task},
        .task = task,
        .edit = edit,
        .next = next,
    };
    task->store_state = STORE_STATE_CHANGE_QUEUED;
    task->advance = await_change;
    state_change_start(&own->change);
}

void task_log_fencing(const struct block_task *task, const struct draft *draft, bool has_cleared) {
    const char *disk = task->path->disk->name, *host = task->session->nexus->id.host_name;
    if (has_cleared)
        log_info("disk %s: %s cleared its reservations", disk, host);
    for (size_t i = 0; i < draft->reservations->count; i++) {
        const struct registration *registration = &draft->reservations->registrations[i];
        if (registration->preempted)
            log_info("disk %s: %s preempted %s", disk, host, registration->id.host_name);
    }
}
