#include "base/log.h"
#include "base/log_writer.h"
#include "server/admin/action.h"
#include "server/announce.h"
#include "server/instance/exports.h"
#include "server/admin/metrics.h"
#include "server/instance/readiness.h"
#include "server/admin/trace.h"
#include "store/rbd.h"

#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#define OPENING_NS (10 * SECOND_NS) /* then the disks that have opened are served */
#define DRAINING_NS (5 * SECOND_NS)
#define FLUSHING_NS (20 * SECOND_NS)

static bool turn_until(struct server *server, server_condition *condition, const void *context,
                       uint64_t limit_ns, bool yields_to_stop) {
    uint64_t start_ns = monotonic_ns();
    while (!condition(context)) {
        uint64_t waited_ns = monotonic_ns() - start_ns;
        if (waited_ns >= limit_ns || (yields_to_stop && server->must_stop))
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

static bool is_true(const void *flag) {
    return *(const bool *)flag;
}

static bool are_disks_idle(const void *disks) {
    return disks_are_idle(disks);
}

static bool have_disks_opened(const void *disks) {
    return disks_have_finished_opening(disks);
}

static bool is_drained(const void *reactors) {
    return reactors_are_drained(reactors);
}

/* False if some data was not flushed. `is_quiet` says whether every thread has come to rest. */
static bool stop(struct server *server, bool *is_quiet) {
    static struct exports_stop exports; /* a hung shard may answer after this returns */
    struct reactors *reactors = server->runtime.reactors;
    struct disks *disks = server->services.disks;
    *is_quiet = true;
    if (server->listeners)
        listeners_close(server->listeners);
    if (!disks)
        return true;
    reactors_close_peers(reactors, "the server is stopping");
    if (!turn_until(server, is_drained, reactors, DRAINING_NS, false))
        log_warning("some commands have not ended; flushing the disks without them");
    disks_stop(disks);
    bool disks_are_quiet = turn_until(server, are_disks_idle, disks, FLUSHING_NS, false);
    if (reactors_are_drained(reactors)) {
        exports_stop(server, &exports);
        turn_until(server, is_true, &exports.is_done, FLUSHING_NS, false);
    }
    *is_quiet = disks_are_quiet && exports.is_done;
    bool exports_are_synced = !server->services.nfs || (exports.is_done && !exports.has_failed);
    if (!exports_are_synced)
        log_error("the exports were not synced; clients will send their uncommitted writes again");
    return disks_report_flush(disks) && exports_are_synced;
}

/* For when a thread may be stuck in a store, so that nothing can be freed. */
static _Noreturn void exit_without_cleanup(bool has_succeeded) {
    log_writer_flush();
    _exit(has_succeeded ? EXIT_SUCCESS : EXIT_FAILURE);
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
        turn_until(server, is_true, &call.is_done, DRAINING_NS, false))
        return;
    bool is_quiet;
    exit_without_cleanup(stop(server, &is_quiet));
}

struct awaited_iteration {
    struct shard_iteration iteration;
    void (*run)(void *context, struct shard *shard);
    void *context;
    bool is_done;
};

static void run_iteration(struct shard_iteration *iteration, struct shard *shard) {
    struct awaited_iteration *awaited = container_of(iteration, struct awaited_iteration, iteration);
    awaited->run(awaited->context, shard);
}

static void finish_iteration(struct shard_iteration *iteration) {
    container_of(iteration, struct awaited_iteration, iteration)->is_done = true;
}

void server_for_each_shard(struct server *server, void (*run)(void *context, struct shard *shard),
                  void *context) {
    struct awaited_iteration awaited = {{.run = run_iteration, .done = finish_iteration}, run, context, false};
    reactors_for_each(server->runtime.reactors, &awaited.iteration);
    turn_until(server, is_true, &awaited.is_done, LOOP_FOREVER, false);
}

bool server_start_disks(struct server *server, uint64_t limit_ns) {
    const struct generation *generation = server->generation;
    for (size_t index = 0; index < generation->config->disks_count; index++)
        if (generation->disks[index]->desired_state == DISK_UNSTARTED)
            disk_set_desired_state(generation->disks[index], DISK_SERVED);
    return server_await(server, have_disks_opened, server->services.disks, limit_ns);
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

void server_free_earlier_generations(struct server *server) {
    for (struct list_node *node; (node = list_pop(&server->earlier_generations));)
        generation_destroy(container_of(node, struct generation, node));
}

static void want_reclaim(struct timer *reclaim) {
    container_of(reclaim, struct server, reclaim)->must_reclaim = true;
}

static void raise_limit(__rlimit_resource_t resource) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

static void take_signal(struct watch *watch, uint32_t events UNUSED) {
    struct server *server = container_of(watch, struct server, signals);
    struct signalfd_siginfo received;
    if (read(watch->fd, &received, sizeof received) != sizeof received)
        return;
    if (received.ssi_signo == SIGHUP)
        server->must_reload = true;
    else
        server->must_stop = true;
}

/* Before any thread starts, so that all inherit the mask. */
static bool watch_signals(struct server *server, struct error *error) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    server->signals.ready = take_signal;
    server->signals.fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    return (server->signals.fd >= 0 &&
            loop_watch(server->runtime.control, &server->signals, EPOLLIN)) ||
           fail_errno(error, "cannot watch for signals");
}

static bool start_runtime(struct server *server, struct error *error) {
    struct runtime *runtime = &server->runtime;
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    if (!log_writer_start(error) ||
        !state_open(&runtime->state, server->options.state_directory, error))
        return false;
    runtime->control = loop_create(error);
    if (!runtime->control || !watch_signals(server, error))
        return false;
    runtime->workers = workers_create(error);
    runtime->io = runtime->workers ? file_io_create(true, error) : NULL;
    if (!runtime->io ||
        !(runtime->reactors = reactors_start(runtime->control, server->options.threads, error)))
        return false;
    work_queue_init(&server->work_queue, runtime->workers, 1);
    server->services.reactors = runtime->reactors;
    runtime->block = block_server_create(reactors_shards(runtime->reactors), reactors_count(runtime->reactors),
                                        runtime->workers, error);
    return runtime->block && (server->services.disks = disks_create(runtime, error));
}

static bool disks_are_online(const struct generation *generation, struct error *error) {
    for (size_t index = 0; index < generation->config->disks_count; index++) {
        const struct disk *disk = generation->disks[index];
        if (disk->is_online || disk_awaits_acceptance(disk))
            continue;
        if (!disk->failure)
            return fail_for_memory(error);
        *error = *disk->failure;
        return false;
    }
    return true;
}

static bool start_services(struct server *server, struct error *error) {
    const struct generation *generation = server->generation;
    struct services *services = &server->services;
    struct block_server *block = server->runtime.block;
    return (services->iscsi = iscsi_service_create(block, &generation->catalog, error)) &&
           (services->srp = srp_service_create(block, &generation->catalog, error)) &&
           exports_prepare(server, generation->config, error) &&
           exports_set(server, generation->config, error) &&
           (server->listeners = listeners_create(&server->runtime, services, error)) &&
           listeners_set(server->listeners, generation->config, error) &&
           (!server->options.has_metrics || (server->metrics = metrics_open(server, error))) &&
           (server->control = control_open(&server->runtime.state, server->runtime.control,
                                           actions_receive, server, error));
}

/* Listening comes last, so that a host which reconnects never finds its disk still opening. */
static enum server_outcome serve(struct server *server, struct config *config,
                                 struct error *error) {
    if (!start_runtime(server, error)) {
        config_destroy(config);
        return SERVER_FAILED;
    }
    server->generation = generation_create(config, NULL, &server->runtime, server->services.disks, error);
    if (!server->generation)
        return error->code == EINVAL ? SERVER_MISCONFIGURED : SERVER_FAILED;
    server_open_disks(server);
    if (server->must_stop)
        return SERVER_STOPPED;
    if ((!server->runtime.retries && !disks_are_online(server->generation, error)) ||
        !start_services(server, error))
        return SERVER_FAILED;
    malloc_trim(0); /* reading a large configuration leaves much free memory behind */
    log_writer_flush();
    announce_targets(stdout, &server->generation->catalog);
    announce_exports(stdout, config);
    puts("ready");
    (void)fflush(stdout);
    notify_systemd("READY=1");
    actions_run(server);
    notify_systemd("STOPPING=1");
    return SERVER_STOPPED;
}

static bool has_no_report(const void *server) {
    return ((const struct server *)server)->report_count == 0;
}

/* Status is served for as long as possible, because it shows why a stop is slow. */
static void stop_reporting(struct server *server) {
    if (server->trace)
        trace_stop(server->trace);
    turn_until(server, has_no_report, server, LOOP_FOREVER, false);
    if (server->metrics)
        metrics_close(server->metrics);
    if (server->control)
        control_close(server->control);
}

static void destroy(struct server *server) {
    struct runtime *runtime = &server->runtime;
    struct services *services = &server->services;
    stop_reporting(server);
    if (runtime->reactors)
        reactors_stop(runtime->reactors);
    if (server->listeners)
        listeners_destroy(server->listeners);
    iscsi_service_destroy(services->iscsi);
    srp_service_destroy(services->srp);
    if (services->nfs)
        nfs_server_destroy(services->nfs);
    server_free_earlier_generations(server);
    if (server->generation)
        generation_destroy(server->generation);
    if (services->disks)
        disks_destroy(services->disks);
    if (runtime->block)
        block_server_destroy(runtime->block);
    if (runtime->io)
        file_io_destroy(runtime->io);
    workers_destroy(runtime->workers);
    if (runtime->reactors)
        reactors_destroy(runtime->reactors);
    if (server->signals.fd >= 0)
        close(server->signals.fd);
    loop_destroy(runtime->control);
    state_close(&runtime->state);
}

enum server_outcome server_run(struct config *config, const struct server_options *options) {
    struct server server = {
        .options = *options,
        .runtime = {.rdma = options->rdma, .retries = options->config_path != NULL},
        .signals.fd = -1,
        .start_ns = monotonic_ns(),
        .reclaim.expired = want_reclaim,
    };
    list_init(&server.earlier_generations);
    list_init(&server.requests);
    struct error error;
    enum server_outcome outcome = serve(&server, config, &error);
    if (outcome != SERVER_STOPPED)
        log_error("%s", error.message);
    bool is_quiet;
    if (!stop(&server, &is_quiet))
        outcome = SERVER_FAILED;
    if (!is_quiet)
        exit_without_cleanup(outcome == SERVER_STOPPED);
    destroy(&server);
    if (rbd_stores_are_closing())
        exit_without_cleanup(outcome == SERVER_STOPPED);
    log_writer_flush();
    return outcome;
}
