/* Reports what a channel is using, for status, and what a new one would be given, for doctor. */
#pragma once

#include "rdma/channel.h"

struct channel_gauge {
    uint64_t used, high_water, limit;
};

struct channel_report {
    const char *device_name;
    struct channel_budget budget;
    struct channel_gauge send_slots, receives, reads, regions, pool_bytes;
    /* Work that has not been wholly posted, by what it needs next. */
    uint32_t awaiting_slot, awaiting_read, awaiting_write_limit, awaiting_peer_receive;
};

/* On the channel's thread. */
struct channel_report channel_report(const struct channel *channel);

/* In channel_fit.c: the budget that a channel would get. False if the device is too small. */
bool channel_predict(const char *device_name, const struct device_limits *limits,
                     const struct channel_demand *demand, struct channel_budget *budget,
                     struct error *error);

struct channel_cost {
    uint32_t
        credits; /* that the device and the limit on locked memory allow; 0 if it is too small */
    size_t reserved_bytes;
    size_t pinned_bytes; /* the part of that which an adapter would pin */
};

/* What a server's channel would take on the device that `like` is on. It reserves nothing. */
struct channel_cost channel_cost(const struct queue_pair *like,
                                 const struct channel_demand *demand);
