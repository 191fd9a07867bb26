/* The configuration that `penstock serve DISK...` describes. */
#pragma once

#include "config/config.h"

#define DEFAULT_TARGET_NAME "iqn.2026-12.local.penstock:disks"
#define DEFAULT_SUBSYSTEM_NAME "nqn.2026-12.local.penstock:disks"

struct words {
    const char **items;
    size_t count;
};

/* As they were typed, and NULL or 0 if they were not. The text must outlive the configuration. */
struct serve_flags {
    struct words disks, exports, listen, allow;
    const char *name, *nqn, *srp_guid, *nfs_port, *nfs_rdma_port;
    bool no_root_squash, insecure;
    uint16_t port, iser_port, srp_port, nvme_port;
};

/* Fills an empty configuration, which config_validate must then check. */
bool config_from_flags(struct config *config, const struct serve_flags *flags, struct error *error);
