/* The identities that hosts see. Hosts store them, so no derivation here may ever change. */
#pragma once

#include "config/config.h"

enum { DIGEST_BYTES = 32 };

struct disk_identity {
    char serial[DISK_SERIAL_CHARACTERS_MAX + 1];
    uint8_t naa[DISK_NAA_BYTES_MAX];
};

/* `server_id` has SERVER_ID_BYTES. */
struct disk_identity identify_disk(const struct config_disk *disk, const uint8_t *server_id);

/* Then the device server takes it from the image, and identify_disk's is not shown to hosts. */
static inline bool identity_comes_from_store(const struct config_disk *disk) {
    return disk->kind == DISK_RBD && !disk->serial.text && !disk->naa.text;
}

/* New each time for a RAM disk, whose content is. */
struct disk_origin identify_origin(const struct config_disk *disk, const uint8_t *server_id);

uint64_t identify_srp_target(const struct config_target *target, const uint8_t *server_id);

/* SHA-256 of `purpose` with its terminator, the server id unless that is NULL, and `text`. */
void derive_digest(uint8_t digest[DIGEST_BYTES], const char *purpose, const uint8_t *server_id,
                   const char *text);

struct hexadecimal_text {
    char text[2 * DIGEST_BYTES + 1];
};

/* In lower case, of at most DIGEST_BYTES. */
struct hexadecimal_text hexadecimal_text(const uint8_t *bytes, size_t length_bytes);
struct hexadecimal_text naa_text(const uint8_t *naa);
