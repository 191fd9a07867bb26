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
