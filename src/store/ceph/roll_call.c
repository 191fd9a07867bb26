#include "store/ceph/roll_call.h"

#include "base/bytes.h"
#include "base/log.h"
#include "base/loop.h"

#include <errno.h>
#include <string.h>

/* A paused process may wake at any time with writes still in its queues. */
enum { BLOCKLIST_SECONDS = 365 * 24 * 3600 };

/* An answer is a write_report, as four numbers. Later versions may add to it. */
enum { OLDEST_AT = 0, STUCK_AT = 8, OFFSET_AT = 16, LENGTH_AT = 24, ANSWER_BYTES = 32 };

struct round {
    uint64_t start_ns;
    uint64_t oldest_ns; /* of the writes that the others reported */
    bool probes;
    struct roster fenced;
};

void gateway_lose(struct gateway *gateway, int code) {
    if (!atomic_exchange(&gateway->cluster.is_lost, true))
        log_error("this gateway has lost its place at %s: %s; it will join again",
                  gateway->options.image_name,
                  code == ESHUTDOWN ? "the others fenced it" : errno_text(code));
    admission_lose(gateway->options.admission);
}

void roll_answer(struct gateway *gateway, uint64_t id, uint64_t cookie) {
    pthread_mutex_lock(&gateway->lock);
    uint64_t since_ns =
        gateway->listener ? gateway->listener->writing_since_ns(gateway->context) : UINT64_MAX;
    pthread_mutex_unlock(&gateway->lock);
    struct write_report report = admission_report(gateway->options.admission);
    uint64_t now_ns = monotonic_ns();
    report.oldest_ns = max64(report.oldest_ns, now_ns - min64(since_ns, now_ns));
    uint8_t answer[ANSWER_BYTES];
    put_be64(answer + OLDEST_AT, report.oldest_ns);
    put_be64(answer + STUCK_AT, report.stuck_ns);
    put_be64(answer + OFFSET_AT, report.offset_bytes);
    put_be64(answer + LENGTH_AT, report.length_bytes);
    ceph.rados_notify_ack(gateway->options.pool, gateway->roster_object, id, cookie,
                          (const char *)answer, sizeof answer);
}

/* False for a gateway that answers, but whose writes will never end. */
static bool take_answer(struct gateway *gateway, const struct notify_ack_t *answer,
                        struct round *round) {
    const uint8_t *bytes = (const uint8_t *)answer->payload;
    if (answer->notifier_id == gateway->instance || answer->payload_len < ANSWER_BYTES)
        return true;
    struct write_report report = {get_be64(bytes + OLDEST_AT), get_be64(bytes + STUCK_AT),
                                  get_be64(bytes + OFFSET_AT), get_be64(bytes + LENGTH_AT)};
    if (round->probes && probe_finds_cut_off(gateway->options.probe, gateway->options.image,
                                             answer->notifier_id, &report, round->start_ns))
        return false;
    round->oldest_ns = max64(round->oldest_ns, report.oldest_ns);
    return true;
}

int roll_load(struct gateway *gateway, struct roster *roster) {
    int code = roster_load(gateway->options.pool, gateway->roster_object, roster);
    if (code)
        return code;
    pthread_mutex_lock(&gateway->lock);
    gateway->seen_count = roster->count;
    gateway->serving_count = 0;
    for (unsigned slot = 0; slot < roster->count; slot++) {
        struct cluster_gateway *seen = &gateway->seen[slot];
        *seen = (struct cluster_gateway){slot, roster->entries[slot].instance != 0, ""};
        memcpy(seen->name, roster->entries[slot].name, sizeof seen->name);
        gateway->serving_count += seen->is_serving;
    }
    pthread_mutex_unlock(&gateway->lock);
    return 0;
}

/* Notifies every watcher, and clears the instance of each entry that answers. */
static int notify(struct gateway *gateway, const uint8_t *call, size_t length_bytes,
                  struct roster *roster, struct round *round) {
    char *reply = NULL;
    size_t reply_bytes = 0, answer_count, silent_count;
    struct notify_ack_t *answers;
    struct notify_timeout_t *silent;
    int result =
        ceph.rados_notify2(gateway->options.pool, gateway->roster_object, (const char *)call,
                           (int)length_bytes, ANSWER_MS, &reply, &reply_bytes);
    if (result == 0 || (result == -ETIMEDOUT && reply_bytes))
        result = ceph.rados_decode_notify_response(reply, reply_bytes, &answers, &answer_count,
                                                   &silent, &silent_count);
    ceph.rados_buffer_free(reply);
    if (result)
        return -result;
    for (size_t slot = 0; slot < roster->count; slot++)
        for (size_t i = 0; i < answer_count; i++)
            if (roster->entries[slot].instance == answers[i].notifier_id &&
                take_answer(gateway, &answers[i], round))
                roster->entries[slot].instance = 0;
    ceph.rados_free_notify_response(answers, answer_count, silent);
    return 0;
}

void roll_announce_roster(struct gateway *gateway) {
    notify(gateway, &(uint8_t){CALL_ROSTER}, 1, &(struct roster){0}, NULL);
}

/* Makes one call, blocklists those who are silent, and adds them to the round's `fenced`. */
static int call_once(struct gateway *gateway, const uint8_t *call, size_t length_bytes,
                     struct round *round) {
    struct roster silent, current, *fenced = &round->fenced;
    int code = roll_load(gateway, &silent);
    if (!code && silent.count)
        code = notify(gateway, call, length_bytes, &silent, round);
    for (size_t slot = 0; !code && slot < silent.count; slot++) {
        struct roster_entry *entry = &silent.entries[slot];
        if (!entry->instance || entry->instance == gateway->instance ||
            entry->instance == fenced->entries[slot].instance)
            continue;
        /* It may have left in good order. This also fails if we are the one who was fenced. */
        code = roll_load(gateway, &current);
        if (code || slot >= current.count || current.entries[slot].instance != entry->instance)
            continue;
        log_warning("fencing the gateway %s (%s), which is silent or cut off from the OSDs of %s",
                    entry->name, entry->address, gateway->options.image_name);
        code =
            -ceph.rados_blocklist_add(gateway->options.client, entry->address, BLOCKLIST_SECONDS);
        if (code && code != ESHUTDOWN)
            log_error("cannot fence the gateway %s: %s; its late writes could still land. Check "
                      "the monitors, and that the Ceph user has 'profile rbd' on them",
                      entry->name, errno_text(code));
        fenced->entries[slot] = *entry;
        fenced->count++;
    }
    return code;
}

/* An OSD refuses a blocklisted client once it has the new map, and gets that before it serves
 * anyone who has it. So a silent gateway stays on the roster until all the others have the map. */
int roll_call(struct gateway *gateway, const uint8_t *call, size_t length_bytes) {
    /* Only one thread pings while writes can be held, so only one probes. */
    struct round round = {.start_ns = monotonic_ns(),
                          .probes = call[0] == CALL_PING &&
                                    admission_holds_writes(gateway->options.admission)};
    const struct roster *fenced = &round.fenced;
    int code = call_once(gateway, call, length_bytes, &round);
    round.probes = false;
    uint64_t oldest_ns = min64(round.oldest_ns, round.start_ns);
    for (size_t known_count = 0; !code && known_count < fenced->count;) {
        known_count = fenced->count;
        code = -ceph.rados_wait_for_latest_osdmap(gateway->options.client);
        if (!code)
            code = call_once(gateway, &(uint8_t){CALL_MAP}, 1, &round);
    }
    for (size_t slot = 0; !code && fenced->count && slot < CLUSTER_GATEWAYS_MAX; slot++)
        if (fenced->entries[slot].instance)
            code = roster_strike(gateway->options.pool, gateway->roster_object,
                                 fenced->entries[slot].instance);
    if (!code)
        admission_set_horizon(gateway->options.admission, round.start_ns - oldest_ns);
    if (!code && fenced->count)
        roll_announce_roster(gateway);
    if (code == ESHUTDOWN)
        gateway_lose(gateway, code);
    return code;
}
