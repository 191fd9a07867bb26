/* The names by which hosts know a disk. */
#pragma once

#include "block/disk.h"
#include "store/cluster.h"

/* A shared disk takes any name that was not configured from its store. So it may not be `is_known`
 * until its first attachment. After that nothing here changes. */
struct disk_identity {
    char vendor[DISK_VENDOR_CHARACTERS + 1], product[DISK_PRODUCT_CHARACTERS + 1];
    char revision[DISK_REVISION_CHARACTERS + 1], serial[DISK_SERIAL_CHARACTERS_MAX + 1];
    uint8_t naa[DISK_NAA_BYTES_MAX];
    struct disk_unique_ids unique_ids;
    struct disk_origin origin;
    bool serial_ends_in_nul;
    uint8_t *designators; /* NULL unless they were configured */
    size_t designator_bytes;

    /* Of the configured names and block size. A disk that was only reopened has the same one. */
    uint32_t checksum;
    atomic_bool is_known;
    bool has_store_id;
    uint8_t store_id[CLUSTER_ID_BYTES];
};

#define DEFAULT_VENDOR "PENSTOCK"

/* False without memory. The caller frees `designators`. */
bool identity_init(struct disk_identity *identity, const struct block_disk_options *options);

/* Fills in what was not configured. It fails if the store is not the one that it was before. */
bool identity_bind(struct disk_identity *identity, const uint8_t *store_id, struct error *error);
