/* Flushing a disk for the server, and taking it offline. Both happen inside the barrier, where no
 * other detachment can take the store away. */
#include "block/control/ownership.h"
#include "block/state/token.h"
#include "block/task/barrier.h"
#include "block/task/counters.h"

#include <stdlib.h>

struct disk_flush {
    struct barrier barrier;
    struct store_request request;
    bool detaches;
    struct cluster *cluster; /* to leave afterwards */
    struct job leaving;
    int code;
    block_disk_done *done;
    void *context;
};

static void flushed(struct store_request *request, int code) {
    struct disk_flush *flush = container_of(request, struct disk_flush, request);
    flush->code = code;
    if (code)
        count_store_failure(flush->barrier.disk, code);
    barrier_leave(&flush->barrier);
}

static void start_flush(struct barrier *barrier) {
    struct disk_flush *flush = container_of(barrier, struct disk_flush, barrier);
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    struct store *store = disk->store;
    if (flush->detaches) {
        flush->cluster = store ? store->cluster : NULL;
        disk->store = NULL;
        tokens_forget(disk);
        ownership_reset(disk);
        disk_changed(disk);
    }
    server_unlock(disk->server);
    if (!store || !store->has_write_cache || store->read_only) {
        barrier_leave(barrier);
        return;
    }
    struct store_queue *queue = store->operations->queue(store, barrier->shard);
    flush->request = (struct store_request){.action = STORE_FLUSH, .done = flushed};
    queue->submit(queue, &flush->request);
}

static void report_flush(struct job *leaving) {
    struct disk_flush *flush = container_of(leaving, struct disk_flush, leaving);
    flush->done(flush->context, flush->code);
    free(flush);
}

static void stop_listening(struct job *leaving) {
    struct cluster *cluster = container_of(leaving, struct disk_flush, leaving)->cluster;
    cluster->operations->listen(cluster, NULL, NULL);
}

/* The disk stops listening to its cluster only now, because the listener may have been waiting for
 * the barrier. It does so on the queue of announcements, so that those go out first. */
static void finish_flush(struct barrier *barrier) {
    struct disk_flush *flush = container_of(barrier, struct disk_flush, barrier);
    flush->leaving = (struct job){.run = stop_listening, .done = report_flush};
    if (flush->cluster)
        job_submit(&barrier->disk->announce_queue, barrier->shard->loop, &flush->leaving);
    else
        report_flush(&flush->leaving);
}

static bool queue_flush(struct block_disk *disk, struct shard *shard, bool detaches,
                        block_disk_done *done, void *context) {
    struct disk_flush *flush = malloc(sizeof *flush);
    if (!flush)
        return false;
    *flush = (struct disk_flush){
        .barrier = {.disk = disk,
                    .shard = shard,
                    .hold = detaches ? HOLD_EVERYTHING : HOLD_NOTHING,
                    .entered = start_flush,
                    .left = finish_flush},
        .detaches = detaches,
        .done = done,
        .context = context,
    };
    server_lock(disk->server);
    disk->is_detaching |= detaches;
    if (detaches) /* first, because a read that hangs must not keep the disk from other gateways */
        ownership_give_up(disk);
    barrier_enter_with_lock(&flush->barrier);
    server_unlock(disk->server);
    return true;
}

bool block_disk_flush(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                      void *context) {
    return queue_flush(disk, shard, false, done, context);
}

bool block_disk_detach(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                       void *context) {
    return queue_flush(disk, shard, true, done, context);
}
