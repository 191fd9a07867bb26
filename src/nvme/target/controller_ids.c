#include "nvme/target/controller_ids.h"

#include "nvme/protocol.h"

struct nvme_id_range nvme_controller_ids(const struct catalog_target *subsystem) {
    const struct nvme_subsystem *settings = subsystem ? subsystem->settings : NULL;
    struct nvme_id_range range = {1, NVME_CONTROLLER_ID_MAX};
    if (settings && settings->first_controller_id)
        range.first = settings->first_controller_id;
    if (settings && settings->last_controller_id)
        range.last = settings->last_controller_id;
    return range;
}
