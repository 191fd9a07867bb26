#include "server/runtime/placement.h"

/* Smaller differences in busy time are chance, and the number of connections says more. */
enum { BUSY_STEP_PERCENT = 10 };

/* The fields are compared in order, and less is better. */
struct rank {
    size_t burst_count;
    unsigned busy_steps;
    size_t connection_count;
};

static bool is_better(struct rank a, struct rank b) {
    if (a.burst_count != b.burst_count)
        return a.burst_count < b.burst_count;
    if (a.busy_steps != b.busy_steps)
        return a.busy_steps < b.busy_steps;
    return a.connection_count < b.connection_count;
}

static void note_arrival(struct placement *placement, const struct shard_load *loads,
                         unsigned shard_count, uint64_t now_ns) {
    bool starts_burst = !placement->last_arrival_ns ||
                        now_ns - placement->last_arrival_ns >= PLACEMENT_BURST_GAP_NS ||
                        now_ns - placement->burst_start_ns >= PLACEMENT_BURST_NS_MAX;
    if (starts_burst)
        placement->burst_start_ns = now_ns;
    placement->last_arrival_ns = now_ns;
    for (unsigned index = 0; index < shard_count; index++)
        if (starts_burst || loads[index].connection_count < placement->older_counts[index])
            placement->older_counts[index] = loads[index].connection_count;
}

/* Only open connections count towards the burst, so a discovery session that has ended does not
 * turn the login that follows it away from the best shard. */
static struct rank rank_of(struct shard_load load, size_t older_count) {
    return (struct rank){load.connection_count - older_count, load.busy_percent / BUSY_STEP_PERCENT,
                         load.connection_count};
}

unsigned placement_choose(struct placement *placement, const struct shard_load *loads,
                          unsigned shard_count, uint64_t now_ns) {
    note_arrival(placement, loads, shard_count, now_ns);
    /* Equal shards take turns. */
    unsigned first = placement->last_chosen + 1;
    struct rank best = {.burst_count = SIZE_MAX};
    for (unsigned step = 0; step < shard_count; step++) {
        unsigned index = (first + step) % shard_count;
        struct rank rank = rank_of(loads[index], placement->older_counts[index]);
        if (is_better(rank, best)) {
            best = rank;
            placement->last_chosen = index;
        }
    }
    return placement->last_chosen;
}
