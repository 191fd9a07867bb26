/* The copier takes all the ranges that writes want as one batch, and wakes the shards after each
 * batch. A write that must still wait then asks again. */
#include "block/task/snapshot_state.h"

/* What a batch copies for one write, so that a long one does not keep the short ones waiting. */
#define WANTED_BYTES_MAX MIB

enum { WORD_BITS = 64 };

static uint64_t parts_in(const struct block_snapshot *snapshot, uint64_t length_bytes) {
    return (length_bytes + (UINT64_C(1) << snapshot->part_shift) - 1) >> snapshot->part_shift;
}

/* The first part from `part` that is copied, or that is not. `end` if there is none before that. */
static uint64_t find_part(const struct block_snapshot *snapshot, uint64_t part, uint64_t end,
                          bool is_copied) {
    for (; part < end; part += WORD_BITS - part % WORD_BITS) {
        uint64_t word = atomic_load(&snapshot->copied[part / WORD_BITS]);
        word = (is_copied ? word : ~word) >> part % WORD_BITS;
        if (word)
            return min64(part + (uint64_t)__builtin_ctzll(word), end);
    }
    return end;
}

/* The first run of parts that touch the range and are not copied. It is empty if there is none. */
static struct byte_range first_uncopied(const struct block_snapshot *snapshot,
                                        struct byte_range range, uint64_t limit_bytes) {
    unsigned shift = snapshot->part_shift;
    uint64_t end = parts_in(snapshot, min64(range_end_bytes(range), snapshot->size_bytes));
    uint64_t first = find_part(snapshot, range.offset_bytes >> shift, end, false);
    if (first == end)
        return (struct byte_range){0};
    end = find_part(snapshot, first + 1, min64(end, first + parts_in(snapshot, limit_bytes)), true);
    return (struct byte_range){first << shift,
                               min64(end << shift, snapshot->size_bytes) - (first << shift)};
}

/* ---- Writes ---- */

/* The write announces itself before it looks again. So either it sees that it may go on, or
 * whoever lets it sees that it waits. */
static bool holds(struct block_snapshot *snapshot, unsigned shard_index, struct byte_range range) {
    if (snapshot->is_abandoned || !first_uncopied(snapshot, range, 1).length_bytes)
        return false;
    snapshot->shards[shard_index].has_waiter = true;
    struct byte_range wanted = first_uncopied(snapshot, range, WANTED_BYTES_MAX);
    if (snapshot->is_abandoned || !wanted.length_bytes)
        return false;
    pthread_mutex_lock(&snapshot->lock);
    if (snapshot->wanted.count < SNAPSHOT_WANTED_MAX)
        snapshot->wanted.ranges[snapshot->wanted.count++] = wanted;
    pthread_mutex_unlock(&snapshot->lock);
    return true;
}

bool snapshots_hold(struct io_channel *channel, struct byte_range range) {
    bool is_held = false;
    list_each (node, &channel->disk->snapshots)
        is_held |=
            holds(container_of(node, struct block_snapshot, node), channel->shard->index, range);
    return is_held;
}

static void wake_held_tasks(struct message *wake) {
    struct snapshot_shard *shard = container_of(wake, struct snapshot_shard, wake);
    shard->is_wake_posted = false;
    task_wake_all(&shard->channel->held_tasks);
}

static void wake_shards(struct block_snapshot *snapshot) {
    for (unsigned i = 0; i < snapshot->barrier.disk->server->shard_count; i++) {
        struct snapshot_shard *shard = &snapshot->shards[i];
        if (!shard->has_waiter || !atomic_exchange(&shard->has_waiter, false) ||
            atomic_exchange(&shard->is_wake_posted, true))
            continue;
        shard->wake.deliver = wake_held_tasks;
        loop_post(shard->channel->shard->loop, &shard->wake);
    }
}

void block_snapshot_abandon(struct block_snapshot *snapshot) {
    snapshot->is_abandoned = true;
    wake_shards(snapshot);
}

bool block_snapshot_is_abandoned(const struct block_snapshot *snapshot) {
    return snapshot->is_abandoned;
}

/* ---- The copier ---- */

static struct byte_range next_in_batch(struct block_snapshot *snapshot, uint64_t step_bytes) {
    for (; snapshot->batch_index < snapshot->batch.count; snapshot->batch_index++) {
        struct byte_range range =
            first_uncopied(snapshot, snapshot->batch.ranges[snapshot->batch_index], step_bytes);
        if (range.length_bytes)
            return range;
    }
    return (struct byte_range){0};
}

static void take_batch(struct block_snapshot *snapshot) {
    pthread_mutex_lock(&snapshot->lock);
    snapshot->batch = snapshot->wanted;
    snapshot->wanted.count = 0;
    pthread_mutex_unlock(&snapshot->lock);
    snapshot->batch_index = 0;
}

struct byte_range block_snapshot_next(struct block_snapshot *snapshot, uint64_t step_bytes,
                                      bool *is_wanted) {
    *is_wanted = true;
    snapshot->step_count++;
    struct byte_range range = next_in_batch(snapshot, step_bytes);
    if (range.length_bytes)
        return range;
    wake_shards(snapshot);
    take_batch(snapshot);
    range = next_in_batch(snapshot, step_bytes);
    if (range.length_bytes)
        return range;
    *is_wanted = false;
    struct byte_range rest = {snapshot->next_part << snapshot->part_shift, snapshot->size_bytes};
    range = first_uncopied(snapshot, rest, step_bytes);
    if (range.length_bytes)
        snapshot->next_part = range.offset_bytes >> snapshot->part_shift;
    return range;
}

void block_snapshot_release(struct block_snapshot *snapshot, struct byte_range range) {
    uint64_t end = range_end_bytes(range) >= snapshot->size_bytes
                       ? parts_in(snapshot, snapshot->size_bytes)
                       : range_end_bytes(range) >> snapshot->part_shift;
    for (uint64_t part = range.offset_bytes >> snapshot->part_shift, count; part < end;
         part += count) {
        count = min64(end - part, WORD_BITS - part % WORD_BITS);
        atomic_fetch_or(&snapshot->copied[part / WORD_BITS], UINT64_MAX >> (WORD_BITS - count)
                                                                               << part % WORD_BITS);
    }
}
