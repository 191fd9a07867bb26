/* The older RESERVE and RELEASE of SPC-2, which take and end the disk's transient reservation. */
#include "block/control/task_change.h"
#include "scsi/spc/spc.h"

/* Once any host is registered, these commands change nothing. They succeed only for those that
 * a persistent reservation already lets in (SPC-4 5.13.3). */
static bool change_reserver(struct block_task *task, struct draft *draft, bool reserves) {
    struct reservations *reservations = draft->reservations;
    struct registrant id = itl_registrant(task->path->itl);
    if (reservations->count) {
        bool is_let_in = reservations->type && !reservations_conditions(reservations, &id);
        return task_end(task, is_let_in ? BLOCK_OK : BLOCK_CONFLICT);
    }
    if (draft->is_reserved && !registrant_covers(&draft->reserver, &id))
        return task_end(task, reserves ? BLOCK_CONFLICT : BLOCK_OK);
    draft->is_reserved = reserves;
    draft->reserver = id;
    return true;
}

static bool reserve(struct block_task *task, struct draft *draft) {
    return change_reserver(task, draft, true);
}

static bool release(struct block_task *task, struct draft *draft) {
    return change_reserver(task, draft, false);
}

void serve_reserve(struct block_task *task) {
    task_change_state(task, HOLD_WRITES, reserve, NULL);
}

void serve_release(struct block_task *task) {
    task_change_state(task, HOLD_NOTHING, release, NULL);
}
