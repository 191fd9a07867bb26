/* InfiniBand, RoCE and iWARP adapters, through rdma-core. */
#pragma once

#include "rdma/provider/provider.h"

struct provider *verbs_provider(void); /* never NULL, even with no adapter */

/* Only listens, on a wildcard address, and leaves the TCP port alone by leaving out the iWARP
 * adapters. It follows the adapters and addresses that come and go. If `is_optional`, an address
 * that fails at the start is logged and retried, as a later one is. */
struct provider *verbs_provider_beside_tcp(bool is_optional);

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

/* Whether RDMA/CM takes any of this machine's addresses to an iWARP adapter. It may block briefly.
 */
bool verbs_iwarp_has_address(sa_family_t family);

/* The names of as many adapters as fit, joined by commas. */
struct verbs_names {
    unsigned count, unnamed_count;
    char text[120];
};

/* "adapter mlx5_0", or "adapters mlx5_0, mlx5_1 and 30 more". */
struct verbs_names_text {
    char text[sizeof((struct verbs_names *)0)->text + 32];
};

struct verbs_names_text verbs_names_text(const struct verbs_names *names);

/* For each kind of adapter, the first that has an active port, or else the first. */
struct verbs_survey {
    struct verbs_surveyed {
        bool is_present, has_active_port;
        struct verbs_adapter adapter;
        struct verbs_names names; /* of all of this kind */
    } iwarp, other, without_guid;
    struct verbs_names usable; /* iWARP and the others */
};

/* Fails with ENODEV if no adapter can be used. It may block briefly. */
bool verbs_survey(struct verbs_survey *survey, struct error *error);

/* Cures, for users of a configuration file and for users of options. */
#define OWN_PORT_PORTAL_TEXT "a portal with 'protocols: [iser]' or, for NVMe, '[rdma]'"
#define OWN_PORT_CURE \
    "give RDMA a port of its own, with " OWN_PORT_PORTAL_TEXT " (without --config, --iser-port)"
#define BUILTIN_CURE "use the built-in iWARP (--rdma builtin, or the key 'rdma')"

/* Follows an adapter's name. */
#define VERBS_ZERO_GUID_TEXT \
    "has a node GUID of 0; give the virtual function a GUID or MAC address, and reload its driver"

enum { VERBS_PORTS_MAX = 4 };

struct verbs_port_info {
    unsigned number;
    bool is_active;
    const char *link; /* "InfiniBand", "RoCE" or "iWARP" */
    unsigned mtu_bytes;
    unsigned rate_megabits; /* a second; 0 if it is not known */
};

struct verbs_adapter_info {
    const char *name; /* valid during the callback */
    int code;         /* an errno value if it cannot be queried, and then the rest is zeroed */
    char driver[32], firmware[65];
    uint32_t vendor_id, part_id;
    uint64_t node_guid; /* RDMA/CM cannot use an adapter whose GUID is 0 */
    int numa_node;      /* as in a queue pair */
    bool has_active_port;
    unsigned port_count;
    struct verbs_port_info ports[VERBS_PORTS_MAX];
    struct device_limits limits;
};

void verbs_for_each_adapter(void (*callback)(void *context,
                                             const struct verbs_adapter_info *adapter),
                            void *context);

/* How much memory one connection may lock, or UINT64_MAX if there is no limit. */
uint64_t verbs_locked_quota_bytes(void);

/* Once an adapter has been reset or unplugged, the kernel refuses to destroy its queues, and
 * libibverbs then leaks them unless the environment says otherwise. This sets that variable, so
 * call it before any thread starts and before any other use of verbs. */
void verbs_allow_freeing_after_reset(void);

/* For a process that is about to run another program, which cannot inherit an RDMA listener. From
 * now on, a connection on InfiniBand or RoCE ends without a word to its peer, which would dial at
 * once, be refused, and wait for seconds. Its descriptor goes to base/net/kept.h, and the kernel
 * tells the peer when that is closed. On iWARP, destroying the queues already tells it. */
void verbs_keep_connections(void);
