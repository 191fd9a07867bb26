/* An administrator's clearing of a disk's reservations. */
#include "block/control/state_change.h"

#include <stdlib.h>

struct clearance {
    struct state_change change;
    block_disk_done *done;
    void *context;
};

static bool clear(UNUSED struct state_change *change, struct draft *draft) {
    draft->is_reserved = false;
    draft->edits_reservations = true;
    draft_clear(draft->reservations, NULL);
    draft->reservations->generation++;
    draft->reservations->persistent = false;
    return true;
}

static void finish_clearing(struct state_change *change) {
    struct clearance *clearance = container_of(change, struct clearance, change);
    clearance->done(clearance->context, change->code);
    free(clearance);
}

/* It keeps no host out, so no write in progress has to be drained first. */
bool block_disk_clear_reservations(struct block_disk *disk, struct shard *shard,
                                   block_disk_done *done, void *context) {
    struct clearance *clearance = malloc(sizeof *clearance);
    if (!clearance)
        return false;
    *clearance = (struct clearance){
        .change = {.barrier = {.disk = disk, .shard = shard, .hold = HOLD_NOTHING},
                   .edit = clear,
                   .done = finish_clearing},
        .done = done,
        .context = context,
    };
    state_change_start(&clearance->change);
    return true;
}
