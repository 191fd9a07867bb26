/* The SRP initiator. It logs in through RDMA/CM, with `target_name` as both halves of the target's
 * port id, which is how Penstock and LIO name themselves. */
#pragma once

#include "scsi/initiator.h"

struct initiator *srp_initiator_connect(const struct initiator_request *request,
                                        struct error *error);
