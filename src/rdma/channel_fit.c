/* Sizes a channel from its device, the locked-memory limit and the server's memory. */
#include "rdma/channel_report.h"
#include "rdma/channel_state.h"

#include <errno.h>

enum {
    CREDITS_MIN = 2,
    SPARE_RECEIVES_MIN = 4, /* a ping, its own answer to ours, an abort and a logout */
    SLOTS_PER_CREDIT = 3,   /* a transfer and its reply; or a bind, a command and an invalidation */
    EXTRA_SLOTS = 16,
    SEGMENTS_MIN = 3, /* with fewer regions to spare, a pool is registered whole */
};
#define RING_BYTES_PER_CREDIT (2 * KIB)
/* What the channel and its provider keep on the heap for each slot of a queue, at most. */
#define RECORD_BYTES (2 * (sizeof(struct work_request) + sizeof(struct ledger_entry)))

/* ---- What a size takes ---- */

struct queue_sizes channel_queue_sizes(const struct channel *channel) {
    const struct channel_budget *budget = &channel->budget;
    uint32_t receives = budget->credits + budget->spare_receives;
    return (struct queue_sizes){budget->send_slots, receives, budget->send_slots + receives};
}

size_t channel_receives_bytes(const struct channel *channel) {
    return channel_queue_sizes(channel).receive_slots * channel->receive_stride_bytes;
}

size_t channel_ring_bytes(const struct channel *channel) {
    const struct channel_demand *demand = &channel->demand;
    size_t usual_bytes =
        demand->usual_send_bytes ? demand->usual_send_bytes : RING_BYTES_PER_CREDIT;
    return LEDGER_MESSAGES_MIN * round_up(demand->send_bytes, CACHE_LINE_BYTES) +
           channel->budget.credits * round_up(usual_bytes, CACHE_LINE_BYTES);
}

size_t channel_messages_bytes(const struct channel *channel) {
    return round_up(channel_receives_bytes(channel) + channel_ring_bytes(channel), PAGE_BYTES);
}

/* All that an adapter pins apart from the pool. */
static size_t queues_and_messages_bytes(const struct channel *channel) {
    struct queue_sizes sizes = channel_queue_sizes(channel);
    return device_queue_bytes(&channel->pair->limits, &sizes) + channel_messages_bytes(channel);
}

size_t channel_fixed_pool_bytes(const struct channel *channel) {
    if (!channel->growth.segments_max)
        return channel->pool_limit_bytes;
    if (!channel->is_short_of_memory)
        return POOL_ROW_BYTES;
    return GROWTH_FIXED_BYTES_MIN + round_up(channel->demand.held_pool_bytes, POOL_SMALL_BYTES);
}

static size_t reserved_bytes(const struct channel *channel) {
    const struct channel_demand *demand = &channel->demand;
    size_t staging_bytes = channel->is_short_of_memory ? 0 : channel->pair->limits.staging_bytes;
    return queues_and_messages_bytes(channel) + channel_fixed_pool_bytes(channel) + staging_bytes +
           channel_queue_sizes(channel).completion_entries * RECORD_BYTES + demand->owner_bytes +
           (size_t)channel->budget.credits * demand->owner_bytes_per_credit;
}

/* ---- Shrinking ---- */

static bool can_lower_credits(const struct channel *channel) {
    return channel->budget.credits > CREDITS_MIN && !channel->demand.needs_all_credits;
}

static void lower_credits(struct channel *channel) {
    struct channel_budget *budget = &channel->budget;
    budget->credits = max32(budget->credits / 2, CREDITS_MIN);
    budget->spare_receives =
        min32(budget->spare_receives, max32(budget->credits, SPARE_RECEIVES_MIN));
    budget->send_slots =
        min32(budget->send_slots, SLOTS_PER_CREDIT * budget->credits + EXTRA_SLOTS);
}

bool channel_pin_less(struct channel *channel) {
    bool pool_can_shrink = channel->pool_limit_bytes > POOL_BYTES_MIN;
    if (pool_can_shrink && (channel->pool_limit_bytes > queues_and_messages_bytes(channel) ||
                            !can_lower_credits(channel)))
        channel->pool_limit_bytes = round_up(channel->pool_limit_bytes / 2, POOL_ROW_BYTES);
    else if (can_lower_credits(channel))
        lower_credits(channel);
    else
        return false;
    channel->budget.shortage = "locked memory (ulimit -l)";
    return true;
}

/* ---- Fitting ---- */

static bool fit_device(struct channel *channel, struct error *error) {
    const struct device_limits *limits = &channel->pair->limits;
    const struct channel_demand *demand = &channel->demand;
    struct channel_budget *budget = &channel->budget;
    uint32_t wanted_credits = max32(demand->credits, CREDITS_MIN);

    /* Every send and every receive can have a completion waiting, so that queue cannot overflow. */
    budget->send_slots = min32(SLOTS_PER_CREDIT * wanted_credits + EXTRA_SLOTS,
                               min32(limits->send_slots, limits->completion_entries / 2));
    if (demand->send_slots_max)
        budget->send_slots = min32(budget->send_slots, demand->send_slots_max);
    uint32_t receives =
        min32(limits->receive_slots, limits->completion_entries - budget->send_slots);
    budget->spare_receives = min32(demand->spare_receives, receives / 4);
    budget->credits = min32(wanted_credits, receives - budget->spare_receives);
    if (budget->credits < wanted_credits)
        budget->shortage = "the device's queues";
    budget->peer_invalidates = limits->has_memory_windows || !limits->pins_memory;

    if (budget->send_slots >= LEDGER_SEND_SLOTS_MIN && limits->regions > CHANNEL_OWN_REGIONS &&
        budget->credits >= (demand->needs_all_credits ? wanted_credits : CREDITS_MIN))
        return true;
    return fail(
        error, ENOTSUP,
        "%s is too small: it has %u send slots, %u receives, %u completion entries and %u regions",
        channel->pair->device_name, limits->send_slots, limits->receive_slots,
        limits->completion_entries, limits->regions);
}

/* A server's pool may take half of the regions, and zero-copy sends the rest. */
static void plan_pool(struct channel *channel) {
    uint32_t segments = (channel->pair->limits.regions - CHANNEL_OWN_REGIONS) / 2;
    channel->pool_limit_bytes =
        round_up(max_size(channel->demand.pool_bytes, POOL_BYTES_MIN), POOL_ROW_BYTES);
    if (channel->demand.account && segments >= SEGMENTS_MIN)
        channel->growth.segments_max = min32(segments, GROWTH_SEGMENTS_MAX);
}

static bool fit_device_and_locked_memory(struct channel *channel, struct error *error) {
    if (!fit_device(channel, error))
        return false;
    plan_pool(channel);
    channel->is_short_of_memory = channel->demand.is_lean;
    channel->receive_stride_bytes = round_up(channel->demand.receive_bytes, CACHE_LINE_BYTES);
    while (queues_and_messages_bytes(channel) + channel->pool_limit_bytes >
               channel->pair->limits.locked_bytes &&
           channel_pin_less(channel))
        continue;
    return true;
}

/* The pool gives way first, because it can grow again and the credits cannot. */
static bool fit_account(struct channel *channel, struct error *error) {
    size_t allowance_bytes = memory_allowance_bytes(channel->demand.account);
    channel->is_short_of_memory |= reserved_bytes(channel) > allowance_bytes;
    while (reserved_bytes(channel) > allowance_bytes && can_lower_credits(channel)) {
        lower_credits(channel);
        channel->budget.shortage = MEMORY_SHORTAGE;
    }
    return memory_reserve(channel->demand.account, reserved_bytes(channel), error);
}

bool channel_fit(struct channel *channel, struct error *error) {
    return fit_device_and_locked_memory(channel, error) &&
           (!channel->demand.account || fit_account(channel, error));
}

bool channel_predict(const char *device_name, const struct device_limits *limits,
                     const struct channel_demand *demand, struct channel_budget *budget,
                     struct error *error) {
    struct queue_pair pair = {.device_name = device_name, .limits = *limits};
    struct channel channel = {.pair = &pair, .demand = *demand};
    if (!fit_device_and_locked_memory(&channel, error))
        return false;
    *budget = channel.budget;
    return true;
}

struct channel_cost channel_cost(const struct queue_pair *like,
                                 const struct channel_demand *demand) {
    struct queue_pair pair = {.device_name = like->device_name, .limits = like->limits};
    struct channel channel = {.pair = &pair, .demand = *demand};
    struct error error;
    channel.demand.needs_all_credits = false;
    if (!fit_device_and_locked_memory(&channel, &error))
        return (struct channel_cost){0};
    return (struct channel_cost){
        .credits = channel.budget.credits,
        .reserved_bytes = reserved_bytes(&channel),
        .pinned_bytes = queues_and_messages_bytes(&channel) + channel_fixed_pool_bytes(&channel),
    };
}
