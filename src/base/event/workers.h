/* Worker threads, for calls that block. They start on demand and end when they have been idle. */
#pragma once

#include "base/event/loop.h"

struct workers;

/* The jobs of one disk or export, with a limit on how many run at once. If they stall, they hold no
 * more threads than that limit. */
struct work_queue {
    struct workers *workers;
    unsigned threads_max, threads_busy;
    struct list waiting;
    unsigned usual_threads_max, grown_threads_max; /* see work_queue_let_grow */
    uint64_t last_slow_job_ns;
};

struct job {
    void (*run)(struct job *job);  /* on a worker */
    void (*done)(struct job *job); /* afterwards, on the submitter's loop */
    struct loop *loop;
    struct work_queue *work_queue;
    struct list_node node;
    struct message message;
};

/* The queues' limits are the only limit on threads, so stalled queues never starve the others. */
struct workers *workers_create(struct error *error);
void workers_destroy(struct workers *workers); /* waits for every job to have run */

/* A queue may be freed once the `done` of its last job is called. */
void work_queue_init(struct work_queue *work_queue, struct workers *workers, unsigned threads_max);

/* Lets the limit rise as far as `grown_threads_max`, by one for each slow job that ends while
 * others wait. Slow jobs mostly wait for a disk, which serves more of them in the same time. Jobs
 * that have stalled do not end, and so raise nothing. */
void work_queue_let_grow(struct work_queue *work_queue, unsigned grown_threads_max);

/* From any loop. The jobs of a queue start in order, and may end in any order. */
void job_submit(struct work_queue *work_queue, struct loop *loop, struct job *job);
