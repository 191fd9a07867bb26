/* Which adapters a whole server listens on, as drivers, links and addresses come and go. It runs in
 * namespaces of its own, so that the kernel's own events tell it of each change. */
#include "adapters/adapters.h"
#include "base/log.h"
#include "config/load/flags.h"
#include "config/validate/validate.h"
#include "penstock.h"
#include "rdma/verbs/verbs.h"
#include "server/admin/control.h"
#include "server/server.h"
#include "support/scratch.h"
#include "support/test.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define ROCE "192.0.2.1"
#define IWARP "192.0.2.2"
#define PLAIN "192.0.2.3" /* on no adapter */
#define LATER "192.0.2.4"
#define ROCE6 "2001:db8::1"
#define OWN_PORT 3261

#define wait_until(condition)                                                     \
    for (uint64_t deadline_ns = monotonic_ns() + 30 * SECOND_NS; !(condition);) { \
        assert_true(monotonic_ns() < deadline_ns && "in time: " #condition);      \
        usleep(10000);                                                            \
    }

static bool has_namespaces;
static char state_directory[] = "/tmp/penstock-listeners.XXXXXX";
static struct server_embedding embedding;
static struct server_options options;
static pthread_t thread;
static bool is_running;
static sem_t has_started;
static atomic_uint call_count;
static const char *_Atomic failing_function;
static atomic_int failure_code;
static char log_text[64 * KIB];
static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

/* The simulated adapters stand in for a watch on removals. Other watches go to the kernel. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
int __real_inotify_add_watch(int fd, const char *path, uint32_t mask);
int __wrap_inotify_add_watch(int fd, const char *path, uint32_t mask);
int __wrap_inotify_add_watch(int fd, const char *path, uint32_t mask) {
    return mask & IN_CREATE ? (int)syscall(SYS_inotify_add_watch, fd, path, mask)
                            : __real_inotify_add_watch(fd, path, mask);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void keep_line(enum log_level level, const char *line) {
    pthread_mutex_lock(&log_lock);
    size_t used_bytes = strlen(log_text);
    (void)snprintf(log_text + used_bytes, sizeof log_text - used_bytes, "%s\n", line);
    pthread_mutex_unlock(&log_lock);
    log_to_standard_error(level, line);
}

static bool has_logged(const char *text) {
    pthread_mutex_lock(&log_lock);
    bool found = strstr(log_text, text) != NULL;
    pthread_mutex_unlock(&log_lock);
    return found;
}

static void run_ip(const char *object, const char *verb, const char *value) {
    const char *arguments[] = {"ip", object, verb, value, "dev", "lo", NULL};
    pid_t child;
    int status;
    assert_int_equal(posix_spawnp(&child, "ip", NULL, NULL, (char **)arguments, environ), 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void create_device_file(const char *path) {
    mkdir("/dev/infiniband", 0755);
    assert_int_equal(close(creat(path, 0600)), 0);
}

static void load_driver(struct adapter *adapter) {
    adapter_insert(adapter);
    create_device_file("/dev/infiniband/uverbs0");
}

static struct adapter *add_roce(bool is_late) {
    return adapter_add(&(struct adapter_options){
        .model = "mlx5", .addresses = {ROCE, LATER, ROCE6}, .is_late = is_late});
}

static struct adapter *add_iwarp(bool is_late, bool is_port_down) {
    return adapter_add(&(struct adapter_options){
        .model = "x722", .addresses = {IWARP}, .is_late = is_late, .is_port_down = is_port_down});
}

static void note_ready(struct server_embedding *unused) {
    sem_post(&has_started);
}

static void *run_server(void *config) {
    if (server_run(config, &options) != SERVER_STOPPED)
        sem_post(&has_started);
    return NULL;
}

/* An `iser_port` of 0 shares iSCSI's. */
static void serve(const char *address, uint16_t iser_port, enum rdma_mode mode) {
    struct serve_flags flags = {.disks = {(const char *[]){"ram:1M"}, 1},
                                .listen = {&address, 1},
                                .allow = {(const char *[]){"all"}, 1},
                                .iser_port = iser_port};
    struct config *config = config_create();
    struct error error;
    if (!config_from_flags(config, &flags, &error) || !config_validate(config, &error))
        fail_msg("%s", error.message);
    embedding = (struct server_embedding){.stop_fd = eventfd(0, EFD_CLOEXEC), .ready = note_ready};
    options = (struct server_options){.state_directory = state_directory,
                                      .threads = 1,
                                      .rdma.mode = mode,
                                      .embedding = &embedding};
    is_running = pthread_create(&thread, NULL, run_server, config) == 0;
    sem_wait(&has_started);
    assert_string_equal(embedding.error.message, "");
}

static struct penstock *open_disk(const char *portal, const char *provider) {
    char url[256];
    struct penstock *disk = penstock_create();
    (void)snprintf(url, sizeof url, "iser://%s/" DEFAULT_TARGET_NAME "/0", portal);
    assert_int_equal(penstock_set_option(disk, "rdma", provider), 0);
    if (penstock_open(disk, url) == 0)
        return disk;
    penstock_destroy(disk);
    return NULL;
}

static bool reads(struct penstock *disk) {
    uint8_t block[PAGE_BYTES];
    return disk && penstock_read(disk, block, sizeof block, 0) == 0;
}

static bool is_served(const char *portal, const char *provider) {
    struct penstock *disk = open_disk(portal, provider);
    bool works = reads(disk);
    if (disk)
        penstock_destroy(disk);
    return works;
}

static int before_call(void *context, const char *function) {
    call_count++;
    const char *failing = failing_function;
    return failing && strcmp(function, failing) == 0 ? failure_code : 0;
}

static void need_namespaces(void) {
    if (!has_namespaces)
        skip();
}

static int start(void **state) {
    log_text[0] = '\0';
    failing_function = NULL;
    failure_code = ENODEV;
    adapters_start(&(struct adapters_options){.before_call = before_call});
    return 0;
}

static int stop(void **state) {
    if (is_running) {
        eventfd_write(embedding.stop_fd, 1);
        pthread_join(thread, NULL);
        close(embedding.stop_fd);
    }
    is_running = false;
    if (has_namespaces)
        remove_directory("/dev/infiniband");
    return !adapters_stop();
}

/* ---- RoCE beside iWARP ---- */

static void an_unplugged_iwarp_adapter_does_not_turn_roce_off(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(false, true);
    add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    assert_true(is_served(ROCE, "verbs"));
    assert_true(is_served(PLAIN, "builtin"));
    assert_false(adapter_is_listening(iwarp, 3260));
    assert_true(has_logged("irdma0, which has no active port"));
}

static void an_iwarp_adapter_in_use_is_named_and_roce_is_served(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(false, false);
    add_roce(false);
    serve("::", 0, RDMA_VERBS);
    assert_true(is_served("[" ROCE6 "]", "verbs"));
    assert_false(is_served(ROCE, "verbs"));
    assert_false(adapter_is_listening(iwarp, 3260));
    assert_true(has_logged("irdma0, which cannot share a port with TCP"));
}

static void roce_addresses_are_followed_as_they_come_and_go(void **state) {
    need_namespaces();
    add_iwarp(false, false);
    add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    size_t object_count = adapters_object_count();
    run_ip("address", "add", LATER);
    wait_until(is_served(LATER, "verbs"));
    run_ip("address", "delete", LATER "/32");
    wait_until(adapters_object_count() == object_count);
    assert_true(is_served(ROCE, "verbs"));
}

static void a_late_iwarp_adapter_is_kept_off_iscsis_port(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(true, false);
    add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    struct penstock *disk = open_disk(ROCE, "verbs");
    struct address address;
    assert_true(address_parse(&address, IWARP, 0));
    load_driver(iwarp);
    assert_true(verbs_find_local(&address, &(struct verbs_adapter){0}, &(struct error){0}));
    assert_false(adapter_is_listening(iwarp, 3260));
    assert_true(is_served(ROCE, "verbs"));
    assert_true(reads(disk));
    penstock_destroy(disk);
}

static void let_changes_settle(void) {
    sleep(3); /* longer than any of the server's retries */
}

static void a_failed_look_at_an_address_closes_no_listener(void **state) {
    need_namespaces();
    add_iwarp(false, false);
    struct adapter *roce = add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    failing_function = "rdma_bind_addr";
    create_device_file("/dev/infiniband/uverbs0");
    let_changes_settle();
    assert_true(adapter_is_listening(roce, 3260));
}

static void an_address_is_tried_until_it_is_served_and_then_left_alone(void **state) {
    need_namespaces();
    add_iwarp(false, false);
    add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    failure_code = EMFILE;
    failing_function = "rdma_create_id";
    run_ip("address", "add", LATER);
    let_changes_settle();
    failing_function = NULL;
    assert_true(has_logged("Too many open files"));
    wait_until(is_served(LATER, "verbs"));
    sleep(1);
    unsigned first_count = call_count;
    let_changes_settle();
    assert_int_equal(call_count, first_count);
    run_ip("address", "delete", LATER "/32");
}

static void an_address_that_cannot_listen_does_not_stop_the_server(void **state) {
    need_namespaces();
    add_roce(false);
    failure_code = EADDRINUSE;
    failing_function = "rdma_listen";
    serve("0.0.0.0", 0, RDMA_AUTO);
    assert_true(has_logged("cannot listen for RDMA on " ROCE));
    assert_true(is_served(PLAIN, "builtin"));
    failing_function = NULL;
    wait_until(is_served(ROCE, "verbs"));
}

static void too_little_locked_memory_leaves_the_builtin_iwarp_serving(void **state) {
    need_namespaces();
    adapters_start(&(struct adapters_options){.locked_bytes_max = 64 * KIB});
    add_iwarp(false, true);
    add_roce(false);
    serve("0.0.0.0", 0, RDMA_AUTO);
    assert_true(has_logged("the locked-memory limit is 64 KiB"));
    assert_true(is_served(PLAIN, "builtin"));
}

/* ---- Late adapters ---- */

static void take_up_late_roce(const char *address) {
    need_namespaces();
    struct adapter *roce = add_roce(true);
    serve(address, 0, RDMA_AUTO);
    struct penstock *disk = open_disk(ROCE, "builtin");
    load_driver(roce);
    wait_until(has_logged("uses adapter mlx5_0 and built-in iWARP\n"));
    assert_true(is_served(ROCE, "verbs"));
    assert_true(is_served(ROCE, "builtin"));
    assert_true(reads(disk));
    penstock_destroy(disk);
}

static void a_late_driver_is_taken_up_on_its_own_address(void **state) {
    take_up_late_roce(ROCE);
}

static void a_late_driver_is_taken_up_on_a_wildcard_address(void **state) {
    take_up_late_roce("0.0.0.0");
}

static void a_late_connection_manager_is_taken_up(void **state) {
    need_namespaces();
    add_roce(false);
    create_device_file("/dev/infiniband/uverbs0");
    failing_function = "rdma_create_id";
    serve("0.0.0.0", 0, RDMA_AUTO);
    failing_function = NULL;
    assert_true(has_logged("is rdma_ucm loaded?"));
    create_device_file("/dev/infiniband/rdma_cm");
    wait_until(is_served(ROCE, "verbs"));
}

static void a_late_iwarp_adapter_takes_a_port_that_is_rdmas_own(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(true, false);
    serve(IWARP, OWN_PORT, RDMA_AUTO);
    load_driver(iwarp);
    wait_until(has_logged("uses adapter irdma0\n"));
    assert_true(is_served(IWARP ":3261", "verbs"));
}

static void a_late_iwarp_adapter_joins_roce_on_a_wildcard_address(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(true, false);
    add_roce(false);
    serve("0.0.0.0", OWN_PORT, RDMA_AUTO);
    load_driver(iwarp);
    wait_until(has_logged("uses adapters irdma0, mlx5_0\n"));
    assert_true(is_served(IWARP ":3261", "verbs"));
    assert_true(is_served(ROCE ":3261", "verbs"));
}

static void an_iwarp_adapter_with_no_address_is_not_given_the_port(void **state) {
    need_namespaces();
    struct adapter *iwarp = adapter_add(
        &(struct adapter_options){.model = "x722", .addresses = {"192.0.2.9"}, .is_late = true});
    serve("0.0.0.0", OWN_PORT, RDMA_AUTO);
    load_driver(iwarp);
    let_changes_settle();
    assert_true(is_served(PLAIN ":3261", "builtin"));
}

static void plug_in(struct adapter *adapter) {
    adapter_set_port(adapter, true);
    run_ip("link", "set", "down");
    run_ip("link", "set", "up");
    run_ip("address", "replace", ROCE6);
}

static void an_iwarp_adapter_takes_a_wildcard_port_only_once_it_is_plugged_in(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(false, true);
    add_roce(false);
    serve("0.0.0.0", OWN_PORT, RDMA_AUTO);
    assert_true(is_served(IWARP ":3261", "builtin"));
    assert_true(is_served(ROCE ":3261", "verbs"));
    plug_in(iwarp);
    wait_until(has_logged("uses adapters irdma0, mlx5_0\n"));
    assert_true(is_served(IWARP ":3261", "verbs"));
    assert_true(is_served(ROCE ":3261", "verbs"));
}

static void hosts_on_other_networks_keep_the_builtin_iwarp(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(true, false), *roce = add_roce(true);
    serve("0.0.0.0", OWN_PORT, RDMA_AUTO);
    assert_true(is_served(PLAIN ":3261", "builtin"));
    adapter_insert(iwarp);
    load_driver(roce);
    wait_until(is_served(ROCE ":3261", "verbs"));
    assert_true(is_served(PLAIN ":3261", "builtin"));
}

static void an_adapter_that_cannot_listen_leaves_the_builtin_iwarp_serving(void **state) {
    need_namespaces();
    struct adapter *iwarp = add_iwarp(true, false);
    serve(IWARP, OWN_PORT, RDMA_AUTO);
    failing_function = "rdma_listen";
    load_driver(iwarp);
    wait_until(has_logged("cannot take up adapter irdma0"));
    wait_until(is_served(IWARP ":3261", "builtin"));
    failing_function = NULL;
    create_device_file("/dev/infiniband/uverbs1");
    wait_until(is_served(IWARP ":3261", "verbs"));
}

static void a_client_keeps_off_a_route_through_an_adapter_with_no_guid(void **state) {
    struct address target;
    struct error error;
    need_namespaces();
    add_roce(false);
    adapter_add(
        &(struct adapter_options){.model = "mlx5", .addresses = {PLAIN}, .has_zero_guid = true});
    serve("0.0.0.0", 0, RDMA_AUTO);
    assert_true(is_served(ROCE, "verbs"));
    struct loop *loop = loop_create(&error);
    assert_true(address_parse(&target, PLAIN, 3260));
    assert_null(verbs_provider()->dial(verbs_provider(), loop, &target, NULL, NULL, NULL, &error));
    assert_non_null(strstr(error.message, "mlx5_1 has a node GUID of 0"));
    loop_destroy(loop);
}

static void nothing_is_polled_while_no_adapter_comes(void **state) {
    need_namespaces();
    serve("0.0.0.0", 0, RDMA_AUTO);
    unsigned first_count = call_count;
    assert_int_equal(close(creat("/dev/unrelated", 0600)), 0);
    let_changes_settle();
    assert_int_equal(call_count, first_count);
}

static int enter_namespaces(void **state) {
    static const char *const addresses[] = {ROCE, IWARP, PLAIN, ROCE6};
    has_namespaces = unshare(CLONE_NEWNET | CLONE_NEWNS) == 0 &&
                     mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                     mount("none", "/dev", "tmpfs", 0, NULL) == 0;
    if (has_namespaces)
        run_ip("link", "set", "up");
    for (size_t i = 0; has_namespaces && i < array_length(addresses); i++)
        run_ip("address", "add", addresses[i]);
    sem_init(&has_started, 0, 0);
    log_set_sink(keep_line);
    return !mkdtemp(state_directory);
}

static bool status_calls_the_listener(const char *state) {
    struct error error;
    int fd = control_connect(state_directory, &error);
    assert_true(fd >= 0 && dprintf(fd, "{\"command\": \"status\"}\n") > 0);
    json_t *status = json_loadfd(fd, 0, NULL);
    const json_t *listener = json_array_get(json_object_get(status, "listeners"), 0);
    bool is_so = strcmp(json_text_at(listener, "state"), state) == 0;
    json_decref(status);
    close(fd);
    return is_so;
}

static void status_shows_a_listener_whose_adapter_has_gone(void **state) {
    need_namespaces();
    struct adapter *roce = add_roce(false);
    serve(ROCE, 0, RDMA_VERBS);
    assert_true(status_calls_the_listener("open"));
    adapter_remove(roce);
    wait_until(status_calls_the_listener("waiting"));
    adapter_insert(roce);
    wait_until(status_calls_the_listener("open"));
}

static int remove_state(void **state) {
    return !remove_directory(state_directory);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_unplugged_iwarp_adapter_does_not_turn_roce_off),
        TEST(an_iwarp_adapter_in_use_is_named_and_roce_is_served),
        TEST(roce_addresses_are_followed_as_they_come_and_go),
        TEST(a_late_iwarp_adapter_is_kept_off_iscsis_port),
        TEST(a_failed_look_at_an_address_closes_no_listener),
        TEST(an_address_that_cannot_listen_does_not_stop_the_server),
        TEST(too_little_locked_memory_leaves_the_builtin_iwarp_serving),
        TEST(a_late_iwarp_adapter_joins_roce_on_a_wildcard_address),
        TEST(an_iwarp_adapter_with_no_address_is_not_given_the_port),
        TEST(an_address_is_tried_until_it_is_served_and_then_left_alone),
        TEST(a_late_driver_is_taken_up_on_its_own_address),
        TEST(a_late_driver_is_taken_up_on_a_wildcard_address),
        TEST(a_late_connection_manager_is_taken_up),
        TEST(a_late_iwarp_adapter_takes_a_port_that_is_rdmas_own),
        TEST(an_iwarp_adapter_takes_a_wildcard_port_only_once_it_is_plugged_in),
        TEST(hosts_on_other_networks_keep_the_builtin_iwarp),
        TEST(an_adapter_that_cannot_listen_leaves_the_builtin_iwarp_serving),
        TEST(a_client_keeps_off_a_route_through_an_adapter_with_no_guid),
        TEST(nothing_is_polled_while_no_adapter_comes),
        TEST(status_shows_a_listener_whose_adapter_has_gone),
    };
    return cmocka_run_group_tests(tests, enter_namespaces, remove_state);
}
