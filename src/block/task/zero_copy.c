#include "block/task/zero_copy.h"

#define DEADLINE_NS (2 * SECOND_NS)

static bool blocks_others(const struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        const struct access *access = &session->tasks[i].accesses[0];
        if (access->state == ACCESS_ZERO_COPY && (access->blocks_barrier || access->blocks_lock))
            return true;
    }
    return false;
}

/* A host that has finished a step of any read is only slow, and gets more time. */
static void check_deadline(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, zero_copy_timer);
    if (!blocks_others(session))
        return;
    if (session->host_has_read)
        zero_copy_set_deadline(session);
    else
        session->peer->close(session->peer,
                             "it stopped reading blocks that another command must change");
}

void zero_copy_set_deadline(struct block_session *session) {
    if (session->zero_copy_timer.running || !session->peer)
        return;
    session->host_has_read = false;
    session->zero_copy_timer.expired = check_deadline;
    timer_start(session->shard->loop, &session->zero_copy_timer, DEADLINE_NS);
}
