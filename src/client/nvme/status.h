/* What an NVMe status means for the client. */
#pragma once

#include "client/block/driver.h"
#include "nvme/host/request.h"

/* For a request that was answered with anything but success. The result points to `error`. */
struct driver_result nvme_status_classify(const struct nvme_request *request, bool is_penstock,
                                          struct error *error);
