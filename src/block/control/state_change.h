/* Changing the state that hosts can change: reservations, settings and the states of port groups.
 *
 * Every change takes the same steps. Inside the disk's barrier it is drafted from the latest state,
 * and stored where that state lasts: in a file, or in the cluster's record. Only then is
 * it published, so a refusal or a failure changes nothing.
 *
 * Other gateways are told last. They are awaited outside the barrier, because one of them may be
 * waiting for this gateway's barrier to follow a change of its own. */
#pragma once

#include "block/state/draft.h"
#include "block/task/barrier.h"

struct state_change {
    /* The caller sets the barrier's disk, shard, hold and perhaps `aborts`, and these three. */
    struct barrier barrier;
    const struct nexus *nexus; /* that asked, or NULL */
    /* On the shard, and again if another gateway was quicker. False refuses the change. */
    bool (*edit)(struct state_change *change, struct draft *draft);
    void (*done)(struct state_change *change); /* never from inside a call; it may then be freed */

    /* The outcome, for `done`. */
    int code; /* 0, or why it may not have taken effect everywhere */
    bool is_refused;
    struct draft *draft; /* valid if `code` is 0 */

    bool has_unread_file;         /* there may be a reservation file that the disk has not read */
    struct reservations *next;    /* the draft's, ready to publish */
    struct cluster *cluster;      /* NULL unless the disk is shared and online */
    struct cluster_record record; /* as it was loaded, and then as it is to be stored */
    uint64_t known_generation;    /* of the record, when the change began */
    unsigned pending_count;       /* leaving the barrier, and announcing */
    struct job job;
};

/* From any thread. The second is for a caller that holds the server's lock. */
void state_change_start(struct state_change *change);
void state_change_start_with_lock(struct state_change *change);
