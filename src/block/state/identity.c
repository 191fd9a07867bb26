#include "block/state/identity.h"

#include "base/crc32c.h"
#include "base/text.h"
#include "scsi/wire.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { NAA_REGISTERED_EXTENDED = 6, MADE_BYTES_MAX = 8 + DISK_NAA_BYTES_MAX + UINT8_MAX };

/* The T10 designator has LIO's form, so that a disk which comes from there keeps it. */
static void make_designators(struct identity *identity) {
    uint8_t naa_bytes = identity->naa[0] >> 4 == NAA_REGISTERED_EXTENDED ? 16 : 8;
    uint8_t *next = identity->designators;
    put_be32(next, SCSI_CODE_SET_BINARY << 24 | SCSI_DESIGNATOR_NAA << 16 | naa_bytes);
    next = mempcpy(next + 4, identity->naa, naa_bytes);
    uint32_t t10_bytes =
        1U + (uint32_t)snprintf((char *)next + 4, UINT8_MAX, "%-8s%s:%s", identity->vendor,
                                identity->product, identity->serial);
    put_be32(next, SCSI_CODE_SET_ASCII << 24 | SCSI_DESIGNATOR_T10 << 16 | t10_bytes);
    identity->designator_bytes = 8U + naa_bytes + t10_bytes;
}

static void complete(struct identity *identity) {
    if (!identity->has_given_designators)
        make_designators(identity);
    atomic_store(&identity->is_known, true);
}

static void copy_setting(char *to, size_t size_bytes, const char *setting, const char *fallback) {
    text_copy(to, size_bytes, setting ? setting : fallback);
}

static uint32_t checksum_of(const struct identity *identity,
                            const struct block_disk_options *options) {
    uint32_t sum = crc32c_add(CRC32C_START, &identity->origin, sizeof identity->origin);
    sum = crc32c_add(sum, identity->serial, sizeof identity->serial);
    sum = crc32c_add(sum, identity->naa, sizeof identity->naa);
    return crc32c_add(sum, &options->block_bytes, sizeof options->block_bytes);
}

bool identity_init(struct identity *identity, const struct block_disk_options *options) {
    size_t given_bytes = min_size(options->designator_bytes, DISK_DESIGNATOR_BYTES_MAX);
    *identity = (struct identity){
        .serial_ends_in_nul = options->serial_ends_in_nul,
        .has_given_designators = given_bytes != 0,
        .designators = malloc(given_bytes ? given_bytes : MADE_BYTES_MAX),
        .designator_bytes = given_bytes,
    };
    if (!identity->designators)
        return false;
    if (given_bytes)
        memcpy(identity->designators, options->designators, given_bytes);
    copy_setting(identity->vendor, sizeof identity->vendor, options->vendor, DEFAULT_VENDOR);
    copy_setting(identity->product, sizeof identity->product, options->product, "DISK");
    copy_setting(identity->revision, sizeof identity->revision, options->revision, "1");
    copy_setting(identity->serial, sizeof identity->serial, options->serial, "");
    identity->origin = options->origin;
    memcpy(identity->naa, options->naa, sizeof identity->naa);
    identity->checksum = checksum_of(identity, options);
    if (!options->shared || (identity->serial[0] && identity->naa[0]))
        complete(identity);
    return true;
}

bool identity_bind(struct identity *identity, const uint8_t *store_id, struct error *error) {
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
    complete(identity);
    return true;
}
