#include "client/block/multipath.h"

#include <errno.h>

/* After this many failed connections, a malformed reply or an offline disk counts as a refusal. */
enum { TRANSIENT_FAILURES_MAX = 3 };

static struct path_state *current_path(struct multipath *multipath) {
    return &multipath->paths[multipath->index];
}

static void await_target(struct multipath *multipath, enum multipath_state state) {
    multipath->state = state;
    timer_start(multipath->setup.loop, &multipath->timer, multipath_silence_limit_ns(multipath));
}

static void pause_for(struct multipath *multipath, uint64_t delay_ns) {
    multipath->state = MULTIPATH_PAUSED;
    timer_start(multipath->setup.loop, &multipath->timer, delay_ns);
}

void multipath_notify_power_on(struct multipath *multipath) {
    backend_notify(&multipath->setup, multipath_url(multipath)->text,
                   "reports that it was reset or powered on");
}

/* ---- Ending a connection ---- */

void multipath_disconnect(struct multipath *multipath, const struct error *why) {
    multipath->state = MULTIPATH_DISCONNECTING;
    multipath->driver->operations->disconnect(multipath->driver, why);
}

void multipath_time_out(struct multipath *multipath) {
    struct error why;
    backend_describe_silence(&why, multipath_silence_limit_ns(multipath));
    multipath_disconnect(multipath, &why);
}

static void log_out(struct multipath *multipath) {
    multipath->state = MULTIPATH_DISCONNECTING;
    multipath->driver->operations->logout(multipath->driver);
    timer_start(multipath->setup.loop, &multipath->timer,
                min64(LOGOUT_WAIT_NS, multipath_silence_limit_ns(multipath)));
}

static void aborted(void *owner, bool succeeded) {
    struct multipath *multipath = owner;
    if (multipath->state != MULTIPATH_UP)
        return;
    if (succeeded)
        multipath->handler->aborted(multipath->owner);
    else
        multipath_disconnect(multipath,
                             &(struct error){EIO, "the target would not abort an overdue command"});
}

/* ---- Fencing ---- */

void multipath_note_loss(struct multipath *multipath, uint64_t offset_bytes,
                         uint64_t length_bytes) {
    multipath->state = MULTIPATH_DISCONNECTING;
    if (!length_bytes)
        return;
    current_path(multipath)->has_unfenced_writes = true;
    current_path(multipath)->target_port = multipath->driver->target_port;
    if (!multipath->unfenced_end_bytes || offset_bytes < multipath->unfenced_start_bytes)
        multipath->unfenced_start_bytes = offset_bytes;
    multipath->unfenced_end_bytes =
        max64(multipath->unfenced_end_bytes, offset_bytes + length_bytes);
}

static bool has_unfenced_writes(const struct multipath *multipath) {
    for (size_t i = 0; i < multipath->setup.path_count; i++)
        if (multipath->paths[i].has_unfenced_writes)
            return true;
    return false;
}

static void come_up(struct multipath *multipath) {
    const struct backend_setup *setup = &multipath->setup;
    if (!has_unfenced_writes(multipath))
        multipath->unfenced_start_bytes = multipath->unfenced_end_bytes = 0;
    timer_cancel(setup->loop, &multipath->timer);
    bool is_first = !multipath->is_open;
    multipath->state = MULTIPATH_UP;
    multipath->is_open = multipath->was_up = true;
    multipath->needs_check = multipath->changed_while_fencing;
    multipath->is_scanning = multipath->changed_while_fencing = false;
    current_path(multipath)->is_refused = false;
    multipath->handler->up(multipath->owner);
    if (is_first)
        setup->handler->opened(setup->owner, NULL);
    else
        backend_notify(setup, "reconnected to", multipath_url(multipath)->text);
}

/* A reinstatement ends only the session of the same path. A fence reaches all the others. */
static void fence_and_come_up(struct multipath *multipath) {
    struct driver *driver = multipath->driver;
    struct path_state *path = current_path(multipath);
    if (driver->is_reinstated && driver->target_port == path->target_port)
        path->has_unfenced_writes = false;
    if (!has_unfenced_writes(multipath)) {
        come_up(multipath);
        return;
    }
    multipath->state = MULTIPATH_FENCING;
    driver->operations->fence(driver);
    timer_start(multipath->setup.loop, &multipath->timer,
                multipath_silence_limit_ns(multipath) + driver->fence_wait_ns);
}

static void fenced(void *owner, bool succeeded) {
    struct multipath *multipath = owner;
    if (multipath->state != MULTIPATH_FENCING)
        return;
    if (succeeded)
        for (size_t i = 0; i < multipath->setup.path_count; i++)
            multipath->paths[i].has_unfenced_writes = false;
    come_up(multipath);
}

/* ---- Checking that it is the same disk ---- */

/* Only origins from one server compare: another server may know the same storage by another name.
 */
static bool has_other_storage(const struct multipath *multipath,
                              const struct driver_description *description) {
    const char *origin = description->facts.origin;
    if (!*origin)
        return false;
    for (size_t i = 0; i < multipath->setup.path_count; i++) {
        const struct path_state *path = &multipath->paths[i];
        if (memcmp(path->origin, origin, description->origin_server_bytes) == 0 &&
            memcmp(path->origin, origin, sizeof path->origin) != 0)
            return true;
    }
    return false;
}

static bool check_identity(const struct multipath *multipath,
                           const struct driver_description *description, struct error *error) {
    const struct backend_facts *known = &multipath->description.facts, *found = &description->facts;
    bool is_nameless = !*found->identity && !*found->serial;
    if (multipath->setup.path_count > 1 && is_nameless)
        return fail(error, ESTALE, "the disk has no identity, so its paths cannot be matched");
    if (!multipath->has_description)
        return true;
    if (strcmp(found->identity, known->identity) != 0 ||
        (!found->serial_is_shared && strcmp(found->serial, known->serial) != 0))
        return fail(error, ESTALE,
                    "it is a different disk: %.100s (serial %.64s), not %.100s (serial %.64s)",
                    found->identity, found->serial, known->identity, known->serial);
    if (has_other_storage(multipath, description))
        return fail(error, ESTALE, "it is a different disk: the server gave it other storage");
    if (is_nameless &&
        (strcmp(found->vendor, known->vendor) != 0 || strcmp(found->product, known->product) != 0))
        return fail(error, ESTALE, "it is a different disk: its vendor or product differs");
    bool has_grown = multipath->is_open && found->size_bytes > known->size_bytes;
    if (found->block_bytes != known->block_bytes ||
        (found->size_bytes != known->size_bytes && !has_grown))
        return fail(error, ESTALE, "it is a different disk: its size or block size differs");
    return true;
}

/* With one path, a disk that is missing or offline fails its requests at once, as it would have
 * without the check. The connection stays, and the next request checks again. */
static void end_check(struct multipath *multipath, const struct error *error) {
    timer_cancel(multipath->setup.loop, &multipath->timer);
    multipath->state = MULTIPATH_UP;
    multipath->needs_check = error != NULL;
    if (error) {
        backend_blame_path(&multipath->error, &multipath->setup.paths[multipath->index], error);
        multipath->handler->failed(multipath->owner);
    } else {
        multipath->handler->up(multipath->owner);
    }
}

/* The earliest of the paths with the best access, which need not take I/O. It is the count of paths
 * if none has led to the disk. */
static size_t best_path_index(const struct multipath *multipath) {
    const struct path_state *paths = multipath->paths;
    size_t count = multipath->setup.path_count, best = count;
    for (size_t i = 0; i < count; i++)
        if (paths[i].is_identified && (best == count || paths[i].access < paths[best].access))
            best = i;
    return best;
}

/* NULL for a path that takes I/O. */
static const struct error *access_error(enum path_access access) {
    static const struct error changing = {EBUSY, "the path is changing state"};
    static const struct error inaccessible = {ENODEV,
                                              "the disk is offline, or inaccessible on this path"};
    if (access == PATH_CHANGING)
        return &changing;
    return access == PATH_INACCESSIBLE ? &inaccessible : NULL;
}

static void identified(void *owner, const struct driver_description *description,
                       const struct error *error, bool was_powered_on) {
    struct multipath *multipath = owner;
    bool is_check = multipath->state == MULTIPATH_CHECKING;
    if (multipath->state != MULTIPATH_CONNECTING && !is_check)
        return;
    if (!error && multipath->is_open)
        error = access_error(description->facts.access);
    /* After a login a power-on is expected, and the user is told of the reconnection anyway. */
    if (is_check && was_powered_on)
        multipath_notify_power_on(multipath);
    if (is_check && error && multipath->setup.path_count == 1) {
        end_check(multipath, error);
        return;
    }
    struct error mismatch;
    if (error || !check_identity(multipath, description, &mismatch)) {
        multipath->logout_reason = error ? *error : mismatch;
        log_out(multipath);
        return;
    }
    struct path_state *path = current_path(multipath);
    multipath->description = *description;
    multipath->has_description = path->is_identified = true;
    path->access = description->facts.access;
    memcpy(path->origin, description->facts.origin, sizeof path->origin);
    if (is_check)
        end_check(multipath, NULL);
    else if (multipath->is_scanning && (multipath->index > 0 || best_path_index(multipath) > 0))
        log_out(multipath);
    else
        fence_and_come_up(multipath);
}

/* A gateway takes a disk over only while a host is connected to it. So once every path has been
 * tried, the connection stays on an inaccessible one for most of its time limit. */
static void identify(struct multipath *multipath) {
    size_t count = multipath->setup.path_count;
    bool waits = multipath->is_open && (count == 1 || multipath->failures >= count);
    multipath->driver->access_wait_ns = waits ? multipath_silence_limit_ns(multipath) / 4 * 3 : 0;
    multipath->driver->operations->identify(multipath->driver);
}

void multipath_check(struct multipath *multipath) {
    await_target(multipath, MULTIPATH_CHECKING);
    identify(multipath);
}

static void may_differ(void *owner) {
    struct multipath *multipath = owner;
    if (multipath->state == MULTIPATH_UP)
        multipath->handler->may_differ(multipath->owner);
    else if (multipath->state == MULTIPATH_FENCING)
        multipath->changed_while_fencing = true;
}

static void logged_in(void *owner) {
    struct multipath *multipath = owner;
    if (multipath->state == MULTIPATH_CONNECTING)
        identify(multipath);
}

/* ---- Choosing the next path ---- */

static bool is_permanent(int code) {
    return code == EACCES || code == ESTALE || code == EPROTONOSUPPORT;
}

/* A path that is only down is passed over, but one that the user has got wrong fails the open. */
static bool ends_the_open(const struct multipath *multipath) {
    int code = multipath->error.code;
    if (is_permanent(code) || code == ENOENT || code == ENXIO)
        return true;
    bool has_tried_all = !multipath->is_scanning || multipath->index == 0;
    return has_tried_all && best_path_index(multipath) == multipath->setup.path_count;
}

/* The scan runs from the last path to the first, so that it can stay on the first if that is the
 * best. Otherwise it returns to the best, or to the next best if that has failed meanwhile. */
static void continue_scan(struct multipath *multipath) {
    const struct backend_setup *setup = &multipath->setup;
    if (!multipath->is_scanning)
        current_path(multipath)->is_identified = false;
    bool has_failed = !current_path(multipath)->is_identified;
    if (has_failed && ends_the_open(multipath)) {
        setup->handler->opened(setup->owner, &multipath->error);
        return;
    }
    if (has_failed)
        backend_notify(setup, "cannot use", multipath->error.message);
    if (multipath->is_scanning && multipath->index > 0) {
        multipath->index--;
    } else {
        multipath->is_scanning = false;
        multipath->index = best_path_index(multipath);
    }
    pause_for(multipath, 0);
}

static bool is_every_path_refused(const struct multipath *multipath) {
    for (size_t i = 0; i < multipath->setup.path_count; i++)
        if (!multipath->paths[i].is_refused)
            return false;
    return true;
}

static void fail_over(struct multipath *multipath) {
    int code = multipath->error.code;
    size_t count = multipath->setup.path_count;
    multipath->failures++;
    current_path(multipath)->is_refused =
        is_permanent(code) ||
        ((code == EPROTO || code == ENODEV) && multipath->failures >= TRANSIENT_FAILURES_MAX);
    /* A path that broke rather than fell silent gets a second try, which may need no fence. */
    if (multipath->failures > 1 || code == ETIMEDOUT || code == ENODEV || code == EBUSY)
        multipath->index = multipath->index + 1 < count ? multipath->index + 1 : 0;
    if (multipath->was_up) {
        backend_notify(&multipath->setup, "lost the connection to", multipath->error.message);
        multipath->handler->down(multipath->owner);
    }
    if (is_every_path_refused(multipath)) {
        for (size_t i = 0; i < count; i++)
            multipath->paths[i].is_refused = false;
        multipath->handler->failed(multipath->owner);
    }
    multipath_set_wanted(multipath, multipath->is_wanted);
}

/* The first round of attempts, in which one path is tried twice, has no pauses. */
void multipath_set_wanted(struct multipath *multipath, bool is_wanted) {
    multipath->is_wanted = is_wanted;
    if (!is_wanted || multipath->state != MULTIPATH_IDLE || multipath->is_closing)
        return;
    size_t rounds = multipath->failures / (multipath->setup.path_count + 1);
    uint64_t delay_ns = rounds ? backend_backoff_ns(rounds - 1) : 0;
    pause_for(multipath, min64(delay_ns, backend_timeout_ns(&multipath->setup) / 16));
}

static void disconnected(void *owner, const struct error *cause) {
    struct multipath *multipath = owner;
    timer_cancel(multipath->setup.loop, &multipath->timer);
    struct error error = multipath->logout_reason.code ? multipath->logout_reason : *cause;
    bool tries_same_path = multipath->driver->operations->release(multipath->driver, &error);
    multipath->is_connected = false;
    multipath->logout_reason.code = 0;
    multipath->state = MULTIPATH_IDLE;
    if (!tries_same_path)
        multipath->error = error;
    if (multipath->is_closing || tries_same_path)
        pause_for(multipath, 0);
    else if (multipath->is_open)
        fail_over(multipath);
    else
        continue_scan(multipath);
}

static void connect_path(struct multipath *multipath) {
    struct driver *driver = multipath->driver;
    struct error error;
    multipath->was_up = false;
    multipath->is_connected = driver->operations->connect(driver, multipath->index, &error);
    if (multipath->is_connected)
        await_target(multipath, MULTIPATH_CONNECTING);
    else
        disconnected(multipath, &error);
}

static void timer_expired(struct timer *timer) {
    struct multipath *multipath = container_of(timer, struct multipath, timer);
    if (multipath->is_connected)
        multipath_time_out(multipath);
    else if (multipath->is_closing)
        multipath->handler->closed(multipath->owner);
    else
        connect_path(multipath);
}

/* ---- Lifetime ---- */

void multipath_open(struct multipath *multipath, const struct backend_setup *setup,
                    struct driver *driver, const struct multipath_handler *handler, void *owner) {
    static const struct driver_handler driver_handler = {
        .logged_in = logged_in,
        .identified = identified,
        .may_differ = may_differ,
        .aborted = aborted,
        .fenced = fenced,
        .disconnected = disconnected,
    };
    driver->handler = &driver_handler;
    driver->owner = multipath;
    multipath->setup = *setup;
    multipath->driver = driver;
    multipath->handler = handler;
    multipath->owner = owner;
    multipath->timer.expired = timer_expired;
    multipath->is_scanning = true;
    multipath->index = setup->path_count - 1;
    pause_for(multipath, 0);
}

void multipath_close(struct multipath *multipath, bool is_idle) {
    multipath->is_closing = true;
    if (!multipath->is_connected)
        pause_for(multipath, 0);
    else if (multipath->state == MULTIPATH_UP && is_idle)
        log_out(multipath);
    else
        multipath_disconnect(multipath, &(struct error){ECANCELED, "the handle was destroyed"});
}
