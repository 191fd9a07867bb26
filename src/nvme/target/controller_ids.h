/* Which ids this server may give to a subsystem's controllers. */
#pragma once

#include "block/catalog.h"

struct nvme_id_range {
    uint16_t first, last;
};

/* `subsystem` is NULL for discovery. */
struct nvme_id_range nvme_controller_ids(const struct catalog_target *subsystem);
