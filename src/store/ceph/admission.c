#include "store/ceph/admission.h"

#include "base/loop.h"

#include <errno.h>

void admission_init(struct admission *admission) {
    *admission = (struct admission){0};
    pthread_mutex_init(&admission->lock, NULL);
    list_init(&admission->writes);
    list_init(&admission->held);
    list_init(&admission->queued);
}

void admission_destroy(struct admission *admission) {
    pthread_mutex_destroy(&admission->lock);
}

static struct admission_ticket *first_of(const struct list *list) {
    struct list_node *node = list_first(list);
    return node ? container_of(node, struct admission_ticket, wait_node) : NULL;
}

/* A discard carries no data, however long it is. */
static size_t weight_bytes(const struct admission_ticket *ticket) {
    return min64(ticket->length_bytes, MIB);
}

static bool is_in_order(const struct admission *admission, const struct admission_ticket *ticket) {
    return !ticket->is_write || admission->is_alone ||
           ticket->received_ns <= admission->horizon_ns + WRITE_ORDER_NS;
}

static bool take_room(struct admission *admission, struct admission_ticket *ticket) {
    if (admission->sent_count == CEPH_REQUESTS_MAX ||
        admission->sent_bytes + weight_bytes(ticket) > CEPH_REQUEST_BYTES_MAX)
        return false;
    admission->sent_count++;
    admission->sent_bytes += weight_bytes(ticket);
    ticket->sent_ns = monotonic_ns();
    return true;
}

static void resume_what_may_go(struct admission *admission) {
    struct admission_ticket *ticket;
    while ((ticket = first_of(&admission->held)) && is_in_order(admission, ticket))
        list_append(&admission->queued, list_pop(&admission->held));
    while ((ticket = first_of(&admission->queued)) && take_room(admission, ticket)) {
        list_remove(&ticket->wait_node);
        ticket->resume(ticket, 0);
    }
}

static void hold(struct admission *admission, struct admission_ticket *ticket) {
    struct list_node *place = admission->held.ends.previous;
    while (place != &admission->held.ends &&
           container_of(place, struct admission_ticket, wait_node)->received_ns >
               ticket->received_ns)
        place = place->previous;
    list_insert_after(place, &ticket->wait_node);
}

static enum admission_verdict judge(struct admission *admission, struct admission_ticket *ticket) {
    if (admission->is_lost)
        return ADMISSION_REFUSED;
    if (ticket->is_write) {
        ticket->taken_ns = admission->last_write_ns = monotonic_ns();
        list_append(&admission->writes, &ticket->write_node);
    }
    if (!is_in_order(admission, ticket)) {
        hold(admission, ticket);
        return ADMISSION_HELD;
    }
    if (list_is_empty(&admission->queued) && take_room(admission, ticket))
        return ADMISSION_SEND;
    list_append(&admission->queued, &ticket->wait_node);
    return ADMISSION_QUEUED;
}

enum admission_verdict admission_enter(struct admission *admission,
                                       struct admission_ticket *ticket) {
    pthread_mutex_lock(&admission->lock);
    enum admission_verdict verdict = judge(admission, ticket);
    pthread_mutex_unlock(&admission->lock);
    return verdict;
}

void admission_leave(struct admission *admission, struct admission_ticket *ticket) {
    pthread_mutex_lock(&admission->lock);
    list_remove(&ticket->write_node);
    admission->sent_count--;
    admission->sent_bytes -= weight_bytes(ticket);
    resume_what_may_go(admission);
    pthread_mutex_unlock(&admission->lock);
}

void admission_set_horizon(struct admission *admission, uint64_t horizon_ns) {
    pthread_mutex_lock(&admission->lock);
    admission->horizon_ns = max64(admission->horizon_ns, horizon_ns);
    resume_what_may_go(admission);
    pthread_mutex_unlock(&admission->lock);
}

void admission_set_alone(struct admission *admission, bool is_alone) {
    pthread_mutex_lock(&admission->lock);
    admission->is_alone = is_alone;
    resume_what_may_go(admission);
    pthread_mutex_unlock(&admission->lock);
}

void admission_lose(struct admission *admission) {
    pthread_mutex_lock(&admission->lock);
    admission->is_lost = true;
    list_splice(&admission->queued, &admission->held);
    for (struct admission_ticket *ticket; (ticket = first_of(&admission->queued));) {
        list_remove(&ticket->wait_node);
        list_remove(&ticket->write_node);
        ticket->resume(ticket, ESHUTDOWN);
    }
    pthread_mutex_unlock(&admission->lock);
}

bool admission_holds_writes(struct admission *admission) {
    pthread_mutex_lock(&admission->lock);
    bool holds_writes = !list_is_empty(&admission->held);
    pthread_mutex_unlock(&admission->lock);
    return holds_writes;
}

bool admission_expects_writes(struct admission *admission) {
    pthread_mutex_lock(&admission->lock);
    bool expects_writes = monotonic_ns() < admission->last_write_ns + 4 * WRITE_ORDER_NS;
    pthread_mutex_unlock(&admission->lock);
    return expects_writes;
}

struct write_report admission_report(struct admission *admission) {
    struct write_report report = {0};
    pthread_mutex_lock(&admission->lock);
    uint64_t now_ns = monotonic_ns();
    list_each (node, &admission->writes) {
        const struct admission_ticket *ticket =
            container_of(node, struct admission_ticket, write_node);
        report.oldest_ns = max64(report.oldest_ns, now_ns - ticket->taken_ns);
        if (ticket->sent_ns && now_ns - ticket->sent_ns > report.stuck_ns) {
            report.stuck_ns = now_ns - ticket->sent_ns;
            report.offset_bytes = ticket->offset_bytes;
            report.length_bytes = ticket->length_bytes;
        }
    }
    pthread_mutex_unlock(&admission->lock);
    return report;
}
