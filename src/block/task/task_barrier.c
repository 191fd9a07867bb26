#include "block/task/task_barrier.h"

#include "block/task/gate.h"
#include "block/task/session_state.h"

#include <stdlib.h>

struct task_barrier {
    struct barrier barrier;
    struct block_task *task;
};

static struct block_task *task_of(struct barrier *barrier) {
    return container_of(barrier, struct task_barrier, barrier)->task;
}

static void forget_barrier(struct block_task *task) {
    free(task->barrier);
    task->barrier = NULL;
    task->store_state = STORE_STATE_IO;
}

static void entered(struct barrier *barrier) {
    struct block_task *task = task_of(barrier);
    task->store_state = STORE_STATE_IN_BARRIER;
    task_wake(task);
}

static void left(struct barrier *barrier) {
    struct block_task *task = task_of(barrier);
    forget_barrier(task);
    task_wake(task);
}

static void await_inside(struct block_task *task) {
    if (task->store_state == STORE_STATE_IN_BARRIER && task_readmit(task))
        task_then(task, task->next);
}

void task_enter_barrier(struct block_task *task, enum hold hold, task_step *next) {
    task->barrier = malloc(sizeof *task->barrier);
    if (!task->barrier) {
        task_end(task, BLOCK_BUSY);
        return;
    }
    *task->barrier = (struct task_barrier){
        .barrier = {.disk = task->path->disk,
                    .shard = task->session->shard,
                    .hold = hold,
                    .entered = entered,
                    .left = left},
        .task = task,
    };
    task->store_state = STORE_STATE_ENTERING_BARRIER;
    task->next = next;
    task->advance = await_inside;
    barrier_enter(&task->barrier->barrier);
}

static void await_outside(struct block_task *task) {
    if (!task->barrier)
        task_then(task, task->next);
}

void task_leave_barrier(struct block_task *task, task_step *next) {
    task->next = next;
    task->advance = await_outside;
    task_quit_barrier(task);
}

bool task_quit_barrier(struct block_task *task) {
    struct barrier *barrier = &task->barrier->barrier;
    if (task->store_state == STORE_STATE_ENTERING_BARRIER && barrier_withdraw(barrier)) {
        forget_barrier(task);
        return true;
    }
    if (task->store_state == STORE_STATE_IN_BARRIER) {
        task->store_state = STORE_STATE_LEAVING_BARRIER;
        barrier_leave(barrier);
    }
    return false;
}
