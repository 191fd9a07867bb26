/* The identities that hosts see. Hosts store them, so no derivation here may ever change. */
#pragma once

#include "base/json.h"
#include "config/config.h"

enum { DIGEST_BYTES = 32 };

struct derived_identity {
    char serial[DISK_SERIAL_CHARACTERS_MAX + 1];
    uint8_t naa[DISK_NAA_BYTES_MAX];
    struct disk_unique_ids unique_ids;
};

/* `server_id` has SERVER_ID_BYTES. */
struct derived_identity identify_disk(const struct config_disk *disk, const uint8_t *server_id);

/* A Ceph disk with no configured identity takes one from its image, so that all gateways agree.
 * Hosts then never see the result of identify_disk. */
static inline bool identity_comes_from_store(const struct config_disk *disk) {
    return disk->kind == DISK_RBD && !disk->serial.text && !disk->naa.text;
}

/* Sets the members that hold a disk's identifiers, to null for those that it lacks. */
void identity_add_to_json(json_t *entry, const struct config_disk *config,
                          const struct derived_identity *identity);

/* Identifies the server and the place that hold a disk's data. A RAM disk gets a new origin each
 * time, because its content is new too. */
struct disk_origin identify_origin(const struct config_disk *disk, const uint8_t *server_id);

uint64_t identify_srp_target(const struct config_target *target, const uint8_t *server_id);

/* SHA-256 of `purpose` with its terminator, the server id unless that is NULL, and `text`. */
void derive_digest(uint8_t digest[DIGEST_BYTES], const char *purpose, const uint8_t *server_id,
                   const char *text);

/* 16 bytes for an NAA of type 6, and 8 for the other types. */
struct hexadecimal_text naa_text(const uint8_t *naa);
