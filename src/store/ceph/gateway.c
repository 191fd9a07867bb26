/* Joins and leaves an image's cluster, and runs a gateway's two threads. One handles the
 * notifications that may block. The other sends heartbeats, and follows the membership and the
 * image's size. */
#include "store/ceph/heartbeat.h"

#include "base/event/loop.h"
#include "base/list.h"
#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WATCH_SECONDS = 30 };
#define PING_INTERVAL_NS SECOND_NS
#define HELD_INTERVAL_NS (50 * MILLISECOND_NS) /* between pings, while writes or a bid wait */

/* A notification that waits for the notification thread. */
struct queued_notification {
    struct list_node node;
    uint64_t id, cookie;
    size_t length_bytes;
    uint8_t bytes[];
};

static struct ceph_gateway *gateway_of(struct cluster *cluster) {
    return container_of(cluster, struct ceph_gateway, cluster);
}

/* ---- Receiving notifications ---- */

/* This must come before the acknowledgement, which lets a new gateway start to write. */
static void note_membership_change(struct ceph_gateway *gateway) {
    pthread_mutex_lock(&gateway->lock);
    gateway->membership_changed = true;
    gateway->cluster.has_unread_gateways = true;
    admission_set_alone(gateway->options.admission, false);
    pthread_mutex_unlock(&gateway->lock);
}

static enum bid_answer answer_bid(struct ceph_gateway *gateway, const uint8_t *bid,
                                  size_t length_bytes) {
    enum bid_answer answer = BID_GRANTED;
    pthread_mutex_lock(&gateway->bid_lock);
    if (gateway->listener)
        answer = gateway->listener->answer_bid(gateway->context, bid, length_bytes);
    pthread_mutex_unlock(&gateway->bid_lock);
    return answer;
}

/* Runs on Ceph's thread, which must not block. A notification that cannot be handled is not
 * acknowledged, so the others fence this gateway. */
static void notified(void *context, uint64_t id, uint64_t cookie, uint64_t caller, void *data,
                     size_t length_bytes) {
    struct ceph_gateway *gateway = context;
    uint8_t kind = length_bytes ? *(uint8_t *)data : NOTIFY_PING;
    if (caller != gateway->instance)
        gateway->last_heartbeat_ns = monotonic_ns();
    if (kind == NOTIFY_MEMBERSHIP)
        note_membership_change(gateway);
    if (caller == gateway->instance || kind == NOTIFY_PING || kind == NOTIFY_MEMBERSHIP) {
        bool has_bid = caller != gateway->instance && kind == NOTIFY_PING && length_bytes > 1;
        heartbeat_acknowledge(gateway, id, cookie,
                              has_bid ? answer_bid(gateway, (uint8_t *)data + 1, length_bytes - 1)
                                      : BID_GRANTED);
        return;
    }
    struct queued_notification *notification = malloc(sizeof *notification + length_bytes);
    if (!notification)
        return;
    *notification =
        (struct queued_notification){.id = id, .cookie = cookie, .length_bytes = length_bytes};
    memcpy(notification->bytes, data, length_bytes);
    pthread_mutex_lock(&gateway->lock);
    list_append(&gateway->notifications, &notification->node);
    pthread_cond_broadcast(&gateway->changed);
    pthread_mutex_unlock(&gateway->lock);
}

static void watch_failed(void *context, UNUSED uint64_t cookie, int result) {
    gateway_mark_lost(context, -result);
}

static bool handle_notification(struct ceph_gateway *gateway,
                                const struct queued_notification *notification) {
    if (notification->bytes[0] == NOTIFY_OSD_MAP)
        return ceph.rados_wait_for_latest_osdmap(gateway->options.client) == 0;
    if (notification->bytes[0] != NOTIFY_ANNOUNCEMENT)
        return false;
    pthread_mutex_lock(&gateway->listener_lock);
    if (gateway->listener)
        gateway->listener->notified(gateway->context, notification->bytes + 1,
                                    notification->length_bytes - 1);
    pthread_mutex_unlock(&gateway->listener_lock);
    return true;
}

static struct queued_notification *await_notification(struct ceph_gateway *gateway) {
    pthread_mutex_lock(&gateway->lock);
    while (list_is_empty(&gateway->notifications) && !gateway->is_leaving)
        pthread_cond_wait(&gateway->changed, &gateway->lock);
    struct list_node *node = list_pop(&gateway->notifications);
    pthread_mutex_unlock(&gateway->lock);
    return node ? container_of(node, struct queued_notification, node) : NULL;
}

static void *run_notification_thread(void *context) {
    struct ceph_gateway *gateway = context;
    for (struct queued_notification *notification; (notification = await_notification(gateway));
         free(notification))
        if (handle_notification(gateway, notification))
            heartbeat_acknowledge(gateway, notification->id, notification->cookie, BID_GRANTED);
    return NULL;
}

/* ---- Sending heartbeats ---- */

void gateway_request_heartbeat(struct cluster *cluster) {
    struct ceph_gateway *gateway = gateway_of(cluster);
    pthread_mutex_lock(&gateway->lock);
    gateway->wants_heartbeat = true;
    pthread_cond_broadcast(&gateway->changed);
    pthread_mutex_unlock(&gateway->lock);
}

/* Returns false once the gateway is leaving or lost. */
static bool await_heartbeat_time(struct ceph_gateway *gateway, bool is_deferred, bool *has_peers) {
    pthread_mutex_lock(&gateway->lock);
    bool still_waits = is_deferred || admission_holds_writes(gateway->options.admission);
    uint64_t due_ns = monotonic_ns() + (still_waits ? HELD_INTERVAL_NS : PING_INTERVAL_NS);
    struct timespec due = {(time_t)(due_ns / SECOND_NS), (long)(due_ns % SECOND_NS)};
    while (!gateway->is_leaving && (still_waits || !gateway->wants_heartbeat) &&
           pthread_cond_clockwait(&gateway->changed, &gateway->lock, CLOCK_MONOTONIC, &due) == 0)
        continue;
    bool stays = !gateway->is_leaving;
    gateway->wants_heartbeat = false;
    *has_peers = gateway->serving_count > 1;
    pthread_mutex_unlock(&gateway->lock);
    return stays && !gateway->cluster.is_lost;
}

static void follow_membership(struct ceph_gateway *gateway) {
    struct membership members;
    if (!atomic_exchange(&gateway->membership_changed, false))
        return;
    if (gateway_load_members(gateway, &members) != 0) {
        gateway->membership_changed = true;
        return;
    }
    bool is_alone = true;
    for (size_t number = 0; number < members.count; number++)
        is_alone &= !members.entries[number].instance || number == gateway->cluster.gateway_number;
    pthread_mutex_lock(&gateway->lock);
    admission_set_alone(gateway->options.admission, is_alone && !gateway->membership_changed);
    gateway->cluster.has_unread_gateways = gateway->membership_changed;
    pthread_mutex_unlock(&gateway->lock);
}

static void follow_size(struct ceph_gateway *gateway) {
    uint64_t size_bytes;
    if (ceph.rbd_get_size(gateway->options.image, &size_bytes) != 0 ||
        size_bytes == gateway->options.size_bytes)
        return;
    if (size_bytes < gateway->options.size_bytes) {
        log_error("%s has shrunk to %s", gateway->options.image_name, size_text(size_bytes).text);
        gateway_mark_lost(gateway, EMEDIUMTYPE);
        return;
    }
    pthread_mutex_lock(&gateway->listener_lock);
    if (gateway->listener) {
        log_info("%s now has %s", gateway->options.image_name, size_text(size_bytes).text);
        gateway->cluster.size_bytes = gateway->options.size_bytes = size_bytes;
        gateway->listener->resized(gateway->context, size_bytes);
    }
    pthread_mutex_unlock(&gateway->listener_lock);
}

/* False if the listener has no bid to make. */
static bool send_bid(struct ceph_gateway *gateway, enum bid_answer *answer) {
    size_t length_bytes = 0;
    pthread_mutex_lock(&gateway->bid_lock);
    uint8_t *bid =
        gateway->listener ? gateway->listener->make_bid(gateway->context, &length_bytes) : NULL;
    pthread_mutex_unlock(&gateway->bid_lock);
    if (!bid)
        return false;
    *answer = heartbeat_send_bid(gateway, bid, length_bytes);
    free(bid);
    pthread_mutex_lock(&gateway->bid_lock);
    if (gateway->listener)
        gateway->listener->bid_ended(gateway->context, *answer);
    pthread_mutex_unlock(&gateway->bid_lock);
    return true;
}

static void *run_heartbeat_thread(void *context) {
    struct ceph_gateway *gateway = context;
    struct admission *admission = gateway->options.admission;
    enum bid_answer answer = BID_REFUSED;
    for (bool has_peers; await_heartbeat_time(gateway, answer == BID_DEFERRED, &has_peers);) {
        int age_ms = ceph.rados_watch_check(gateway->options.pool, gateway->watch);
        if (age_ms < 0)
            gateway_mark_lost(gateway, -age_ms);
        follow_size(gateway);
        follow_membership(gateway);
        answer = BID_REFUSED;
        if (send_bid(gateway, &answer))
            continue;
        bool is_due = monotonic_ns() - gateway->last_heartbeat_ns > PING_INTERVAL_NS * 5 / 4 ||
                      admission_expects_writes(admission);
        if ((has_peers && is_due) || admission_holds_writes(admission))
            heartbeat_send(gateway, &(uint8_t){NOTIFY_PING}, 1);
    }
    return NULL;
}

/* ---- The cluster's operations ---- */

static int load(struct cluster *cluster, struct cluster_record *record) {
    return record_load(gateway_of(cluster)->options.pool, gateway_of(cluster)->state_object,
                       record);
}

static int swap(struct cluster *cluster, const struct cluster_record *record) {
    return record_swap(gateway_of(cluster)->options.pool, gateway_of(cluster)->state_object,
                       record);
}

static int announce(struct cluster *cluster, const uint8_t *bytes, size_t length_bytes) {
    uint8_t *notification = malloc(1 + length_bytes);
    if (!notification)
        return ENOMEM;
    notification[0] = NOTIFY_ANNOUNCEMENT;
    if (length_bytes)
        memcpy(notification + 1, bytes, length_bytes);
    int code = heartbeat_send(gateway_of(cluster), notification, 1 + length_bytes);
    free(notification);
    return code;
}

static void set_listener(struct cluster *cluster, const struct cluster_listener *listener,
                         void *context) {
    struct ceph_gateway *gateway = gateway_of(cluster);
    pthread_mutex_lock(&gateway->listener_lock);
    pthread_mutex_lock(&gateway->bid_lock);
    pthread_mutex_lock(&gateway->lock);
    gateway->listener = listener;
    gateway->context = context;
    pthread_mutex_unlock(&gateway->lock);
    pthread_mutex_unlock(&gateway->bid_lock);
    pthread_mutex_unlock(&gateway->listener_lock);
}

static bool holds_lease(struct cluster *cluster) {
    struct ceph_gateway *gateway = gateway_of(cluster);
    int age_ms = ceph.rados_watch_check(gateway->options.pool, gateway->watch);
    return !cluster->is_lost && age_ms >= 0 && age_ms < ACK_TIMEOUT_MS;
}

static size_t list_gateways(struct cluster *cluster, struct cluster_gateway *gateways) {
    struct ceph_gateway *gateway = gateway_of(cluster);
    pthread_mutex_lock(&gateway->lock);
    size_t count = gateway->known_count;
    memcpy(gateways, gateway->known, count * sizeof *gateways);
    pthread_mutex_unlock(&gateway->lock);
    return count;
}

/* ---- Joining and leaving ---- */

/* A gateway's number is its index in the membership. It gets the same one each time, by its id. */
static int claim_number(struct ceph_gateway *gateway, const struct member *own) {
    struct membership members;
    int code = gateway_load_members(gateway, &members);
    if (code)
        return code;
    unsigned number = 0;
    while (number < members.count && strcmp(members.entries[number].id, own->id) != 0)
        number++;
    if (number == CLUSTER_GATEWAYS_MAX)
        return EUSERS;
    if (number < members.count && members.entries[number].instance)
        return EEXIST;
    for (size_t other = 0; gateway->options.must_be_alone && other < members.count; other++)
        if (members.entries[other].instance)
            return EBUSY;
    gateway->cluster.gateway_number = number;
    members.entries[number] = *own;
    members.count = max_size(members.count, number + 1);
    return membership_swap(gateway->options.pool, gateway->membership_object, &members);
}

static int add_own_member(struct ceph_gateway *gateway) {
    struct member own = {.instance = gateway->instance};
    char *address, name[CLUSTER_NAME_BYTES_MAX] = "";
    int code = -ceph.rados_getaddrs(gateway->options.client, &address);
    if (code)
        return code;
    text_copy(own.address, sizeof own.address, address);
    free(address);
    text_copy(own.id, sizeof own.id, gateway->options.gateway_id);
    gethostname(name, sizeof name - 1);
    text_escape(own.name, sizeof own.name, name);
    do
        code = claim_number(gateway, &own);
    while (code == ESTALE);
    return code;
}

/* Only an object that exists can be watched, so the first gateway creates an empty membership. */
static int start_watching(struct ceph_gateway *gateway) {
    rados_ioctx_t pool = gateway->options.pool;
    int code = membership_swap(pool, gateway->membership_object, &(struct membership){0});
    if (code == 0 || code == ESTALE)
        code = -ceph.rados_watch3(pool, gateway->membership_object, &gateway->watch, notified,
                                  watch_failed, WATCH_SECONDS, gateway);
    gateway->is_watching = code == 0;
    return code;
}

static int start_thread(struct ceph_gateway *gateway, void *(*run)(void *)) {
    int code = thread_start(&gateway->threads[gateway->thread_count], 0, run, gateway);
    gateway->thread_count += code == 0;
    return code;
}

static int join(struct ceph_gateway *gateway) {
    struct membership members;
    int code = start_thread(gateway, run_notification_thread);
    if (!code)
        code = start_watching(gateway);
    /* This fences what is left of this server's last run, if that crashed. */
    if (!code)
        code = heartbeat_send(gateway, &(uint8_t){NOTIFY_PING}, 1);
    if (!code)
        code = add_own_member(gateway);
    if (!code)
        code = -ceph.rados_wait_for_latest_osdmap(gateway->options.client);
    if (!code)
        code = heartbeat_send(gateway, &(uint8_t){NOTIFY_MEMBERSHIP}, 1);
    if (!code)
        code = gateway_load_members(gateway, &members);
    if (!code)
        code = start_thread(gateway, run_heartbeat_thread);
    return code;
}

static void explain(const struct ceph_gateway *gateway, int code, struct error *error) {
    const char *image = gateway->options.image_name;
    if (code == EEXIST)
        fail(error, code,
             "%s is already served under this server's id; name it in one disk only, and give each "
             "gateway a state directory of its own",
             image);
    else if (code == EUSERS)
        fail(error, code, "%s has had %d gateways, which is the limit; reuse one's state directory",
             image, CLUSTER_GATEWAYS_MAX);
    else if (code == EBADMSG)
        fail(error, code,
             "the object %s is damaged or from a later Penstock; upgrade, or stop every gateway of "
             "%s and remove it with 'rados rm'",
             gateway->membership_object, image);
    else
        fail(error, code,
             "cannot join the gateways of %s: %s; the Ceph user needs 'profile rbd' on the "
             "monitors and on the pool",
             image, errno_text(code));
}

struct cluster *gateway_join(const struct gateway_options *options, struct error *error) {
    static const struct cluster_operations operations = {.load = load,
                                                         .swap = swap,
                                                         .announce = announce,
                                                         .listen = set_listener,
                                                         .holds_lease = holds_lease,
                                                         .gateways = list_gateways,
                                                         .request_heartbeat =
                                                             gateway_request_heartbeat};
    struct ceph_gateway *gateway = calloc(1, sizeof *gateway);
    if (!gateway) {
        fail_errno(error, "cannot join the gateways of %s", options->image_name);
        return NULL;
    }
    gateway->cluster.operations = &operations;
    gateway->options = *options;
    gateway->instance = ceph.rados_get_instance_id(options->client);
    (void)snprintf(gateway->membership_object, sizeof gateway->membership_object,
                   "penstock_gateways.%s", options->image_id);
    (void)snprintf(gateway->state_object, sizeof gateway->state_object, "penstock_state.%s",
                   options->image_id);
    pthread_mutex_init(&gateway->lock, NULL);
    pthread_mutex_init(&gateway->listener_lock, NULL);
    pthread_mutex_init(&gateway->bid_lock, NULL);
    pthread_cond_init(&gateway->changed, NULL);
    list_init(&gateway->notifications);
    int code = join(gateway);
    if (!code)
        return &gateway->cluster;
    explain(gateway, code, error);
    gateway_leave(&gateway->cluster);
    return NULL;
}

void gateway_leave(struct cluster *cluster) {
    struct ceph_gateway *gateway = gateway_of(cluster);
    rados_ioctx_t pool = gateway->options.pool;
    /* Leave the membership first, so that the others do not fence this gateway when it stops
     * acknowledging. */
    if (gateway->is_watching &&
        membership_remove(pool, gateway->membership_object, gateway->instance) == 0)
        heartbeat_announce_membership(gateway);
    pthread_mutex_lock(&gateway->lock);
    gateway->is_leaving = true;
    pthread_cond_broadcast(&gateway->changed);
    pthread_mutex_unlock(&gateway->lock);
    while (gateway->thread_count)
        pthread_join(gateway->threads[--gateway->thread_count], NULL);
    cluster->is_lost = true;
    if (gateway->is_watching)
        ceph.rados_unwatch2(pool, gateway->watch);
    ceph.rados_watch_flush(gateway->options.client);
    for (struct list_node *node; (node = list_pop(&gateway->notifications));)
        free(container_of(node, struct queued_notification, node));
    pthread_cond_destroy(&gateway->changed);
    pthread_mutex_destroy(&gateway->bid_lock);
    pthread_mutex_destroy(&gateway->listener_lock);
    pthread_mutex_destroy(&gateway->lock);
    free(gateway);
}
