/* The initiator's login IUs, which travel in RDMA/CM's private data. */
#pragma once

#include "rdma/registration.h"
#include "scsi/initiator.h"
#include "srp/wire.h"

/* The offset and the first size are Linux's, so every target has met them. The second size is for
 * a target that rejects the first: it holds a command with all its descriptors. */
enum {
    SRP_INITIATOR_DATA_OFFSET = SRP_COMMAND_BYTES + SRP_INDIRECT_BYTES,
    SRP_INITIATOR_IU_BYTES = SRP_INITIATOR_DATA_OFFSET + 8192,
    SRP_INITIATOR_SMALL_IU_BYTES =
        SRP_INITIATOR_DATA_OFFSET + REGISTRATION_SEGMENTS_MAX * SRP_DESCRIPTOR_BYTES,
};

/* What the target allows, by its SRP_LOGIN_RSP. */
struct srp_grant {
    uint32_t credits, immediate_bytes_max, descriptors_max;
};

void srp_write_login(uint8_t login[SRP_LOGIN_BYTES], const struct initiator_request *request,
                     uint32_t iu_bytes);

bool srp_read_acceptance(const struct queue_pair *pair, uint32_t iu_bytes, struct srp_grant *grant,
                         struct error *error);

/* The reason that the target rejected the login, put into words in `error`; or 0 if it gave none.
 */
uint32_t srp_read_rejection(const struct queue_pair *pair, const struct initiator_request *request,
                            struct error *error);
