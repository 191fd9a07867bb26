/* Executes a send queue as an adapter would, one step at a time. */
#include "rdma/loopback/pair.h"

#include <string.h>

#define FRAGMENT_BYTES_MIN ((uint32_t)(4 * KIB))

/* Large transfers move in a few fragments, so that a cut can fall inside one. */
static uint32_t choose_fragment_bytes(struct loopback_pair *pair, uint32_t left_bytes) {
    if (left_bytes <= FRAGMENT_BYTES_MIN || seeded_below(&pair->network->random, 2))
        return left_bytes;
    return 1 + seeded_below(&pair->network->random, left_bytes);
}

static bool check_local_key(struct loopback_pair *pair, const struct work_request *request,
                            unsigned access) {
    bool needs_key = access || pair->queued.pair.limits.pins_memory;
    if (!request->length_bytes || request->is_inline || !needs_key ||
        key_translate(&pair->keys, request->local_key, (uintptr_t)request->local,
                      request->length_bytes, access))
        return true;
    loopback_pair_fail(pair, ENDED_BAD_KEY, "a request's local key does not allow it");
    return false;
}

/* Returns true once the whole request has moved. */
static bool move_fragment(struct loopback_pair *pair, const struct work_request *request,
                          uint32_t *moved_bytes) {
    if (!request->length_bytes)
        return true;
    bool reads = request->kind == REQUEST_READ;
    unsigned sink_access =
        ACCESS_LOCAL_WRITE | (pair->queued.pair.limits.is_iwarp ? ACCESS_REMOTE_WRITE : 0);
    if (!check_local_key(pair, request, reads ? sink_access : 0))
        return false;
    uint8_t *remote =
        key_translate(&pair->peer->keys, request->remote_key, request->remote_address,
                      request->length_bytes, reads ? ACCESS_REMOTE_READ : ACCESS_REMOTE_WRITE);
    if (!remote) {
        loopback_pair_fail(pair->peer, ENDED_BAD_KEY, "the peer used a wrong key or range");
        return false;
    }
    uint32_t fragment_bytes = choose_fragment_bytes(pair, request->length_bytes - *moved_bytes);
    if (reads)
        memcpy(request->local + *moved_bytes, remote + *moved_bytes, fragment_bytes);
    else
        memcpy(remote + *moved_bytes, request->local + *moved_bytes, fragment_bytes);
    *moved_bytes += fragment_bytes;
    if (*moved_bytes < request->length_bytes)
        return false;
    *moved_bytes = 0;
    return true;
}

static bool can_invalidate(const struct loopback_pair *pair, const struct memory_key *key) {
    if (key->is_memory_window)
        return true;
    return !pair->queued.pair.limits.pins_memory &&
           key->access & (ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE);
}

static bool invalidate(struct loopback_pair *pair, uint32_t value) {
    struct memory_key *key = key_find(&pair->keys, value);
    if (!key || !can_invalidate(pair, key)) {
        loopback_pair_fail(pair, ENDED_BAD_KEY, "that key cannot be invalidated");
        return false;
    }
    key->is_valid = false;
    return true;
}

static bool deliver(struct loopback_pair *pair, const struct work_request *request) {
    struct loopback_pair *peer = pair->peer;
    if (!check_local_key(pair, request, 0))
        return false;
    if (peer->queued.receives_finished == peer->queued.receives_posted) {
        loopback_pair_fail(peer, ENDED_NO_RECEIVE, "a message found no receive");
        return false;
    }
    struct posted_receive *receive = queued_receive(&peer->queued, peer->queued.receives_finished);
    uint32_t length_bytes = request->length_bytes + (uint32_t)request->tail.iov_len;
    if (length_bytes > receive->request.length_bytes) {
        loopback_pair_fail(peer, EMSGSIZE, "a message is larger than its receive");
        return false;
    }
    if (length_bytes) {
        if (!key_translate(&peer->keys, receive->request.local_key,
                           (uintptr_t)receive->request.local, length_bytes, ACCESS_LOCAL_WRITE)) {
            loopback_pair_fail(peer, ENDED_BAD_KEY, "a receive's local key does not allow it");
            return false;
        }
        memcpy(receive->request.local, request->local, request->length_bytes);
    }
    if (request->tail.iov_len)
        memcpy(receive->request.local + request->length_bytes, request->tail.iov_base,
               request->tail.iov_len);
    receive->invalidated = request->kind == REQUEST_SEND_INVALIDATE;
    if (receive->invalidated && !invalidate(peer, request->remote_key))
        return false;
    receive->invalidated_key = receive->invalidated ? request->remote_key : 0;
    receive->received_bytes = length_bytes;
    peer->queued.receives_finished++;
    queued_report_soon(&peer->queued);
    return true;
}

static bool bind_memory_window(struct loopback_pair *pair, const struct work_request *request) {
    struct memory_key *memory_window =
        container_of(request->memory_window, struct memory_key, memory_window);
    uint32_t region_key = request->region->local_key;
    unsigned needed =
        ACCESS_BIND | (request->access & ACCESS_REMOTE_WRITE ? ACCESS_LOCAL_WRITE : 0);
    if (!memory_window->is_memory_window || memory_window->is_valid ||
        list_is_linked(&memory_window->free_node) ||
        (request->remote_key ^ memory_window->region.remote_key) > UINT8_MAX ||
        !key_translate(&pair->keys, region_key, (uintptr_t)request->local, request->length_bytes,
                       needed)) {
        loopback_pair_fail(pair, ENDED_BAD_KEY, "the memory window cannot be bound");
        return false;
    }
    memory_window->region.remote_key = request->remote_key;
    memory_window->bound_region_key = region_key;
    memory_window->memory = request->local;
    memory_window->length_bytes = request->length_bytes;
    memory_window->access = request->access;
    memory_window->is_valid = true;
    return true;
}

/* Returns true once the next request may start. */
static bool start(struct loopback_pair *pair, const struct work_request *request) {
    switch (request->kind) {
    case REQUEST_SEND:
    case REQUEST_SEND_INVALIDATE:
        return deliver(pair, request);
    case REQUEST_WRITE:
        return move_fragment(pair, request, &pair->started_bytes);
    case REQUEST_BIND:
        return bind_memory_window(pair, request);
    case REQUEST_INVALIDATE:
        return invalidate(pair, request->remote_key);
    case REQUEST_READ:
        break;
    }
    return true;
}

bool loopback_pair_execute(struct loopback_pair *pair) {
    struct queued_pair *queued = &pair->queued;
    bool can_read = queued->sends_finished < pair->sends_started;
    bool can_start = pair->sends_started < queued->sends_posted;
    if (can_read && (!can_start || seeded_below(&pair->network->random, 2))) {
        if (move_fragment(pair, queued_send(queued, queued->sends_finished), &pair->read_bytes))
            queued->sends_finished++;
    } else if (!can_start) {
        return false;
    } else if (start(pair, queued_send(queued, pair->sends_started))) {
        pair->sends_started++;
    }
    while (!queued->has_ended && queued->sends_finished < pair->sends_started &&
           queued_send(queued, queued->sends_finished)->kind != REQUEST_READ)
        queued->sends_finished++;
    queued_report_soon(queued);
    return true;
}
