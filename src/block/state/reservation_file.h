/* The file in which a disk's reservations outlive the process. */
#pragma once

#include "base/error.h"
#include "block/state/reservations.h"

/* Both block. A missing file, or a NULL path, loads as an empty state. */
struct reservations *reservations_load(const char *path, struct error *error);
bool reservations_save(const char *path, const struct reservations *reservations,
                       struct error *error);

/* One registration's record, which the cluster's record uses too. */
enum { REGISTRATION_BYTES = 480 };
void registration_encode(uint8_t *record, const struct registration *registration); /* zeroed */
void registration_decode(const uint8_t *record, struct registration *registration);

/* This file, the cluster's record and announcements are each written in the oldest version that can
 * hold their registrations, so that earlier releases read all that they can understand. */
unsigned registration_version(const struct registration *registration);
unsigned reservations_version(const struct reservations *reservations); /* of those not removed */

static inline bool format_version_is_known(uint32_t version) {
    return version == 1 || version == 2;
}
