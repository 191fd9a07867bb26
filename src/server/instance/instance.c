/* The ways in which the main thread waits: for a condition, a worker, the shards or the disks. */
#include "server/instance/instance.h"

#include "base/log.h"

#define OPENING_NS (10 * SECOND_NS)     /* then the disks that have opened are served */
#define BLOCKED_STOP_NS (5 * SECOND_NS) /* how long a blocking call may delay a stop */

static bool turn_until(struct server *server, server_condition *condition, const void *context,
                       uint64_t limit_ns, bool is_interruptible) {
    uint64_t start_ns = monotonic_ns();
    while (!condition(context)) {
        uint64_t waited_ns = monotonic_ns() - start_ns;
        if (waited_ns >= limit_ns || (is_interruptible && server->must_stop))
            return false;
        loop_turn(server->runtime.control,
                  limit_ns == LOOP_FOREVER ? LOOP_FOREVER : limit_ns - waited_ns);
    }
    return true;
}

bool server_await(struct server *server, server_condition *condition, const void *context,
                  uint64_t limit_ns) {
    return turn_until(server, condition, context, limit_ns, true);
}

bool server_await_uninterrupted(struct server *server, server_condition *condition,
                                const void *context, uint64_t limit_ns) {
    return turn_until(server, condition, context, limit_ns, false);
}

static bool is_true(const void *flag) {
    return *(const bool *)flag;
}

struct blocking_call {
    struct job job;
    void (*run)(void *context);
    void *context;
    bool is_done;
};

static void run_call(struct job *job) {
    struct blocking_call *call = container_of(job, struct blocking_call, job);
    call->run(call->context);
}

static void finish_call(struct job *job) {
    container_of(job, struct blocking_call, job)->is_done = true;
}

void server_run_blocking(struct server *server, void (*run)(void *context), void *context) {
    struct blocking_call call = {{.run = run_call, .done = finish_call}, run, context, false};
    job_submit(&server->work_queue, server->runtime.control, &call.job);
    if (server_await(server, is_true, &call.is_done, LOOP_FOREVER) ||
        server_await_uninterrupted(server, is_true, &call.is_done, BLOCKED_STOP_NS))
        return;
    server->stop_and_exit(server);
}

struct awaited_iteration {
    struct shard_iteration iteration;
    void (*run)(void *context, struct shard *shard);
    void *context;
    bool is_done;
};

static void run_iteration(struct shard_iteration *iteration, struct shard *shard) {
    struct awaited_iteration *awaited =
        container_of(iteration, struct awaited_iteration, iteration);
    awaited->run(awaited->context, shard);
}

static void finish_iteration(struct shard_iteration *iteration) {
    container_of(iteration, struct awaited_iteration, iteration)->is_done = true;
}

void server_for_each_shard(struct server *server, void (*run)(void *context, struct shard *shard),
                           void *context) {
    struct awaited_iteration awaited = {
        {.run = run_iteration, .done = finish_iteration}, run, context, false};
    reactors_for_each(server->runtime.reactors, &awaited.iteration);
    server_await_uninterrupted(server, is_true, &awaited.is_done, LOOP_FOREVER);
}

static bool have_disks_opened(const void *disks) {
    return disks_have_finished_opening(disks);
}

bool server_start_disks(struct server *server, uint64_t limit_ns) {
    const struct generation *generation = server->generation;
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->desired_state == DISK_UNSTARTED)
            disk_set_desired_state(generation->disks[index], DISK_SERVED);
    return server_await(server, have_disks_opened, server->disks, limit_ns);
}

void server_open_disks(struct server *server) {
    const struct generation *generation = server->generation;
    if (server_start_disks(server, server->runtime.retries ? OPENING_NS : LOOP_FOREVER))
        return;
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (!generation->disks[index]->is_online && !disk_is_idle(generation->disks[index]))
            log_warning("the disk '%s' is slow to open, and is offline until it does",
                        generation->config->disks[index].name.text);
}
