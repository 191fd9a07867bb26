/* NVMe controllers under the server's memory limit, on TCP and on RDMA. */
#include "block/peer_report.h"
#include "block/task/session_state.h"
#include "rdma/channel_report.h"
#include "support/nvme_host.h"

#include <stdatomic.h>
#include <sys/mman.h>

static uint8_t written[MIB], found[MIB];

static size_t counted_bytes(void) {
    struct memory_report report = memory_budget_report(nvme_rig->budget);
    return report.reserved_bytes + report.borrowed_bytes;
}

/* ---- Many controllers ---- */

/* NULL if the host is refused, and is free to try again. One that gets a controller must also get
 * the I/O queue that it offers. */
static struct raw_queue *try_host(void) {
    struct raw_queue *admin = raw_dial(NULL, 0);
    if (admin->has_ended) {
        assert_int_equal(get_le16(admin->end.pair->peer_data + NVME_RDMA_REJECT_STATUS),
                         NVME_RDMA_NO_RESOURCES);
        return NULL;
    }
    if (raw_connect(admin) != NVME_SUCCESS) {
        assert_true(admin->last->status == NVME_CONNECT_BUSY && admin->last->may_retry);
        return NULL;
    }
    raw_enable(admin);
    assert_int_equal(admin->io_entries, 128);
    return raw_io_queue(admin, 1, 0);
}

static void expect_all_good(struct raw_queue *queue) {
    nvme_await(queue->completion_count == queue->command_count);
    for (size_t i = 0; i < RAW_COMMANDS; i++)
        assert_true(!queue->commands[i].is_posted || !queue->commands[i].status);
}

static void post_writes(struct raw_queue *queue, uint32_t length_bytes) {
    for (size_t n = 0; n + 1 < queue->entries; n++) {
        size_t offset_bytes = n * length_bytes % sizeof written;
        raw_post(raw_io(queue, NVME_WRITE, 1, offset_bytes / RAW_BLOCK_BYTES,
                        written + offset_bytes, length_bytes));
    }
}

static void at_the_limit_hosts_are_refused_and_the_rest_keep_their_whole_depth(void **state) {
    struct raw_queue *queues[100];
    size_t count = 0;
    while ((queues[count] = try_host()))
        assert_true(++count < array_length(queues));
    assert_true(count >= 12);
    for (size_t i = 0; i < count; i++)
        post_writes(queues[i], 64 * KIB);
    for (size_t i = 0; i < count; i++)
        expect_all_good(queues[i]);
    expect_success(raw_run(raw_io(queues[count - 1], NVME_READ, 1, 0, found, sizeof found)));
    assert_memory_equal(found, written, sizeof found);
    assert_in_range(memory_budget_report(nvme_rig->budget).most_used_bytes, 8 * MIB, 16 * MIB);
}

/* ---- The count and the allocations ---- */

static _Atomic size_t mapped_bytes;

__typeof__(mmap) __real_mmap64, __wrap_mmap64;
__typeof__(munmap) __real_munmap, __wrap_munmap;

void *__wrap_mmap64(void *address, size_t size_bytes, int access, int flags, int fd, off_t offset) {
    mapped_bytes += size_bytes;
    return __real_mmap64(address, size_bytes, access, flags, fd, offset);
}

int __wrap_munmap(void *address, size_t size_bytes) {
    mapped_bytes -= size_bytes;
    return __real_munmap(address, size_bytes);
}

#ifdef __SANITIZE_ADDRESS__
size_t __sanitizer_get_current_allocated_bytes(void);

static size_t allocated_bytes(void) {
    return mapped_bytes + __sanitizer_get_current_allocated_bytes();
}
#else
#include <malloc.h>

static size_t allocated_bytes(void) {
    return mapped_bytes + mallinfo2().uordblks + mallinfo2().hblkhd;
}
#endif

/* Each of the rig's RDMA queues has two providers, and a server's has one. */
static size_t second_provider_bytes(const struct channel *channel) {
    struct channel_report report = channel_report(channel);
    struct queue_sizes sizes = {report.send_slots.limit, report.receives.limit,
                                report.send_slots.limit + report.receives.limit};
    static struct pair_end end;
    struct error error;
    end_dial(&end, nvme_rig->network, nvme_loop, &nvme_rig->portals[0].address);
    assert_true(end.pair->operations->open(end.pair, nvme_loop, &sizes, &error));
    size_t before_bytes = allocated_bytes();
    end_destroy(&end);
    return before_bytes - allocated_bytes();
}

/* A session that takes no first data has addresses for it, which it never touches. */
static size_t uncounted_bytes(const struct peer *peer, bool takes_capsule_data) {
    struct peer_report report;
    assert_true(peer_describe(peer, &report));
    return (report.channel ? second_provider_bytes(report.channel) : 0) +
           (report.queue_id && takes_capsule_data ? 0 : report.session->commands_max * PAGE_BYTES);
}

/* What the target frees when it closes the queues is what they held. */
static void expect_count_to_match(bool takes_capsule_data) {
    size_t other_bytes = 0;
    list_each (node, &nvme_rig->shards[0].peers)
        other_bytes += uncounted_bytes(container_of(node, struct peer, node), takes_capsule_data);
    size_t count_bytes = counted_bytes(), before_bytes = allocated_bytes();
    shard_close_peers(&nvme_rig->shards[0], "the test is over", NULL);
    nvme_await(!nvme_rig_peer_count(nvme_rig));
    size_t held_bytes = before_bytes - allocated_bytes() - other_bytes;
    print_message("counted %zu KiB, and held %zu KiB\n", count_bytes / KIB, held_bytes / KIB);
    assert_int_equal(counted_bytes(), 0);
    assert_in_range(held_bytes, count_bytes / 8 * 7, count_bytes);
}

static void the_count_covers_all_that_a_busy_controller_has_allocated(void **state) {
    static const size_t limits[] = {GIB, 40 * MIB, 16 * MIB};
    for (size_t i = 0; i < array_length(limits); i++) {
        memory_budget_set_limit(nvme_rig->budget, limits[i]);
        struct raw_queue *queue = raw_host(NULL, NULL);
        nvme_rig->stores[0].is_held = true;
        post_writes(queue, 4 * KIB);
        nvme_settle();
        watched_store_release(&nvme_rig->stores[0]);
        expect_all_good(queue);
        expect_count_to_match(queue->capsule_bytes);
    }
}

static void the_count_covers_a_controllers_namespaces(void **state) {
    static struct disk_mapping many[NVME_NAMESPACES_MAX];
    for (unsigned i = 0; i < NVME_NAMESPACES_MAX; i++)
        many[i] = (struct disk_mapping){.number = i + 1, .disk = nvme_rig->disks[0]};
    nvme_rig->rules[0].map = (struct disk_map){many, NVME_NAMESPACES_MAX};
    nvme_rig_apply(nvme_rig);
    raw_admin(NULL);
    size_t count_bytes = counted_bytes(), before_bytes = allocated_bytes();
    shard_close_peers(&nvme_rig->shards[0], "the test is over", NULL);
    nvme_await(!nvme_rig_peer_count(nvme_rig));
    assert_in_range(before_bytes - allocated_bytes(), 256 * KIB, count_bytes);
}

#define ON_BOTH(function)                                                \
    NVME_TEST_WITH(function, " on TCP", .memory_limit_bytes = 16 * MIB), \
        NVME_TEST_WITH(function, " on RDMA", .memory_limit_bytes = 16 * MIB, .is_rdma = true)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH(at_the_limit_hosts_are_refused_and_the_rest_keep_their_whole_depth),
        ON_BOTH(the_count_covers_all_that_a_busy_controller_has_allocated),
        NVME_TEST_WITH(the_count_covers_a_controllers_namespaces, "", .memory_limit_bytes = GIB),
    };
    fill_seeded(written, sizeof written, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
