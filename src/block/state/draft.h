/* A draft is a private copy of the state that hosts can change: reservations, settings and the
 * states of port groups. A change edits a draft, and the disk takes it over only once it is safely
 * stored. control/state_change.h gives the steps. */
#pragma once

#include "block/state/nexus.h"
#include "block/state/port_groups.h"
#include "block/state/reservations.h"

enum { DRAFT_GROUPS_MAX = 256 };

/* What a change means for hosts in general. What it means for one registrant is marked on that
 * registration. */
struct notice {
    unsigned events;       /* a bit for each; every nexus gets them but the one that asked */
    bool aborts_all;       /* the tasks of every host */
    bool aborts_preempted; /* the tasks of hosts whose registrations were preempted */
};

struct draft {
    bool edits_reservations; /* set by a change that touches `reservations` */
    bool is_reserved;        /* the transient reservation */
    struct registrant reserver;
    struct host_settings settings;
    size_t group_count;
    struct group_state groups[DRAFT_GROUPS_MAX]; /* those that differ from the configuration */
    struct notice notice;
    struct reservations *reservations; /* with room for REGISTRATIONS_MAX */
};

struct draft *draft_create(void); /* empty; NULL without memory */
void draft_destroy(struct draft *draft);

/* False if the draft is full. */
bool draft_set_group(struct draft *draft, const struct group_state *group);

/* Whether the draft preempts this nexus's registration, and aborts its tasks too. */
bool draft_aborts_nexus(const struct draft *draft, const struct itl_nexus *itl);

/* The rest need the lock. */

void draft_copy_from_disk(const struct block_disk *disk, struct draft *draft);

/* Makes the draft the disk's state. The disk takes over `reservations`, which is NULL if they have
 * not changed. */
void draft_publish(struct block_disk *disk, const struct draft *draft,
                   struct reservations *reservations);

/* Publishes a draft that was loaded from the cluster's record, unless the disk already has a later
 * generation of that record. False without memory. */
bool draft_adopt(struct block_disk *disk, const struct draft *draft, uint64_t generation);

/* Raises the draft's events. `except`, which may be NULL, gets only those on its registration. */
void draft_raise_events(struct block_disk *disk, const struct draft *draft,
                        const struct nexus *except);
