/* docs/internals/formats.md gives both formats. */
#include "block/state/cluster_record.h"

#include "base/crc32c.h"
#include "block/state/reservation_file.h"

#include <errno.h>
#include <stdlib.h>

#define MAGIC "PSTKSHRD"

enum {
    HEADER_VERSION = 8,
    HEADER_GENERATION = 12,
    HEADER_TYPE = 16,
    HEADER_FLAGS = 17,
    HEADER_GROUP_COUNT = 18,
    HEADER_RESERVER = 20,
    HEADER_BYTES = HEADER_RESERVER + REGISTRATION_BYTES,
    GROUP_BYTES = 4,

    FLAG_PERSISTENT = 0x01,
    FLAG_RESERVED = 0x02,
    FLAG_EXTENDED_ERRORS = 0x04,
    FLAG_WRITE_PROTECTED = 0x08,
    FLAG_CACHE_DISABLED = 0x10,
    GROUP_PREFERRED = 0x80,

    NOTICE_VERSION = 0,
    NOTICE_FLAGS = 1,
    NOTICE_EVENTS = 2,
    NOTICE_BYTES = 4,
    NOTICE_ABORTS_ALL = 0x01,
    NOTICE_ABORTS_PREEMPTED = 0x02,
};

static uint8_t flags_of(const struct draft *draft) {
    return (uint8_t)(draft->reservations->persistent * FLAG_PERSISTENT |
                     draft->is_reserved * FLAG_RESERVED |
                     draft->settings.extended_errors * FLAG_EXTENDED_ERRORS |
                     draft->settings.write_protected * FLAG_WRITE_PROTECTED |
                     draft->settings.cache_disabled * FLAG_CACHE_DISABLED);
}

uint8_t *record_encode(const struct draft *draft, size_t *length_bytes) {
    const struct reservations *reservations = draft->reservations;
    uint8_t *bytes = calloc(1, HEADER_BYTES + draft->group_count * GROUP_BYTES +
                                   reservations->count * REGISTRATION_BYTES + CRC32C_BYTES);
    if (!bytes)
        return NULL;
    memcpy(bytes, MAGIC, sizeof MAGIC);
    put_be32(bytes + HEADER_VERSION, reservations_version(reservations));
    put_be32(bytes + HEADER_GENERATION, reservations->generation);
    bytes[HEADER_TYPE] = (uint8_t)reservations->type;
    bytes[HEADER_FLAGS] = flags_of(draft);
    put_be16(bytes + HEADER_GROUP_COUNT, (uint16_t)draft->group_count);
    registration_encode(bytes + HEADER_RESERVER, &(struct registration){.id = draft->reserver});
    uint8_t *next = bytes + HEADER_BYTES;
    for (size_t i = 0; i < draft->group_count; i++, next += GROUP_BYTES) {
        const struct group_state *group = &draft->groups[i];
        put_be16(next, group->id);
        next[2] = (uint8_t)((group->preferred ? GROUP_PREFERRED : 0U) | group->state);
        next[3] = (uint8_t)group->cause;
    }
    for (size_t i = 0; i < reservations->count; i++) {
        if (reservations->registrations[i].removed)
            continue;
        registration_encode(next, &reservations->registrations[i]);
        next += REGISTRATION_BYTES;
    }
    crc32c_store(next, crc32c_add(CRC32C_START, bytes, (size_t)(next - bytes)));
    *length_bytes = (size_t)(next - bytes) + CRC32C_BYTES;
    return bytes;
}

static bool fail_damaged(struct error *error) {
    return fail(error, EILSEQ,
                "the state that its gateways share is damaged; restore it, or remove it once no "
                "host depends on being fenced");
}

static bool check_record(const uint8_t *bytes, size_t length_bytes, struct error *error) {
    if (length_bytes < HEADER_GENERATION + CRC32C_BYTES ||
        memcmp(bytes, MAGIC, HEADER_VERSION) != 0)
        return fail_damaged(error);
    size_t body_bytes = length_bytes - CRC32C_BYTES;
    if (!crc32c_matches(bytes + body_bytes, crc32c_add(CRC32C_START, bytes, body_bytes)))
        return fail_damaged(error);
    if (!format_version_is_known(get_be32(bytes + HEADER_VERSION)))
        return fail(error, ENOTSUP,
                    "the state that its gateways share has version %u; upgrade this gateway",
                    get_be32(bytes + HEADER_VERSION));
    if (body_bytes < HEADER_BYTES)
        return fail_damaged(error);
    size_t group_count = get_be16(bytes + HEADER_GROUP_COUNT);
    size_t list_bytes = body_bytes - HEADER_BYTES - group_count * GROUP_BYTES;
    if (group_count > DRAFT_GROUPS_MAX || list_bytes % REGISTRATION_BYTES ||
        list_bytes / REGISTRATION_BYTES > REGISTRATIONS_MAX ||
        (bytes[HEADER_TYPE] && !reservation_type_is_valid(bytes[HEADER_TYPE])))
        return fail_damaged(error);
    return true;
}

static void decode_header(const uint8_t *bytes, struct draft *draft) {
    unsigned flags = bytes[HEADER_FLAGS];
    struct registration reserver;
    registration_decode(bytes + HEADER_RESERVER, &reserver);
    draft->reservations->generation = get_be32(bytes + HEADER_GENERATION);
    draft->reservations->type = bytes[HEADER_TYPE];
    draft->reservations->persistent = flags & FLAG_PERSISTENT;
    draft->is_reserved = flags & FLAG_RESERVED;
    draft->reserver = reserver.id;
    draft->settings = (struct host_settings){.extended_errors = flags & FLAG_EXTENDED_ERRORS,
                                             .write_protected = flags & FLAG_WRITE_PROTECTED,
                                             .cache_disabled = flags & FLAG_CACHE_DISABLED};
    draft->group_count = get_be16(bytes + HEADER_GROUP_COUNT);
}

bool record_decode(const struct cluster_record *record, struct draft *draft, struct error *error) {
    struct reservations *reservations = draft->reservations;
    *reservations = (struct reservations){0};
    *draft = (struct draft){.reservations = reservations};
    if (!record->generation)
        return true;
    if (!check_record(record->bytes, record->length_bytes, error))
        return false;
    decode_header(record->bytes, draft);
    const uint8_t *next = record->bytes + HEADER_BYTES;
    for (size_t i = 0; i < draft->group_count; i++, next += GROUP_BYTES)
        draft->groups[i] = (struct group_state){get_be16(next), next[2] & 0x0f,
                                                next[2] & GROUP_PREFERRED, next[3]};
    for (; next + CRC32C_BYTES < record->bytes + record->length_bytes; next += REGISTRATION_BYTES)
        registration_decode(next, &reservations->registrations[reservations->count++]);
    return true;
}

/* It has one notice for all hosts, and then a notice and a record for each registration that the
 * change has marked. */
uint8_t *announcement_encode(const struct draft *draft, size_t *length_bytes) {
    const struct reservations *reservations = draft->reservations;
    uint8_t *bytes =
        calloc(1, NOTICE_BYTES + reservations->count * (NOTICE_BYTES + REGISTRATION_BYTES));
    if (!bytes)
        return NULL;
    bytes[NOTICE_VERSION] = 1;
    bytes[NOTICE_FLAGS] = (uint8_t)(draft->notice.aborts_all * NOTICE_ABORTS_ALL |
                                    draft->notice.aborts_preempted * NOTICE_ABORTS_PREEMPTED);
    put_be16(bytes + NOTICE_EVENTS, (uint16_t)draft->notice.events);
    uint8_t *next = bytes + NOTICE_BYTES;
    for (size_t i = 0; i < reservations->count; i++) {
        const struct registration *registration = &reservations->registrations[i];
        if (!registration->events && !registration->preempted)
            continue;
        bytes[NOTICE_VERSION] =
            (uint8_t)max32(bytes[NOTICE_VERSION], registration_version(registration));
        next[NOTICE_FLAGS] = registration->preempted;
        put_be16(next + NOTICE_EVENTS, (uint16_t)registration->events);
        registration_encode(next + NOTICE_BYTES, registration);
        next += NOTICE_BYTES + REGISTRATION_BYTES;
    }
    *length_bytes = (size_t)(next - bytes);
    return bytes;
}

/* An announcement that cannot be read is treated as a reset. A reset aborts every task, so it is
 * at least as strict as whatever the sender meant. */
void announcement_decode(const uint8_t *bytes, size_t length_bytes, struct draft *draft) {
    enum { ENTRY_BYTES = NOTICE_BYTES + REGISTRATION_BYTES };
    struct reservations *reservations = draft->reservations;
    if (!length_bytes)
        return;
    if (!format_version_is_known(bytes[NOTICE_VERSION]) ||
        length_bytes % ENTRY_BYTES != NOTICE_BYTES ||
        length_bytes / ENTRY_BYTES > REGISTRATIONS_MAX) {
        draft->notice = (struct notice){1U << EVENT_DISK_RESET, .aborts_all = true};
        return;
    }
    draft->notice =
        (struct notice){get_be16(bytes + NOTICE_EVENTS), bytes[NOTICE_FLAGS] & NOTICE_ABORTS_ALL,
                        bytes[NOTICE_FLAGS] & NOTICE_ABORTS_PREEMPTED};
    for (size_t offset = NOTICE_BYTES; offset < length_bytes; offset += ENTRY_BYTES) {
        struct registration *registration = &reservations->registrations[reservations->count++];
        registration_decode(bytes + offset + NOTICE_BYTES, registration);
        registration->preempted = bytes[offset + NOTICE_FLAGS];
        registration->events = get_be16(bytes + offset + NOTICE_EVENTS);
    }
}
