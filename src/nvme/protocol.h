/* What the configuration and the server need to know of NVMe over Fabrics.
 *
 * A subsystem is a target of the catalog, whose portals have the protocols below, whose disk
 * numbers are NSIDs, and whose `settings` are a struct nvme_subsystem. A host's account is its
 * DH-HMAC-CHAP secret, and the mutual account is the controller's. The `user` of either may be any
 * text. */
#pragma once

#include <stdint.h>

/* Each is one bit of a portal's `protocols`. */
enum nvme_protocol { PROTOCOL_NVME_RDMA = 32, PROTOCOL_NVME_TCP = 64 };

enum {
    NVME_DEFAULT_PORT = 4420,
    NVME_NSID_MAX = 65535,
    NVME_NAMESPACES_MAX = 1024, /* that one host sees in one subsystem */
    NVME_CONTROLLER_ID_MAX = 0xffef,
    NVME_SERIAL_CHARACTERS = 20,
    NVME_MODEL_CHARACTERS = 40,
    NVME_FIRMWARE_CHARACTERS = 8,
};

#define NVME_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"

/* A field that is zero or NULL takes its default. */
struct nvme_subsystem {
    const char *serial, *model, *firmware; /* printable ASCII */
    uint32_t ieee_oui;
    /* Servers that share a subsystem's name must have separate ranges, unless they are gateways. */
    uint16_t first_controller_id, last_controller_id;
};
