/* The eight accounting failures that docs/internals/rdma.md lists for other NVMe stacks. Each test
 * first shows that it has built the pressure, and the rig fails it on any violation. */
#include "nvme/host/association.h"
#include "rdma_reports.h"

#include <errno.h>
#include <stdlib.h>

enum { KEPT_SLOTS = 3 }; /* for control messages and the drain marker */

static uint8_t written[NVME_RIG_DISK_BYTES], found[NVME_RIG_DISK_BYTES];

/* Command n moves the nth `length_bytes` of a namespace, at the same offset in `written` or
 * `found`. */
static void post_many(struct raw_queue *queue, uint8_t opcode, uint32_t nsid, unsigned count,
                      uint32_t length_bytes) {
    for (size_t n = 0; n < count; n++) {
        size_t offset_bytes = n * length_bytes % NVME_RIG_DISK_BYTES;
        raw_post(raw_io(queue, opcode, nsid, offset_bytes / RAW_BLOCK_BYTES,
                        (opcode == NVME_WRITE ? written : found) + offset_bytes, length_bytes));
    }
}

static void expect_all_good(struct raw_queue *queue) {
    step_until(is_answered(queue));
    for (size_t i = 0; i < RAW_COMMANDS; i++)
        if (queue->commands[i].is_posted)
            expect_success(queue->commands[i].status);
}

static bool send_queue_is_full(const struct raw_queue *queue) {
    struct channel_gauge slots = report_of(queue).send_slots;
    return slots.used + KEPT_SLOTS == slots.limit;
}

/* The store answers all of them at once, so their responses are all due together. */
static void read_in_a_burst(struct raw_queue *queue, uint32_t nsid, unsigned count) {
    struct watched_store *store = &nvme_rig->stores[nsid - 1];
    store->is_held = true;
    post_many(queue, NVME_READ, nsid, count, 4 * KIB);
    nvme_pass(100 * MILLISECOND_NS);
    watched_store_release(store);
    nvme_settle();
}

static void commands_that_overtake_send_completions_wait_for_a_response(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    uint64_t most_waiting = 0;
    for (uint64_t end = queue->command_count + 20 * queue->entries; queue->command_count < end;) {
        post_many(queue, NVME_READ, 1,
                  queue->entries - 1 - (queue->command_count - queue->completion_count), 512);
        assert_true(loop_turn(nvme_loop, SECOND_NS) && !queue->end.has_ended);
        most_waiting = max64(most_waiting, report_of(queue).receives.used);
    }
    assert_true(most_waiting > 1);
    expect_all_good(queue);
}

static void mebibyte_commands_at_full_depth_never_run_out_of_regions(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    uint64_t regions_max = report_of(queue).regions.limit;
    assert_true(queue->entries - 1 > 2 * regions_max);
    for (uint32_t nsid = 1; nsid <= NVME_RIG_DISKS; nsid++) {
        post_many(queue, NVME_WRITE, nsid, queue->entries - 1, MIB);
        expect_all_good(queue);
        memset(found, 0, sizeof found);
        post_many(queue, NVME_READ, nsid, queue->entries - 1, MIB);
        expect_all_good(queue);
        assert_memory_equal(found, written, sizeof found);
    }
    assert_int_equal(report_of(queue).regions.high_water, regions_max);
}

/* ---- Our own host ---- */

enum { HOST_DEPTH = NVME_HOST_ENTRIES_MAX - 1, HOST_ROUNDS = 4 };

static struct {
    struct nvme_association *association;
    struct nvme_request requests[HOST_DEPTH];
    unsigned sent_count, answered_count;
    bool is_ready, is_closed;
} host;

static void note_ready(void *owner) {
    host.is_ready = true;
}

static void note_closed(void *owner, const struct error *error) {
    host.is_closed = true;
}

/* The buffer is freed at the answer, so ASan sees any later use of it. */
static void send_read(struct nvme_request *request) {
    nvme_request_prepare(request, NVME_READ, malloc(RAW_BLOCK_BYTES), RAW_BLOCK_BYTES);
    put_le32(request->entry + NVME_NSID, 1);
    put_le64(request->entry + NVME_IO_LBA, host.sent_count++);
    nvme_association_submit(host.association, request);
}

static void check_read(struct nvme_request *request) {
    expect_success(request->status);
    assert_memory_equal(request->own_vector.iov_base,
                        written + get_le64(request->entry + NVME_IO_LBA) * RAW_BLOCK_BYTES,
                        RAW_BLOCK_BYTES);
    free(request->own_vector.iov_base);
    host.answered_count++;
    if (host.sent_count < HOST_ROUNDS * HOST_DEPTH)
        send_read(request);
}

static bool an_answered_command_is_held(void) {
    for (size_t i = 0; i < HOST_DEPTH; i++)
        if (host.association->io->slots[i].request && host.association->io->slots[i].is_answered)
            return true;
    return false;
}

static void a_host_ends_a_command_only_after_its_send_has_completed(void **state) {
    static const struct nvme_association_handler handler = {note_ready, note_ready, note_closed};
    struct nvme_association_setup setup = {
        .route = {nvme_loop, nvme_rig->strict, nvme_rig->portals[0].address},
        .credentials = {NVME_RIG_SUBSYSTEM, RAW_HOST, {1}, .keep_alive_ms = 5000},
        .has_io_queue = true,
        .handler = &handler};
    struct error error;
    memcpy(nvme_rig->stores[0].bytes, written, MIB);
    host.association = nvme_associate(&setup, &error);
    step_until(host.is_ready);
    for (size_t i = 0; i < HOST_DEPTH; i++) {
        host.requests[i].answered = check_read;
        send_read(&host.requests[i]);
    }
    step_until(an_answered_command_is_held());
    step_until(host.answered_count == HOST_ROUNDS * HOST_DEPTH);
    nvme_association_close(host.association, &(struct error){0, "the test is over"});
    step_until(host.is_closed);
    nvme_association_destroy(host.association);
}

/* ---- Send slots and READs ---- */

static void the_response_to_a_write_waits_for_a_send_slot(void **state) {
    enum { WRITES = 8 };
    struct raw_queue *queue = raw_host(NULL, NULL);
    struct watched_store *store = &nvme_rig->stores[0];
    store->is_held = true;
    post_many(queue, NVME_WRITE, 1, WRITES, 16 * KIB);
    step_until(store->held_count == WRITES);
    read_in_a_burst(queue, 2, queue->entries - 1 - WRITES);
    assert_true(send_queue_is_full(queue));
    uint32_t waiting_reads = report_of(queue).awaiting_slot;
    watched_store_release(store);
    nvme_settle();
    assert_int_equal(report_of(queue).awaiting_slot, waiting_reads + WRITES);
    expect_all_good(queue);
    assert_memory_equal(store->bytes, written, WRITES * (16 * KIB));
}

static void a_long_write_posts_its_reads_as_the_hosts_limit_allows(void **state) {
    for (uint32_t reads_in = 1; reads_in <= 2; reads_in++) {
        struct raw_queue *queue = raw_host(RAW(.reads_in = reads_in), NULL);
        post_many(queue, NVME_WRITE, reads_in, 1, 4 * MIB);
        step_until(report_of(queue).reads.used == reads_in && report_of(queue).awaiting_read);
        expect_all_good(queue);
        assert_int_equal(report_of(queue).reads.high_water, reads_in);
        assert_memory_equal(nvme_rig->stores[reads_in - 1].bytes, written, 4 * MIB);
    }
}

static void failed_reads_and_commands_without_data_give_back_their_slots(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    uint64_t rounds = 4 * report_of(queue).send_slots.limit;
    uint64_t requests = strict_counters(nvme_rig->strict)->requests;
    nvme_rig->stores[1].failure = EIO;
    for (uint64_t round = 0; round < rounds; round++) {
        struct raw_command *failed = raw_post(raw_io(queue, NVME_READ, 2, 0, found, 2 * MIB));
        struct raw_command *beyond = raw_post(raw_io(queue, NVME_READ, 1, GIB, found, 4 * KIB));
        struct raw_command *flush = raw_post(raw_command(queue, NVME_FLUSH, 1, NULL, 0));
        expect_status(raw_finish(failed), NVME_READ_ERROR);
        expect_status(raw_finish(beyond), NVME_LBA_OUT_OF_RANGE);
        expect_success(raw_finish(flush));
    }
    nvme_pass(10 * MILLISECOND_NS);
    assert_int_equal(strict_counters(nvme_rig->strict)->requests - requests, 3 * rounds);
    struct channel_report report = report_of(queue);
    assert_int_equal(report.send_slots.used + report.reads.used + report.pool_bytes.used, 0);
    read_in_a_burst(queue, 1, queue->entries - 1);
    assert_true(send_queue_is_full(queue));
    step_until(is_answered(queue));
}

/* Whatever its length, a burst is the last thing that the host sends. */
static void queued_responses_go_out_though_no_further_command_comes(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    for (unsigned count = 1; count < queue->entries; count++) {
        read_in_a_burst(queue, 1, count);
        if (2 * count > report_of(queue).send_slots.limit)
            assert_true(report_of(queue).awaiting_slot > 0);
        expect_all_good(queue);
        step_until(!report_of(queue).send_slots.used);
    }
}

static void a_new_queue_needs_no_room_in_the_completion_queues_of_others(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *queues[4];
    const struct strict_profile *profile = strict_find_profile(nvme_rig->options.profile);
    assert_true(profile->is_iwarp && admin->io_queue_count >= array_length(queues));
    nvme_rig->stores[0].is_held = true;
    for (size_t i = 0; i < array_length(queues); i++) {
        queues[i] = raw_io_queue(admin, i + 1, 0);
        post_many(queues[i], NVME_READ, 1, queues[i]->entries - 1, 512);
    }
    nvme_pass(10 * MILLISECOND_NS);
    watched_store_release(&nvme_rig->stores[0]);
    nvme_settle();
    uint64_t uncompleted = 0;
    for (size_t i = 0; i < array_length(queues); i++)
        uncompleted += report_of(queues[i]).send_slots.used;
    assert_true(uncompleted > profile->completion_entries);
    /* Each host answers at once, so that receives complete while those sends are still out. */
    for (size_t i = 0; i < array_length(queues); i++)
        post_many(queues[i], NVME_READ, 1,
                  queues[i]->entries - 1 - (queues[i]->command_count - queues[i]->completion_count),
                  512);
    for (size_t i = 0; i < array_length(queues); i++)
        expect_all_good(queues[i]);
}

#define ON(function, name, ...) \
    NVME_TEST_WITH(function, " on " name, .is_rdma = true, .profile = name, __VA_ARGS__)
#define LATE_TARGET .network.listener_lag_ns = MILLISECOND_NS
#define JITTER .network.seed = 1, .network.delay_ns_max = 20 * MICROSECOND_NS

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(commands_that_overtake_send_completions_wait_for_a_response, "mlx5", JITTER),
        ON(commands_that_overtake_send_completions_wait_for_a_response, "tiny", JITTER),
        ON(mebibyte_commands_at_full_depth_never_run_out_of_regions, "tiny", .store = WATCHED_RAM),
        ON(the_response_to_a_write_waits_for_a_send_slot, "tiny", LATE_TARGET),
        ON(a_long_write_posts_its_reads_as_the_hosts_limit_allows, "cxgb4", LATE_TARGET),
        ON(failed_reads_and_commands_without_data_give_back_their_slots, "tiny", LATE_TARGET),
        ON(queued_responses_go_out_though_no_further_command_comes, "tiny", LATE_TARGET),
        ON(a_new_queue_needs_no_room_in_the_completion_queues_of_others, "tiny", LATE_TARGET),
        ON(a_host_ends_a_command_only_after_its_send_has_completed, "mlx4", JITTER),
    };
    fill_seeded(written, sizeof written, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
