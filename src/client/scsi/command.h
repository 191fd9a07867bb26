/* Encodes the block engine's commands as SCSI commands, and decodes their answers. */
#pragma once

#include "client/scsi/probe.h"

struct encoded_command {
    const struct probed_unit *unit;
    struct driver_command *source;
    struct iovec own_vector; /* for data that is not the caller's */
    uint8_t parameters[24];  /* of UNMAP or GET LBA STATUS: a header and one descriptor */
    struct initiator_command scsi;
};

/* The unit outlives the command. */
void encoded_command_init(struct encoded_command *encoded, const struct probed_unit *unit);

/* Makes `encoded->scsi` ready for an initiator. When that ends, the source gets its `done`. */
void encoded_command_fill(struct encoded_command *encoded, struct driver_command *source);

bool raw_scsi_may_write(const void *raw_command); /* of a struct penstock_scsi */
