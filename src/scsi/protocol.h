/* The transport protocols that carry SCSI. Each is one bit of a portal's `protocols`. */
#pragma once

#include <stddef.h>

enum scsi_protocol { PROTOCOL_ISCSI = 1, PROTOCOL_ISER = 2, PROTOCOL_SRP = 4 };

enum { SCSI_LUN_MAX = 16383 }; /* the highest that flat space addressing can express */

/* The `cannot_authenticate` argument of catalog_admit for a protocol. */
static inline const char *scsi_cannot_authenticate(enum scsi_protocol protocol) {
    return protocol == PROTOCOL_SRP ? "its entry requires CHAP, which SRP lacks" : NULL;
}
