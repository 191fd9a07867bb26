#include "store/group_sync.h"

#include <errno.h>

/* A thread inside group_sync_now. */
struct caller {
    bool only_data, is_answered;
    int code;
    struct list_node node;
};

void group_sync_init(struct group_sync *group, int (*sync)(struct group_sync *, bool only_data),
                     bool may_overlap) {
    *group = (struct group_sync){.sync = sync, .may_overlap = may_overlap};
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->sync_ended, NULL);
    list_init(&group->callers);
}

void group_sync_destroy(struct group_sync *group) {
    pthread_cond_destroy(&group->sync_ended);
    pthread_mutex_destroy(&group->lock);
}

static int sync_and_count(struct group_sync *group, bool only_data) {
    int code = group->sync(group, only_data);
    if (code)
        atomic_fetch_add(&group->failure_count, 1);
    return code;
}

/* With the lock, which it gives up during the sync. */
static void sync_for_callers(struct group_sync *group) {
    struct list covered;
    list_init(&covered);
    list_splice(&covered, &group->callers);
    bool only_data = true;
    list_each (node, &covered)
        only_data &= container_of(node, struct caller, node)->only_data;
    group->is_syncing = true;
    pthread_mutex_unlock(&group->lock);
    int code = sync_and_count(group, only_data);
    pthread_mutex_lock(&group->lock);
    group->is_syncing = false;
    for (struct list_node *node; (node = list_pop(&covered));) {
        struct caller *caller = container_of(node, struct caller, node);
        caller->code = code;
        caller->is_answered = true;
    }
    pthread_cond_broadcast(&group->sync_ended);
}

int group_sync_now(struct group_sync *group, bool only_data) {
    if (group->may_overlap)
        return sync_and_count(group, only_data);
    struct caller self = {.only_data = only_data};
    pthread_mutex_lock(&group->lock);
    list_append(&group->callers, &self.node);
    while (!self.is_answered) {
        if (group->is_syncing)
            pthread_cond_wait(&group->sync_ended, &group->lock);
        else
            sync_for_callers(group);
    }
    pthread_mutex_unlock(&group->lock);
    return self.code;
}

int group_sync_result(struct group_sync *group, const struct group_sync_request *request,
                      int code) {
    bool may_be_lost = request->checks_failures &&
                       request->failures_before_write != group_sync_failure_count(group);
    return !code && may_be_lost ? EIO : code;
}

static void sync_batch(struct job *job) {
    struct group_sync_queue *queue = container_of(job, struct group_sync_queue, job);
    bool only_data = true;
    list_each (node, &queue->running)
        only_data &= group_sync_request_at(node)->only_data;
    int code = group_sync_now(queue->group, only_data);
    list_each (node, &queue->running) {
        struct group_sync_request *request = group_sync_request_at(node);
        request->code = group_sync_result(queue->group, request, code);
    }
    if (!code && queue->after_sync)
        queue->after_sync(queue, &queue->running);
}

/* The callbacks come last and use a list of their own, because one of them may free the queue. */
static void finish_batch(struct job *job) {
    struct group_sync_queue *queue = container_of(job, struct group_sync_queue, job);
    struct list finished;
    list_init(&finished);
    list_splice(&finished, &queue->running);
    group_sync_start(queue);
    for (struct list_node *node; (node = list_pop(&finished));) {
        struct group_sync_request *request = group_sync_request_at(node);
        request->done(request, request->code);
    }
}

void group_sync_queue_init(struct group_sync_queue *queue, struct group_sync *group,
                           struct work_queue *work_queue, struct loop *loop,
                           void (*after_sync)(struct group_sync_queue *, struct list *batch)) {
    *queue = (struct group_sync_queue){
        .group = group, .work_queue = work_queue, .loop = loop, .after_sync = after_sync};
    list_init(&queue->waiting);
    list_init(&queue->running);
}

void group_sync_add(struct group_sync_queue *queue, struct group_sync_request *request) {
    list_append(&queue->waiting, &request->node);
}

void group_sync_start(struct group_sync_queue *queue) {
    if (!list_is_empty(&queue->running) || list_is_empty(&queue->waiting))
        return;
    list_splice(&queue->running, &queue->waiting);
    queue->job = (struct job){.run = sync_batch, .done = finish_batch};
    job_submit(queue->work_queue, queue->loop, &queue->job);
}
