#include "block/state/identity.h"

#include "base/crc32c.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void copy_setting(char *to, size_t size_bytes, const char *setting, const char *fallback) {
    text_copy(to, size_bytes, setting ? setting : fallback);
}

static uint32_t checksum_of(const struct disk_identity *identity,
                            const struct block_disk_options *options) {
    uint32_t sum = crc32c_add(CRC32C_START, &identity->origin, sizeof identity->origin);
    sum = crc32c_add(sum, identity->serial, sizeof identity->serial);
    sum = crc32c_add(sum, identity->naa, sizeof identity->naa);
    sum = crc32c_add(sum, &identity->unique_ids, sizeof identity->unique_ids);
    return crc32c_add(sum, &options->block_bytes, sizeof options->block_bytes);
}

bool identity_init(struct disk_identity *identity, const struct block_disk_options *options) {
    size_t given_bytes = min_size(options->designator_bytes, DISK_DESIGNATOR_BYTES_MAX);
    *identity = (struct disk_identity){
        .serial_ends_in_nul = options->serial_ends_in_nul,
        .designator_bytes = given_bytes,
    };
    if (given_bytes) {
        identity->designators = malloc(given_bytes);
        if (!identity->designators)
            return false;
        memcpy(identity->designators, options->designators, given_bytes);
    }
    copy_setting(identity->vendor, sizeof identity->vendor, options->vendor, DEFAULT_VENDOR);
    copy_setting(identity->product, sizeof identity->product, options->product, "DISK");
    copy_setting(identity->revision, sizeof identity->revision, options->revision, "1");
    copy_setting(identity->serial, sizeof identity->serial, options->serial, "");
    identity->unique_ids = options->unique_ids;
    identity->origin = options->origin;
    memcpy(identity->naa, options->naa, sizeof identity->naa);
    identity->checksum = checksum_of(identity, options);
    if (!options->shared || (identity->serial[0] && identity->naa[0]))
        atomic_store(&identity->is_known, true);
    return true;
}

bool identity_bind(struct disk_identity *identity, const uint8_t *store_id, struct error *error) {
    if (identity->has_store_id)
        return memcmp(identity->store_id, store_id, CLUSTER_ID_BYTES) == 0 ||
               fail(error, ESTALE,
                    "its image has been replaced by another; restart the server to serve that one");
    identity->has_store_id = true;
    memcpy(identity->store_id, store_id, CLUSTER_ID_BYTES);
    if (atomic_load(&identity->is_known))
        return true;
    if (!identity->serial[0])
        (void)snprintf(identity->serial, sizeof identity->serial, "%016" PRIx64 "%016" PRIx64,
                       get_be64(store_id), get_be64(store_id + 8));
    if (!identity->naa[0]) {
        memcpy(identity->naa, store_id, DISK_NAA_BYTES_MAX);
        put_be32(identity->naa, OWN_NAA_PREFIX | (store_id[3] & 0x0fU));
    }
    atomic_store(&identity->is_known, true);
    return true;
}
