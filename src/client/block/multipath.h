/* The way to one disk over its paths, one connection at a time. Every login is checked to reach the
 * same disk, and no I/O follows a lost write until the route has tried to fence that write off.
 */
#pragma once

#include "client/scsi/login.h"
#include "client/scsi/probe.h"

struct scsi_route_handler {
    void (*opened)(void *owner,
                   const struct error *error); /* once; NULL comes with the first `up` */
    void (*up)(void *owner);
    void (*aborted)(void *owner);  /* the abort in progress is over */
    void (*down)(void *owner);     /* after every command's `done` */
    void (*hopeless)(void *owner); /* trying again at once would not help: see `error` */
    void (*closed)(void *owner);
};

struct path_state {
    bool holds_lost_writes, refused, surveyed;
    uint32_t target_port; /* of the session that lost them */
    uint8_t origin[SCSI_ORIGIN_BYTES];
    struct login_history history;
};

struct scsi_route {
    struct backend_setup setup;
    const struct scsi_route_handler *handler;
    void *owner;

    enum {
        ROUTE_IDLE,
        ROUTE_PAUSED, /* between attempts */
        ROUTE_CONNECTING,
        ROUTE_FENCING,
        ROUTE_UP,
        ROUTE_CHECKING,
        ROUTE_DROPPING,
    } state;
    bool is_surveying, is_open, is_known, is_closing, was_up, is_wanted;
    bool needs_check; /* the owner sets it, sends nothing more, and calls route_check */
    size_t index;     /* of the path in use, or to try next */
    struct initiator *initiator;
    struct disk_description description;
    struct error error;   /* why the last connection ended */
    struct error refusal; /* why the route is logging out of a path, if its code is set */
    unsigned failures;    /* of connections, since a command last succeeded */
    struct timer timer;

    /* Bytes that a lost write may still change; empty once every path is fenced. */
    uint64_t doubt_start_bytes, doubt_end_bytes;
    struct path_state paths[CLIENT_PATHS_MAX];
    struct scsi_probe probe;
};

/* Zeroed at first. Checks that every path which answers leads to one disk. */
void route_open(struct scsi_route *route, const struct backend_setup *setup,
                const struct scsi_route_handler *handler, void *owner);

/* Logs out if `politely`, which needs no command to be submitted. `closed` follows. */
void route_close(struct scsi_route *route, bool politely);

/* The route reconnects only while there is work for it. */
void route_set_wanted(struct scsi_route *route, bool wanted);

/* With nothing submitted: checks all that a login does. Then `up` follows, or the route goes on as
 * after a lost connection. */
void route_check(struct scsi_route *route);

void route_note_power_on(struct scsi_route *route); /* tells the caller */

/* Both end the connection. */
void route_drop(struct scsi_route *route, const struct error *error);
void route_give_up(struct scsi_route *route); /* after route_patience_ns of silence */

/* From a command's `done`, when the connection is ending. The range is what it may still write. */
void route_note_loss(struct scsi_route *route, uint64_t offset_bytes, uint64_t length_bytes);

static inline bool route_is_in_doubt(const struct scsi_route *route, uint64_t offset_bytes,
                                     uint64_t length_bytes) {
    return offset_bytes < route->doubt_end_bytes &&
           offset_bytes + length_bytes > route->doubt_start_bytes;
}

static inline const struct url *route_url(const struct scsi_route *route) {
    return &route->setup.paths[route->index].url;
}

static inline uint64_t route_timeout_ns(const struct scsi_route *route) {
    return route->setup.paths[0].url.options.timeout_ns;
}

/* How long a path may be silent. It leaves time to try again, or to try every other. */
static inline uint64_t route_patience_ns(const struct scsi_route *route) {
    size_t count = route->setup.path_count;
    return route_timeout_ns(route) / (count > 1 ? max_size(count + 1, 4) : 2);
}
