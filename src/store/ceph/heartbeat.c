/* Sends and acknowledges heartbeats, and fences the gateways that miss one. */
#include "store/ceph/heartbeat.h"

#include "base/bytes.h"
#include "base/event/loop.h"
#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A paused process may wake at any time with writes still in its queues. */
enum { BLOCKLIST_SECONDS = 365 * 24 * 3600 };

/* An acknowledgement is a write_report, as four big-endian numbers, and then the answer to any bid.
 * Release 0.1 sends an empty one, and later versions may add to it. */
enum {
    OLDEST_AT = 0,
    STUCK_AT = 8,
    OFFSET_AT = 16,
    LENGTH_AT = 24,
    ANSWER_AT = 32,
    ACK_BYTES = 33
};

struct heartbeat_round {
    uint64_t start_ns;
    uint64_t oldest_ns; /* of the writes that the others reported */
    bool probes;
    enum bid_answer answer; /* the highest */
    struct membership fenced;
};

void gateway_mark_lost(struct ceph_gateway *gateway, int code) {
    if (!atomic_exchange(&gateway->cluster.is_lost, true))
        log_error("this gateway has lost its place at %s: %s; it will join again",
                  gateway->options.image_name,
                  code == ESHUTDOWN ? "the others fenced it" : errno_text(code));
    admission_mark_lost(gateway->options.admission);
}

void heartbeat_acknowledge(struct ceph_gateway *gateway, uint64_t id, uint64_t cookie,
                           enum bid_answer answer) {
    pthread_mutex_lock(&gateway->lock);
    uint64_t since_ns =
        gateway->listener ? gateway->listener->writing_since_ns(gateway->context) : UINT64_MAX;
    pthread_mutex_unlock(&gateway->lock);
    struct write_report report = admission_report(gateway->options.admission);
    uint64_t now_ns = monotonic_ns();
    report.oldest_ns = max64(report.oldest_ns, now_ns - min64(since_ns, now_ns));
    uint8_t ack[ACK_BYTES];
    put_be64(ack + OLDEST_AT, report.oldest_ns);
    put_be64(ack + STUCK_AT, report.stuck_ns);
    put_be64(ack + OFFSET_AT, report.offset_bytes);
    put_be64(ack + LENGTH_AT, report.length_bytes);
    ack[ANSWER_AT] = (uint8_t)answer;
    ceph.rados_notify_ack(gateway->options.pool, gateway->membership_object, id, cookie,
                          (const char *)ack, sizeof ack);
}

/* Notes the age of a gateway's writes. Returns false if it is cut off from an OSD, so that its
 * writes will never end and it must be fenced. */
static bool accept_ack(struct ceph_gateway *gateway, const struct notify_ack_t *ack,
                       struct heartbeat_round *round) {
    const uint8_t *bytes = (const uint8_t *)ack->payload;
    if (ack->notifier_id == gateway->instance || ack->payload_len < ANSWER_AT)
        return true;
    struct write_report report = {get_be64(bytes + OLDEST_AT), get_be64(bytes + STUCK_AT),
                                  get_be64(bytes + OFFSET_AT), get_be64(bytes + LENGTH_AT)};
    if (round->probes && probe_finds_cut_off(gateway->options.probe, gateway->options.image,
                                             ack->notifier_id, &report, round->start_ns))
        return false;
    round->oldest_ns = max64(round->oldest_ns, report.oldest_ns);
    if (ack->payload_len > ANSWER_AT && bytes[ANSWER_AT] > round->answer)
        round->answer = bytes[ANSWER_AT];
    return true;
}

int gateway_load_members(struct ceph_gateway *gateway, struct membership *members) {
    int code = membership_load(gateway->options.pool, gateway->membership_object, members);
    if (code)
        return code;
    pthread_mutex_lock(&gateway->lock);
    gateway->known_count = members->count;
    gateway->serving_count = 0;
    for (unsigned number = 0; number < members->count; number++) {
        struct cluster_gateway *known = &gateway->known[number];
        *known =
            (struct cluster_gateway){.number = number,
                                     .is_serving = members->entries[number].instance != 0,
                                     .id_digest = gateway_id_digest(members->entries[number].id)};
        memcpy(known->name, members->entries[number].name, sizeof known->name);
        gateway->serving_count += known->is_serving;
    }
    pthread_mutex_unlock(&gateway->lock);
    return 0;
}

/* Notifies every watcher, and clears the instance of each member whose acknowledgement is accepted.
 * Those that are left are to be fenced. */
static int notify(struct ceph_gateway *gateway, const uint8_t *notification, size_t length_bytes,
                  struct membership *members, struct heartbeat_round *round) {
    char *reply = NULL;
    size_t reply_bytes = 0, ack_count, silent_count;
    struct notify_ack_t *acks;
    struct notify_timeout_t *silent;
    int result = ceph.rados_notify2(gateway->options.pool, gateway->membership_object,
                                    (const char *)notification, (int)length_bytes, ACK_TIMEOUT_MS,
                                    &reply, &reply_bytes);
    if (result == 0 || (result == -ETIMEDOUT && reply_bytes))
        result = ceph.rados_decode_notify_response(reply, reply_bytes, &acks, &ack_count, &silent,
                                                   &silent_count);
    ceph.rados_buffer_free(reply);
    if (result)
        return -result;
    for (size_t number = 0; number < members->count; number++)
        for (size_t i = 0; i < ack_count; i++)
            if (members->entries[number].instance == acks[i].notifier_id &&
                accept_ack(gateway, &acks[i], round))
                members->entries[number].instance = 0;
    ceph.rados_free_notify_response(acks, ack_count, silent);
    return 0;
}

void heartbeat_announce_membership(struct ceph_gateway *gateway) {
    notify(gateway, &(uint8_t){NOTIFY_MEMBERSHIP}, 1, &(struct membership){0}, NULL);
}

/* Sends one notification, blocklists the members that miss it, and adds them to the round's
 * `fenced`. */
static int notify_and_fence(struct ceph_gateway *gateway, const uint8_t *notification,
                            size_t length_bytes, struct heartbeat_round *round) {
    struct membership silent, current, *fenced = &round->fenced;
    int code = gateway_load_members(gateway, &silent);
    if (!code && silent.count)
        code = notify(gateway, notification, length_bytes, &silent, round);
    for (size_t number = 0; !code && number < silent.count; number++) {
        struct member *entry = &silent.entries[number];
        if (!entry->instance || entry->instance == gateway->instance ||
            entry->instance == fenced->entries[number].instance)
            continue;
        /* It may have left in good order. This also fails if we are the one who was fenced. */
        code = gateway_load_members(gateway, &current);
        if (code || number >= current.count || current.entries[number].instance != entry->instance)
            continue;
        log_warning("fencing the gateway %s (%s), which is silent or cut off from the OSDs of %s",
                    entry->name, entry->address, gateway->options.image_name);
        code =
            -ceph.rados_blocklist_add(gateway->options.client, entry->address, BLOCKLIST_SECONDS);
        if (code && code != ESHUTDOWN)
            log_error("cannot fence the gateway %s: %s; its late writes could still land. Check "
                      "the monitors, and that the Ceph user has 'profile rbd' on them",
                      entry->name, errno_text(code));
        fenced->entries[number] = *entry;
        fenced->count++;
    }
    return code;
}

/* An OSD refuses a blocklisted client once it has the new OSD map, and it fetches that map before
 * it serves any client that has it. So a fenced gateway stays in the membership until all the
 * others have the map. */
static int run_round(struct ceph_gateway *gateway, const uint8_t *notification, size_t length_bytes,
                     struct heartbeat_round *round) {
    const struct membership *fenced = &round->fenced;
    int code = notify_and_fence(gateway, notification, length_bytes, round);
    round->probes = false;
    uint64_t oldest_ns = min64(round->oldest_ns, round->start_ns);
    for (size_t handled_count = 0; !code && handled_count < fenced->count;) {
        handled_count = fenced->count;
        code = -ceph.rados_wait_for_latest_osdmap(gateway->options.client);
        if (!code)
            code = notify_and_fence(gateway, &(uint8_t){NOTIFY_OSD_MAP}, 1, round);
    }
    for (size_t number = 0; !code && fenced->count && number < CLUSTER_GATEWAYS_MAX; number++)
        if (fenced->entries[number].instance)
            code = membership_remove(gateway->options.pool, gateway->membership_object,
                                     fenced->entries[number].instance);
    if (!code)
        admission_set_horizon(gateway->options.admission, round->start_ns - oldest_ns);
    if (!code && fenced->count)
        heartbeat_announce_membership(gateway);
    if (code == ESHUTDOWN)
        gateway_mark_lost(gateway, code);
    return code;
}

/* Only one thread pings while writes can be held, and the same one bids, so only one probes. */
int heartbeat_send(struct ceph_gateway *gateway, const uint8_t *notification, size_t length_bytes) {
    struct heartbeat_round round = {.start_ns = monotonic_ns(),
                                    .probes = notification[0] == NOTIFY_PING &&
                                              admission_holds_writes(gateway->options.admission)};
    return run_round(gateway, notification, length_bytes, &round);
}

/* A bid always probes, because an owner that is cut off from an OSD can never drain its writes. */
enum bid_answer heartbeat_send_bid(struct ceph_gateway *gateway, const uint8_t *bid,
                                   size_t length_bytes) {
    struct heartbeat_round round = {.start_ns = monotonic_ns(), .probes = true};
    uint8_t *ping = malloc(1 + length_bytes);
    if (!ping)
        return BID_REFUSED;
    ping[0] = NOTIFY_PING;
    memcpy(ping + 1, bid, length_bytes);
    int code = run_round(gateway, ping, 1 + length_bytes, &round);
    free(ping);
    return code ? BID_REFUSED : round.answer;
}
