/* The real client talks to the real server while each allocation of either fails in turn. Every
 * request must end, report its true result and leak nothing, and the next connection must work. */
#include "client/embedded.h"
#include "fuzz/harness.h"
#include "rdma/iwarp/iwarp.h"
#include "support/test.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

/* Only the loop's thread runs short, so that each run is the same. */
static _Thread_local struct shortage {
    unsigned allocations_left, failures_left;
    bool has_begun;
} shortage;

static bool is_refused(void) {
    if (!shortage.failures_left)
        return false;
    if (shortage.allocations_left) {
        shortage.allocations_left--;
        return false;
    }
    shortage.failures_left--;
    shortage.has_begun = true;
    errno = ENOMEM;
    return true;
}

#define WRAP(name, failure, parameters, ...)                          \
    void *__real_##name parameters;                                   \
    void *__wrap_##name parameters {                                  \
        return is_refused() ? (failure) : __real_##name(__VA_ARGS__); \
    }

WRAP(aligned_alloc, NULL, (size_t alignment, size_t size), alignment, size)
WRAP(calloc, NULL, (size_t count, size_t size), count, size)
WRAP(malloc, NULL, (size_t size), size)
WRAP(realloc, NULL, (void *old, size_t size), old, size)
WRAP(reallocarray, NULL, (void *old, size_t count, size_t size), old, count, size)
WRAP(strdup, NULL, (const char *text), text)
WRAP(mmap64, MAP_FAILED, (void *at, size_t size, int access, int flags, int fd, off_t offset), at,
     size, access, flags, fd, offset)

static struct fuzz_outcome {
    bool has_ended;
    int result;
} outcome;

static void ended(void *context, int result) {
    assert_false(outcome.has_ended);
    outcome = (struct fuzz_outcome){true, result};
}

static bool succeeds(int queued_result) {
    if (queued_result < 0)
        return false;
    harness_await(&outcome.has_ended);
    outcome.has_ended = false;
    return outcome.result == 0;
}

static bool round_trips(struct penstock *disk, size_t length_bytes, uint8_t fill) {
    static uint8_t written[48 * KIB], read[48 * KIB];
    memset(written, fill, length_bytes);
    if (!succeeds(penstock_queue_write(disk, written, length_bytes, 0, 0, ended, NULL)) ||
        !succeeds(penstock_queue_read(disk, read, length_bytes, 0, ended, NULL)))
        return false;
    assert_memory_equal(read, written, length_bytes);
    return true;
}

static bool client_works(const char *url, struct shortage planned, uint8_t fill) {
    struct penstock *disk = client_create_embedded(harness.loop, iwarp_provider(false));
    penstock_set_option(disk, "timeout", "3");
    shortage = planned;
    bool worked = succeeds(penstock_queue_open(disk, &url, 1, ended, NULL)) &&
                  round_trips(disk, 512, fill) && round_trips(disk, 48 * KIB, fill + 1) &&
                  succeeds(penstock_queue_zero(disk, 4 * KIB, 0, 0, ended, NULL)) &&
                  succeeds(penstock_queue_flush(disk, ended, NULL));
    client_start_destroy(disk, ended, NULL);
    assert_true(succeeds(0));
    shortage.failures_left = 0;
    return worked;
}

static void fail_each_allocation(const char *url, unsigned failure_count) {
    unsigned spared_count = 0;
    for (bool was_short = true; was_short; spared_count++) {
        harness_open(strncmp(url, "nfs", 3) == 0);
        client_works(url, (struct shortage){spared_count, failure_count}, 1);
        was_short = shortage.has_begun;
        if (!client_works(url, (struct shortage){0}, 3))
            fail_msg("no recovery after allocation %u failed", spared_count);
        harness_close();
    }
    assert_true(spared_count > 10);
}

/* The state is a URL, in which %s stands for the harness's directory. */
static void any_allocation_may_fail(void **state) {
    char url[256];
    (void)snprintf(url, sizeof url, *state, harness_directory());
    fail_each_allocation(url, 1);
    fail_each_allocation(url, UINT32_MAX);
}

#define TEST(name, url) \
    { "any_allocation_may_fail on " name, any_allocation_may_fail, NULL, NULL, url }

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST("iSCSI", "iscsi://127.0.0.1:1/" HARNESS_TARGET "/0"),
        TEST("iSER", "iser://127.0.0.1:2/" HARNESS_TARGET "/0"),
        TEST("SRP", "srp://127.0.0.1:3/0000000000000001/0"),
        TEST("NVMe/TCP", HARNESS_NVME_TCP_URL),
        TEST("NVMe/RDMA", HARNESS_NVME_RDMA_URL),
        TEST("NFS 4.1 over TCP", "nfs://127.0.0.1:4%s/export/file?proto=tcp&version=4.1"),
        TEST("NFS 3 over RDMA", "nfs://127.0.0.1:5%s/export/file?proto=rdma&version=3"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
