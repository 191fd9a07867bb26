#include "client/block/multipath.h"

#include <errno.h>
#include <stdio.h>

enum { NONSENSE_MAX = 3, BACKOFF_DOUBLINGS_MAX = 6 };
#define BACKOFF_FIRST_NS (15 * MILLISECOND_NS)

static void notify(struct scsi_route *route, const char *event, const char *detail) {
    char text[1280];
    (void)snprintf(text, sizeof text, "%s %s", event, detail);
    route->setup.handler->notice(route->setup.owner, text);
}

void route_note_power_on(struct scsi_route *route) {
    notify(route, route_url(route)->text, "reports that it was reset or powered on");
}

void route_drop(struct scsi_route *route, const struct error *error) {
    route->state = ROUTE_DROPPING;
    route->initiator->operations->close(route->initiator, error->code, error->message);
}

void route_give_up(struct scsi_route *route) {
    route->state = ROUTE_DROPPING;
    login_give_up(route->initiator, route_patience_ns(route));
}

static void log_out(struct scsi_route *route) {
    route->state = ROUTE_DROPPING;
    route->initiator->operations->logout(route->initiator);
    timer_start(route->setup.loop, &route->timer, min64(LOGOUT_WAIT_NS, route_patience_ns(route)));
}

static void pause_for(struct scsi_route *route, uint64_t delay_ns) {
    route->state = ROUTE_PAUSED;
    timer_start(route->setup.loop, &route->timer, delay_ns);
}

/* ---- Fencing ---- */

void route_note_loss(struct scsi_route *route, uint64_t offset_bytes, uint64_t length_bytes) {
    route->state = ROUTE_DROPPING;
    if (!length_bytes)
        return;
    route->paths[route->index].holds_lost_writes = true;
    route->paths[route->index].target_port = route->initiator->target_port;
    route->doubt_start_bytes =
        route->doubt_end_bytes ? min64(route->doubt_start_bytes, offset_bytes) : offset_bytes;
    route->doubt_end_bytes = max64(route->doubt_end_bytes, offset_bytes + length_bytes);
}

static bool any_path_holds_lost_writes(const struct scsi_route *route) {
    for (size_t i = 0; i < route->setup.path_count; i++)
        if (route->paths[i].holds_lost_writes)
            return true;
    return false;
}

static void come_up(struct scsi_route *route) {
    if (!any_path_holds_lost_writes(route))
        route->doubt_start_bytes = route->doubt_end_bytes = 0;
    timer_cancel(route->setup.loop, &route->timer);
    route->state = ROUTE_UP;
    route->was_up = true;
    route->needs_check = false;
    route->paths[route->index].refused = false;
    bool is_first = !route->is_open;
    route->is_open = true;
    route->is_surveying = false;
    route->handler->up(route->owner);
    if (is_first)
        route->handler->opened(route->owner, NULL);
    else
        notify(route, "reconnected to", route_url(route)->text);
}

/* A reinstatement ends only the session of the same path. A LUN RESET reaches all the others. */
static void fence(struct scsi_route *route) {
    struct path_state *path = &route->paths[route->index];
    if (route->initiator->reinstated && route->initiator->target_port == path->target_port)
        path->holds_lost_writes = false;
    if (!any_path_holds_lost_writes(route)) {
        come_up(route);
        return;
    }
    route->state = ROUTE_FENCING;
    timer_start(route->setup.loop, &route->timer, route_patience_ns(route));
    route->initiator->operations->manage(route->initiator, SCSI_LUN_RESET, route->description.lun,
                                         NULL);
}

static void managed(void *owner, bool succeeded) {
    struct scsi_route *route = owner;
    if (route->state == ROUTE_FENCING) {
        for (size_t i = 0; succeeded && i < route->setup.path_count; i++)
            route->paths[i].holds_lost_writes = false;
        come_up(route);
    } else if (route->state == ROUTE_UP && succeeded) {
        route->handler->aborted(route->owner);
    } else if (route->state == ROUTE_UP) {
        route_drop(route, &(struct error){EIO, "the target would not abort an overdue command"});
    }
}

/* ---- Identity ---- */

/* Only origins from one server compare: another may know the same disk by another path. */
static bool was_repointed(const struct scsi_route *route, const uint8_t *origin) {
    for (size_t i = 0; *origin && i < route->setup.path_count; i++) {
        const uint8_t *known = route->paths[i].origin;
        if (memcmp(known, origin, SCSI_ORIGIN_BYTES - SCSI_ORIGIN_PART_BYTES) == 0 &&
            memcmp(known, origin, SCSI_ORIGIN_BYTES) != 0)
            return true;
    }
    return false;
}

static bool check_identity(const struct scsi_route *route,
                           const struct disk_description *description, struct error *error) {
    const struct backend_facts *known = &route->description.facts, *found = &description->facts;
    bool is_nameless = !*found->identity && !*found->serial;
    if (route->setup.path_count > 1 && is_nameless)
        return fail(error, ESTALE, "the disk has no identity, so its paths cannot be matched");
    if (!route->is_known)
        return true;
    if (strcmp(found->identity, known->identity) != 0 || strcmp(found->serial, known->serial) != 0)
        return fail(error, ESTALE,
                    "it is a different disk: %.100s (serial %.64s), not %.100s (serial %.64s)",
                    found->identity, found->serial, known->identity, known->serial);
    if (was_repointed(route, description->origin))
        return fail(error, ESTALE, "it is a different disk: the server gave it other storage");
    if (is_nameless &&
        (strcmp(found->vendor, known->vendor) != 0 || strcmp(found->product, known->product) != 0))
        return fail(error, ESTALE, "it is a different disk: its vendor or product differs");
    bool has_grown = route->is_open && found->size_bytes > known->size_bytes;
    if (found->block_bytes != known->block_bytes ||
        (found->size_bytes != known->size_bytes && !has_grown))
        return fail(error, ESTALE, "it is a different disk: its size or block size differs");
    return true;
}

/* With one path, a LUN that is missing or offline fails its requests at once, as it would have
 * without the check. The next request checks again. */
static void end_check(struct scsi_route *route, const struct error *error) {
    timer_cancel(route->setup.loop, &route->timer);
    route->state = ROUTE_UP;
    route->needs_check = error != NULL;
    if (error) {
        login_explain(&route->error, &route->setup.paths[route->index], error);
        route->handler->hopeless(route->owner);
    } else {
        route->handler->up(route->owner);
    }
}

static void probed(struct scsi_probe *probe, const struct error *error) {
    struct scsi_route *route = container_of(probe, struct scsi_route, probe);
    struct error mismatch;
    bool is_check = route->state == ROUTE_CHECKING;
    if (route->state != ROUTE_CONNECTING && !is_check)
        return;
    if (is_check && probe->saw_power_on)
        route_note_power_on(route);
    if (is_check && error && route->setup.path_count == 1) {
        end_check(route, error);
        return;
    }
    if (error || !check_identity(route, &probe->description, &mismatch)) {
        route->refusal = error ? *error : mismatch;
        log_out(route);
        return;
    }
    route->description = probe->description;
    memcpy(route->paths[route->index].origin, probe->description.origin, SCSI_ORIGIN_BYTES);
    route->is_known = route->paths[route->index].surveyed = true;
    if (is_check)
        end_check(route, NULL);
    else if (route->is_surveying && route->index > 0)
        log_out(route);
    else
        fence(route);
}

void route_check(struct scsi_route *route) {
    route->state = ROUTE_CHECKING;
    timer_start(route->setup.loop, &route->timer, route_patience_ns(route));
    scsi_probe_start(&route->probe, route->setup.loop, route->initiator, route_url(route)->lun);
}

static void ready(void *owner) {
    struct scsi_route *route = owner;
    if (route->state == ROUTE_CONNECTING)
        scsi_probe_start(&route->probe, route->setup.loop, route->initiator, route_url(route)->lun);
}

/* ---- Choosing the next path ---- */

static bool is_lasting(int code) {
    return code == EACCES || code == ESTALE || code == EPROTONOSUPPORT;
}

/* The survey runs from the last path to the first, and stays on the first if that answers. */
static void continue_survey(struct scsi_route *route) {
    int code = route->error.code;
    bool failed = !route->is_surveying || !route->paths[route->index].surveyed;
    bool is_mistake = is_lasting(code) || code == ENOENT || code == ENXIO;
    if (failed && (is_mistake || !route->is_surveying || (route->index == 0 && !route->is_known))) {
        route->handler->opened(route->owner, &route->error);
        return;
    }
    if (failed)
        notify(route, "cannot use", route->error.message);
    if (route->index > 0) {
        route->index--;
    } else {
        route->is_surveying = false;
        while (!route->paths[route->index].surveyed)
            route->index++;
    }
    pause_for(route, 0);
}

static bool is_hopeless(const struct scsi_route *route) {
    size_t refused_count = 0;
    for (size_t i = 0; i < route->setup.path_count; i++)
        refused_count += route->paths[i].refused;
    return refused_count == route->setup.path_count;
}

static void recover(struct scsi_route *route) {
    int code = route->error.code;
    size_t count = route->setup.path_count;
    route->failures++;
    route->paths[route->index].refused =
        is_lasting(code) || ((code == EPROTO || code == ENODEV) && route->failures >= NONSENSE_MAX);
    /* A path that broke rather than fell silent gets a second try, which needs no LUN RESET. */
    if (route->failures > 1 || code == ETIMEDOUT || code == ENODEV)
        route->index = route->index + 1 < count ? route->index + 1 : 0;
    if (route->was_up) {
        notify(route, "lost the connection to", route->error.message);
        route->handler->down(route->owner);
    }
    if (is_hopeless(route)) {
        for (size_t i = 0; i < count; i++)
            route->paths[i].refused = false;
        route->handler->hopeless(route->owner);
    }
    route_set_wanted(route, route->is_wanted);
}

void route_set_wanted(struct scsi_route *route, bool wanted) {
    route->is_wanted = wanted;
    if (!wanted || route->state != ROUTE_IDLE || route->is_closing)
        return;
    size_t rounds = route->failures / (route->setup.path_count + 1);
    uint64_t delay_ns =
        rounds ? BACKOFF_FIRST_NS << min_size(rounds - 1, BACKOFF_DOUBLINGS_MAX) : 0;
    pause_for(route, min64(delay_ns, route_timeout_ns(route) / 16));
}

/* `initiator` is NULL if it could not be made. */
static void connection_ended(struct scsi_route *route, struct initiator *initiator,
                             const struct error *cause) {
    struct error error = route->refusal.code ? route->refusal : *cause;
    bool goes_on = login_ended(&route->paths[route->index].history, initiator, &error);
    if (initiator)
        initiator->operations->destroy(initiator);
    route->initiator = NULL;
    route->refusal.code = 0;
    route->state = ROUTE_IDLE;
    if (!goes_on)
        route->error = error;
    if (route->is_closing || goes_on)
        pause_for(route, 0);
    else if (route->is_open)
        recover(route);
    else
        continue_survey(route);
}

static void closed(void *owner, const struct error *error) {
    struct scsi_route *route = owner;
    scsi_probe_stop(&route->probe);
    timer_cancel(route->setup.loop, &route->timer);
    connection_ended(route, route->initiator, error);
}

static void connect_path(struct scsi_route *route) {
    static const struct initiator_handler handler = {ready, managed, closed};
    struct error error;
    route->state = ROUTE_CONNECTING;
    route->was_up = false;
    route->initiator = login_connect(route->setup.loop, &route->paths[route->index].history,
                                     &handler, NULL, route, &error);
    if (route->initiator)
        timer_start(route->setup.loop, &route->timer, route_patience_ns(route));
    else
        connection_ended(route, NULL, &error);
}

static void timer_expired(struct timer *timer) {
    struct scsi_route *route = container_of(timer, struct scsi_route, timer);
    if (route->initiator) {
        route_give_up(route);
    } else if (route->is_closing) {
        route->handler->closed(route->owner);
    } else {
        connect_path(route);
    }
}

/* ---- Lifetime ---- */

void route_open(struct scsi_route *route, const struct backend_setup *setup,
                const struct scsi_route_handler *handler, void *owner) {
    route->setup = *setup;
    route->handler = handler;
    route->owner = owner;
    route->timer.expired = timer_expired;
    route->probe.done = probed;
    route->probe.loop = setup->loop;
    for (size_t i = 0; i < setup->path_count; i++)
        route->paths[i].history.path = &setup->paths[i];
    route->is_surveying = true;
    route->index = setup->path_count - 1;
    pause_for(route, 0);
}

void route_close(struct scsi_route *route, bool politely) {
    route->is_closing = true;
    if (!route->initiator)
        pause_for(route, 0);
    else if (route->state == ROUTE_UP && politely)
        log_out(route);
    else
        route_drop(route, &(struct error){ECANCELED, "the handle was destroyed"});
}
