#include "nvme/target/unique_ids.h"

#include "base/bytes.h"
#include "base/hash/digest.h"

/* The UUID is of version 8, so that it cannot be mistaken for one that was made in another way. */
struct disk_unique_ids nvme_unique_ids(const struct disk_unique_ids *configured,
                                       const uint8_t naa[DISK_NAA_BYTES_MAX]) {
    struct disk_unique_ids ids = *configured;
    if (!is_all_zero((const uint8_t *)&ids, sizeof ids))
        return ids;
    uint8_t digest[SHA256_BYTES];
    sha256_digest(digest, naa, DISK_NAA_BYTES_MAX);
    memcpy(ids.nguid, naa, sizeof ids.nguid);
    memcpy(ids.uuid, digest, sizeof ids.uuid);
    ids.uuid[6] = (ids.uuid[6] & 0x0f) | 0x80;
    ids.uuid[8] = (ids.uuid[8] & 0x3f) | 0x80;
    return ids;
}
