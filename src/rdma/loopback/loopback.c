/* The loopback provider's listeners, connections, delays and faults. */
#include "rdma/loopback/pair.h"

#include <stdlib.h>
#include <string.h>

enum { SLOTS_MAX = 16384, READS_MAX = 128, FIRST_FREE_PORT = 40000, REPORT_BATCH_MAX = 16 };

struct loopback_listener {
    struct provider_listener listener;
    struct list_node node;
    incoming_function *incoming;
    void *context;
};

static struct loopback_pair *pair_of(struct queue_pair *pair) {
    return container_of(pair, struct loopback_pair, queued.pair);
}

static struct loopback_network *network_of(const struct provider *provider) {
    return container_of(provider, struct loopback_network, provider);
}

static uint16_t free_port(struct loopback_network *network) {
    network->last_port = (uint16_t)max32((uint16_t)(network->last_port + 1), FIRST_FREE_PORT);
    return network->last_port;
}

static struct loopback_listener *find_listener(struct loopback_network *network,
                                               const struct address *address) {
    list_each (node, &network->listeners) {
        struct loopback_listener *listener = container_of(node, struct loopback_listener, node);
        if (address_covers(&listener->listener.address, address))
            return listener;
    }
    return NULL;
}

/* ---- Ends ---- */

static void cut(struct loopback_pair *pair) {
    /* Acknowledgements are lost too, so a request may arrive and still fail. */
    pair->queued.sends_finished = pair->queued.sends_reported;
    queued_end(&pair->queued, ECONNRESET, "the connection was cut");
    loopback_leave_peer(pair, ECONNRESET, "the connection was cut");
}

static void disconnect(struct queue_pair *base) {
    struct loopback_pair *pair = pair_of(base);
    loopback_leave_peer(pair, pair->queued.is_established ? 0 : ECONNRESET,
                        "the peer disconnected");
    queued_disconnect(&pair->queued);
}

static void destroy(struct queue_pair *base) {
    struct loopback_pair *pair = pair_of(base);
    disconnect(base);
    if (pair->queued.loop) {
        timer_cancel(pair->queued.loop, &pair->step_delay);
        timer_cancel(pair->queued.loop, &pair->report_delay);
    }
    deferred_cancel(&pair->step);
    list_remove(&pair->node);
    queued_free(&pair->queued);
    key_table_free(&pair->keys);
    free(pair->inline_data);
    free(pair);
}

/* ---- Steps and their delays ---- */

/* Mostly short and sometimes long, so that one kind of event can overtake many of another. */
static uint64_t choose_delay_ns(struct loopback_network *network) {
    uint64_t delay_ns = seeded_next(&network->random) % (network->options.delay_ns_max + 1);
    return seeded_below(&network->random, 8) ? delay_ns / 8 : delay_ns;
}

static void step_soon(struct loopback_pair *pair) {
    if (!pair->network->options.delay_ns_max)
        loop_defer(pair->queued.loop, &pair->step);
    else if (!pair->step_delay.running)
        timer_start(pair->queued.loop, &pair->step_delay, choose_delay_ns(pair->network));
}

static struct loopback_pair *create_pair(struct loopback_network *network);

static void deliver_request(struct loopback_pair *pair) {
    struct loopback_listener *listener = find_listener(pair->network, &pair->queued.pair.remote);
    struct loopback_pair *peer = listener ? create_pair(pair->network) : NULL;
    if (!peer) {
        queued_end(&pair->queued, ECONNREFUSED, "nothing listens there");
        return;
    }
    pair->peer = peer;
    peer->peer = pair;
    peer->queued.pair.local = pair->queued.pair.remote;
    peer->queued.pair.remote = pair->queued.pair.local;
    peer->queued.pair.peer_reads_in = pair->offer.reads_in;
    queued_set_peer_data(&peer->queued, pair->offer_data, pair->offer.private_bytes);
    listener->incoming(listener->context, &peer->queued.pair);
}

static void take_step(struct loopback_pair *pair) {
    struct loopback_network *network = pair->network;
    if (pair->queued.has_ended || pair->is_silent)
        return;
    if (network->options.cut_one_in && !seeded_below(&network->random, network->options.cut_one_in))
        cut(pair);
    else if (!pair->peer)
        deliver_request(pair);
    else if (loopback_pair_execute(pair) && pair->queued.sends_finished < pair->queued.sends_posted)
        step_soon(pair);
}

static void step_now(struct deferred *deferred) {
    take_step(container_of(deferred, struct loopback_pair, step));
}

static void step_late(struct timer *timer) {
    take_step(container_of(timer, struct loopback_pair, step_delay));
}

/* The two queues' completions come in either order. */
static void report_late(struct timer *timer) {
    struct loopback_pair *pair = container_of(timer, struct loopback_pair, report_delay);
    struct seeded *random = &pair->network->random;
    uint32_t count = 1 + seeded_below(random, REPORT_BATCH_MAX), queues = seeded_below(random, 3);
    if (queued_report_some(&pair->queued, queues == 0 ? 0 : count, queues == 1 ? 0 : count))
        queued_report_soon(&pair->queued);
}

static void delay_report(struct deferred *deferred) {
    struct loopback_pair *pair = container_of(deferred, struct loopback_pair, queued.report);
    const struct loopback_provider_options *options = &pair->network->options;
    uint64_t lag_ns = pair->is_initiator ? options->dialler_lag_ns : options->listener_lag_ns;
    if (!pair->report_delay.running)
        timer_start(pair->queued.loop, &pair->report_delay,
                    choose_delay_ns(pair->network) + lag_ns);
}

/* ---- Operations ---- */

static bool open_pair(struct queue_pair *base, struct loop *loop, const struct queue_sizes *sizes,
                      struct error *error) {
    struct loopback_pair *pair = pair_of(base);
    if (!queued_open(&pair->queued, loop, sizes, error))
        return false;
    pair->inline_data = calloc((size_t)pair->queued.send_mask + 1, LOOPBACK_INLINE_BYTES);
    return pair->inline_data || fail_errno(error, "cannot create a queue pair");
}

static void connect_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct loopback_pair *pair = pair_of(base);
    pair->offer = *offer;
    pair->offer.private_bytes = min_size(offer->private_bytes, sizeof pair->offer_data);
    if (offer->private_bytes)
        memcpy(pair->offer_data, offer->private_data, pair->offer.private_bytes);
    step_soon(pair);
}

static void accept_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct loopback_pair *pair = pair_of(base), *peer = pair->peer;
    if (!peer || pair->is_silent)
        return;
    queued_set_peer_data(&peer->queued, offer->private_data, offer->private_bytes);
    peer->queued.pair.peer_reads_in = offer->reads_in;
    queued_establish(&pair->queued);
    queued_establish(&peer->queued);
    step_soon(pair);
    step_soon(peer);
}

static void reject_pair(struct queue_pair *base, const void *private_data, size_t private_bytes) {
    struct loopback_pair *pair = pair_of(base);
    if (pair->peer && !pair->is_silent) {
        queued_set_peer_data(&pair->peer->queued, private_data, private_bytes);
        pair->peer->queued.pair.rejected = true;
    }
    loopback_leave_peer(pair, ECONNREFUSED, "the peer rejected the connection");
    queued_disconnect(&pair->queued);
}

static struct region *register_memory(struct queue_pair *base, void *memory, size_t length_bytes,
                                      unsigned access) {
    struct loopback_pair *pair = pair_of(base);
    uint32_t random_bits = (uint32_t)seeded_next(&pair->network->random);
    struct memory_key *key = key_add(&pair->keys, random_bits, memory, length_bytes, access);
    return key ? &key->region : NULL;
}

static void deregister(struct queue_pair *base, struct region *region) {
    key_remove(&pair_of(base)->keys, container_of(region, struct memory_key, region));
}

static struct memory_window *create_memory_window(struct queue_pair *base) {
    errno = EOPNOTSUPP;
    struct region *region =
        base->limits.has_memory_windows ? register_memory(base, NULL, 0, 0) : NULL;
    if (!region)
        return NULL;
    struct memory_key *key = container_of(region, struct memory_key, region);
    key->is_memory_window = true;
    key->is_valid = false;
    return &key->memory_window;
}

static void destroy_memory_window(struct queue_pair *base, struct memory_window *memory_window) {
    key_remove(&pair_of(base)->keys, container_of(memory_window, struct memory_key, memory_window));
}

static void post_sends(struct queue_pair *base, const struct work_request *requests, size_t count) {
    struct loopback_pair *pair = pair_of(base);
    struct queued_pair *queued = &pair->queued;
    uint64_t first = queued->sends_posted;
    if (queued_post_sends(queued, requests, count) < count)
        loopback_pair_fail(pair, ENOSPC, "the send queue is full");
    for (uint64_t number = first; number < queued->sends_posted && !queued->has_ended; number++) {
        struct work_request *request = queued_send(queued, number);
        if (request->kind == REQUEST_BIND)
            request->memory_window->remote_key = request->remote_key;
        if (request->is_inline && request->length_bytes > LOOPBACK_INLINE_BYTES)
            loopback_pair_fail(pair, EINVAL, "the inline data is too long");
        else if (request->is_inline && request->length_bytes)
            request->local = memcpy(pair->inline_data[number & queued->send_mask], request->local,
                                    request->length_bytes);
    }
    if (queued->is_established)
        step_soon(pair);
}

static void post_receives(struct queue_pair *base, const struct receive_request *requests,
                          size_t count) {
    if (queued_post_receives(&pair_of(base)->queued, requests, count) < count)
        loopback_pair_fail(pair_of(base), ENOSPC, "the receive queue is full");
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

static struct loopback_pair *create_pair(struct loopback_network *network) {
    const struct loopback_provider_options *options = &network->options;
    struct loopback_pair *pair = calloc(1, sizeof *pair);
    if (!pair)
        return NULL;
    queued_init(&pair->queued, &operations);
    if (options->delay_ns_max || options->dialler_lag_ns || options->listener_lag_ns)
        pair->queued.report.run = delay_report;
    pair->queued.pair.device_name = "loopback";
    pair->queued.pair.limits = (struct device_limits){
        .send_slots = SLOTS_MAX,
        .receive_slots = SLOTS_MAX,
        .completion_entries = 2 * SLOTS_MAX,
        .reads_out = READS_MAX,
        .reads_in = READS_MAX,
        .regions = KEY_TABLE_KEYS_MAX,
        .inline_bytes = LOOPBACK_INLINE_BYTES,
        .locked_bytes = options->locked_bytes ? options->locked_bytes : UINT64_MAX,
        .has_memory_windows = !options->without_memory_windows,
        .is_iwarp = options->is_iwarp,
        .pins_memory = options->pins_memory,
        .sends_unregistered = !options->pins_memory,
        .sends_two_parts = !options->pins_memory,
    };
    pair->network = network;
    pair->step.run = step_now;
    pair->step_delay.expired = step_late;
    pair->report_delay.expired = report_late;
    key_table_init(&pair->keys);
    list_append(&network->pairs, &pair->node);
    return pair;
}

/* ---- The provider ---- */

static void close_listener(struct provider_listener *base) {
    struct loopback_listener *listener = container_of(base, struct loopback_listener, listener);
    list_remove(&listener->node);
    free(listener);
}

static struct provider_listener *listen_on(struct provider *provider, UNUSED struct loop *loop,
                                           const struct address *address,
                                           incoming_function *incoming, void *context,
                                           struct error *error) {
    struct loopback_network *network = network_of(provider);
    errno = EADDRINUSE;
    struct loopback_listener *listener =
        find_listener(network, address) ? NULL : malloc(sizeof *listener);
    if (!listener) {
        fail_errno(error, "cannot listen on %s", address_text(address).text);
        return NULL;
    }
    *listener =
        (struct loopback_listener){.listener = {.close = close_listener, .address = *address},
                                   .incoming = incoming,
                                   .context = context};
    if (!address_port(address))
        address_set_port(&listener->listener.address, free_port(network));
    list_append(&network->listeners, &listener->node);
    return &listener->listener;
}

static struct queue_pair *dial(struct provider *provider, struct loop *loop,
                               const struct address *address, const struct origin *origin,
                               const struct queue_pair_handler *handler, void *owner,
                               struct error *error) {
    struct loopback_pair *pair = create_pair(network_of(provider));
    if (!pair) {
        fail_errno(error, "cannot create a queue pair");
        return NULL;
    }
    pair->is_initiator = true;
    pair->queued.pair.local = origin_source(origin) ? origin->source : *address;
    address_set_port(&pair->queued.pair.local, free_port(pair->network));
    queued_dial(&pair->queued, loop, address, handler, owner);
    queued_resolve(&pair->queued);
    return &pair->queued.pair;
}

static void destroy_network(struct provider *provider) {
    free(network_of(provider));
}

struct provider *loopback_provider_create(const struct loopback_provider_options *options) {
    struct loopback_network *network = malloc(sizeof *network);
    if (!network)
        return NULL;
    *network = (struct loopback_network){
        .provider = {"loopback", listen_on, dial, destroy_network},
        .options = *options,
        .random = {options->seed},
    };
    list_init(&network->listeners);
    list_init(&network->pairs);
    return &network->provider;
}

void loopback_provider_set_cut_rate(struct provider *provider, uint32_t cut_one_in) {
    network_of(provider)->options.cut_one_in = cut_one_in;
}

static struct loopback_pair *find_connection(const struct provider *provider, size_t index) {
    list_each (node, &network_of(provider)->pairs) {
        struct loopback_pair *pair = container_of(node, struct loopback_pair, node);
        if (pair->is_initiator && pair->peer && index-- == 0)
            return pair;
    }
    return NULL;
}

size_t loopback_provider_connection_count(const struct provider *provider) {
    size_t count = 0;
    while (find_connection(provider, count))
        count++;
    return count;
}

void loopback_provider_cut(struct provider *provider, size_t index) {
    struct loopback_pair *pair = find_connection(provider, index);
    if (!pair)
        return;
    pair->is_silent = pair->peer->is_silent = false;
    cut(seeded_below(&pair->network->random, 2) ? pair : pair->peer);
}

void loopback_provider_silence(struct provider *provider, size_t index) {
    struct loopback_pair *pair = find_connection(provider, index);
    if (pair)
        pair->is_silent = pair->peer->is_silent = true;
}

size_t loopback_provider_pair_count(const struct provider *provider) {
    size_t count = 0;
    list_each (node, &network_of(provider)->pairs)
        count++;
    return count;
}
