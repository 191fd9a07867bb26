/* The identifiers of a namespace. Hosts store them, so their derivation may never change. */
#pragma once

#include "block/disk.h"

/* The configured ones if there are any, and otherwise a UUID and an NGUID made from the NAA. */
struct disk_unique_ids nvme_unique_ids(const struct disk_unique_ids *configured,
                                       const uint8_t naa[DISK_NAA_BYTES_MAX]);
