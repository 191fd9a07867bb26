#include "block/state/reservations.h"

#include "block/result.h"
#include "block/state/conditions.h"

#include <stdlib.h>

#define each_registration(name, reservations)                          \
    for (struct registration * (name) = (reservations)->registrations; \
         (name) < (reservations)->registrations + (reservations)->count; (name)++)

bool reservation_type_is_valid(unsigned type) {
    return type == WRITE_EXCLUSIVE || type == EXCLUSIVE_ACCESS ||
           (type >= WRITE_EXCLUSIVE_REGISTRANTS_ONLY && type <= EXCLUSIVE_ACCESS_ALL_REGISTRANTS);
}

/* A registration of the very nexus beats one that was made for every port of its host. */
struct registration *reservations_find(struct reservations *reservations,
                                       const struct registrant *id) {
    struct registration *found = NULL;
    each_registration (registration, reservations) {
        if (!registration->removed && registrant_covers(&registration->id, id) &&
            (!found || found->id.any_id))
            found = registration;
    }
    return found;
}

struct registration *reservations_holder(struct reservations *reservations) {
    each_registration (registration, reservations) {
        if (registration->holds)
            return registration;
    }
    return NULL;
}

unsigned reservations_conditions(struct reservations *reservations, const struct registrant *id) {
    enum reservation_type type = reservations->type;
    if (type == UNRESERVED)
        return 0;
    const struct registration *own = reservations_find(reservations, id);
    if (own && (own->holds || type_admits_registrants(type)))
        return 0;
    bool excludes_reads = type == EXCLUSIVE_ACCESS || type == EXCLUSIVE_ACCESS_REGISTRANTS_ONLY ||
                          type == EXCLUSIVE_ACCESS_ALL_REGISTRANTS;
    return STOP_WRITE_EXCLUDED | (excludes_reads ? STOP_ACCESS_EXCLUDED : 0);
}

struct reservations *reservations_copy(const struct reservations *draft) {
    struct reservations *copy = malloc(sizeof *copy + draft->count * sizeof(struct registration));
    if (!copy)
        return NULL;
    *copy = *draft;
    copy->count = 0;
    for (size_t i = 0; i < draft->count; i++) {
        const struct registration *kept = &draft->registrations[i];
        if (!kept->removed)
            copy->registrations[copy->count++] =
                (struct registration){.id = kept->id, .key = kept->key, .holds = kept->holds};
    }
    return copy;
}

static void raise_for_others(struct reservations *draft, const struct registration *own,
                             enum block_event event) {
    each_registration (registration, draft) {
        if (registration != own && !registration->removed)
            registration->events |= 1U << event;
    }
}

/* UNRESERVED releases. */
static void set_holder(struct reservations *draft, const struct registration *holder,
                       enum reservation_type type) {
    draft->type = type;
    each_registration (registration, draft) {
        registration->holds = registration == holder && type && !type_has_many_holders(type);
    }
}

static void release(struct reservations *draft, const struct registration *own) {
    if (type_admits_registrants(draft->type))
        raise_for_others(draft, own, EVENT_RESERVATIONS_RELEASED);
    set_holder(draft, NULL, UNRESERVED);
}

/* A reservation ends with its last holder. */
static void release_if_abandoned(struct reservations *draft) {
    each_registration (registration, draft) {
        if (!registration->removed && registration_holds(draft, registration))
            return;
    }
    release(draft, NULL);
}

enum reservation_result draft_register(struct reservations *draft, const struct registrant *id,
                                       uint64_t key) {
    struct registration *registration = reservations_find(draft, id);
    if (registration && key) {
        registration->key = key;
    } else if (registration) {
        registration->removed = true;
        release_if_abandoned(draft);
    } else if (key && draft->count == REGISTRATIONS_MAX) {
        return RESERVATION_FULL;
    } else if (key) {
        draft->registrations[draft->count++] = (struct registration){.id = *id, .key = key};
    }
    return RESERVATION_DONE;
}

enum reservation_result draft_reserve(struct reservations *draft, struct registration *own,
                                      enum reservation_type type) {
    if (draft->type && (draft->type != type || !registration_holds(draft, own)))
        return RESERVATION_CONFLICT;
    set_holder(draft, own, type);
    return RESERVATION_DONE;
}

enum reservation_result draft_release(struct reservations *draft, struct registration *own,
                                      enum reservation_type type) {
    if (!registration_holds(draft, own))
        return RESERVATION_DONE;
    if (draft->type != type)
        return RESERVATION_WRONG_TYPE;
    release(draft, own);
    return RESERVATION_DONE;
}

enum reservation_result draft_preempt(struct reservations *draft, struct registration *own,
                                      enum reservation_type type, uint64_t victim_key) {
    const struct registration *holder = reservations_holder(draft);
    /* Preempting the holder takes its reservation. Where all registrants hold it, a key of zero
     * stands for them all. Any other key only removes registrations. */
    bool takes_over = holder && holder->key == victim_key;
    if (type_has_many_holders(draft->type))
        takes_over = !victim_key;
    if (!takes_over && !victim_key)
        return RESERVATION_ZERO_KEY;
    if (takes_over && !reservation_type_is_valid(type))
        return RESERVATION_WRONG_TYPE;
    bool found = false;
    each_registration (victim, draft) {
        if ((victim_key && victim->key != victim_key) || (victim == own && takes_over))
            continue;
        found = victim->removed = victim->preempted = true;
        victim->events = victim == own ? 0 : 1U << EVENT_REGISTRATIONS_PREEMPTED;
    }
    if (!takes_over) {
        release_if_abandoned(draft);
        return found ? RESERVATION_DONE : RESERVATION_CONFLICT;
    }
    if (type != draft->type)
        raise_for_others(draft, own, EVENT_RESERVATIONS_RELEASED);
    set_holder(draft, own, type);
    return RESERVATION_DONE;
}

enum reservation_result draft_move(struct reservations *draft, struct registration *own,
                                   const struct registrant *to, uint64_t key) {
    if (!own->holds)
        return RESERVATION_CONFLICT;
    if (!key)
        return RESERVATION_ZERO_KEY;
    enum reservation_result result = draft_register(draft, to, key);
    if (result == RESERVATION_DONE)
        set_holder(draft, reservations_find(draft, to), draft->type);
    return result;
}

void draft_clear(struct reservations *draft, const struct registration *own) {
    raise_for_others(draft, own, EVENT_RESERVATIONS_PREEMPTED);
    each_registration (registration, draft) {
        registration->removed = true;
    }
    set_holder(draft, NULL, UNRESERVED);
}
