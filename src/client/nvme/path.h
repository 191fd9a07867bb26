/* Associates with the controller at the end of one path. */
#pragma once

#include "client/common/backend.h"
#include "nvme/host/association.h"

/* There is an I/O queue if the URL names a namespace. If it names no subsystem, the controller is
 * one for discovery. */
struct nvme_association *nvme_path_connect(const struct backend_setup *setup, size_t path_index,
                                           const struct nvme_association_handler *handler,
                                           void *owner, struct error *error);

/* Frees an association that has closed, or takes the NULL of one that could not start. Rewords
 * `error`, which holds the cause, for the user. */
void nvme_path_release(const struct backend_path *path, struct nvme_association *association,
                       struct error *error);
