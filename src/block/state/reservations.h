/* Persistent reservations: their state, and the rules that change it. The rules are those of SPC-4
 * 5.13, which NVMe also follows. */
#pragma once

#include "block/registrant.h"

enum { REGISTRATIONS_MAX = 1024 };

/* These numbers are stored, so they are fixed. */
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

    /* These mark what a change has done to it, and are set only in a draft. */
    bool removed, preempted;
    unsigned events; /* a bit for each event that its nexus must get */
};

/* One allocation. A change is made on a draft, which has room for REGISTRATIONS_MAX. */
struct reservations {
    uint32_t generation;
    enum reservation_type type;
    bool persistent; /* through a loss of power, as a host asks with APTPL */
    size_t count;
    struct registration registrations[];
};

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

/* The conditions with which the reservation stops this registrant. */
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
