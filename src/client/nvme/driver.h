/* The back end for an NVMe namespace. */
#pragma once

#include "client/common/backend.h"

struct backend *nvme_driver_open(const struct backend_setup *setup, struct error *error);
