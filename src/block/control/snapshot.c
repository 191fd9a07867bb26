/* Beginning and ending a snapshot. Its moment is inside the barrier, when no write is in the store.
 */
#include "block/task/snapshot_state.h"

#include <stdlib.h>

/* Parts have 64 KiB, and more only where the bitmap would otherwise exceed 16 MiB. */
enum { PART_SHIFT_MIN = 16, PART_COUNT_SHIFT_MAX = 27 };
#define WATCHDOG_NS (SNAPSHOT_PATIENCE_NS / 20)

static struct block_snapshot *snapshot_of(struct barrier *barrier) {
    return container_of(barrier, struct block_snapshot, barrier);
}

static bool has_waiter(const struct block_snapshot *snapshot) {
    bool has_any = false;
    for (unsigned i = 0; i < snapshot->barrier.disk->server->shard_count; i++)
        has_any |= snapshot->shards[i].has_waiter;
    return has_any;
}

static void watch_copier(struct timer *watchdog) {
    struct block_snapshot *snapshot = container_of(watchdog, struct block_snapshot, watchdog);
    struct loop *loop = snapshot->barrier.shard->loop;
    uint64_t step_count = snapshot->step_count;
    if (step_count != snapshot->watched_step_count || !has_waiter(snapshot))
        snapshot->watched_ns = loop_now_ns(loop);
    snapshot->watched_step_count = step_count;
    if (loop_now_ns(loop) - snapshot->watched_ns >= SNAPSHOT_PATIENCE_NS)
        block_snapshot_abandon(snapshot);
    else
        timer_start(loop, watchdog, WATCHDOG_NS);
}

static void list_snapshot(struct barrier *barrier) {
    list_append(&barrier->disk->snapshots, &snapshot_of(barrier)->node);
    barrier_leave(barrier);
}

static void report_begun(struct barrier *barrier) {
    struct block_snapshot *snapshot = snapshot_of(barrier);
    snapshot->watched_ns = loop_now_ns(barrier->shard->loop);
    timer_start(barrier->shard->loop, &snapshot->watchdog, WATCHDOG_NS);
    snapshot->done(snapshot->context, 0);
}

struct block_snapshot *block_snapshot_begin(struct block_disk *disk, struct shard *shard,
                                            uint64_t size_bytes, block_disk_done *done,
                                            void *context) {
    unsigned shard_count = disk->server->shard_count, part_shift = PART_SHIFT_MIN;
    while (size_bytes >> part_shift > UINT64_C(1) << PART_COUNT_SHIFT_MAX)
        part_shift++;
    struct block_snapshot *snapshot =
        calloc(1, sizeof *snapshot + shard_count * sizeof snapshot->shards[0]);
    _Atomic uint64_t *copied = calloc((size_bytes >> part_shift) / 64 + 1, sizeof *copied);
    if (!snapshot || !copied) {
        free(snapshot);
        free((void *)copied);
        return NULL;
    }
    snapshot->barrier = (struct barrier){.disk = disk,
                                         .shard = shard,
                                         .hold = HOLD_WRITES,
                                         .entered = list_snapshot,
                                         .left = report_begun};
    snapshot->watchdog.expired = watch_copier;
    snapshot->done = done;
    snapshot->context = context;
    snapshot->size_bytes = size_bytes;
    snapshot->part_shift = part_shift;
    snapshot->copied = copied;
    pthread_mutex_init(&snapshot->lock, NULL);
    for (unsigned i = 0; i < shard_count; i++)
        snapshot->shards[i].channel = &disk->io_channels[i];
    barrier_enter(&snapshot->barrier);
    return snapshot;
}

static void unlist_snapshot(struct barrier *barrier) {
    list_remove(&snapshot_of(barrier)->node);
    barrier_leave(barrier);
}

/* Any message that wakes a shard was posted before the barrier's own, and so has arrived. */
static void report_ended(struct barrier *barrier) {
    struct block_snapshot *snapshot = snapshot_of(barrier);
    snapshot->done(snapshot->context, 0);
    pthread_mutex_destroy(&snapshot->lock);
    free((void *)snapshot->copied);
    free(snapshot);
}

void block_snapshot_end(struct block_snapshot *snapshot, block_disk_done *done, void *context) {
    timer_cancel(snapshot->barrier.shard->loop, &snapshot->watchdog);
    block_snapshot_abandon(snapshot);
    snapshot->done = done;
    snapshot->context = context;
    snapshot->barrier.entered = unlist_snapshot;
    snapshot->barrier.left = report_ended;
    barrier_enter(&snapshot->barrier);
}
