/* Persistent reservations (SPC-4 5.13): their state, the rules that change it, and its file. */
#pragma once

#include "block/state/disk_state.h"

enum { REGISTRATIONS_MAX = 1024 };

enum reservation_type {
    UNRESERVED = 0,
    WRITE_EXCLUSIVE = 1,
    EXCLUSIVE_ACCESS = 3,
    WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 5,
    EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 6,
    WRITE_EXCLUSIVE_ALL_REGISTRANTS = 7,
    EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 8,
};

struct registration {
    struct registrant id;
    uint64_t key;
    bool holds; /* under the types that have a single holder */

    /* Only in a draft. */
    bool removed, preempted;
    unsigned events; /* a bit for each that its nexus is owed */
};

/* One allocation. A change is made on a draft, which has room for REGISTRATIONS_MAX. */
struct reservations {
    uint32_t generation;
    enum reservation_type type;
    bool persistent; /* APTPL */
    size_t count;
    struct registration registrations[];
};

/* reservations.c */

bool reservation_type_is_valid(unsigned type);

static inline bool type_has_many_holders(enum reservation_type type) {
    return type >= WRITE_EXCLUSIVE_ALL_REGISTRANTS;
}

static inline bool type_admits_registrants(enum reservation_type type) {
    return type >= WRITE_EXCLUSIVE_REGISTRANTS_ONLY;
}

static inline bool registration_holds(const struct reservations *reservations,
                                      const struct registration *registration) {
    return registration->holds || type_has_many_holders(reservations->type);
}

/* Each returns NULL if there is none. */
struct registration *reservations_find(struct reservations *reservations,
                                       const struct registrant *id);
struct registration *reservations_holder(struct reservations *reservations);

unsigned reservations_conditions(struct reservations *reservations, const struct registrant *id);

/* A draft without its marks and removed registrations. NULL without memory. */
struct reservations *reservations_copy(const struct reservations *draft);

/* The rules. Each works on a draft, for a nexus whose key has been checked. */

enum reservation_result {
    RESERVATION_DONE,
    RESERVATION_CONFLICT,
    RESERVATION_FULL,
    RESERVATION_ZERO_KEY,
    RESERVATION_WRONG_TYPE,
};

/* Adds, changes or, with a key of zero, removes a registration. */
enum reservation_result draft_register(struct reservations *draft, const struct registrant *id,
                                       uint64_t key);
enum reservation_result draft_reserve(struct reservations *draft, struct registration *own,
                                      enum reservation_type type);
enum reservation_result draft_release(struct reservations *draft, struct registration *own,
                                      enum reservation_type type);
enum reservation_result draft_preempt(struct reservations *draft, struct registration *own,
                                      enum reservation_type type, uint64_t victim_key);
enum reservation_result draft_move(struct reservations *draft, struct registration *own,
                                   const struct registrant *to, uint64_t key);
void draft_clear(struct reservations *draft, const struct registration *own); /* or NULL */

/* reservation_file.c */

/* A missing file, or a NULL path, gives an empty state. Blocks. */
struct reservations *reservations_load(const char *path, struct error *error);

bool reservations_save(const char *path, const struct reservations *reservations,
                       struct error *error);

enum { REGISTRATION_BYTES = 480 };
void registration_encode(uint8_t *record, const struct registration *registration); /* zeroed */
void registration_decode(const uint8_t *record, struct registration *registration);

/* transport_id.c: how SPC-4 names a host port. */

enum { TRANSPORT_ID_BYTES_MAX = 4 + NAME_BYTES_MAX + 20 };

/* Into zeroed memory. Returns the length. */
size_t transport_id_write(uint8_t *bytes, const struct registrant *id);

/* Replaces the host's half of `id`. Returns the length, or 0 if it is malformed. */
size_t transport_id_read(const uint8_t *bytes, size_t available_bytes, struct registrant *id);
