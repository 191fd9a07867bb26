/* The whole server and a thousand handles of the library, on their own threads and on one
 * adapter, which is then reset under all of them. */
#include "adapters/adapters.h"
#include "base/log.h"
#include "config/load/flags.h"
#include "config/validate/validate.h"
#include "server/server.h"
#include "support/scratch.h"
#include "support/test.h"

#include <penstock.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define TARGET_NAME "iqn.2026-12.invalid.penstock:crowd"
#define SUBSYSTEM_NAME "nqn.2026-12.invalid.penstock:crowd"
#define SRP_GUID "0002c90300a1b2c3"
#ifdef __SANITIZE_THREAD__
enum { HANDLES_EACH = 50 }; /* a connection costs far more there */
#else
enum { HANDLES_EACH = 250 };
#endif
enum { THREADS = 4, HANDLES = THREADS * HANDLES_EACH, SRP_PORT = 5555 };
enum { NVME_ONE_IN = 5, CONNECTIONS = HANDLES + HANDLES / NVME_ONE_IN }; /* NVMe has two queues */
enum { REQUEST_BYTES = 32 * KIB };

static uint16_t port, nvme_port;
static sem_t server_is_ready;

static struct client_thread {
    pthread_t thread;
    unsigned first_number, round;
    struct penstock *handles[HANDLES_EACH];
    char failure[256];
} clients[THREADS];

/* ---- The server ---- */

static void note_ready(struct server_embedding *embedding) {
    sem_post(&server_is_ready);
}

static uint16_t free_tcp_port(void) {
    struct address address;
    address_parse(&address, "127.0.0.1", 0);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(fd, &address.any, address_bytes(&address)), 0);
    assert_int_equal(getsockname(fd, &address.any, &(socklen_t){sizeof address}), 0);
    close(fd);
    return address_port(&address);
}

static void *serve(void *context) {
    struct server_options *options = context;
    struct serve_flags flags = {.disks = {(const char *[]){"ram:32M"}, 1},
                                .allow = {(const char *[]){"127.0.0.1"}, 1},
                                .name = TARGET_NAME,
                                .srp_guid = SRP_GUID,
                                .port = port,
                                .srp_port = SRP_PORT,
                                .nvme_port = nvme_port,
                                .nqn = SUBSYSTEM_NAME};
    struct config *config = config_create();
    struct error *error = &options->embedding->error;
    if (config_from_flags(config, &flags, error) && config_validate(config, error) &&
        server_run(config, options) == SERVER_STOPPED)
        return NULL;
    (void)fprintf(stderr, "the server failed: %s\n", error->message);
    abort();
}

/* ---- The clients ---- */

static bool open_handle(struct penstock *handle, unsigned number) {
    char url[128];
    if (number % NVME_ONE_IN == 0)
        (void)snprintf(url, sizeof url, "nvme+rdma://127.0.0.1:%u/" SUBSYSTEM_NAME "/1", nvme_port);
    else if (number % 2)
        (void)snprintf(url, sizeof url, "iser://127.0.0.1:%u/" TARGET_NAME "/0", port);
    else
        (void)snprintf(url, sizeof url, "srp://127.0.0.1:%u/" SRP_GUID "/0", SRP_PORT);
    return penstock_set_option(handle, "rdma", "verbs") == 0 &&
           penstock_set_option(handle, "keep_alive", "600") == 0 &&
           penstock_set_option(handle, "timeout", "120") == 0 && penstock_open(handle, url) == 0;
}

static void fill(uint32_t *words, unsigned number, unsigned round) {
    for (uint32_t i = 0; i < REQUEST_BYTES / sizeof *words; i++)
        words[i] = round << 28 | number << 16 | i;
}

/* Each handle has its own part of the disk, where it must find what it wrote the round before. */
static const char *use_handle(struct penstock *handle, unsigned number, unsigned round) {
    uint32_t expected[REQUEST_BYTES / sizeof(uint32_t)], found[array_length(expected)];
    uint64_t offset_bytes = (uint64_t)number * REQUEST_BYTES;
    if (round == 0 ? !open_handle(handle, number)
                   : penstock_read(handle, found, sizeof found, offset_bytes) != 0)
        return penstock_error(handle);
    fill(expected, number, round - 1);
    if (round > 0 && memcmp(found, expected, sizeof found) != 0)
        return "it read the wrong data";
    fill(expected, number, round);
    return penstock_write(handle, expected, sizeof expected, offset_bytes, PENSTOCK_DURABLE) == 0
               ? NULL
               : penstock_error(handle);
}

static void *run_round(void *context) {
    struct client_thread *client = context;
    for (unsigned i = 0; i < HANDLES_EACH && !client->failure[0]; i++) {
        if (!client->handles[i])
            client->handles[i] = penstock_create();
        const char *failure =
            client->handles[i]
                ? use_handle(client->handles[i], client->first_number + i, client->round)
                : "it could not be created";
        if (failure)
            (void)snprintf(client->failure, sizeof client->failure, "handle %u: %s",
                           client->first_number + i, failure);
    }
    client->round++;
    return NULL;
}

static void run_clients(void) {
    for (unsigned i = 0; i < THREADS; i++) {
        clients[i].first_number = i * HANDLES_EACH;
        assert_int_equal(pthread_create(&clients[i].thread, NULL, run_round, &clients[i]), 0);
    }
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(clients[i].thread, NULL);
    for (unsigned i = 0; i < THREADS; i++)
        assert_string_equal(clients[i].failure, "");
}

static void ignore_log_line(enum log_level level, const char *line) {
}

static void every_connection_comes_back_after_a_reset(void **state) {
    char state_directory[] = "/var/tmp/penstock-crowd.XXXXXX";
    assert_non_null(mkdtemp(state_directory));
    struct server_embedding embedding = {eventfd(0, 0), note_ready};
    struct server_options options = {state_directory, .threads = 2, .rdma.mode = RDMA_VERBS,
                                     .embedding = &embedding};
    pthread_t server;
    adapters_start(&(struct adapters_options){0});
    struct adapter *adapter =
        adapter_add(&(struct adapter_options){"mlx5", .addresses = {"127.0.0.1"}});
    port = free_tcp_port();
    while (!nvme_port || nvme_port == port)
        nvme_port = free_tcp_port();
    sem_init(&server_is_ready, 0, 0);
    assert_int_equal(pthread_create(&server, NULL, serve, &options), 0);
    sem_wait(&server_is_ready);

    run_clients();
    assert_int_equal(adapter_usage(adapter).queue_pairs, 2 * CONNECTIONS);
    adapter_reset(adapter);
    run_clients();
    assert_int_equal(adapters_connection_count(), CONNECTIONS);

    for (unsigned i = 0; i < HANDLES; i++)
        penstock_destroy(clients[i / HANDLES_EACH].handles[i % HANDLES_EACH]);
    eventfd_write(embedding.stop_fd, 1);
    pthread_join(server, NULL);
    close(embedding.stop_fd);
    assert_true(remove_directory(state_directory));
    assert_true(adapters_stop());
}

int main(void) {
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", true);
    log_set_sink(ignore_log_line);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_connection_comes_back_after_a_reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
