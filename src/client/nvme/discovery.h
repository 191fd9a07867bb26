/* The back end that lists an NVMe portal's subsystems, or a subsystem's namespaces. */
#pragma once

#include "client/common/backend.h"

struct backend *nvme_discovery_open(const struct backend_setup *setup, struct error *error);
