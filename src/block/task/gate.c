/* Reporting unit attentions.
 *
 * A host resets a disk to fence off a path that has died, and then sends its writes again by
 * another. Commands of the dead path may still be unread here, and must not land on top of those.
 * So a reset's attention stays pending, and the commands behind it wait, until the transport has
 * delivered it. */
#include "block/session/session.h"

enum { RESETS = 1U << ATTENTION_POWER_ON | 1U << ATTENTION_LUN_RESET };

static enum scsi_sense_code take_from_link(struct scsi_task *task, struct link *link) {
    enum scsi_sense_code code = link_first_attention(link);
    task->reported_resets = link->attentions & RESETS;
    task->reset_count = link->reset_count;
    if (!task->reported_resets) {
        link->attentions &= link->attentions - 1;
    } else if (!task->barring) {
        task->barring = true;
        task->path->barring_count++;
    }
    return code;
}

/* Taking one does not change the generation, or each login would disturb every other path. Another
 * session of the nexus just finds none left. */
enum scsi_sense_code task_take_attention(struct scsi_task *task) {
    struct path *path = task->path;
    struct scsi_session *session = task->session;
    server_lock(session->server);
    enum scsi_sense_code code = take_from_link(task, path->link);
    if (!code && session->luns_changed) {
        code = SENSE_LUNS_CHANGED;
        session->luns_changed = false;
    }
    if (!path->link->attentions && !session->luns_changed)
        path->conditions &= ~(unsigned)STOP_ATTENTION;
    server_unlock(session->server);
    return code;
}

void task_reset_delivered(struct scsi_task *task) {
    struct link *link = task->path->link;
    server_lock(task->session->server);
    if (link->reset_count == task->reset_count)
        link->attentions &= ~task->reported_resets;
    server_unlock(task->session->server);
}
