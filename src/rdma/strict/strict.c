/* Stands between a queue pair and its owner, and passes on what the rules allow. */
#include "base/log.h"
#include "rdma/strict/pair.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { FORWARD_BATCH = 64 };

struct strict_listener {
    struct provider_listener listener;
    struct provider_listener *inner;
    struct provider *provider;
    incoming_function *incoming;
    void *context;
};

static struct strict_pair *pair_of(struct queue_pair *pair) {
    return container_of(pair, struct strict_pair, queued.pair);
}

static struct strict_provider *strict_of(struct provider *provider) {
    return container_of(provider, struct strict_provider, provider);
}

static void report_violation(struct strict_pair *pair, enum strict_violation violation) {
    if (violation == VIOLATION_NONE || pair->queued.has_ended)
        return;
    struct strict_counters *counters = &pair->strict->counters;
    enum strict_violation none = VIOLATION_NONE;
    counters->violations++;
    atomic_compare_exchange_strong(&counters->first_violation, &none, violation);
    log_error("%s, connection with %s: violation: %s", pair->device_name,
              address_text(&pair->queued.pair.remote).text, strict_violation_name(violation));
    pair->inner->operations->disconnect(pair->inner);
    queued_end(&pair->queued, EPROTO, "violation: %s", strict_violation_name(violation));
}

/* Copies the inner pair's addresses and private data, and lowers its limits to the profile's. */
static void copy_from_inner(struct strict_pair *pair) {
    const struct strict_profile *profile = pair->strict->profile;
    const struct queue_pair *inner = pair->inner;
    struct queue_pair *outer = &pair->queued.pair;
    outer->limits = (struct device_limits){
        .send_slots = min32(profile->send_slots, inner->limits.send_slots),
        .receive_slots = min32(profile->receive_slots, inner->limits.receive_slots),
        .completion_entries = min32(profile->completion_entries, inner->limits.completion_entries),
        .reads_out = min32(profile->reads_out, inner->limits.reads_out),
        .reads_in = min32(profile->reads_in, inner->limits.reads_in),
        .regions = min32(profile->regions, inner->limits.regions),
        .inline_bytes = min32(profile->inline_bytes, inner->limits.inline_bytes),
        .send_slot_bytes = inner->limits.send_slot_bytes,
        .receive_slot_bytes = inner->limits.receive_slot_bytes,
        .completion_entry_bytes = inner->limits.completion_entry_bytes,
        .locked_bytes = inner->limits.locked_bytes,
        .has_memory_windows = profile->has_memory_windows && inner->limits.has_memory_windows,
        .is_iwarp = profile->is_iwarp || inner->limits.is_iwarp,
        .pins_memory = true,
        .needs_stable_bytes = inner->limits.needs_stable_bytes,
    };
    outer->local = inner->local;
    outer->remote = inner->remote;
    outer->peer_reads_in = inner->peer_reads_in;
    outer->numa_node = inner->numa_node;
    outer->rejected = inner->rejected;
    outer->is_on_adapter = inner->is_on_adapter;
    queued_set_peer_data(&pair->queued, inner->peer_data, inner->peer_data_bytes);
    snprintf(pair->device_name, sizeof pair->device_name, "%s as %s", inner->device_name,
             profile->name);
}

/* ---- From the inner pair ---- */

static void inner_resolved(void *owner) {
    struct strict_pair *pair = owner;
    copy_from_inner(pair);
    queued_resolve(&pair->queued);
}

static void inner_established(void *owner) {
    struct strict_pair *pair = owner;
    copy_from_inner(pair);
    pair->reads_out_max = min32(pair->reads_out_max, pair->inner->peer_reads_in);
    queued_establish(&pair->queued);
}

static void finish_receive(struct strict_pair *pair, const struct completion *completion) {
    if (completion->invalidated)
        report_violation(pair, strict_admit_invalidation(pair, completion->invalidated_key));
    if (pair->queued.has_ended)
        return;
    struct posted_receive *receive =
        queued_receive(&pair->queued, pair->queued.receives_finished++);
    receive->received_bytes = completion->length_bytes;
    receive->invalidated = completion->invalidated;
    receive->invalidated_key = completion->invalidated_key;
}

static void finish_sends(struct strict_pair *pair, uint64_t last_number) {
    struct queued_pair *queued = &pair->queued;
    pair->strict->counters.signalled_completions++;
    for (; queued->sends_finished <= last_number; queued->sends_finished++)
        pair->reads_out -= queued_send(queued, queued->sends_finished)->kind == REQUEST_READ;
}

/* A failed completion comes only after an end, which fails this pair's own record of requests. */
static void inner_completed(void *owner, const struct completion *completions, size_t count) {
    struct strict_pair *pair = owner;
    for (size_t i = 0; i < count && !pair->queued.has_ended; i++) {
        if (completions[i].id & RECEIVE_ID_FLAG)
            finish_receive(pair, &completions[i]);
        else
            finish_sends(pair, completions[i].id);
    }
    queued_report(&pair->queued);
}

static void inner_ended(void *owner, int code, const char *reason) {
    struct strict_pair *pair = owner;
    copy_from_inner(pair);
    if (code == ENDED_NO_RECEIVE)
        report_violation(pair, VIOLATION_NO_RECEIVE);
    else if (code == ENDED_BAD_KEY)
        report_violation(pair, VIOLATION_BAD_KEY);
    queued_end(&pair->queued, code, "%s", reason);
}

static const struct queue_pair_handler inner_handler = {
    .resolved = inner_resolved,
    .established = inner_established,
    .completed = inner_completed,
    .ended = inner_ended,
};

/* ---- Operations ---- */

static bool open_pair(struct queue_pair *base, struct loop *loop, const struct queue_sizes *sizes,
                      struct error *error) {
    struct strict_pair *pair = pair_of(base);
    if (!queued_open(&pair->queued, loop, sizes, error)) {
        if (error->code == EINVAL)
            report_violation(pair, VIOLATION_QUEUE_TOO_LARGE);
        return false;
    }
    bool opened = pair->inner->operations->open(pair->inner, loop, sizes, error);
    copy_from_inner(pair);
    return opened;
}

static bool admit_offer(struct strict_pair *pair, const struct connection_offer *offer) {
    const struct device_limits *limits = &pair->queued.pair.limits;
    pair->reads_out_max = offer->reads_out;
    if (offer->reads_out > limits->reads_out || offer->reads_in > limits->reads_in)
        report_violation(pair, VIOLATION_TOO_MANY_READS);
    return !pair->queued.has_ended;
}

static void connect_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct strict_pair *pair = pair_of(base);
    if (admit_offer(pair, offer))
        pair->inner->operations->connect(pair->inner, offer);
}

static void accept_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct strict_pair *pair = pair_of(base);
    if (admit_offer(pair, offer))
        pair->inner->operations->accept(pair->inner, offer);
}

static void reject_pair(struct queue_pair *base, const void *private_data, size_t private_bytes) {
    struct strict_pair *pair = pair_of(base);
    pair->inner->operations->reject(pair->inner, private_data, private_bytes);
    queued_disconnect(&pair->queued);
}

static bool has_room_for_key(struct strict_pair *pair) {
    if (pair->key_count < pair->queued.pair.limits.regions)
        return true;
    report_violation(pair, VIOLATION_TOO_MANY_REGIONS);
    errno = ENOMEM;
    return false;
}

static struct region *register_memory(struct queue_pair *base, void *memory, size_t length_bytes,
                                      unsigned access) {
    struct strict_pair *pair = pair_of(base);
    if (!length_bytes || (access & ACCESS_REMOTE_WRITE && !(access & ACCESS_LOCAL_WRITE))) {
        report_violation(pair, VIOLATION_BAD_KEY);
        errno = EINVAL;
        return NULL;
    }
    if (!has_room_for_key(pair))
        return NULL;
    struct strict_region *region = malloc(sizeof *region);
    if (!region)
        return NULL;
    struct region *inner =
        pair->inner->operations->register_memory(pair->inner, memory, length_bytes, access);
    if (!inner) {
        free(region);
        return NULL;
    }
    *region = (struct strict_region){.region = *inner,
                                     .inner = inner,
                                     .memory = memory,
                                     .length_bytes = length_bytes,
                                     .access = access};
    list_append(&pair->regions, &region->node);
    pair->key_count++;
    pair->strict->counters.registrations++;
    return &region->region;
}

static void deregister(struct queue_pair *base, struct region *base_region) {
    struct strict_pair *pair = pair_of(base);
    struct strict_region *region = container_of(base_region, struct strict_region, region);
    if (strict_region_is_busy(pair, region))
        report_violation(pair, VIOLATION_BAD_KEY);
    pair->inner->operations->deregister(pair->inner, region->inner);
    list_remove(&region->node);
    pair->key_count--;
    free(region);
}

static struct memory_window *create_memory_window(struct queue_pair *base) {
    struct strict_pair *pair = pair_of(base);
    errno = EOPNOTSUPP;
    if (!base->limits.has_memory_windows || !has_room_for_key(pair))
        return NULL;
    struct strict_memory_window *memory_window = malloc(sizeof *memory_window);
    if (!memory_window)
        return NULL;
    struct memory_window *inner = pair->inner->operations->create_memory_window(pair->inner);
    if (!inner) {
        free(memory_window);
        return NULL;
    }
    *memory_window = (struct strict_memory_window){.memory_window = *inner, .inner = inner};
    list_append(&pair->memory_windows, &memory_window->node);
    pair->key_count++;
    return &memory_window->memory_window;
}

static void destroy_memory_window(struct queue_pair *base,
                                  struct memory_window *base_memory_window) {
    struct strict_pair *pair = pair_of(base);
    struct strict_memory_window *memory_window =
        container_of(base_memory_window, struct strict_memory_window, memory_window);
    pair->inner->operations->destroy_memory_window(pair->inner, memory_window->inner);
    list_remove(&memory_window->node);
    pair->key_count--;
    free(memory_window);
}

static void post_send_batch(struct strict_pair *pair, const struct work_request *requests,
                            size_t count) {
    struct work_request inner[FORWARD_BATCH];
    for (size_t i = 0; i < count; i++) {
        if (!pair->queued.has_ended)
            report_violation(pair, strict_admit_send(pair, &requests[i]));
        inner[i] = requests[i];
        inner[i].id = pair->queued.sends_posted;
        if (inner[i].kind == REQUEST_BIND && !pair->queued.has_ended) {
            inner[i].memory_window =
                container_of(inner[i].memory_window, struct strict_memory_window, memory_window)
                    ->inner;
            inner[i].region = container_of(inner[i].region, struct strict_region, region)->inner;
        }
        queued_post_sends(&pair->queued, &requests[i], 1);
    }
    if (!pair->queued.has_ended)
        pair->inner->operations->post_sends(pair->inner, inner, count);
}

static void post_sends(struct queue_pair *base, const struct work_request *requests, size_t count) {
    struct strict_pair *pair = pair_of(base);
    pair->strict->counters.doorbells++;
    pair->strict->counters.requests += count;
    for (size_t first = 0; first < count; first += FORWARD_BATCH)
        post_send_batch(pair, requests + first, min_size(count - first, FORWARD_BATCH));
}

static void post_receives(struct queue_pair *base, const struct receive_request *requests,
                          size_t count) {
    struct strict_pair *pair = pair_of(base);
    for (size_t i = 0; i < count; i++) {
        if (!pair->queued.has_ended)
            report_violation(pair, strict_admit_receive(pair, &requests[i]));
        queued_post_receives(&pair->queued, &requests[i], 1);
    }
    if (!pair->queued.has_ended)
        pair->inner->operations->post_receives(pair->inner, requests, count);
}

static void disconnect(struct queue_pair *base) {
    struct strict_pair *pair = pair_of(base);
    pair->inner->operations->disconnect(pair->inner);
    queued_disconnect(&pair->queued);
}

static void destroy(struct queue_pair *base) {
    struct strict_pair *pair = pair_of(base);
    pair->inner->operations->destroy(pair->inner);
    list_each (node, &pair->regions)
        free(container_of(node, struct strict_region, node));
    list_each (node, &pair->memory_windows)
        free(container_of(node, struct strict_memory_window, node));
    queued_free(&pair->queued);
    free(pair);
}

static const struct queue_pair_operations operations = {
    .open = open_pair,
    .connect = connect_pair,
    .accept = accept_pair,
    .reject = reject_pair,
    .register_memory = register_memory,
    .deregister = deregister,
    .create_memory_window = create_memory_window,
    .destroy_memory_window = destroy_memory_window,
    .post_sends = post_sends,
    .post_receives = post_receives,
    .disconnect = disconnect,
    .destroy = destroy,
};

/* ---- The provider ---- */

static struct strict_pair *wrap(struct provider *provider, struct queue_pair *inner) {
    struct strict_pair *pair = calloc(1, sizeof *pair);
    if (!pair) {
        inner->operations->destroy(inner);
        return NULL;
    }
    queued_init(&pair->queued, &operations);
    pair->queued.pair.device_name = pair->device_name;
    pair->strict = strict_of(provider);
    pair->inner = inner;
    list_init(&pair->regions);
    list_init(&pair->memory_windows);
    inner->handler = &inner_handler;
    inner->owner = pair;
    copy_from_inner(pair);
    return pair;
}

struct queue_pair *strict_wrap_incoming(struct provider *strict, struct queue_pair *inner) {
    struct strict_pair *pair = wrap(strict, inner);
    return pair ? &pair->queued.pair : NULL;
}

static void wrap_incoming(void *context, struct queue_pair *inner) {
    struct strict_listener *listener = context;
    struct queue_pair *pair = strict_wrap_incoming(listener->provider, inner);
    if (pair)
        listener->incoming(listener->context, pair);
}

static void close_listener(struct provider_listener *base) {
    struct strict_listener *listener = container_of(base, struct strict_listener, listener);
    listener->inner->close(listener->inner);
    free(listener);
}

static bool lacks_adapter(const struct provider_listener *base) {
    return provider_listener_lacks_adapter(
        container_of(base, struct strict_listener, listener)->inner);
}

static struct provider_listener *listen_on(struct provider *provider, struct loop *loop,
                                           const struct address *address,
                                           incoming_function *incoming, void *context,
                                           struct error *error) {
    struct provider *inner = strict_of(provider)->inner;
    struct strict_listener *listener = malloc(sizeof *listener);
    if (!listener) {
        fail_errno(error, "cannot listen on %s", address_text(address).text);
        return NULL;
    }
    *listener =
        (struct strict_listener){.provider = provider, .incoming = incoming, .context = context};
    listener->inner = inner->listen(inner, loop, address, wrap_incoming, listener, error);
    if (!listener->inner) {
        free(listener);
        return NULL;
    }
    listener->listener =
        (struct provider_listener){close_listener, listener->inner->address, lacks_adapter};
    return &listener->listener;
}

static struct queue_pair *dial(struct provider *provider, struct loop *loop,
                               const struct address *address, const struct origin *origin,
                               const struct queue_pair_handler *handler, void *owner,
                               struct error *error) {
    struct provider *inner = strict_of(provider)->inner;
    struct queue_pair *inner_pair =
        inner->dial(inner, loop, address, origin, &inner_handler, NULL, error);
    if (!inner_pair)
        return NULL;
    struct strict_pair *pair = wrap(provider, inner_pair);
    if (!pair) {
        fail(error, ENOMEM, "no memory for a queue pair");
        return NULL;
    }
    queued_dial(&pair->queued, loop, address, handler, owner);
    return &pair->queued.pair;
}

static void destroy_provider(struct provider *provider) {
    struct strict_provider *strict = strict_of(provider);
    const struct strict_counters *counters = &strict->counters;
    if (counters->requests)
        log_info("the strict device saw requests=%" PRIu64 " doorbells=%" PRIu64
                 " signalled=%" PRIu64 " registrations=%" PRIu64,
                 counters->requests, counters->doorbells, counters->signalled_completions,
                 counters->registrations);
    strict->inner->destroy(strict->inner);
    free(strict);
}

struct provider *strict_provider_create(struct provider *inner,
                                        const struct strict_profile *profile) {
    struct strict_provider *strict = calloc(1, sizeof *strict);
    if (!strict) {
        inner->destroy(inner);
        return NULL;
    }
    strict->provider = (struct provider){inner->name, listen_on, dial, destroy_provider};
    strict->inner = inner;
    strict->profile = profile;
    return &strict->provider;
}

struct strict_counters *strict_counters(struct provider *strict) {
    return &strict_of(strict)->counters;
}
