/* Reporting unit attentions.
 *
 * A host resets a disk to fence off a path that has died, and then sends its writes again by
 * another. Commands of the dead path may still be unread here, and must not land on top of those.
 * So a reset's attention stays pending, and the commands behind it wait, until the transport has
 * delivered it. */
#include "block/session/session.h"

enum { RESETS = 1U << EVENT_POWER_ON | 1U << EVENT_DISK_RESET };

static enum scsi_sense_code take_from_link(struct block_task *task, struct itl_nexus *itl) {
    enum scsi_sense_code code = link_first_attention(itl);
    task->reported_resets = itl->events & RESETS;
    task->reset_count = itl->reset_count;
    if (!task->reported_resets) {
        itl->events &= itl->events - 1;
    } else if (!task->barring) {
        task->barring = true;
        task->path->barring_count++;
    }
    return code;
}

/* Taking one does not change the generation, or each login would disturb every other path. Another
 * session of the nexus just finds none left. */
enum scsi_sense_code task_take_event(struct block_task *task) {
    struct path *path = task->path;
    struct block_session *session = task->session;
    server_lock(session->server);
    enum scsi_sense_code code = take_from_link(task, path->itl);
    if (!code && session->map_changed) {
        code = SENSE_LUNS_CHANGED;
        session->map_changed = false;
    }
    if (!path->itl->events && !session->map_changed)
        path->conditions &= ~(unsigned)STOP_EVENT;
    server_unlock(session->server);
    return code;
}

void task_reset_delivered(struct block_task *task) {
    struct itl_nexus *itl = task->path->itl;
    server_lock(task->session->server);
    if (itl->reset_count == task->reset_count)
        itl->events &= ~task->reported_resets;
    server_unlock(task->session->server);
}
