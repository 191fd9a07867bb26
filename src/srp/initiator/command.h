/* The initiator's commands and responses, to and from the wire. */
#pragma once

#include "rdma/registration.h"
#include "scsi/initiator.h"

/* Returns the IU's length. With no `registration`, the IU announces immediate data, which must
 * follow it in the message. */
uint32_t srp_write_command(uint8_t *iu, uint64_t tag, const struct initiator_command *command,
                           const struct memory_registration *registration);

struct srp_response {
    uint8_t result; /* an enum srp_result; a command that was carried out has 0 too */
    uint8_t flags, status;
    uint32_t out_residual_bytes, in_residual_bytes, sense_bytes;
    const uint8_t *sense;
};

/* False if its lengths do not add up. */
bool srp_read_response(struct srp_response *response, const uint8_t *iu, uint32_t iu_bytes);

/* Fills in the command's status, sense and transferred length. False if the residual is larger than
 * the command's data. */
bool srp_store_response(struct initiator_command *command, const struct srp_response *response);
