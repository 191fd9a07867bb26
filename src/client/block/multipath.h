/* Failover: keeps one connection to a disk, on whichever of its paths works.
 *
 * Every login is checked to reach the disk that was opened. A write that was in flight when its
 * connection ended may still land, and could then undo a newer one. So a new connection carries no
 * I/O until it has tried to fence such writes. If the target refuses, the range that they cover
 * stays unfenced, and the owner must not write there.
 */
#pragma once

#include "client/block/driver.h"

struct multipath_handler {
    /* Commands may be submitted, and the description is up to date. */
    void (*up)(void *owner);
    void (*aborted)(void *owner);    /* the abort in progress has succeeded */
    void (*may_differ)(void *owner); /* so answers prove nothing until the next check */
    void (*down)(void *owner);       /* after every command's `done` */
    void (*failed)(void *owner);     /* trying again at once would not help: see `error` */
    void (*closed)(void *owner);
};

enum multipath_state {
    MULTIPATH_IDLE,       /* there is no connection, and none is wanted */
    MULTIPATH_PAUSED,     /* between attempts */
    MULTIPATH_CONNECTING, /* logging in, and then identifying the disk */
    MULTIPATH_FENCING,
    MULTIPATH_UP,
    MULTIPATH_CHECKING, /* identifying the disk again, on a connection that was up */
    MULTIPATH_DISCONNECTING,
};

struct path_state {
    bool is_identified;      /* it has led to the disk at least once */
    enum path_access access; /* when it last did */
    bool is_refused;         /* its last failure is one that will recur */
    bool has_unfenced_writes;
    uint32_t target_port; /* of the session that lost those writes */
    char origin[sizeof((struct backend_facts){0}).origin];
};

struct multipath {
    struct backend_setup setup;
    struct driver *driver;
    const struct multipath_handler *handler;
    void *owner;

    enum multipath_state state;
    size_t index;       /* of the path in use, or to try next */
    struct timer timer; /* limits a wait for the target, or else ends a pause */
    bool is_connected;  /* from the driver's `connect` to its `release` */
    bool was_up;        /* this connection has been */
    bool is_scanning;   /* the open is trying each path in turn */
    bool is_open, is_closing;
    bool is_wanted;   /* the owner has requests */
    bool needs_check; /* the owner sets it, sends nothing more, and calls multipath_check */
    bool changed_while_fencing;

    bool has_description;
    struct driver_description description;

    unsigned failures;          /* of connections; the owner clears it when a command succeeds */
    struct error error;         /* why the last connection ended */
    struct error logout_reason; /* why a path is being left, if its code is set */

    /* One range that covers every lost write. It is empty once every path is fenced. */
    uint64_t unfenced_start_bytes, unfenced_end_bytes;
    struct path_state paths[CLIENT_PATHS_MAX];
};

/* The structure is zeroed at first. Checks that every path which answers leads to one disk, and
 * then calls the setup's `opened`, after the first `up` if there is one. */
void multipath_open(struct multipath *multipath, const struct backend_setup *setup,
                    struct driver *driver, const struct multipath_handler *handler, void *owner);

/* Logs out first if `is_idle`, which means that nothing is in flight. `closed` follows. */
void multipath_close(struct multipath *multipath, bool is_idle);

/* It reconnects only while it is wanted. */
void multipath_set_wanted(struct multipath *multipath, bool is_wanted);

/* With nothing in flight: checks the disk as after a login. Then `up` follows, or failover goes on
 * as after a lost connection. */
void multipath_check(struct multipath *multipath);

void multipath_notify_power_on(struct multipath *multipath);

/* Both end the connection. The second is for a target that has passed the limit of silence. */
void multipath_disconnect(struct multipath *multipath, const struct error *why);
void multipath_time_out(struct multipath *multipath);

/* From the `done` of a command that was unsent or lost, which shows that the connection is ending.
 * The range is what the command may still write, and may be empty. */
void multipath_note_loss(struct multipath *multipath, uint64_t offset_bytes, uint64_t length_bytes);

static inline bool multipath_is_unfenced(const struct multipath *multipath, uint64_t offset_bytes,
                                         uint64_t length_bytes) {
    return offset_bytes < multipath->unfenced_end_bytes &&
           offset_bytes + length_bytes > multipath->unfenced_start_bytes;
}

static inline const struct url *multipath_url(const struct multipath *multipath) {
    return &multipath->setup.paths[multipath->index].url;
}

/* How long a path may be silent. It leaves time to try again, or to try every other path. */
static inline uint64_t multipath_silence_limit_ns(const struct multipath *multipath) {
    size_t count = multipath->setup.path_count;
    return backend_timeout_ns(&multipath->setup) / (count > 1 ? max_size(count + 1, 4) : 2);
}
