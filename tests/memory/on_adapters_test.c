/* The whole server and its hosts in one process, on simulated adapters: what it pins, and how it
 * bears a thousand connections. */
#include "adapters/adapters.h"
#include "base/log.h"
#include "config/load/flags.h"
#include "config/validate/validate.h"
#include "server/server.h"
#include "support/crowd.h"
#include "support/scratch.h"
#include "support/test.h"

#include <fcntl.h>
#include <penstock.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#define GUID "0002c90300a1b2c3"
enum { ISER, SRP, NFS, NVME, PROTOCOL_COUNT };

static struct adapter *server_adapter;
static char scratch[64], share[80], urls[PROTOCOL_COUNT][256];
static struct server_embedding embedding;
static struct server_options options;
static pthread_t server_thread;
static sem_t has_started;

static void note_ready(struct server_embedding *unused) {
    sem_post(&has_started);
}

static void *run_server(void *config) {
    if (server_run(config, &options) != SERVER_STOPPED) {
        (void)fprintf(stderr, "the server failed: %s\n", embedding.error.message);
        abort();
    }
    return NULL;
}

/* An adapter's ports are not TCP's, so the only real sockets are on a loopback address that is this
 * process's own. */
static struct config *configure(void) {
    static char address[32];
    static const char *disk = "ram:4G", *export = share, *listen = address, *allow = "all";
    (void)snprintf(address, sizeof address, "127.77.%d.%d", getpid() >> 8 & 255, getpid() & 255);
    struct serve_flags flags = {.disks = {&disk, 1},
                                .exports = {&export, 1},
                                .listen = {&listen, 1},
                                .allow = {&allow, 1},
                                .name = "iqn.2026-12.test:a",
                                .srp_guid = GUID,
                                .nfs_port = "32049",
                                .nfs_rdma_port = "32050",
                                .no_root_squash = true,
                                .port = 32260,
                                .srp_port = 32261,
                                .nvme_port = 32420,
                                .nqn = "nqn.2026-12.test:a"};
    (void)snprintf(urls[ISER], sizeof urls[0], "iser://%s:32260/%s/0", address, flags.name);
    (void)snprintf(urls[SRP], sizeof urls[0], "srp://%s:32261/" GUID "/0", address);
    (void)snprintf(urls[NFS], sizeof urls[0], "nfs://%s:32050%s/file?proto=rdma&version=4.1",
                   address, share);
    (void)snprintf(urls[NVME], sizeof urls[0], "nvme+rdma://%s:32420/%s/1", address, flags.nqn);
    server_adapter =
        adapter_add(&(struct adapter_options){.model = "mlx5", .addresses = {address}});
    adapter_add(&(struct adapter_options){.model = "mlx5", .is_default_route = true});
    struct config *config = config_create();
    struct error error;
    if (!config_from_flags(config, &flags, &error) || !config_validate(config, &error))
        fail_msg("%s", error.message);
    return config;
}

static void start(size_t memory_bytes, const struct adapters_options *machine) {
    char file[96];
    assert_non_null(mkdtemp(strcpy(scratch, "/dev/shm/penstock-memory-XXXXXX")));
    (void)snprintf(share, sizeof share, "%s/share", scratch);
    (void)snprintf(file, sizeof file, "%s/file", share);
    assert_int_equal(mkdir(share, 0755) | close(creat(file, 0644)) | truncate(file, 8 * MIB), 0);
    adapters_start(machine);
    sem_init(&has_started, 0, 0);
    embedding = (struct server_embedding){.stop_fd = eventfd(0, EFD_CLOEXEC), .ready = note_ready};
    options = (struct server_options){.state_directory = scratch,
                                      .threads = 2,
                                      .memory_bytes = memory_bytes,
                                      .rdma.mode = RDMA_VERBS,
                                      .embedding = &embedding};
    pthread_create(&server_thread, NULL, run_server, configure());
    sem_wait(&has_started);
}

static int stop(void **state) {
    eventfd_write(embedding.stop_fd, 1);
    pthread_join(server_thread, NULL);
    close(embedding.stop_fd);
    bool is_removed = remove_directory(scratch);
    return !(adapters_stop() && is_removed);
}

static uint64_t pinned_bytes(void) {
    return adapter_usage(server_adapter).pinned_bytes;
}

static void an_idle_connection_pins_two_mebibytes_at_most_before_and_after_load(void **state) {
    struct crowd *crowds[PROTOCOL_COUNT];
    start(0, &(struct adapters_options){0});
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        uint64_t before_bytes = pinned_bytes();
        assert_int_equal(crowd_count(crowds[protocol] = crowd_open(urls[protocol], "verbs", 1)), 1);
        assert_in_range(pinned_bytes() - before_bytes, 512 * KIB, 2 * MIB);
    }
    uint64_t idle_bytes = pinned_bytes();
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        struct adapter_usage before = adapter_usage(server_adapter);
        crowd_work(crowds[protocol], MIB, 8, 20);
        struct adapter_usage after = adapter_usage(server_adapter);
        assert_in_range(after.registrations - before.registrations, 1, 34);
        assert_true(after.pinned_bytes_peak >= idle_bytes + MIB);
    }
    for (uint64_t start_ns = monotonic_ns(); pinned_bytes() > idle_bytes; usleep(100000))
        assert_true(monotonic_ns() - start_ns < 30 * SECOND_NS);
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        crowd_work(crowds[protocol], MIB, 8, 1);
        crowd_close(crowds[protocol]);
    }
}

static void an_idle_controller_pins_less_than_one_iser_connection(void **state) {
    start(0, &(struct adapters_options){0});
    struct crowd *iser = crowd_open(urls[ISER], "verbs", 1);
    uint64_t iser_bytes = pinned_bytes();
    struct crowd *nvme = crowd_open(urls[NVME], "verbs", 1);
    uint64_t nvme_bytes = pinned_bytes() - iser_bytes;
    assert_int_equal(adapter_usage(server_adapter).queue_pairs, 3);
    print_message("iSER pins %llu KiB, and an admin queue and an I/O queue pin %llu KiB\n",
                  (unsigned long long)(iser_bytes / KIB), (unsigned long long)(nvme_bytes / KIB));
    assert_in_range(nvme_bytes, MIB, iser_bytes);
    crowd_close(iser);
    crowd_close(nvme);
}

/* The RAM disk's own pages are not a connection's memory, so it is read with a copy here. */
static const struct adapters_options with_finite_limit = {.locked_bytes_max = 1024 * GIB};

static void a_thousand_busy_connections_stay_within_two_gibibytes(void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); /* TSan keeps several bytes for each that a thousand hosts touch */
#endif
    bool is_heavy = getenv("SLOW") != NULL;
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        start(2 * GIB, &with_finite_limit);
        struct crowd *crowd = crowd_open(urls[protocol], "verbs", 1000);
        assert_int_equal(crowd_count(crowd), 1000);
        uint64_t idle_bytes = pinned_bytes();
        /* The heavy load fills the host's share, and takes several gibibytes for the hosts. */
        crowd_work(crowd, is_heavy ? MIB : 128 * KIB, is_heavy ? 3 : 1, 1);
        uint64_t peak_bytes = adapter_usage(server_adapter).pinned_bytes_peak;
        print_message("%s: %llu MiB pinned when idle, and %llu MiB at most\n", urls[protocol],
                      (unsigned long long)(idle_bytes / MIB),
                      (unsigned long long)(peak_bytes / MIB));
        assert_in_range(peak_bytes, idle_bytes + 1, 2 * GIB);
        crowd_close(crowd);
        assert_int_equal(stop(NULL), 0);
    }
}

static void all_make_progress_at_the_limit_where_logins_are_refused(void **state) {
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        start(16 * MIB, &with_finite_limit);
        struct crowd *crowd = crowd_open(urls[protocol], "verbs", 100);
        assert_in_range(crowd_count(crowd), 10, 99);
        crowd_work(crowd, MIB, 2, 2);
        assert_in_range(adapter_usage(server_adapter).pinned_bytes_peak, 8 * MIB, 16 * MIB);
        crowd_close(crowd);
        assert_int_equal(stop(NULL), 0);
    }
}

static void io_goes_on_when_the_adapter_will_register_no_more(void **state) {
    start(0, &with_finite_limit);
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        adapter_model(server_adapter)->translation_bytes = 0;
        struct crowd *crowd = crowd_open(urls[protocol], "verbs", 1);
        uint64_t registrations = adapter_usage(server_adapter).registrations;
        adapter_model(server_adapter)->translation_bytes = 1;
        crowd_work(crowd, MIB, 2, 1);
        assert_int_equal(adapter_usage(server_adapter).registrations, registrations);
        crowd_close(crowd);
    }
}

/* ---- Setting up queues ---- */

static atomic_bool holds_queues;
static atomic_int held_count;
static _Thread_local bool is_host;

static int hold_queue_creation(void *context, const char *function) {
    if (is_host || !holds_queues || strcmp(function, "rdma_create_qp") != 0)
        return 0;
    for (held_count++; holds_queues;)
        usleep(1000);
    return 0;
}

static void *connect_one(void *url) {
    is_host = true;
    return crowd_open(url, "verbs", 1);
}

static void hosts_are_served_while_the_adapter_makes_queues_for_others(void **state) {
    pthread_t threads[PROTOCOL_COUNT];
    is_host = true;
    start(0, &(struct adapters_options){.before_call = hold_queue_creation});
    struct crowd *settled = crowd_open(urls[ISER], "verbs", 4);
    holds_queues = true;
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++)
        pthread_create(&threads[protocol], NULL, connect_one, urls[protocol]);
    alarm(60); /* a stalled shard would never answer */
    while (held_count < PROTOCOL_COUNT)
        usleep(1000);
    crowd_work(settled, 64 * KIB, 4, 4);
    alarm(0);
    holds_queues = false;
    for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
        struct crowd *crowd;
        pthread_join(threads[protocol], (void **)&crowd);
        assert_int_equal(crowd_count(crowd), 1);
        crowd_work(crowd, 64 * KIB, 4, 1);
        crowd_close(crowd);
    }
    crowd_close(settled);
}

static atomic_int calls_until_failure;

static int fail_on_the_server(void *context, const char *function) {
    static const char *const steps[] = {"ibv_alloc_pd", "ibv_create_cq", "ibv_reg_mr",
                                        "rdma_accept"};
    for (size_t i = 0; !is_host && i < array_length(steps); i++)
        if (strcmp(function, steps[i]) == 0 && --calls_until_failure == 0)
            return ENOMEM;
    return 0;
}

static void a_failure_on_the_worker_costs_only_that_connection(void **state) {
    is_host = true;
    start(0, &(struct adapters_options){.before_call = fail_on_the_server});
    struct crowd *settled = crowd_open(urls[ISER], "verbs", 1);
    for (int step = 1; step <= 5; step++) {
        for (int protocol = 0; protocol < PROTOCOL_COUNT; protocol++) {
            calls_until_failure = step;
            crowd_close(crowd_open(urls[protocol], "verbs", 1));
            assert_true(calls_until_failure <= 0);
        }
    }
    crowd_work(settled, MIB, 2, 1);
    crowd_close(settled);
}

static void an_nvme_host_is_told_that_the_worker_had_no_resources(void **state) {
    is_host = true;
    start(0, &(struct adapters_options){.before_call = fail_on_the_server});
    struct crowd *settled = crowd_open(urls[ISER], "verbs", 1); /* this one probes the adapter */
    struct penstock *disk = penstock_create();
    assert_int_equal(penstock_set_option(disk, "rdma", "verbs"), 0);
    calls_until_failure = 1;
    assert_true(penstock_open(disk, urls[NVME]) < 0);
    assert_non_null(strstr(penstock_error(disk), "no resources"));
    penstock_destroy(disk);
    crowd_close(settled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(
            an_idle_connection_pins_two_mebibytes_at_most_before_and_after_load, stop),
        cmocka_unit_test_teardown(an_idle_controller_pins_less_than_one_iser_connection, stop),
        cmocka_unit_test(a_thousand_busy_connections_stay_within_two_gibibytes),
        cmocka_unit_test(all_make_progress_at_the_limit_where_logins_are_refused),
        cmocka_unit_test_teardown(io_goes_on_when_the_adapter_will_register_no_more, stop),
        cmocka_unit_test_teardown(hosts_are_served_while_the_adapter_makes_queues_for_others, stop),
        cmocka_unit_test_teardown(a_failure_on_the_worker_costs_only_that_connection, stop),
        cmocka_unit_test_teardown(an_nvme_host_is_told_that_the_worker_had_no_resources, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
