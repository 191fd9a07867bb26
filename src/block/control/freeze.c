/* A freeze passes through the barrier to begin and to end, but does not stay in it. Each shard
 * takes up the disk's `freeze_count` as the barrier lets it resume. */
#include "block/freeze.h"

#include "block/task/barrier.h"

#include <stdlib.h>

struct block_freeze {
    struct barrier barrier;
    block_disk_done *done;
    void *context;
};

static void count_freeze(struct barrier *barrier) {
    barrier->disk->freeze_count++;
    barrier_leave(barrier);
}

static void report_frozen(struct barrier *barrier) {
    const struct block_freeze *freeze = container_of(barrier, struct block_freeze, barrier);
    freeze->done(freeze->context, 0);
}

struct block_freeze *block_disk_freeze(struct block_disk *disk, struct shard *shard,
                                       block_disk_done *done, void *context) {
    struct block_freeze *freeze = malloc(sizeof *freeze);
    if (!freeze)
        return NULL;
    *freeze = (struct block_freeze){
        .barrier = {.disk = disk,
                    .shard = shard,
                    .hold = HOLD_WRITES,
                    .entered = count_freeze,
                    .left = report_frozen},
        .done = done,
        .context = context,
    };
    barrier_enter(&freeze->barrier);
    return freeze;
}

static void uncount_freeze(struct barrier *barrier) {
    barrier->disk->freeze_count--;
    barrier_leave(barrier);
}

static void report_thawed(struct barrier *barrier) {
    struct block_freeze *freeze = container_of(barrier, struct block_freeze, barrier);
    freeze->done(freeze->context, 0);
    free(freeze);
}

void block_disk_thaw(struct block_freeze *freeze, block_disk_done *done, void *context) {
    freeze->done = done;
    freeze->context = context;
    freeze->barrier.entered = uncount_freeze;
    freeze->barrier.left = report_thawed;
    barrier_enter(&freeze->barrier);
}
