/* A running server, for the files that act on all of it. They run on the main thread, one action at
 * a time, and wait by turning the control loop, so that connections and status are still served. */
#pragma once

#include "server/admin/control.h"
#include "server/generation/generation.h"
#include "server/listeners/listeners.h"
#include "server/server.h"

struct server {
    struct server_options options;
    struct runtime runtime;
    struct services services;
    struct generation *generation;
    struct listeners *listeners;
    struct work_queue work_queue;
    struct watch signals;
    struct control_socket *control;
    struct metrics *metrics;
    struct trace *trace; /* the one that is running, or NULL */
    uint64_t start_ns;
    bool was_changed; /* since the start */

    struct list earlier_generations; /* oldest first */
    struct timer reclaim;
    unsigned report_count; /* each may be reading an earlier edition */

    struct list requests;
    bool must_stop, must_reload, must_reclaim;
};

typedef bool server_condition(const void *context);

/* Turns the control loop until the condition holds. False if the time ran out, or the server was
 * told to stop. */
bool server_await(struct server *server, server_condition *condition, const void *context,
                  uint64_t limit_ns);

/* Runs a call that may block on a worker, and waits for it. If it hangs while the server is told to
 * stop, the process exits from here. */
void server_run_blocking(struct server *server, void (*run)(void *context), void *context);

/* Runs `run` on every shard, and waits for that. */
void server_for_each_shard(struct server *server, void (*run)(void *context, struct shard *shard),
                  void *context);

/* Serves the edition's unstarted disks, and waits for them to open: at most `limit_ns`, or as long
 * as is reasonable, after which the slow ones are logged. */
bool server_start_disks(struct server *server, uint64_t limit_ns);
void server_open_disks(struct server *server);

void server_free_earlier_generations(struct server *server);
