/* Keeps the lists of an image's held, queued and unfinished requests. */
#include "store/ceph/admission.h"

#include "base/event/loop.h"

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

static struct admission_request *first_of(const struct list *list) {
    struct list_node *node = list_first(list);
    return node ? container_of(node, struct admission_request, wait_node) : NULL;
}

/* A discard carries no data, however long it is. */
static size_t weight_bytes(const struct admission_request *request) {
    return min64(request->length_bytes, MIB);
}

static bool is_in_order(const struct admission *admission,
                        const struct admission_request *request) {
    return !request->is_write || admission->is_alone ||
           request->received_ns <= admission->horizon_ns + WRITE_ORDER_NS;
}

static bool take_room(struct admission *admission, struct admission_request *request) {
    if (admission->sent_count == CEPH_REQUESTS_MAX ||
        admission->sent_bytes + weight_bytes(request) > CEPH_REQUEST_BYTES_MAX)
        return false;
    admission->sent_count++;
    admission->sent_bytes += weight_bytes(request);
    request->sent_ns = monotonic_ns();
    return true;
}

static void resume_what_may_go(struct admission *admission) {
    struct admission_request *request;
    while ((request = first_of(&admission->held)) && is_in_order(admission, request))
        list_append(&admission->queued, list_pop(&admission->held));
    while ((request = first_of(&admission->queued)) && take_room(admission, request)) {
        list_remove(&request->wait_node);
        request->resume(request, 0);
    }
}

static void hold(struct admission *admission, struct admission_request *request) {
    struct list_node *place = admission->held.ends.previous;
    while (place != &admission->held.ends &&
           container_of(place, struct admission_request, wait_node)->received_ns >
               request->received_ns)
        place = place->previous;
    list_insert_after(place, &request->wait_node);
}

static enum admission_verdict classify(struct admission *admission,
                                       struct admission_request *request) {
    if (admission->is_lost)
        return ADMISSION_REFUSED;
    if (request->is_write) {
        request->taken_ns = admission->last_write_ns = monotonic_ns();
        list_append(&admission->writes, &request->write_node);
    }
    if (!is_in_order(admission, request)) {
        hold(admission, request);
        return ADMISSION_HELD;
    }
    if (list_is_empty(&admission->queued) && take_room(admission, request))
        return ADMISSION_SEND;
    list_append(&admission->queued, &request->wait_node);
    return ADMISSION_QUEUED;
}

enum admission_verdict admission_enter(struct admission *admission,
                                       struct admission_request *request) {
    pthread_mutex_lock(&admission->lock);
    enum admission_verdict verdict = classify(admission, request);
    pthread_mutex_unlock(&admission->lock);
    return verdict;
}

void admission_leave(struct admission *admission, struct admission_request *request) {
    pthread_mutex_lock(&admission->lock);
    list_remove(&request->write_node);
    admission->sent_count--;
    admission->sent_bytes -= weight_bytes(request);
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

void admission_mark_lost(struct admission *admission) {
    pthread_mutex_lock(&admission->lock);
    admission->is_lost = true;
    list_splice(&admission->queued, &admission->held);
    for (struct admission_request *request; (request = first_of(&admission->queued));) {
        list_remove(&request->wait_node);
        list_remove(&request->write_node);
        request->resume(request, ESHUTDOWN);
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
        const struct admission_request *request =
            container_of(node, struct admission_request, write_node);
        report.oldest_ns = max64(report.oldest_ns, now_ns - request->taken_ns);
        if (request->sent_ns && now_ns - request->sent_ns > report.stuck_ns) {
            report.stuck_ns = now_ns - request->sent_ns;
            report.offset_bytes = request->offset_bytes;
            report.length_bytes = request->length_bytes;
        }
    }
    pthread_mutex_unlock(&admission->lock);
    return report;
}
