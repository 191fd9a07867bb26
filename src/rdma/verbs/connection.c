/* Listening, dialling and ending, through RDMA/CM. Each pair has an event channel of its own, so
 * that it can live on any loop. */
#include "base/log.h"
#include "base/net/kept.h"
#include "base/text.h"
#include "rdma/verbs/pair.h"
#include "rdma/verbs/removal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

enum {
    RESOLVE_TIMEOUT_MS = 5000,
    LISTEN_BACKLOG = 1024,
    TRANSPORT_RETRIES = 7,
    RNR_RETRIES = 6, /* 7 would wait for ever */
};

/* Some of the reasons that InfiniBand's connection manager gives, on RoCE too. */
enum {
    REJECTED_FOR_RESOURCES = 3,
    REJECTED_FOR_TIMEOUT = 4,
    REJECTED_FOR_SERVICE = 8,
    REJECTED_AS_STALE = 10,
    REJECTED_FOR_GID = 12,
    REJECTED_FOR_MTU = 26,
    REJECTED_BY_CONSUMER = 28, /* a program refused, and not the connection manager */
};

#define RELISTEN_NS SECOND_NS

struct verbs_listener {
    struct provider_listener listener;
    struct loop *loop;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id; /* NULL while its adapter is gone */
    struct watch watch;
    struct timer relisten;
    struct removal_watch removal;
    incoming_function *incoming;
    void *context;
};

static struct rdma_event_channel *create_events(void) {
    struct rdma_event_channel *events = rdma_create_event_channel();
    if (events)
        fcntl(events->fd, F_SETFL, O_NONBLOCK);
    return events;
}

/* ---- Ends ---- */

static void disconnect(struct queue_pair *base) {
    verbs_stop(verbs_pair_of(base));
    queued_disconnect(&verbs_pair_of(base)->queued);
}

static void destroy(struct queue_pair *base) {
    struct verbs_pair *pair = verbs_pair_of(base);
    verbs_stop(pair);
    verbs_destroy_queues(pair);
    verbs_release_device(pair);
    if (pair->id && !pair->is_kept)
        rdma_destroy_id(pair->id);
    if (pair->is_kept)
        kept_add(pair->events->fd);
    else if (pair->events)
        rdma_destroy_event_channel(pair->events);
    queued_free(&pair->queued);
    free(pair);
}

static void end_with_errno(struct verbs_pair *pair, const char *what) {
    struct error error;
    fail_errno(&error, "%s", what);
    verbs_end(pair, error.code, error.message);
}

/* ---- Events of one pair ---- */

/* An event gives the peer's READ limits from our side: its IRD is our initiator depth. */
static void note_peer_parameters(struct verbs_pair *pair,
                                 const struct rdma_conn_param *parameters) {
    queued_set_peer_data(&pair->queued, parameters->private_data, parameters->private_data_len);
    pair->queued.pair.peer_reads_in = parameters->initiator_depth;
    pair->peer_reads_out = parameters->responder_resources;
}

static const char *rejection_text(int reason) {
    switch (reason) {
    case REJECTED_FOR_RESOURCES:
        return "it has no resources";
    case REJECTED_FOR_TIMEOUT:
        return "it timed out";
    case REJECTED_AS_STALE:
        return "it still has a stale connection";
    case REJECTED_FOR_GID:
        return "the path's GID is wrong";
    case REJECTED_FOR_MTU:
        return "the path's MTU is wrong";
    default:
        return "see ib_cm_rej_reason in Linux";
    }
}

static void take_rejection(struct verbs_pair *pair, int status) {
    struct queue_pair *base = &pair->queued.pair;
    base->rejected = base->limits.is_iwarp
                         ? status == pair->rejection_status || base->peer_data_bytes
                         : status == REJECTED_BY_CONSUMER;
    struct error error;
    if (base->rejected)
        fail(&error, ECONNREFUSED, "the peer rejected the connection");
    else if (base->limits.is_iwarp || status == REJECTED_FOR_SERVICE)
        fail(&error, ECONNREFUSED, "nothing listens there");
    else
        fail(&error, ECONNREFUSED, "the peer's connection manager sent %s with status %d: %s",
             rdma_event_str(RDMA_CM_EVENT_REJECTED), status, rejection_text(status));
    verbs_end(pair, error.code, error.message);
}

/* librdmacm delivers a request from an adapter that it has not opened. */
static bool describe_device(struct verbs_pair *pair, struct error *error) {
    return pair->id->verbs ? verbs_describe_device(pair, error) : verbs_fail_for_zero_guid(error);
}

static void take_event(struct verbs_pair *pair, enum rdma_cm_event_type type, int status) {
    struct error error;
    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (rdma_resolve_route(pair->id, RESOLVE_TIMEOUT_MS) != 0)
            end_with_errno(pair, "cannot find an RDMA route");
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        if (describe_device(pair, &error))
            queued_resolve(&pair->queued);
        else
            verbs_end(pair, error.code, error.message);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        verbs_start_wakeups(pair);
        queued_establish(&pair->queued);
        break;
    case RDMA_CM_EVENT_REJECTED:
        take_rejection(pair, status);
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        verbs_take_last_completions(pair);
        verbs_end(pair, pair->queued.is_established ? 0 : ECONNRESET, "the peer disconnected");
        break;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        verbs_end(pair, ENODEV, "the adapter was removed");
        break;
    case RDMA_CM_EVENT_ADDR_CHANGE:
        verbs_end(pair, ENETRESET, "the address moved to another adapter");
        break;
    default:
        errno = status < 0 ? -status : EHOSTUNREACH;
        fail_errno(&error, "%s with status %d", rdma_event_str(type), status);
        verbs_end(pair, error.code, error.message);
    }
}

static void read_pair_event(struct watch *watch, UNUSED uint32_t events) {
    struct verbs_pair *pair = container_of(watch, struct verbs_pair, event_watch);
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(pair->events, &event) != 0) {
        if (errno != EAGAIN && errno != EINTR)
            end_with_errno(pair, "cannot read an RDMA/CM event");
        return;
    }
    enum rdma_cm_event_type type = event->event;
    int status = event->status;
    if (pair->is_initiator && (type == RDMA_CM_EVENT_ESTABLISHED || type == RDMA_CM_EVENT_REJECTED))
        note_peer_parameters(pair, &event->param.conn);
    rdma_ack_cm_event(event);
    take_event(pair, type, status);
}

/* ---- Operations ---- */

static bool attach(struct queue_pair *base, struct loop *loop, struct error *error) {
    struct verbs_pair *pair = verbs_pair_of(base);
    pair->queued.loop = loop;
    queued_report_soon(&pair->queued);
    if (pair->queued.has_ended ||
        (loop_watch(loop, &pair->event_watch, EPOLLIN) && verbs_watch_queues(pair)))
        return true;
    return fail_errno(error, "cannot watch an RDMA connection");
}

static bool open_pair(struct queue_pair *base, struct loop *loop, const struct queue_sizes *sizes,
                      struct error *error) {
    struct verbs_pair *pair = verbs_pair_of(base);
    return queued_open(&pair->queued, loop, sizes, error) && verbs_create_queues(pair, error) &&
           (!loop || attach(base, loop, error));
}

static struct rdma_conn_param parameters_for(const struct connection_offer *offer) {
    return (struct rdma_conn_param){
        .private_data = offer->private_data,
        .private_data_len = (uint8_t)offer->private_bytes,
        .responder_resources = (uint8_t)offer->reads_in,
        .initiator_depth = (uint8_t)offer->reads_out,
        .retry_count = TRANSPORT_RETRIES,
        .rnr_retry_count = RNR_RETRIES,
    };
}

static void connect_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct verbs_pair *pair = verbs_pair_of(base);
    struct rdma_conn_param parameters = parameters_for(offer);
    if (pair->queued.has_ended)
        return;
    pair->is_connecting = rdma_connect(pair->id, &parameters) == 0;
    if (!pair->is_connecting)
        end_with_errno(pair, "cannot connect");
}

static void accept_pair(struct queue_pair *base, const struct connection_offer *offer) {
    struct verbs_pair *pair = verbs_pair_of(base);
    struct rdma_conn_param parameters = parameters_for(offer);
    if (pair->queued.has_ended)
        return;
    parameters.initiator_depth = (uint8_t)min32(offer->reads_out, base->peer_reads_in);
    /* iWARP's negotiation may fail if the peer is granted fewer READs than it asked for. */
    if (base->limits.is_iwarp)
        parameters.responder_resources =
            (uint8_t)max32(offer->reads_in, min32(pair->peer_reads_out, base->limits.reads_in));
    pair->is_connecting = rdma_accept(pair->id, &parameters) == 0;
    if (!pair->is_connecting)
        end_with_errno(pair, "cannot accept the connection");
}

static void reject_pair(struct queue_pair *base, const void *private_data, size_t private_bytes) {
    rdma_reject(verbs_pair_of(base)->id, private_data, (uint8_t)private_bytes);
    disconnect(base);
}

static const struct queue_pair_operations operations = {
    .open = open_pair,
    .attach = attach,
    .connect = connect_pair,
    .accept = accept_pair,
    .reject = reject_pair,
    .register_memory = verbs_register,
    .deregister = verbs_deregister,
    .create_memory_window = verbs_create_memory_window,
    .destroy_memory_window = verbs_destroy_memory_window,
    .post_sends = verbs_post_sends,
    .post_receives = verbs_post_receives,
    .disconnect = disconnect,
    .destroy = destroy,
};

static struct verbs_pair *create_pair(struct error *error) {
    struct verbs_pair *pair = calloc(1, sizeof *pair);
    struct rdma_event_channel *events = pair ? create_events() : NULL;
    if (!events) {
        fail_errno(error, "cannot open RDMA/CM");
        free(pair);
        return NULL;
    }
    queued_init(&pair->queued, &operations);
    pair->queued.pair.device_name = pair->device_name;
    pair->queued.pair.is_on_adapter = true;
    pair->events = events;
    pair->event_watch = (struct watch){.ready = read_pair_event, .fd = events->fd};
    list_init(&pair->regions);
    list_init(&pair->memory_windows);
    return pair;
}

/* The class goes into the route, so it must be set before that is resolved. */
static bool start_resolving(struct verbs_pair *pair, const struct origin *origin) {
    struct origin wanted = origin ? *origin : (struct origin){0};
    if (wanted.has_traffic_class &&
        rdma_set_option(pair->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &wanted.traffic_class,
                        sizeof wanted.traffic_class) != 0)
        return false;
    return rdma_resolve_addr(pair->id, wanted.has_source ? &wanted.source.any : NULL,
                             &pair->queued.pair.remote.any, RESOLVE_TIMEOUT_MS) == 0;
}

static struct queue_pair *dial(UNUSED struct provider *provider, struct loop *loop,
                               const struct address *address, const struct origin *origin,
                               const struct queue_pair_handler *handler, void *owner,
                               struct error *error) {
    struct verbs_pair *pair = create_pair(error);
    if (!pair)
        return NULL;
    if (!verbs_check_route(address, origin_source(origin), error)) {
        destroy(&pair->queued.pair);
        return NULL;
    }
    pair->is_initiator = true;
    queued_dial(&pair->queued, loop, address, handler, owner);
    if (rdma_create_id(pair->events, &pair->id, NULL, RDMA_PS_TCP) == 0 &&
        start_resolving(pair, origin) && loop_watch(loop, &pair->event_watch, EPOLLIN))
        return &pair->queued.pair;
    fail_errno(error, "cannot reach %s over RDMA", address_text(address).text);
    destroy(&pair->queued.pair);
    return NULL;
}

/* ---- Listening ---- */

static void take_request(struct verbs_listener *listener, struct rdma_cm_event *event) {
    struct error error;
    struct rdma_cm_id *id = event->id;
    struct verbs_pair *pair = create_pair(&error);
    if (pair) {
        pair->id = id;
        note_peer_parameters(pair, &event->param.conn);
    }
    rdma_ack_cm_event(event); /* moving or destroying the id waits for this */
    if (pair && describe_device(pair, &error) &&
        (rdma_migrate_id(id, pair->events) == 0 || fail_errno(&error, "cannot move it"))) {
        listener->incoming(listener->context, &pair->queued.pair);
        return;
    }
    log_warning("refused an RDMA connection: %s", error.message);
    rdma_reject(id, NULL, 0);
    if (pair)
        destroy(&pair->queued.pair);
    else
        rdma_destroy_id(id);
}

static void stop_listening(struct verbs_listener *listener) {
    int code = errno;
    if (listener->id)
        rdma_destroy_id(listener->id);
    listener->id = NULL;
    errno = code;
}

static bool start_listening(struct verbs_listener *listener) {
    struct address *address = &listener->listener.address;
    int on = 1;
    if (rdma_create_id(listener->events, &listener->id, NULL, RDMA_PS_TCP) != 0)
        return false;
    rdma_set_option(listener->id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on);
    if (rdma_bind_addr(listener->id, &address->any) != 0 ||
        rdma_listen(listener->id, LISTEN_BACKLOG) != 0) {
        stop_listening(listener);
        return false;
    }
    address_set_port(address, ntohs(rdma_get_src_port(listener->id)));
    return true;
}

static void listen_again(struct timer *timer) {
    struct verbs_listener *listener = container_of(timer, struct verbs_listener, relisten);
    if (start_listening(listener))
        log_info("listening for RDMA on %s again", address_text(&listener->listener.address).text);
    else
        timer_start(listener->loop, timer, RELISTEN_NS);
}

static void await_adapter(struct verbs_listener *listener) {
    log_warning("the adapter of %s has gone; waiting for it to return",
                address_text(&listener->listener.address).text);
    stop_listening(listener);
    timer_start(listener->loop, &listener->relisten, RELISTEN_NS);
}

static void adapter_removed(struct removal_watch *watch, const char *file_name) {
    struct verbs_listener *listener = container_of(watch, struct verbs_listener, removal);
    const struct ibv_context *context = listener->id ? listener->id->verbs : NULL;
    if (context && strcmp(context->device->dev_name, file_name) == 0)
        await_adapter(listener);
}

static void read_listener_event(struct watch *watch, UNUSED uint32_t events) {
    struct verbs_listener *listener = container_of(watch, struct verbs_listener, watch);
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(listener->events, &event) != 0)
        return;
    enum rdma_cm_event_type type = event->event;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
        take_request(listener, event);
        return;
    }
    rdma_ack_cm_event(event);
    if (type == RDMA_CM_EVENT_DEVICE_REMOVAL || type == RDMA_CM_EVENT_ADDR_CHANGE)
        await_adapter(listener);
}

static bool lacks_adapter(const struct provider_listener *base) {
    return !container_of(base, struct verbs_listener, listener)->id;
}

static void close_listener(struct provider_listener *base) {
    struct verbs_listener *listener = container_of(base, struct verbs_listener, listener);
    timer_cancel(listener->loop, &listener->relisten);
    removal_watch_stop(&listener->removal, listener->loop);
    loop_unwatch(listener->loop, &listener->watch);
    stop_listening(listener);
    rdma_destroy_event_channel(listener->events);
    free(listener);
}

/* Without this check, too low a limit would show only when the first host is refused. */
static bool check_locked_memory(struct error *error) {
    uint64_t quota_bytes = verbs_locked_quota_bytes();
    if (quota_bytes >= CHANNEL_LOCKED_BYTES_MIN)
        return true;
    return fail(error, ENOMEM,
                "the locked-memory limit is %s, and an RDMA adapter needs at least %s for each "
                "connection; raise it (ulimit -l, LimitMEMLOCK) or " BUILTIN_CURE,
                size_text(quota_bytes).text, size_text(CHANNEL_LOCKED_BYTES_MIN).text);
}

static struct provider_listener *listen_on(UNUSED struct provider *provider, struct loop *loop,
                                           const struct address *address,
                                           incoming_function *incoming, void *context,
                                           struct error *error) {
    if (!check_locked_memory(error))
        return NULL;
    struct verbs_listener *listener = malloc(sizeof *listener);
    struct rdma_event_channel *events = listener ? create_events() : NULL;
    if (!events) {
        fail_errno(error, "cannot open RDMA/CM");
        free(listener);
        return NULL;
    }
    *listener = (struct verbs_listener){
        .listener = {close_listener, *address, lacks_adapter},
        .loop = loop,
        .events = events,
        .watch = {.ready = read_listener_event, .fd = events->fd},
        .relisten.expired = listen_again,
        .removal.removed = adapter_removed,
        .incoming = incoming,
        .context = context,
    };
    if (start_listening(listener) && loop_watch(loop, &listener->watch, EPOLLIN)) {
        removal_watch_start(&listener->removal, loop);
        return &listener->listener;
    }
    int code = errno;
    fail(error, code, "cannot listen for RDMA on %s: %s%s", address_text(address).text,
         errno_text(code),
         code == EADDRINUSE ? "; stop the program that has the port, or choose another port" : "");
    close_listener(&listener->listener);
    return NULL;
}

static void destroy_nothing(UNUSED struct provider *provider) {
}

struct provider *verbs_provider(void) {
    static struct provider provider = {"verbs", listen_on, dial, destroy_nothing};
    return &provider;
}
