/* docs/internals/formats.md gives the format. */
#include "block/state/reservation_file.h"

#include "base/crc32c.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>

#define MAGIC "PSTKRESV"

enum {
    HEADER_VERSION = 8,
    HEADER_TYPE = 12,
    HEADER_BYTES = 16,

    RECORD_PORT = 8,
    RECORD_FLAGS = 10,
    RECORD_GATEWAY = 11,
    RECORD_ID = 16,
    RECORD_HOST_NAME = 32,
    RECORD_TARGET_NAME = 256,

    FLAG_HOLDS = 1,
    FLAG_UNIQUE_ID = 2,
    FLAG_ANY_ID = 4,
    FLAG_SPANS_PORTS = 8,
    FLAG_WHOLE_HOST = 16,

    FILE_BYTES_MAX = HEADER_BYTES + REGISTRATIONS_MAX * REGISTRATION_BYTES + CRC32C_BYTES,
};
_Static_assert(REGISTRATION_BYTES - RECORD_TARGET_NAME == NAME_BYTES_MAX, "the format is fixed");

/* A reader of version 1 ignores the flags that it does not know. It would take such a registrant
 * for an iSCSI host, and store it again as one. */
unsigned registration_version(const struct registration *registration) {
    const struct registrant *id = &registration->id;
    return id->kind == REGISTRANT_WHOLE_HOST || id->spans_ports ? 2 : 1;
}

unsigned reservations_version(const struct reservations *reservations) {
    unsigned version = 1;
    for (size_t i = 0; i < reservations->count; i++)
        if (!reservations->registrations[i].removed)
            version = max32(version, registration_version(&reservations->registrations[i]));
    return version;
}

static enum registrant_kind kind_of(unsigned flags) {
    if (flags & FLAG_WHOLE_HOST)
        return REGISTRANT_WHOLE_HOST;
    return flags & FLAG_UNIQUE_ID ? REGISTRANT_UNIQUE_ID : REGISTRANT_NAMED_HOST;
}

void registration_encode(uint8_t *record, const struct registration *registration) {
    const struct registrant *id = &registration->id;
    put_be64(record, registration->key);
    put_be16(record + RECORD_PORT, id->relative_port);
    record[RECORD_FLAGS] = (uint8_t)(registration->holds * FLAG_HOLDS |
                                     (id->kind == REGISTRANT_UNIQUE_ID) * FLAG_UNIQUE_ID |
                                     (id->kind == REGISTRANT_WHOLE_HOST) * FLAG_WHOLE_HOST |
                                     id->any_id * FLAG_ANY_ID | id->spans_ports * FLAG_SPANS_PORTS);
    record[RECORD_GATEWAY] = id->gateway;
    memcpy(record + RECORD_ID, id->id, REGISTRANT_ID_BYTES);
    memcpy(record + RECORD_HOST_NAME, id->host_name, NAME_BYTES_MAX);
    memcpy(record + RECORD_TARGET_NAME, id->target_name, NAME_BYTES_MAX);
}

void registration_decode(const uint8_t *record, struct registration *registration) {
    *registration = (struct registration){0}; /* which terminates the names */
    struct registrant *id = &registration->id;
    registration->key = get_be64(record);
    registration->holds = record[RECORD_FLAGS] & FLAG_HOLDS;
    id->relative_port = get_be16(record + RECORD_PORT);
    id->gateway = record[RECORD_GATEWAY];
    id->kind = kind_of(record[RECORD_FLAGS]);
    id->any_id = record[RECORD_FLAGS] & FLAG_ANY_ID;
    id->spans_ports = record[RECORD_FLAGS] & FLAG_SPANS_PORTS;
    memcpy(id->id, record + RECORD_ID, REGISTRANT_ID_BYTES);
    memcpy(id->host_name, record + RECORD_HOST_NAME, NAME_BYTES_MAX - 1);
    memcpy(id->target_name, record + RECORD_TARGET_NAME, NAME_BYTES_MAX - 1);
}

bool reservations_save(const char *path, const struct reservations *reservations,
                       struct error *error) {
    size_t body_bytes = HEADER_BYTES + reservations->count * REGISTRATION_BYTES;
    uint8_t *file = calloc(1, body_bytes + CRC32C_BYTES);
    if (!file)
        return fail(error, ENOMEM, "no memory to write %s", path);
    memcpy(file, MAGIC, sizeof MAGIC);
    put_be32(file + HEADER_VERSION, reservations_version(reservations));
    put_be32(file + HEADER_TYPE, reservations->type);
    for (size_t i = 0; i < reservations->count; i++)
        registration_encode(file + HEADER_BYTES + i * REGISTRATION_BYTES,
                            &reservations->registrations[i]);
    crc32c_store(file + body_bytes, crc32c_add(CRC32C_START, file, body_bytes));
    bool is_saved = state_file_replace(path, file, body_bytes + CRC32C_BYTES, error);
    free(file);
    return is_saved;
}

static bool fail_damaged(const char *path, struct error *error) {
    return fail(error, EILSEQ,
                "its reservation file %s is damaged; restore it, or delete it once no host "
                "depends on being fenced",
                path);
}

static bool check_file(const char *path, const uint8_t *file, size_t length_bytes,
                       struct error *error) {
    if (length_bytes < HEADER_BYTES + CRC32C_BYTES || memcmp(file, MAGIC, HEADER_VERSION) != 0)
        return fail_damaged(path, error);
    size_t body_bytes = length_bytes - CRC32C_BYTES;
    if (!crc32c_matches(file + body_bytes, crc32c_add(CRC32C_START, file, body_bytes)))
        return fail_damaged(path, error);
    if (!format_version_is_known(get_be32(file + HEADER_VERSION)))
        return fail(error, ENOTSUP,
                    "its reservation file %s has version %u; run the newer Penstock that wrote it",
                    path, get_be32(file + HEADER_VERSION));
    uint32_t type = get_be32(file + HEADER_TYPE);
    if ((body_bytes - HEADER_BYTES) % REGISTRATION_BYTES ||
        (type && !reservation_type_is_valid(type)))
        return fail_damaged(path, error);
    return true;
}

/* `file` is NULL or has been checked. */
static struct reservations *decode(const uint8_t *file, size_t length_bytes, struct error *error) {
    size_t count = file ? (length_bytes - HEADER_BYTES) / REGISTRATION_BYTES : 0;
    struct reservations *reservations =
        calloc(1, sizeof *reservations + count * sizeof(struct registration));
    if (!reservations)
        fail(error, ENOMEM, "no memory for its reservations");
    if (!reservations || !file)
        return reservations;
    reservations->type = get_be32(file + HEADER_TYPE);
    reservations->persistent = true;
    reservations->count = count;
    for (size_t i = 0; i < count; i++)
        registration_decode(file + HEADER_BYTES + i * REGISTRATION_BYTES,
                            &reservations->registrations[i]);
    return reservations;
}

struct reservations *reservations_load(const char *path, struct error *error) {
    if (!path)
        return decode(NULL, 0, error);
    size_t length_bytes = 0;
    uint8_t *file = (uint8_t *)state_file_read(path, FILE_BYTES_MAX, &length_bytes, error);
    if (!file && error->code == EFBIG)
        fail_damaged(path, error);
    if (!file)
        return error->code == ENOENT ? decode(NULL, 0, error) : NULL;
    struct reservations *reservations =
        check_file(path, file, length_bytes, error) ? decode(file, length_bytes, error) : NULL;
    free(file);
    return reservations;
}
