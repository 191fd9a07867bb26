/* The two formats that the gateways of a shared disk exchange. The record holds the disk's whole
 * state. An announcement says what the latest change to it means for hosts. */
#pragma once

#include "block/state/draft.h"

/* The caller frees what is encoded, which is NULL without memory. */
uint8_t *record_encode(const struct draft *draft, size_t *length_bytes);
bool record_decode(const struct cluster_record *record, struct draft *draft, struct error *error);

uint8_t *announcement_encode(const struct draft *draft, size_t *length_bytes);
void announcement_decode(const uint8_t *bytes, size_t length_bytes, struct draft *draft);
