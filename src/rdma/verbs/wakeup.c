/* siw sends its MPA reply before it listens for FPDUs, and does not look at those that came between
 * until more bytes arrive. So an initiator on siw wakes a silent responder with a few empty WRITEs,
 * as the built-in iWARP does. They have send slots of their own, and no completions. */
#include "rdma/verbs/pair.h"

enum { WAKEUPS_MAX = 5 };
#define FIRST_WAKEUP_NS (10 * MILLISECOND_NS)

uint32_t verbs_wakeup_slots(const struct verbs_pair *pair) {
    return pair->is_initiator && pair->device->vendor == VENDOR_SIW ? WAKEUPS_MAX : 0;
}

static void wake_responder(struct timer *timer) {
    struct verbs_pair *pair = container_of(timer, struct verbs_pair, wakeup);
    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE}, *refused;
    if (pair->queued.receives_finished == 0 &&
        ibv_post_send(pair->id->qp, &request, &refused) == 0 && ++pair->wakeup_count < WAKEUPS_MAX)
        timer_start(pair->queued.loop, timer, FIRST_WAKEUP_NS << (2 * pair->wakeup_count));
}

void verbs_start_wakeups(struct verbs_pair *pair) {
    if (!pair->id->qp || verbs_wakeup_slots(pair) == 0)
        return;
    pair->wakeup.expired = wake_responder;
    timer_start(pair->queued.loop, &pair->wakeup, FIRST_WAKEUP_NS);
}
