/* Starts the server's parts in order, runs it, and stops them in reverse. */
#include "server/server.h"
#include "base/log.h"
#include "base/log_writer.h"
#include "base/memory/budget.h"
#include "base/text.h"
#include "server/admin/control.h"
#include "server/admin/dispatch.h"
#include "server/admin/metrics.h"
#include "server/admin/trace.h"
#include "server/announce.h"
#include "server/instance/exports.h"
#include "server/instance/last_good.h"
#include "server/instance/memory.h"
#include "server/instance/readiness.h"
#include "server/instance/reconfigure.h"
#include "server/replacement.h"
#include "server/runtime/handover.h"
#include "store/cluster.h"
#include "store/rbd.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { SETUP_THREADS = 4 };
#define DRAINING_NS (5 * SECOND_NS)
#define FLUSHING_NS (20 * SECOND_NS)

static bool is_true(const void *flag) {
    return *(const bool *)flag;
}

static bool are_disks_idle(const void *disks) {
    return disks_are_idle(disks);
}

static bool is_drained(const void *reactors) {
    return reactors_are_drained(reactors);
}

/* Closes the listeners and connections, and flushes the disks and exports. False if some data was
 * not flushed. `is_quiet` is set to false if a thread may still be stuck in a store. */
static bool stop(struct server *server, bool *is_quiet) {
    static struct exports_stop exports; /* a hung shard may answer after this returns */
    struct reactors *reactors = server->runtime.reactors;
    struct disks *disks = server->disks;
    *is_quiet = true;
    if (server->listeners)
        listeners_close(server->listeners);
    if (!disks)
        return true;
    reactors_close_peers(reactors,
                         server->successor ? "the server is restarting" : "the server is stopping");
    if (!server_await_uninterrupted(server, is_drained, reactors, DRAINING_NS))
        log_warning("some commands have not ended; flushing the disks without them");
    disks_stop(disks);
    bool disks_are_quiet = server_await_uninterrupted(server, are_disks_idle, disks, FLUSHING_NS);
    if (reactors_are_drained(reactors)) {
        exports_stop(server, &exports);
        server_await_uninterrupted(server, is_true, &exports.is_done, FLUSHING_NS);
    }
    *is_quiet = disks_are_quiet && exports.is_done && server->file_job_count == 0 &&
                !exports_are_being_checked(server);
    bool exports_are_synced = !server->services.nfs || (exports.is_done && !exports.has_failed);
    if (!exports_are_synced)
        log_error("the exports were not synced; clients will send their uncommitted writes again");
    return disks_report_flush(disks) && exports_are_synced;
}

/* For when a thread may be stuck in a store, so that nothing can be freed. */
static _Noreturn void exit_without_cleanup(const struct server *server, bool has_succeeded) {
    while (server->options.embedding)
        pause();
    log_writer_flush();
    _exit(has_succeeded ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void stop_and_exit(struct server *server) {
    bool is_quiet;
    exit_without_cleanup(server, stop(server, &is_quiet));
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
    if (server->signals.fd < 0 || !loop_watch(server->runtime.control, &server->signals, EPOLLIN))
        return fail_errno(error, "cannot watch for signals");
    return true;
}

static void take_stop(struct watch *watch, uint32_t events UNUSED) {
    struct server *server = container_of(watch, struct server, signals);
    loop_unwatch(server->runtime.control, watch);
    server->must_stop = true;
}

static bool watch_for_stop(struct server *server, struct error *error) {
    if (!server->options.embedding)
        return watch_signals(server, error);
    server->signals.ready = take_stop;
    server->signals.fd = fcntl(server->options.embedding->stop_fd, F_DUPFD_CLOEXEC, 0);
    if (server->signals.fd < 0 || !loop_watch(server->runtime.control, &server->signals, EPOLLIN))
        return fail_errno(error, "cannot watch for the order to stop");
    return true;
}

static bool start_setup_workers(struct runtime *runtime, struct error *error) {
    runtime->setup_workers = workers_create(error);
    if (!runtime->setup_workers)
        return false;
    work_queue_init(&runtime->setup_queue, runtime->setup_workers, SETUP_THREADS);
    for (unsigned index = 0; index < reactors_count(runtime->reactors); index++)
        reactors_shards(runtime->reactors)[index]->setup_queue = &runtime->setup_queue;
    return true;
}

static bool start_runtime(struct server *server, struct error *error) {
    struct runtime *runtime = &server->runtime;
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    if ((!server->options.embedding && !log_writer_start(error)) ||
        !state_open(&runtime->state, server->options.state_directory,
                    handover_duplicate(server->options.handover, "lock"), error))
        return false;
    runtime->control = loop_create(error);
    if (!runtime->control || !watch_for_stop(server, error))
        return false;
    runtime->workers = workers_create(error);
    if (!runtime->workers)
        return false;
    work_queue_init(&server->work_queue, runtime->workers, 1);
    work_queue_init(&server->status_queue, runtime->workers, 1);
    runtime->io = file_io_create(true, error);
    if (!runtime->io)
        return false;
    runtime->reactors = reactors_start(runtime->control, server->options.threads, error);
    if (!runtime->reactors || !server_create_budget(server, error) ||
        !start_setup_workers(runtime, error))
        return false;
    runtime->block =
        block_server_create(reactors_shards(runtime->reactors), reactors_count(runtime->reactors),
                            runtime->workers, error);
    if (!runtime->block)
        return false;
    struct hexadecimal_text id = hexadecimal_text(runtime->state.server_id, SERVER_ID_BYTES);
    block_server_set_gateway_digest(runtime->block, gateway_id_digest(id.text));
    server->disks = disks_create(runtime, error);
    return server->disks != NULL;
}

/* Without a configuration file nothing is retried, so a disk that did not open ends the server. One
 * that only needs `penstock accept` does not, because that command needs a running server. */
static bool disks_are_online(const struct generation *generation, struct error *error) {
    for (size_t index = 0; index < generation->base->disks_count; index++) {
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
    const struct config *config = server->generation->config;
    struct runtime *runtime = &server->runtime;
    server_set_memory_limit(server, config);
    if (!services_start(&server->services, runtime->block, &server->generation->catalog, error) ||
        !exports_prepare(server, config, error) || !exports_set(server, config, error))
        return false;
    replacement_restore_exports(server);
    server->listeners = listeners_create(runtime, server->disks, &server->services, error);
    if (!server->listeners || !listeners_set(server->listeners, config, error))
        return false;
    listeners_note_catalog(server->listeners);
    if (!metrics_start(server, error))
        return false;
    server->control = control_open(&runtime->state, runtime->control,
                                   handover_duplicate(server->options.handover, "control"),
                                   actions_receive, server, error);
    return server->control != NULL;
}

static void announce(const struct server *server) {
    log_writer_flush();
    announce_targets(stdout, &server->generation->catalog);
    announce_exports(stdout, server->generation->config);
    puts("ready");
    (void)fflush(stdout);
}

/* Nothing is freed, because the hosts are waiting. If a thread is still in a store, the kernel runs
 * the new program only once it has left, so no old write can land after a new one. */
static _Noreturn void restart(struct server *server) {
    bool is_quiet;
    notify_systemd("RELOADING=1");
    replacement_dismiss_hosts(server);
    replacement_execute(server, stop(server, &is_quiet));
    exit_without_cleanup(server, false);
}

/* Listening comes last, so that a host which reconnects never finds its disk still opening. */
static enum server_outcome serve(struct server *server, struct config *config,
                                 struct error *error) {
    if (!start_runtime(server, error)) {
        config_destroy(config);
        return SERVER_FAILED;
    }
    if (!server_create_first_generation(server, config, error))
        return error->code == EINVAL ? SERVER_MISCONFIGURED : SERVER_FAILED;
    replacement_restore_disks(server);
    server_open_disks(server);
    if (server->must_stop)
        return SERVER_STOPPED;
    if ((!server->runtime.retries && !disks_are_online(server->generation, error)) ||
        !start_services(server, error))
        return SERVER_FAILED;
    if (server->options.config_path && !server->fallback_reason.code)
        server_save_last_good(server, server->generation->base);
    malloc_trim(0); /* reading a large configuration leaves much free memory behind */
    if (server->options.embedding) {
        server->options.embedding->ready(server->options.embedding);
        actions_run(server);
        return SERVER_STOPPED;
    }
    /* Whoever read the first program's output may have stopped reading. */
    if (!server->options.handover)
        announce(server);
    notify_systemd("READY=1");
    replacement_finish(server);
    actions_run(server);
    if (server->successor)
        restart(server);
    notify_systemd("STOPPING=1");
    return SERVER_STOPPED;
}

static bool has_no_report(const void *context) {
    const struct server *server = context;
    return server->report_count == 0 && server->status_job_count == 0;
}

/* Status is served for as long as possible, because it shows why a stop is slow. */
static void stop_reporting(struct server *server) {
    if (server->trace)
        trace_stop(server->trace);
    server_await_uninterrupted(server, has_no_report, server, LOOP_FOREVER);
    metrics_stop(server);
    if (server->control)
        control_close(server->control);
}

static void destroy(struct server *server) {
    struct runtime *runtime = &server->runtime;
    stop_reporting(server);
    if (runtime->reactors)
        reactors_stop(runtime->reactors);
    if (server->listeners)
        listeners_destroy(server->listeners);
    services_destroy(&server->services);
    server_free_earlier_generations(server);
    if (server->generation)
        generation_destroy(server->generation);
    if (server->disks)
        disks_destroy(server->disks);
    if (runtime->block)
        block_server_destroy(runtime->block);
    if (runtime->io)
        file_io_destroy(runtime->io);
    workers_destroy(runtime->workers);
    workers_destroy(runtime->setup_workers);
    if (runtime->reactors)
        reactors_destroy(runtime->reactors);
    memory_budget_destroy(runtime->budget);
    if (server->signals.fd >= 0)
        close(server->signals.fd);
    loop_destroy(runtime->control);
    state_close(&runtime->state);
}

enum server_outcome server_run(struct config *config, const struct server_options *options) {
    struct server server = {
        .options = *options,
        .runtime = {.rdma = options->rdma,
                    .may_fail_over = options->may_fail_over,
                    .retries = options->config_path || options->handover,
                    .is_embedded = options->embedding != NULL},
        .signals.fd = -1,
        .stop_and_exit = stop_and_exit,
        .start_ns = monotonic_ns(),
        .reclaim.expired = want_reclaim,
    };
    list_init(&server.earlier_generations);
    list_init(&server.requests);
    list_init(&server.freezes);
    list_init(&server.clones);
    struct error error;
    enum server_outcome outcome = serve(&server, config, &error);
    if (outcome != SERVER_STOPPED && options->embedding)
        options->embedding->error = error;
    else if (outcome != SERVER_STOPPED)
        log_error("%s", error.message);
    bool is_quiet, was_flushed = stop(&server, &is_quiet);
    if (outcome != SERVER_STOPPED)
        handover_return(options->handover, options->arguments, &error);
    if (!was_flushed)
        outcome = SERVER_FAILED;
    if (!is_quiet)
        exit_without_cleanup(&server, outcome == SERVER_STOPPED);
    destroy(&server);
    if (rbd_stores_are_closing())
        exit_without_cleanup(&server, outcome == SERVER_STOPPED);
    log_writer_flush();
    return outcome;
}
