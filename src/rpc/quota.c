#include "rpc/connection.h"

#include <stdlib.h>

/* Room in a shared quota may be made on another shard, which tells nobody. */
#define RETRY_NS (5 * MILLISECOND_NS)

/* One export's part of a connection. It is reused for another once it has no calls. */
struct rpc_share {
    struct list_node node;
    const struct rpc_export *export;
    struct rpc_usage running;
    struct list waiting;
    size_t ordered_count;      /* of those, with `keeps_order` */
    uint64_t waiting_since_ns; /* since when the export has held the first of them up */
    uint64_t stalled_ns;       /* when it began to refuse what exceeds the quota, or 0 */
};

static bool is_unused(const struct rpc_share *share) {
    return !share->running.call_count && list_is_empty(&share->waiting);
}

/* NULL without memory. */
static struct rpc_share *share_of(struct rpc_quota *quota, const struct rpc_export *export) {
    struct rpc_share *unused = NULL;
    list_each (node, &quota->shares) {
        struct rpc_share *share = container_of(node, struct rpc_share, node);
        if (share->export == export)
            return share;
        if (is_unused(share))
            unused = share;
        quota->has_several_exports = true;
    }
    if (!unused && (unused = calloc(1, sizeof *unused))) {
        list_init(&unused->waiting);
        list_append(&quota->shares, &unused->node);
    }
    if (unused)
        unused->export = export;
    return unused;
}

static size_t buffer_bytes(const struct rpc_buffer *buffer) {
    return buffer->bytes ? pool_rounded_bytes(buffer->waiter.size_bytes) : 0;
}

/* On RDMA a call already has all that it will take. */
static struct rpc_usage usage_of(const struct rpc_call_state *state, size_t results_bytes) {
    struct rpc_usage usage = {.call_count = 1,
                              .long_call_bytes = buffer_bytes(&state->long_call),
                              .bulk_bytes = buffer_bytes(&state->bulk)};
    if (!state->connection->origin.is_rdma && results_bytes > RPC_SMALL_RESULTS_BYTES)
        usage.bulk_bytes = pool_rounded_bytes(RPC_RESULTS_OFFSET_BYTES + results_bytes);
    usage.large_call_count = usage.long_call_bytes + usage.bulk_bytes > POOL_SMALL_BYTES;
    return usage;
}

/* An export that has nothing may always take something, so that every export makes progress. */
static bool exceeds(size_t own, size_t more, size_t all_exports, size_t capacity) {
    size_t left_by_others = capacity - min_size(all_exports - min_size(own, all_exports), capacity);
    return own && more && own + more > left_by_others * 3 / 4;
}

static atomic_ushort *shared_count_of(const struct rpc_turn *turn) {
    struct rpc_shared_quota *shared = turn->shared;
    return &shared->running_counts[turn->export->number % array_length(shared->running_counts)];
}

static bool has_room_for_buffers(const struct rpc_call_state *state) {
    const struct rpc_usage *own = &state->share->running, *more = &state->usage,
                           *all = &state->connection->quota.running;
    size_t pool_bytes = RPC_POOL_BYTES - POOL_ROW_BYTES;
    size_t bulk_bytes = state->bulk.pool ? pool_largest_bytes(state->bulk.pool) : pool_bytes;
    return !exceeds(own->long_call_bytes, more->long_call_bytes, all->long_call_bytes,
                    pool_bytes) &&
           !exceeds(own->bulk_bytes, more->bulk_bytes, all->bulk_bytes, bulk_bytes);
}

static bool fits_connection(const struct rpc_call_state *state) {
    const struct rpc_connection *connection = state->connection;
    return !exceeds(state->share->running.call_count, 1, connection->quota.running.call_count,
                    connection->origin.calls_max) &&
           has_room_for_buffers(state);
}

static bool fits(const struct rpc_call_state *state) {
    const struct rpc_shared_quota *shared = state->turn.shared;
    if (shared && state->share->running.call_count &&
        exceeds(*shared_count_of(&state->turn), 1, shared->running_count, shared->calls_max))
        return false;
    return fits_connection(state);
}

static struct rpc_call_state *first_waiting(struct rpc_share *share) {
    struct list_node *node = list_first(&share->waiting);
    return node ? container_of(node, struct rpc_call_state, turn_node) : NULL;
}

/* Small calls pass one that waits for buffers, or each lookup would wait for a queue of transfers.
 * They do so only while a large call runs, so that they cannot keep that one waiting for ever. */
static bool may_go_first(const struct rpc_call_state *state) {
    struct rpc_share *share = state->share;
    const struct rpc_call_state *first = first_waiting(share);
    if (!first)
        return true;
    if (state->usage.large_call_count || (state->turn.keeps_order && share->ordered_count))
        return false;
    return share->running.large_call_count && !has_room_for_buffers(first);
}

static void add_usage(struct rpc_usage *sum, const struct rpc_usage *usage, int sign) {
    sum->call_count += (size_t)sign * usage->call_count;
    sum->long_call_bytes += (size_t)sign * usage->long_call_bytes;
    sum->bulk_bytes += (size_t)sign * usage->bulk_bytes;
    sum->large_call_count += (size_t)sign * usage->large_call_count;
}

static void charge(struct rpc_call_state *state, int sign) {
    add_usage(&state->share->running, &state->usage, sign);
    add_usage(&state->connection->quota.running, &state->usage, sign);
    if (!state->turn.shared)
        return;
    atomic_fetch_add_explicit(shared_count_of(&state->turn), (unsigned short)sign,
                              memory_order_relaxed);
    atomic_fetch_add_explicit(&state->turn.shared->running_count, (unsigned)sign,
                              memory_order_relaxed);
}

static void start(struct rpc_call_state *state) {
    rpc_call_enter_stage(state, RPC_STAGE_STORE);
    state->is_running = true;
    if (state->share)
        charge(state, 1);
}

static void refuse_soon(struct rpc_call_state *state) {
    struct rpc_quota *quota = &state->connection->quota;
    list_append(&quota->refused, &state->turn_node);
    loop_defer(state->connection->loop, &quota->resume);
}

static bool is_refusing(const struct rpc_connection *connection, const struct rpc_export *export) {
    return connection->quota.is_closed || export->is_paused;
}

/* When the export got the oldest call that it has of this share, or now if it has none. */
static uint64_t busy_since_ns(struct rpc_connection *connection, const struct rpc_share *share) {
    uint64_t since_ns = loop_now_ns(connection->loop);
    list_each (node, &connection->active_calls) {
        const struct rpc_call_state *state = container_of(node, struct rpc_call_state, node);
        if (rpc_call_is_in_export(state) && state->share == share)
            since_ns = min64(since_ns, state->stage_since_ns);
    }
    return since_ns;
}

/* How much longer the calls may wait before the export counts as stalled. */
static uint64_t patience_left_ns(struct rpc_connection *connection, struct rpc_share *share) {
    uint64_t now_ns = loop_now_ns(connection->loop);
    uint64_t patience_ns = connection->quota.has_several_exports ? RPC_TURN_NS : RPC_STALL_NS;
    if (now_ns - share->waiting_since_ns >= patience_ns)
        share->waiting_since_ns = max64(share->waiting_since_ns, busy_since_ns(connection, share));
    return patience_ns - min64(patience_ns, now_ns - share->waiting_since_ns);
}

/* Returns how soon to look again, or LOOP_FOREVER if no call is left waiting. */
static uint64_t resume_share(struct rpc_connection *connection, struct rpc_share *share) {
    for (struct rpc_call_state *state; (state = first_waiting(share));) {
        bool is_refused = is_refusing(connection, share->export);
        bool has_room = fits(state);
        if (!is_refused && !has_room && !share->stalled_ns) {
            uint64_t left_ns = patience_left_ns(connection, share);
            if (left_ns)
                return fits_connection(state) ? RETRY_NS : min64(left_ns, RPC_TURN_NS);
            share->stalled_ns = loop_now_ns(connection->loop);
        }
        list_remove(&state->turn_node);
        share->ordered_count -= state->turn.keeps_order;
        share->waiting_since_ns = loop_now_ns(connection->loop);
        is_refused |= !has_room;
        if (!is_refused)
            start(state);
        state->turn.resume(&state->call, is_refused);
    }
    return LOOP_FOREVER;
}

static void resume_calls(struct deferred *deferred) {
    struct rpc_connection *connection = container_of(deferred, struct rpc_connection, quota.resume);
    for (struct list_node *node; (node = list_pop(&connection->quota.refused));) {
        struct rpc_call_state *state = container_of(node, struct rpc_call_state, turn_node);
        state->turn.resume(&state->call, true);
    }
    uint64_t pause_ns = LOOP_FOREVER;
    list_each (node, &connection->quota.shares)
        pause_ns =
            min64(pause_ns, resume_share(connection, container_of(node, struct rpc_share, node)));
    if (pause_ns == LOOP_FOREVER)
        timer_cancel(connection->loop, &connection->quota.retry);
    else
        timer_start(connection->loop, &connection->quota.retry, pause_ns);
}

static void retry(struct timer *timer) {
    resume_calls(&container_of(timer, struct rpc_quota, retry)->resume);
}

bool rpc_take_turn(struct rpc_call *call, const struct rpc_turn *turn) {
    struct rpc_call_state *state = container_of(call, struct rpc_call_state, call);
    struct rpc_connection *connection = state->connection;
    struct rpc_export *export = turn->export;
    uint64_t now_ns = loop_now_ns(connection->loop);
    state->turn = *turn;
    call->report.export = export;
    rpc_call_enter_stage(state, RPC_STAGE_ORDER);
    if (is_refusing(connection, export) ||
        (!turn->is_only_export && rpc_has_only_credit(call) && now_ns < export->stalled_until_ns)) {
        refuse_soon(state);
        return false;
    }
    struct rpc_share *share = turn->is_only_export ? NULL : share_of(&connection->quota, export);
    state->share = share;
    if (share)
        state->usage = usage_of(state, turn->results_bytes);
    if (!share || (may_go_first(state) && fits(state))) {
        start(state);
        return true;
    }
    if (list_is_empty(&share->waiting)) {
        share->waiting_since_ns = now_ns;
        loop_defer(connection->loop, &connection->quota.resume);
    }
    list_append(&share->waiting, &state->turn_node);
    share->ordered_count += turn->keeps_order;
    return false;
}

/* Only the end of a call that was already running ends a stall. A frozen file system, for example,
 * goes on answering new reads. */
void rpc_end_turn(struct rpc_call *call) {
    struct rpc_call_state *state = container_of(call, struct rpc_call_state, call);
    struct rpc_connection *connection = state->connection;
    struct rpc_share *share = state->share;
    if (!state->is_running)
        return;
    if (rpc_quota_held_ns(state) >= RPC_STALL_NS) {
        state->turn.export->stalled_until_ns = 0;
        stall_counter_note(&state->turn.export->stalls, state->stage_since_ns,
                           loop_now_ns(connection->loop));
    }
    state->is_running = false;
    if (!share)
        return;
    charge(state, -1);
    if (state->stage_since_ns < share->stalled_ns || !share->running.call_count)
        share->stalled_ns = 0;
    if (!list_is_empty(&share->waiting) || connection->quota.retry.running)
        loop_defer(connection->loop, &connection->quota.resume);
}

/* A lock call says nothing of the file system, because it may be waiting for statd or a client. */
uint64_t rpc_quota_held_ns(const struct rpc_call_state *state) {
    if (!rpc_call_is_in_export(state) || !state->call.report.nfs_version)
        return 0;
    return loop_now_ns(state->connection->loop) - state->stage_since_ns;
}

void rpc_quota_note_stalls(struct rpc_connection *connection, uint64_t until_ns) {
    list_each (node, &connection->active_calls) {
        struct rpc_call_state *state = container_of(node, struct rpc_call_state, node);
        if (rpc_quota_held_ns(state) >= RPC_STALL_NS)
            state->turn.export->stalled_until_ns = until_ns;
    }
}

bool rpc_quota_is_stalled(const struct rpc_call_state *state) {
    return state->is_running && state->share && state->share->stalled_ns;
}

void rpc_quota_close(struct rpc_connection *connection) {
    connection->quota.is_closed = true;
    loop_defer(connection->loop, &connection->quota.resume);
}

void rpc_quota_start(struct rpc_connection *connection) {
    struct rpc_quota *quota = &connection->quota;
    list_init(&quota->shares);
    list_init(&quota->refused);
    quota->resume.run = resume_calls;
    quota->retry.expired = retry;
}

void rpc_quota_stop(struct rpc_connection *connection) {
    struct rpc_quota *quota = &connection->quota;
    deferred_cancel(&quota->resume);
    timer_cancel(connection->loop, &quota->retry);
    list_each (node, &quota->shares)
        free(container_of(node, struct rpc_share, node));
}
