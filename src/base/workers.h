/* Threads for calls that block. They start on demand and end when idle. */
#pragma once

#include "base/loop.h"

struct workers;

/* One disk's share of the threads. A lane that stalls holds at most its own limit. */
struct work_queue {
    struct workers *workers;
    unsigned threads_max, threads_busy;
    struct list waiting;
};

struct job {
    void (*run)(struct job *job);  /* on a worker */
    void (*done)(struct job *job); /* afterwards, on the submitter's loop */
    struct loop *loop;
    struct work_queue *work_queue;
    struct list_node node;
    struct message message;
};

/* The lanes' limits are the only limit on threads, so stalled lanes never starve the others. */
struct workers *workers_create(struct error *error);
void workers_destroy(struct workers *workers); /* waits for every job to have run */

/* A lane may be freed once the `done` of its last job is called. */
void work_queue_init(struct work_queue *work_queue, struct workers *workers, unsigned threads_max);

/* From any loop. Jobs of a lane start in order, and may end in any. */
void job_submit(struct work_queue *work_queue, struct loop *loop, struct job *job);
