/* The names by which hosts know a disk. */
#pragma once

#include "block/disk.h"
#include "store/cluster.h"

/* Fixed once `is_known`, which for a shared disk may be only after its first attachment. */
struct identity {
    char vendor[DISK_VENDOR_CHARACTERS + 1], product[DISK_PRODUCT_CHARACTERS + 1];
    char revision[DISK_REVISION_CHARACTERS + 1], serial[DISK_SERIAL_CHARACTERS_MAX + 1];
    uint8_t naa[DISK_NAA_BYTES_MAX];
    struct disk_origin origin;
    uint32_t
        checksum; /* of what was configured, with the block size: equal after a mere reopening */
    bool serial_ends_in_nul, has_given_designators, has_store_id;
    atomic_bool is_known;
    uint8_t store_id[CLUSTER_ID_BYTES];
    uint8_t *designators; /* the logical unit's own, as VPD page 0x83 has them */
    size_t designator_bytes;
};

#define DEFAULT_VENDOR "PENSTOCK"

/* False without memory. The caller frees `designators`. */
bool identity_init(struct identity *identity, const struct block_disk_options *options);

/* Fills in what was not configured. It fails if the store is not the one that it was before. */
bool identity_bind(struct identity *identity, const uint8_t *store_id, struct error *error);
