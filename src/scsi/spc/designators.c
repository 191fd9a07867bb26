#include "scsi/spc/designators.h"

#include "scsi/wire.h"

#include <stdio.h>

enum { NAA_REGISTERED_EXTENDED = 6 };

/* The T10 vendor ID designator has LIO's form, so that a disk which comes from there keeps it. */
static void make_designators(const struct disk_identity *identity,
                             struct designators *designators) {
    uint8_t naa_bytes = identity->naa[0] >> 4 == NAA_REGISTERED_EXTENDED ? 16 : 8;
    uint8_t *next = designators->bytes;
    put_be32(next, SCSI_CODE_SET_BINARY << 24 | SCSI_DESIGNATOR_NAA << 16 | naa_bytes);
    next = mempcpy(next + DESIGNATOR_HEADER_BYTES, identity->naa, naa_bytes);
    uint32_t t10_bytes =
        1U + (uint32_t)snprintf((char *)next + DESIGNATOR_HEADER_BYTES, UINT8_MAX, "%-8s%s:%s",
                                identity->vendor, identity->product, identity->serial);
    put_be32(next, SCSI_CODE_SET_ASCII << 24 | SCSI_DESIGNATOR_T10 << 16 | t10_bytes);
    designators->length_bytes = 2U * DESIGNATOR_HEADER_BYTES + naa_bytes + t10_bytes;
}

void designators_of(const struct disk_identity *identity, struct designators *designators) {
    designators->length_bytes = 0;
    if (!atomic_load(&identity->is_known))
        return;
    if (!identity->designators) {
        make_designators(identity, designators);
        return;
    }
    designators->length_bytes = identity->designator_bytes;
    memcpy(designators->bytes, identity->designators, identity->designator_bytes);
}
