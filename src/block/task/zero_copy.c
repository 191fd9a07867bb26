/* A barrier awaits the loans of a RAM disk's memory that it covers, or a reader could get half of a
 * COMPARE AND WRITE. Bytes that are queued for sending cannot be taken back, so a host that
 * finishes no step of any read in RECALL_NS loses its connection. */
#include "block/session/session.h"

#define RECALL_NS (2 * SECOND_NS)

static bool has_awaited_loan(const struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++)
        if (session->tasks[i].access.state == ACCESS_LENT && session->tasks[i].access.awaited)
            return true;
    return false;
}

static void check_loans(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, recall_timer);
    if (!has_awaited_loan(session))
        return;
    if (session->host_has_read)
        recall_loans(session);
    else
        session->peer->close(session->peer,
                             "it stopped reading blocks that another command must change");
}

void recall_loans(struct block_session *session) {
    if (session->recall_timer.running || !session->peer)
        return;
    session->host_has_read = false;
    session->recall_timer.expired = check_loans;
    timer_start(session->shard->loop, &session->recall_timer, RECALL_NS);
}
