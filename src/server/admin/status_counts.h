/* The counters that several lists of the status have in common. */
#pragma once

#include "base/json.h"
#include "rpc/meter.h"

void status_add_latencies(json_t *entry, uint64_t sum_ns, const uint64_t counts[LATENCY_BUCKETS]);
void status_add_transfer_latencies(json_t *entry, const struct coarse_latencies *reads,
                                   const struct coarse_latencies *writes);
void status_add_rpc_traffic(json_t *entry, const struct rpc_traffic *traffic);
