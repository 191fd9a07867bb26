/* Which ids this server may give to a subsystem's controllers. Gateways keep theirs apart with no
 * configuration and no messages: docs/internals/ceph.md shows how. */
#pragma once

#include "block/catalog.h"
#include "block/server.h"

enum { NVME_SUBSYSTEM_GATEWAYS_MAX = 512 }; /* any more are not kept apart */

/* One gateway's order of all the ids. */
struct nvme_id_order {
    uint32_t gateway_digest, start, step, inverse_step;
};

struct nvme_controller_ids {
    uint16_t first, last; /* as configured */
    struct nvme_id_order own;
    size_t other_count;
    struct nvme_id_order others[NVME_SUBSYSTEM_GATEWAYS_MAX];
};

/* `subsystem` is NULL for discovery. */
void nvme_controller_ids_init(struct nvme_controller_ids *ids, const struct block_server *server,
                              const struct catalog_target *subsystem);

/* `used` has a bit for each id. A `turn` that grows with each call keeps an id from being used
 * again soon. Returns 0 if none is free. */
uint16_t nvme_controller_ids_choose(const struct nvme_controller_ids *ids, const uint64_t *used,
                                    uint32_t turn);

/* Whether a controller with these namespaces must end, because its id has turned out to belong to
 * another of their gateways. */
bool nvme_controller_id_is_foreign(const struct block_server *server,
                                   const struct catalog_target *subsystem,
                                   const struct disk_map *namespaces, uint16_t id);
