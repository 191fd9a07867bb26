/* The state that hosts can change: reservations, mode pages and the states of port groups.
 *
 * Every change goes one way. Inside the disk's barrier it is drafted from the latest state, stored
 * where that state lasts (a file, or the record that gateways share), and only then published. So a
 * refusal or a failure changes nothing. Other gateways are told last, and awaited outside the
 * barrier, because they may be waiting for this one to listen. */
#pragma once

#include "block/state/reservations.h"
#include "block/task/barrier.h"
#include "scsi/spc/alua.h"
#include "store/cluster.h"

/* A gateway that has just started may reserve before the others have seen that it is serving. */
#define RESERVE_GRACE_NS (10 * SECOND_NS)

enum { DRAFT_GROUPS_MAX = 256 };

struct group_state {
    uint16_t id;
    enum port_state state;
    bool preferred;
    enum port_group_cause cause;
};

/* What a change means for hosts, beyond the marks on its registrations. */
struct notice {
    unsigned events; /* a bit for each; for every nexus but the one that asked */
    bool aborts_all, aborts_preempted;
};

struct draft {
    bool edits_reservations;
    bool is_reserved; /* by RESERVE (6) or (10) */
    struct registrant reserver;
    struct host_settings settings;
    size_t group_count;
    struct group_state groups[DRAFT_GROUPS_MAX]; /* those that differ from the configuration */
    struct notice notice;
    struct reservations *reservations; /* with room for REGISTRATIONS_MAX */
};

/* state.c */

struct draft *draft_create(void); /* empty; NULL without memory */
void draft_destroy(struct draft *draft);

/* False if the draft is full. */
bool draft_set_group(struct draft *draft, const struct group_state *group);

/* Whether the draft has taken this path's registration away, with its tasks. */
bool draft_aborts_path(const struct draft *draft, const struct path *path);

/* These need the lock. Publishing takes over `reservations`, which may be NULL for no change. */
void state_snapshot(const struct block_disk *disk, struct draft *draft);
void state_publish(struct block_disk *disk, const struct draft *draft,
                   struct reservations *reservations);
void state_notify(struct block_disk *disk, const struct draft *draft, const struct nexus *except);

/* state_change.c */

struct state_change {
    /* The caller sets the barrier's disk, shard, hold and perhaps `aborts`. */
    struct barrier barrier;
    const struct nexus *nexus; /* that asked, or NULL */
    /* On the shard, and again if another gateway was quicker. False refuses the change. */
    bool (*edit)(struct state_change *change, struct draft *draft);
    void (*done)(struct state_change *change); /* never from inside a call; it may then be freed */

    int code; /* 0, or why it may not have taken effect everywhere */
    bool is_refused, has_unread_file;
    struct draft *draft; /* valid in `done`, if `code` is 0 */

    struct reservations *next;
    struct cluster *cluster;
    struct cluster_record record;
    uint64_t known_generation;
    unsigned pending_count;
    struct job job;
};

void state_change_init(
    struct state_change *change); /* for a caller that enters the barrier itself */
void state_change_start(struct state_change *change);

/* Ends the task if the change fails. `edit` ends it when it refuses; `next` gets the final draft.
 */
void task_change_state(struct block_task *task, struct hold hold,
                       bool (*edit)(struct block_task *task, struct draft *draft),
                       void (*next)(struct block_task *task, const struct draft *draft));

/* shared_record.c: the formats that gateways exchange. The caller frees what is encoded, which is
 * NULL without memory. */

uint8_t *record_encode(const struct draft *draft, size_t *length_bytes);
bool record_decode(const struct cluster_record *record, struct draft *draft, struct error *error);
uint8_t *announcement_encode(const struct draft *draft, size_t *length_bytes);
void announcement_decode(const uint8_t *bytes, size_t length_bytes, struct draft *draft);

/* sharing.c: following the other gateways. */

bool cluster_join(struct block_disk *disk, struct cluster *cluster,
                  struct error *error); /* blocks */

/* Needs the lock. Publishes a loaded record unless a later one is known; false without memory. */
bool cluster_adopt_record(struct block_disk *disk, const struct draft *draft, uint64_t generation);

/* Need the lock. These pass on, in the background, what has already changed on this gateway. */
void cluster_update_release(struct block_disk *disk, struct update_waiter *waiter);
void cluster_update_group(struct block_disk *disk, const struct group_state *group);

/* For a path of a shared disk: false if this gateway may have been fenced. */
bool cluster_confirms_path(struct path *path);

/* The numbers of the gateways, in order. Just 0 for a disk that is not shared. Needs the lock. */
size_t cluster_gateway_numbers(const struct block_disk *disk,
                               uint8_t gateways[CLUSTER_GATEWAYS_MAX]);
