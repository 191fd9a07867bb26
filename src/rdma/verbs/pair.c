/* Ends a queue pair. The data path and the connection setup both do that through these calls. */
#include "rdma/verbs/pair.h"

#include <stdatomic.h>

static atomic_bool keeps_connections;

void verbs_keep_connections(void) {
    keeps_connections = true;
}

void verbs_release_memory_window(struct verbs_memory_window *memory_window) {
    if (memory_window->handle)
        ibv_dealloc_mw(memory_window->handle);
    memory_window->handle = NULL;
}

/* Memory windows go first, because rxe cannot destroy a queue pair while one is bound to it. */
static void stop_queues(struct verbs_pair *pair) {
    verbs_unwatch_device(pair);
    loop_remove_poller(pair->queued.loop, &pair->poller);
    loop_unwatch(pair->queued.loop, &pair->completion_watch);
    list_each (node, &pair->memory_windows)
        verbs_release_memory_window(container_of(node, struct verbs_memory_window, node));
    if (pair->id->qp)
        rdma_destroy_qp(pair->id);
}

void verbs_stop(struct verbs_pair *pair) {
    if (!pair->id)
        return;
    if (pair->is_connecting && keeps_connections && !pair->queued.pair.limits.is_iwarp)
        pair->is_kept = true;
    else if (pair->is_connecting)
        rdma_disconnect(pair->id);
    pair->is_connecting = false;
    if (pair->wakeup.running)
        timer_cancel(pair->queued.loop, &pair->wakeup);
    loop_unwatch(pair->queued.loop, &pair->event_watch);
    stop_queues(pair);
}

void verbs_end(struct verbs_pair *pair, int code, const char *reason) {
    verbs_stop(pair);
    queued_end(&pair->queued, code, "%s", reason);
}
