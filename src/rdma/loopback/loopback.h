/* An in-memory network of queue pairs, for tests. A seed chooses the order, the delays and the
 * faults. Data moves late, as hardware moves it, so a buffer that is reused early shows.
 *
 * Unlike the other providers, it and all its pairs belong to one thread.
 */
#pragma once

#include "rdma/provider/provider.h"

struct loopback_provider_options {
    uint64_t seed;
    uint64_t delay_ns_max; /* of each step: a message, a fragment of a transfer, a completion */
    /* A busy process polls late: these add to the delay of the completions at one end. */
    uint64_t dialler_lag_ns, listener_lag_ns;
    uint32_t cut_one_in; /* a step cuts its connection once in this many; 0 for never */
    bool pins_memory;    /* follow an adapter's rules for regions, though nothing is pinned */
    bool is_iwarp;
    bool without_memory_windows;
    uint64_t locked_bytes; /* to report; 0 for no limit */
};

/* Any address may be listened on. A dialled pair comes from the same host, on a port of its own. */
struct provider *loopback_provider_create(const struct loopback_provider_options *options);

void loopback_provider_set_cut_rate(struct provider *provider, uint32_t cut_one_in);

/* Connections whose ends are both alive, oldest first. The next two take an index below this. */
size_t loopback_provider_connection_count(const struct provider *provider);

/* Both ends learn of it, each after a delay of its own. */
void loopback_provider_cut(struct provider *provider, size_t index);

/* Nothing crosses the connection again, and neither end is told, even when the other closes. */
void loopback_provider_silence(struct provider *provider, size_t index);

/* Pairs not yet destroyed. */
size_t loopback_provider_pair_count(const struct provider *provider);
