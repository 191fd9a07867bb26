/* TransportIDs (SPC-4 7.6.4): how reservation commands name an initiator port. */
#pragma once

#include "block/registrant.h"

enum { TRANSPORT_ID_BYTES_MAX = 4 + NAME_BYTES_MAX + 20 };

/* Into zeroed memory. Returns the length. */
size_t transport_id_write(uint8_t *bytes, const struct registrant *id);

/* Replaces the host's half of `id`. Returns the length, or 0 if it is malformed. */
size_t transport_id_read(const uint8_t *bytes, size_t available_bytes, struct registrant *id);
