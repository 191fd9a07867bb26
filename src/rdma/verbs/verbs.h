/* InfiniBand, RoCE and iWARP adapters, through rdma-core. */
#pragma once

#include "rdma/provider/provider.h"

struct provider *verbs_provider(void); /* never NULL, even with no adapter */

struct verbs_adapter {
    char name[64];
    bool is_iwarp; /* it takes the TCP port for itself */
};

/* The adapter that has a local address. A wildcard or loopback address belongs to none in
 * particular, and stands for all: the result is then iWARP if any is. These two may block briefly.
 */
bool verbs_find_local(const struct address *local, struct verbs_adapter *adapter,
                      struct error *error);

/* The adapter on the route to a remote address. */
bool verbs_find_remote(const struct address *remote, struct verbs_adapter *adapter,
                       struct error *error);

struct verbs_adapter_info {
    const char *name;
    int code; /* an errno value if it cannot be queried, or 0 */
    bool has_active_port;
    struct device_limits limits;
};

void verbs_for_each_adapter(void (*callback)(void *context,
                                             const struct verbs_adapter_info *adapter),
                            void *context);

/* How much memory one connection may lock, or UINT64_MAX if there is no limit. */
uint64_t verbs_locked_quota_bytes(void);
