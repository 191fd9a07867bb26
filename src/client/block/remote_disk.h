/* The back end for a disk, over any block protocol that has a driver. */
#pragma once

#include "client/block/driver.h"

/* Takes the driver over, even if it fails. */
struct backend *remote_disk_open(const struct backend_setup *setup, struct driver *driver,
                                 struct error *error);
