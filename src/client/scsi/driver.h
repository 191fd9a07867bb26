/* The back end for a SCSI disk, over iSCSI, iSER or SRP. */
#pragma once

#include "client/common/backend.h"

struct backend *scsi_driver_open(const struct backend_setup *setup, struct error *error);
