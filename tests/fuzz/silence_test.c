/* Timeouts of whole connections, on the harness's simulated clock, when nothing more gets through.
 */
#include "client/embedded.h"
#include "fuzz/harness.h"
#include "nvme/wire.h"
#include "rdma/iwarp/iwarp.h"
#include "support/test.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool has_ended;
static int last_result;
static uint64_t ended_ns;

static int set_up(void **state) {
    harness_open(true);
    return 0;
}

static int tear_down(void **state) {
    harness_close();
    return 0;
}

static size_t lose_everything(uint8_t *bytes, size_t length_bytes) {
    return 0;
}

static void ended(void *context, int result) {
    has_ended = true;
    last_result = result;
    ended_ns = loop_now_ns(harness.loop);
}

/* Returns how long it took. */
static uint64_t await_ms(void) {
    uint64_t start_ns = loop_now_ns(harness.loop);
    harness_await(&has_ended);
    has_ended = false;
    return (ended_ns - start_ns) / MILLISECOND_NS;
}

static void pass_time(uint64_t duration_ns) {
    for (uint64_t end_ns = loop_now_ns(harness.loop) + duration_ns;
         loop_now_ns(harness.loop) < end_ns;)
        loop_turn(harness.loop, end_ns - loop_now_ns(harness.loop));
    harness_run_until_idle();
}

static void an_mpa_request_must_be_whole_in_10_seconds(void **state) {
    uint8_t byte;
    int fd = harness_connect(PORT_ISER);
    harness_write(fd, "MPA ID Req", 10);
    pass_time(10 * SECOND_NS - 1);
    assert_int_equal(recv(fd, &byte, 1, 0), -1);
    pass_time(1);
    assert_int_equal(recv(fd, &byte, 1, 0), 0);
    close(fd);
}

static void ignore_emptied(struct shard *shard) {
}

static void a_stop_ends_a_wait_for_an_mpa_request(void **state) {
    uint8_t byte;
    int fd = harness_connect(PORT_SRP);
    shard_close_peers(&harness.shard, "the server is stopping", ignore_emptied);
    pass_time(MILLISECOND_NS);
    assert_int_equal(recv(fd, &byte, 1, 0), 0);
    close(fd);
}

static size_t lose_mpa_replies(uint8_t *bytes, size_t length_bytes) {
    return length_bytes >= 10 && memcmp(bytes, "MPA ID Rep", 10) == 0 ? 0 : length_bytes;
}

static void an_mpa_reply_must_come_in_10_seconds(void **state) {
    const char *url = "iser://127.0.0.1:2/" HARNESS_TARGET "/0?timeout=100";
    struct penstock *disk = client_create_embedded(harness.loop, iwarp_provider(false));
    harness.tamper = lose_mpa_replies;
    assert_int_equal(penstock_queue_open(disk, &url, 1, ended, NULL), 0);
    assert_int_equal(await_ms(), 10000);
    assert_int_equal(last_result, -ETIMEDOUT);
    assert_non_null(strstr(penstock_error(disk), "no MPA reply"));
    client_start_destroy(disk, ended, NULL);
    await_ms();
}

static void the_logout_wait_for_an_nfs_server_ends_after_2_seconds(void **state) {
    char url[200];
    (void)snprintf(url, sizeof url, "nfs://127.0.0.1:4%s/export/file?proto=tcp&version=4.1",
                   harness_directory());
    struct penstock *file = client_create_embedded(harness.loop, iwarp_provider(false));
    assert_int_equal(penstock_queue_open(file, &(const char *){url}, 1, ended, NULL), 0);
    await_ms();
    assert_int_equal(last_result, 0);
    harness.tamper = lose_everything;
    client_start_destroy(file, ended, NULL);
    assert_int_equal(await_ms(), 2000);
}

/* The state is a URL. */
static void a_silent_nvme_path_fails_its_write_and_ends_its_controller(void **state) {
    static uint8_t block[512];
    const char *url = *state;
    struct penstock *disk = client_create_embedded(harness.loop, iwarp_provider(false));
    penstock_set_option(disk, "timeout", "30");
    assert_int_equal(penstock_queue_open(disk, &url, 1, ended, NULL), 0);
    await_ms();
    assert_int_equal(last_result, 0);
    pass_time(60 * SECOND_NS);
    assert_int_equal(harness.shard.peer_count, 2); /* Keep Alive has kept both queues */
    harness.tamper = lose_everything;
    assert_int_equal(penstock_queue_write(disk, block, sizeof block, 0, 0, ended, NULL), 0);
    assert_in_range(await_ms(), 1, 30000);
    assert_true(last_result < 0);
    client_start_destroy(disk, ended, NULL);
    await_ms();
    pass_time(SECOND_NS);
    assert_int_equal(harness.shard.peer_count, 0);
}

static size_t lose_nvme_challenges(uint8_t *bytes, size_t length_bytes) {
    return length_bytes > 4096 && bytes[0] == NVME_PDU_CONTROLLER_DATA ? 0 : length_bytes;
}

static void an_nvme_authentication_that_stalls_ends_at_both_ends(void **state) {
    const char *url = HARNESS_NVME_TCP_URL HARNESS_DHCHAP_OPTIONS "&timeout=100";
    struct penstock *disk = client_create_embedded(harness.loop, iwarp_provider(false));
    harness.tamper = lose_nvme_challenges;
    assert_int_equal(penstock_queue_open(disk, &url, 1, ended, NULL), 0);
    assert_in_range(await_ms(), 1, 30000);
    assert_true(last_result < 0);
    client_start_destroy(disk, ended, NULL);
    await_ms();
    assert_int_equal(harness.shard.peer_count, 0);
}

#define TEST_AT(name, transport, url) \
    { #name " on " transport, name, set_up, tear_down, url }
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(an_mpa_request_must_be_whole_in_10_seconds),
        TEST(a_stop_ends_a_wait_for_an_mpa_request),
        TEST(an_mpa_reply_must_come_in_10_seconds),
        TEST(the_logout_wait_for_an_nfs_server_ends_after_2_seconds),
        TEST_AT(a_silent_nvme_path_fails_its_write_and_ends_its_controller, "TCP",
                HARNESS_NVME_TCP_URL),
        TEST_AT(a_silent_nvme_path_fails_its_write_and_ends_its_controller, "RDMA",
                HARNESS_NVME_RDMA_URL),
        TEST(an_nvme_authentication_that_stalls_ends_at_both_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
