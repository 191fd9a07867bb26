#include "server/disks/identity.h"

#include "base/bytes.h"
#include "base/random.h"
#include "base/text.h"
#include "nvme/target/unique_ids.h"
#include "server/runtime/state.h"

/* The newer interface loads a whole provider, which costs megabytes, and can fail. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

enum { SERIAL_BYTES = 16 };

void derive_digest(uint8_t digest[DIGEST_BYTES], const char *purpose, const uint8_t *server_id,
                   const char *text) {
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, purpose, strlen(purpose) + 1);
    if (server_id)
        SHA256_Update(&context, server_id, SERVER_ID_BYTES);
    SHA256_Update(&context, text, strlen(text));
    SHA256_Final(digest, &context);
}

struct hexadecimal_text naa_text(const uint8_t *naa) {
    return hexadecimal_text(naa, naa[0] >> 4 == 6 ? DISK_NAA_BYTES_MAX : DISK_NAA_BYTES_MAX / 2);
}

static void derive_naa(struct derived_identity *identity) {
    uint8_t digest[DIGEST_BYTES];
    derive_digest(digest, "naa", NULL, identity->serial);
    memcpy(identity->naa, digest, sizeof identity->naa);
    put_be32(identity->naa, OWN_NAA_PREFIX | (digest[3] & 0x0fU));
}

struct derived_identity identify_disk(const struct config_disk *disk, const uint8_t *server_id) {
    struct derived_identity identity;
    memcpy(identity.naa, disk->options.naa, sizeof identity.naa);
    if (disk->serial.text) {
        text_copy(identity.serial, sizeof identity.serial, disk->serial.text);
    } else if (disk->naa.text) {
        text_copy(identity.serial, sizeof identity.serial, naa_text(identity.naa).text);
    } else {
        uint8_t digest[DIGEST_BYTES];
        if (disk->kind == DISK_RAM)
            random_secret(digest, SERIAL_BYTES);
        else
            derive_digest(digest, "serial", server_id, disk->name.text);
        text_copy(identity.serial, sizeof identity.serial,
                  hexadecimal_text(digest, SERIAL_BYTES).text);
    }
    if (!disk->naa.text)
        derive_naa(&identity);
    identity.unique_ids = nvme_unique_ids(&disk->options.unique_ids, identity.naa);
    return identity;
}

static void add_unique_id(json_t *disk, const char *key, const uint8_t *id, size_t id_bytes) {
    json_set_text(disk, key,
                  is_all_zero(id, id_bytes) ? NULL : hexadecimal_text(id, id_bytes).text);
}

void identity_add_to_json(json_t *entry, const struct config_disk *config,
                          const struct derived_identity *identity) {
    bool is_known = !identity_comes_from_store(config);
    const struct disk_unique_ids *ids =
        is_known ? &identity->unique_ids : &config->options.unique_ids;
    struct hexadecimal_text naa = naa_text(identity->naa);
    json_set_text(entry, "serial", is_known ? identity->serial : NULL);
    json_set_text(entry, "naa", is_known ? naa.text : NULL);
    add_unique_id(entry, "uuid", ids->uuid, sizeof ids->uuid);
    add_unique_id(entry, "nguid", ids->nguid, sizeof ids->nguid);
    add_unique_id(entry, "eui64", ids->eui64, sizeof ids->eui64);
}

struct disk_origin identify_origin(const struct config_disk *disk, const uint8_t *server_id) {
    uint8_t server[DIGEST_BYTES], place[DIGEST_BYTES];
    derive_digest(server, "origin", server_id, "");
    if (disk->kind == DISK_RAM)
        random_secret(place, sizeof place);
    else
        derive_digest(place, "origin", server_id,
                      disk->kind == DISK_RBD ? disk->rbd.text : disk->normalized_location);
    return (struct disk_origin){get_be32(server), get_be32(place)};
}

uint64_t identify_srp_target(const struct config_target *target, const uint8_t *server_id) {
    if (target->guid)
        return target->guid;
    uint8_t digest[DIGEST_BYTES];
    derive_digest(digest, "srp_guid", server_id, target->name.text);
    digest[0] = 0x02; /* a locally administered EUI-64 */
    return get_be64(digest);
}
