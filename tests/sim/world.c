/* Builds one run, takes it through its stages, and checks that nothing is left over. */
#include "sim/world.h"

#include "base/log.h"
#include "sim/channels.h"
#include "sim/estimate.h"
#include "sim/faults.h"
#include "sim/host.h"
#include "sim/medium.h"
#include "sim/network.h"
#include "sim/server.h"
#include "sim/tcp.h"

/* Longer than every timeout of the product and every fault, one after the other. */
#define PROGRESS_TIMEOUT_NS (900 * SECOND_NS)
enum { TURNS_WITHOUT_PROGRESS_MAX = 5000000 };

static void check_adapters(void *world) {
    network_check_rules(world);
}

static struct sim_world *logging_world;

/* A violation is logged as it happens, which is before it can send the code into a spin. */
static void take_log_line(enum log_level level, const char *line) {
    trace("log: %s", line);
    if (level == LOG_LEVEL_ERROR)
        check_adapters(logging_world);
}

/* ---- Running ---- */

uint64_t world_moment_ns(struct sim_world *world) {
    const struct plan *plan = world->plan;
    uint64_t store_ns = plan->disks[seeded_below(&world->random, plan->disk_count)].delay_ns_max;
    uint64_t lag_ns = plan->network.dialler_lag_ns + plan->network.listener_lag_ns;
    return world_spread(world, 16 * plan->network.delay_ns_max + 2 * (lag_ns + store_ns));
}

static void run_until(struct sim_world *world, bool (*is_reached)(const void *),
                      const void *subject, const char *goal) {
    uint64_t last_progress_ns = world->progress_ns = world_now_ns(world);
    for (unsigned turns = 0; !is_reached(subject); turns++) {
        bool worked = loop_turn(world->loop, LOOP_FOREVER);
        check_adapters(world);
        if (world->progress_ns != last_progress_ns)
            turns = 0;
        last_progress_ns = world->progress_ns;
        if (!worked || turns > TURNS_WITHOUT_PROGRESS_MAX ||
            world_now_ns(world) - last_progress_ns > PROGRESS_TIMEOUT_NS) {
            channels_trace();
            check_failed("%s while waiting for %s", worked ? "no progress" : "nothing left to run",
                         goal);
        }
    }
}

static bool hosts_are_quiet(const void *subject) {
    for (struct sim_host *const *host = subject; *host; host++)
        if (!host_is_quiet(*host))
            return false;
    return true;
}

static bool channels_are_idle(const void *subject) {
    return channels_all_idle();
}

static bool channels_are_gone(const void *subject) {
    return channels_all_gone();
}

static bool faults_are_over(const void *subject) {
    return faults_have_passed(subject);
}

static bool sim_server_is_gone(const void *subject) {
    return sim_server_has_stopped(subject) && !tcp_connection_count();
}

static void for_each_host(struct sim_world *world, struct sim_host **hosts,
                          void (*act)(struct sim_host *), const char *goal) {
    trace("awaiting %s", goal);
    for (struct sim_host **host = hosts; *host; host++)
        act(*host);
    run_until(world, hosts_are_quiet, hosts, goal);
}

static void run_stages(struct sim_world *world, struct sim_host **hosts) {
    for_each_host(world, hosts, host_start, "every request to end");
    faults_stop(world->faults);
    run_until(world, faults_are_over, world->faults, "the faults to pass");
    for_each_host(world, hosts, host_prove_recovery, "the requests after the faults to end");
    run_until(world, channels_are_idle, NULL, "every slot, region and buffer to be returned");
    check(world->plan->faults || !channels_count_failures(),
          "a connection failed, though no fault was planned");
    for_each_host(world, hosts, host_start_leaving, "the hosts to log out");
    /* Half the time, the server has to notice by itself that its peers are gone. A provider that
     * pins no memory leaves that to TCP, which is not simulated. */
    if (network_pins_server_memory(world) && world_one_in(world, 2))
        run_until(world, channels_are_gone, NULL, "the server to drop its connections");
    sim_server_stop(world->server);
    run_until(world, sim_server_is_gone, world->server, "the server to stop");
}

static void build(struct sim_world *world) {
    const struct plan *plan = world->plan;
    uint32_t changes_max = 0;
    for (unsigned i = 0; i < plan->host_count; i++)
        changes_max += plan->hosts[i].request_count + RECOVERY_REQUESTS;
    world->model = model_create(plan->disk_count * world_disk_sectors(world), changes_max);
    network_create(world);
    for (unsigned i = 0; i < plan->disk_count; i++)
        world->media[i] = medium_create(world, i);
    world->server = sim_server_create(world);
    world->faults = faults_create(world);
}

static void tear_down(struct sim_world *world) {
    faults_destroy(world->faults);
    sim_server_destroy(world->server);
    check(channels_all_gone(), "a channel outlived the server");
    network_destroy(world);
    check(!loop_turn(world->loop, LOOP_FOREVER), "a timer or some work outlived its owner");
    for (unsigned i = 0; i < world->plan->disk_count; i++)
        medium_destroy(world->media[i]);
    model_destroy(world->model);
}

void world_run(const struct plan *plan, struct sim_statistics *statistics, bool verbose) {
    struct sim_world world = {
        .plan = plan, .statistics = statistics, .random = {~plan->network.seed}};
    world.loop = loop_create_simulated();
    check(world.loop, "cannot create a loop");
    trace_start(world.loop, verbose);
    plan_trace(plan);
    channels_start_tracking(statistics, check_adapters, &world);
    estimate_regions(plan->estimates_regions);
    build(&world);
    logging_world = &world;
    log_set_sink(take_log_line);
    struct sim_host *hosts[HOSTS_MAX + 1] = {0};
    for (unsigned i = 0; i < plan->host_count; i++)
        hosts[i] = host_create(&world, i);
    run_stages(&world, hosts);
    for (unsigned i = 0; i < plan->host_count; i++)
        host_destroy(hosts[i]);
    log_set_sink(NULL);
    tear_down(&world);
    trace_start(NULL, false);
    loop_destroy(world.loop);
}
