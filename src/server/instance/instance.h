/* The state of a running server, for the code that acts on all of it.
 *
 * That code runs on the main thread, one action at a time. It waits by turning the main thread's
 * loop, so that new connections and status requests are still served meanwhile. */
#pragma once

#include "server/generation/generation.h"
#include "server/instance/options.h"
#include "server/listeners/listeners.h"
#include "server/listeners/metrics_listener.h"

struct server {
    struct server_options options;
    struct runtime runtime;
    struct disks *disks;
    struct services services;
    struct generation *generation;
    struct listeners *listeners;
    struct work_queue work_queue; /* for server_run_blocking */
    struct watch signals;
    struct control_socket *control;
    struct metrics_listener metrics_listener;
    struct metrics *metrics; /* NULL until the first scrape */
    struct trace *trace;     /* the one that is running, or NULL */
    uint64_t start_ns;
    unsigned file_job_count; /* of provisioning commands, even those that gave up waiting */
    bool was_changed;        /* an `apply` has changed the configuration since the start */
    /* Why it runs the last good configuration, and why that could not be saved. Each has the code 0
     * unless that is so. */
    struct error fallback_reason, last_good_problem;

    struct list earlier_generations; /* oldest first */
    struct timer reclaim, heap_trim;
    struct message connections_closed;
    /* Collections of status and trace rounds in progress. Each may be reading an earlier
     * generation. */
    unsigned report_count;
    struct work_queue status_queue; /* writes each status that has been collected */
    unsigned status_job_count;

    struct list requests;        /* control requests that wait for their turn */
    struct list freezes, clones; /* see admin/backup */
    bool must_stop, must_reload, must_reclaim;
    /* The hand-over to the next program, once a restart can no longer be refused. Every request
     * then waits for that program. */
    struct json_t *successor;

    /* Flushes what it can and ends the process, when a blocking call hangs during a stop. */
    void (*stop_and_exit)(struct server *server);
};

/* Where metrics are to be served under `config`, or NULL. The option overrules the key. */
static inline const struct address *server_metrics_address(const struct server *server,
                                                           const struct config *config) {
    if (server->options.has_metrics)
        return &server->options.metrics_address;
    return config->metrics.text ? &config->metrics_address : NULL;
}

typedef bool server_condition(const void *context);

/* Turns the control loop until the condition holds. False if the time ran out, or the server was
 * told to stop. */
bool server_await(struct server *server, server_condition *condition, const void *context,
                  uint64_t limit_ns);

/* The same, but being told to stop does not end the wait. */
bool server_await_uninterrupted(struct server *server, server_condition *condition,
                                const void *context, uint64_t limit_ns);

/* Runs a call that may block on a worker, and waits for it. If it hangs while the server is told to
 * stop, the process exits from here. */
void server_run_blocking(struct server *server, void (*run)(void *context), void *context);

/* Runs `run` on every shard, and waits for that. */
void server_for_each_shard(struct server *server, void (*run)(void *context, struct shard *shard),
                           void *context);

/* Starts to open the disks that are new in this generation. False if they have not finished within
 * `limit_ns`. */
bool server_start_disks(struct server *server, uint64_t limit_ns);

/* The same with the usual time limit. It logs the disks that are still opening after it. */
void server_open_disks(struct server *server);
