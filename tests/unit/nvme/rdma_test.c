/* The target's RDMA data mover: requests for queues, descriptors, and what each command costs. */
#include "rdma_reports.h"

static uint8_t written[MIB], found[MIB];

/* ---- Requests for queues ---- */

struct queue_request {
    uint16_t format, id, receives, commands;
    size_t length_bytes;
};

static struct raw_queue *request_queue(struct queue_request wanted) {
    uint8_t request[NVME_RDMA_PRIVATE_BYTES] = {0};
    put_le16(request + NVME_RDMA_FORMAT, wanted.format);
    put_le16(request + NVME_RDMA_QUEUE_ID, wanted.id);
    put_le16(request + NVME_RDMA_HOST_RECEIVES, wanted.receives);
    put_le16(request + NVME_RDMA_HOST_QUEUE_SIZE, wanted.commands);
    struct raw_queue *queue = raw_create(NULL, wanted.id);
    raw_rdma_open(queue, request, wanted.length_bytes ? wanted.length_bytes : sizeof request);
    return queue;
}

static void expect_rejection(const struct queue_pair *pair, enum nvme_rdma_rejection status) {
    assert_true(pair->rejected);
    assert_int_equal(pair->peer_data_bytes, NVME_RDMA_REJECT_BYTES);
    assert_int_equal(get_le32(pair->peer_data), (uint32_t)status << 16);
}

static void a_bad_request_is_rejected_with_its_status(void **state) {
    static const struct {
        struct queue_request request;
        enum nvme_rdma_rejection status;
    } cases[] = {
        {{0, 0, 32, 31, 31}, NVME_RDMA_INVALID_LENGTH},
        {{1, 0, 32, 31}, NVME_RDMA_INVALID_FORMAT},
        {{0, 129, 32, 31}, NVME_RDMA_INVALID_QUEUE_ID},
        {{0, 0, 32, 0}, NVME_RDMA_INVALID_QUEUE_SIZE},
        {{0, 1, 129, 128}, NVME_RDMA_INVALID_QUEUE_SIZE},
        {{0, 1, 0xffff, 0xffff}, NVME_RDMA_INVALID_QUEUE_SIZE},
        {{0, 0, 30, 31}, NVME_RDMA_INVALID_RECEIVES},
    };
    for (size_t i = 0; i < array_length(cases); i++)
        expect_rejection(request_queue(cases[i].request)->end.pair, cases[i].status);
    assert_int_equal(nvme_rig_peer_count(nvme_rig), 0);
}

static void a_host_that_takes_no_read_is_rejected(void **state) {
    static struct pair_end end;
    uint8_t request[NVME_RDMA_PRIVATE_BYTES] = {
        [NVME_RDMA_HOST_RECEIVES] = 32, [NVME_RDMA_HOST_QUEUE_SIZE] = 31};
    end_dial(&end, nvme_rig->network, nvme_loop, &nvme_rig->portals[0].address);
    end_open(&end, nvme_loop, 32, 32);
    end.pair->operations->connect(end.pair, &(struct connection_offer){request, sizeof request});
    nvme_await(end.has_ended);
    expect_rejection(end.pair, NVME_RDMA_INVALID_IRD);
    end_destroy(&end);
}

static void a_queue_is_accepted_in_full_or_rejected(void **state) {
    const struct queue_pair *pair = request_queue((struct queue_request){0, 1, 32, 31})->end.pair;
    assert_int_equal(pair->peer_data_bytes, NVME_RDMA_PRIVATE_BYTES);
    assert_int_equal(get_le32(pair->peer_data), 32 << 16);
    expect_rejection(request_queue((struct queue_request){0, 1, 33, 32})->end.pair,
                     NVME_RDMA_NO_RESOURCES);
}

static void connect_must_match_the_request(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.entries = 16));
    struct raw_queue *deeper = raw_dial_io(admin, 1, 0), *other = raw_dial_io(admin, 2, 0);
    deeper->entries++;
    other->id = 1;
    expect_status(raw_connect(deeper), NVME_CONNECT_INVALID_PARAMETERS);
    expect_status(raw_connect(other), NVME_CONNECT_INVALID_PARAMETERS);
    raw_expect_alive(raw_io_queue(admin, 1, 0));
}

/* Before Linux named the controller in its request, that field was zero. */
static void a_request_that_names_no_controller_gets_its_in_capsule_data(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_queue *queue = request_queue((struct queue_request){0, 1, 32, 31});
    queue->controller_id = admin->controller_id;
    queue->capsule_bytes = admin->io_capsule_bytes;
    expect_success(raw_connect(queue));
    expect_success(raw_run(raw_io(queue, NVME_WRITE, 1, 0, written, queue->capsule_bytes)));
    assert_true(queue->last->is_in_capsule);
}

/* ---- What a controller publishes ---- */

/* As Linux does, this opens every connection before it sends the first Connect. */
static void use_all_that_is_offered(struct raw_queue *admin) {
    struct raw_queue *queues[8];
    assert_in_range(admin->io_queue_count, 1, array_length(queues));
    assert_int_equal(get_le16(raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0) + NVME_CTRL_MAXCMD),
                     admin->io_entries);
    for (uint16_t i = 0; i < admin->io_queue_count; i++)
        assert_false((queues[i] = raw_dial_io(admin, i + 1, i % NVME_RIG_SHARDS))->has_ended);
    for (uint16_t i = 0; i < admin->io_queue_count; i++)
        expect_success(raw_connect(queues[i]));
    nvme_rig->stores[0].is_held = true;
    for (uint16_t i = 0; i < admin->io_queue_count; i++)
        for (unsigned n = 1; n < admin->io_entries; n++)
            raw_post(raw_io(queues[i], NVME_WRITE, 1, 16 * n, written,
                            max32(admin->io_capsule_bytes, RAW_BLOCK_BYTES)));
    nvme_settle();
    watched_store_release(&nvme_rig->stores[0]);
    for (uint16_t i = 0; i < admin->io_queue_count; i++) {
        nvme_await(is_answered(queues[i]));
        for (size_t n = 0; n < RAW_COMMANDS; n++)
            assert_true(!queues[i]->commands[n].is_posted || !queues[i]->commands[n].status);
    }
}

static void all_that_a_controller_publishes_is_granted(void **state) {
    const struct strict_profile *profile = strict_find_profile(nvme_rig->options.profile);
    struct raw_queue *admin = raw_admin(NULL);
    assert_int_equal(admin->io_entries, min32(profile->receive_slots, 128));
    use_all_that_is_offered(admin);
}

static void little_memory_costs_queues_and_in_capsule_data_but_no_depth(void **state) {
    struct raw_queue *first = raw_admin(NULL), *last = first;
    assert_true(first->io_capsule_bytes && first->io_queue_count > 1);
    use_all_that_is_offered(first);
    for (int host = 0; host < 10; host++) {
        last = raw_admin(NULL);
        assert_int_equal(last->io_entries, 128);
        use_all_that_is_offered(last);
    }
    assert_int_equal(last->io_capsule_bytes, 0);
    assert_int_equal(last->io_queue_count, 1);
}

static void a_promise_of_in_capsule_data_is_kept_when_memory_has_become_short(void **state) {
    struct raw_queue *first = raw_admin(NULL);
    while (raw_admin(NULL)->io_capsule_bytes)
        continue;
    assert_true(first->io_capsule_bytes > 0);
    use_all_that_is_offered(first);
}

/* Linux's host would overrun its own receives too, but this one has enough. */
static void commands_beyond_the_depth_wait_in_their_receives(void **state) {
    struct raw_queue *queue = raw_host(RAW(.entries = 8), NULL);
    nvme_rig->stores[0].is_held = true;
    for (int n = 0; n < 12; n++) {
        raw_post(raw_io(queue, NVME_READ, 1, 0, found, RAW_BLOCK_BYTES));
        nvme_settle();
    }
    assert_int_equal(report_of(queue).receives.used, 4);
    for (nvme_settle(); nvme_rig->stores[0].held_count; nvme_settle())
        watched_store_release_one(&nvme_rig->stores[0], 0);
    assert_true(is_answered(queue) && !queue->has_ended);
}

/* ---- Descriptors ---- */

/* Sends a write of one block whose capsule carries `carried_bytes`. */
static uint16_t write_in_capsule(struct raw_queue *queue, uint32_t carried_bytes,
                                 uint64_t offset_bytes, uint32_t length_bytes) {
    struct raw_command *command =
        raw_describe(raw_io(queue, NVME_WRITE, 1, 0, written, RAW_BLOCK_BYTES), true);
    command->data_bytes = carried_bytes;
    put_le64(command->entry + NVME_SGL_ADDRESS, offset_bytes);
    put_le32(command->entry + NVME_SGL_LENGTH, length_bytes);
    return raw_run(command);
}

/* The rig's store checks the alignment. */
static void in_capsule_data_is_taken_from_its_offset_and_stored_aligned(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    const uint32_t offsets[] = {0, 1, 4032, queue->capsule_bytes - RAW_BLOCK_BYTES};
    for (size_t i = 0; i < array_length(offsets); i++) {
        expect_success(write_in_capsule(queue, queue->capsule_bytes, offsets[i], RAW_BLOCK_BYTES));
        assert_memory_equal(nvme_rig->stores[0].bytes, written + offsets[i], RAW_BLOCK_BYTES);
    }
}

static void a_bad_descriptor_gets_its_status_and_has_no_effect(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    expect_status(write_in_capsule(queue, 512, 513, 512), NVME_SGL_OFFSET_INVALID);
    expect_status(write_in_capsule(queue, 512, UINT64_MAX - 255, 512), NVME_SGL_OFFSET_INVALID);
    expect_status(write_in_capsule(queue, 512, 1, 512), NVME_SGL_LENGTH_INVALID);
    expect_status(write_in_capsule(queue, 0, 0, 512), NVME_SGL_LENGTH_INVALID);
    expect_status(write_in_capsule(queue, 512, 256, UINT32_MAX), NVME_SGL_LENGTH_INVALID);
    expect_status(write_in_capsule(queue, 512, 0, 256), NVME_SGL_LENGTH_INVALID);
    expect_status(write_in_capsule(queue, 512, 0, 0), NVME_SGL_LENGTH_INVALID);
    expect_status(raw_run(raw_describe(raw_io(queue, NVME_READ, 1, 0, found, 512), true)),
                  NVME_SGL_TYPE_INVALID);
    for (unsigned type = 0; type <= UINT8_MAX; type++) {
        if (type == NVME_SGL_IN_CAPSULE || type == NVME_SGL_KEYED ||
            type == NVME_SGL_KEYED_INVALIDATE)
            continue;
        struct raw_command *command = raw_io(queue, NVME_WRITE, 1, 0, written, 16 * KIB);
        command->entry[NVME_SGL_TYPE] = type;
        expect_status(raw_run(command), NVME_SGL_TYPE_INVALID);
        assert_false(command->may_retry);
    }
    struct raw_command *command = raw_io(queue, NVME_WRITE, 1, 0, written, 16 * KIB);
    command->entry[NVME_SGL_LENGTH + 1]--;
    expect_status(raw_run(command), NVME_SGL_LENGTH_INVALID);
    assert_int_equal(nvme_rig->stores[0].counts[STORE_WRITE], 0);
    raw_expect_alive(queue);
}

static void a_short_capsule_or_a_wrong_key_costs_only_its_queue(void **state) {
    struct raw_queue *admin, *bystander = raw_host(RAW(.host = RAW_OTHER_HOST), NULL);
    struct raw_queue *queue = raw_host(NULL, &admin);
    raw_rdma_send(queue, written, NVME_ENTRY_BYTES - 1);
    assert_true(raw_was_dropped(queue));
    queue = raw_io_queue(admin, 2, 0);
    struct raw_command *command = raw_io(queue, NVME_WRITE, 1, 0, written, 16 * KIB);
    command->entry[NVME_SGL_KEY + 2] ^= 0x40;
    expect_status(raw_run(command), RAW_UNANSWERED);
    assert_int_equal(nvme_rig->stores[0].counts[STORE_WRITE], 0);
    raw_expect_alive(admin);
    raw_expect_alive(bystander);
    strict_counters(nvme_rig->strict)->violations = 0; /* the key was the host's own fault */
}

static void a_key_is_invalidated_only_when_the_host_asks(void **state) {
    for (int asks = 0; asks <= 1; asks++) {
        struct raw_queue *queue = raw_host(RAW(.invalidates = asks), NULL);
        expect_success(raw_run(raw_io(queue, NVME_WRITE, 1, 0, written, MIB)));
        assert_int_equal(queue->last->was_invalidated, asks);
        expect_success(raw_run(raw_io(queue, NVME_READ, 1, 0, found, MIB)));
        assert_int_equal(queue->last->was_invalidated, asks);
        assert_memory_equal(found, written, MIB);
        expect_success(raw_write_block(queue, 1, 0, 0));
        assert_false(queue->last->was_invalidated);
        expect_status(raw_read_block(queue, 1, GIB), NVME_LBA_OUT_OF_RANGE);
        assert_int_equal(queue->last->was_invalidated, asks);
        struct raw_command *flush = raw_command(queue, NVME_FLUSH, 1, NULL, 0);
        flush->entry[NVME_SGL_TYPE] = NVME_SGL_KEYED_INVALIDATE;
        expect_success(raw_run(flush));
        assert_false(flush->was_invalidated);
    }
}

/* ---- Costs ---- */

static void expect_cost(struct raw_command *command, uint64_t requests, uint64_t completions) {
    struct strict_counters *counters = strict_counters(nvme_rig->strict);
    counters->requests = counters->doorbells = counters->signalled_completions = 0;
    expect_success(raw_run(command));
    assert_int_equal(counters->requests, requests);
    assert_int_equal(counters->doorbells, completions);
    assert_int_equal(counters->signalled_completions, completions);
}

static void a_command_takes_the_fewest_requests_and_completions(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    expect_cost(raw_io(queue, NVME_READ, 1, 0, found, 4 * KIB), 2, 1);
    expect_cost(raw_io(queue, NVME_READ, 1, 0, found, 128 * KIB), 2, 1);
    expect_cost(raw_io(queue, NVME_WRITE, 1, 0, written, 8 * KIB), 1, 1);
    expect_cost(raw_io(queue, NVME_WRITE, 1, 0, written, 128 * KIB), 2, 2);
    expect_cost(raw_command(queue, NVME_FLUSH, 1, NULL, 0), 1, 1);
}

static void a_read_of_a_ram_disk_takes_no_buffer(void **state) {
    struct raw_queue *queue = raw_host(NULL, NULL);
    uint64_t before_bytes = report_of(queue).pool_bytes.high_water;
    memcpy(nvme_rig->stores[0].bytes, written, MIB);
    expect_success(raw_run(raw_io(queue, NVME_READ, 1, 0, found, MIB)));
    assert_memory_equal(found, written, MIB);
    assert_int_equal(report_of(queue).pool_bytes.high_water, before_bytes);
}

static void keep_alive_passes_transfers(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    nvme_pass(10 * MILLISECOND_NS);
    uint64_t before = admin->completion_count;
    for (size_t n = 2; n < admin->entries; n++)
        raw_post(raw_log(admin, NVME_LOG_HEALTH, 0, found + n * 512, 512));
    struct raw_command *keep_alive = raw_post(raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0));
    step_until(keep_alive->is_done);
    assert_true(admin->completion_count - before < admin->entries / 4);
    step_until(is_answered(admin));
}

#define WITH(function, suffix, ...) NVME_TEST_WITH(function, suffix, .is_rdma = true, __VA_ARGS__)
#define ON(function, name) WITH(function, " on " name, .profile = (name))

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_RDMA_TEST(a_bad_request_is_rejected_with_its_status),
        NVME_RDMA_TEST(a_host_that_takes_no_read_is_rejected),
        ON(a_queue_is_accepted_in_full_or_rejected, "tiny"),
        NVME_RDMA_TEST(connect_must_match_the_request),
        NVME_RDMA_TEST(a_request_that_names_no_controller_gets_its_in_capsule_data),
        ON(all_that_a_controller_publishes_is_granted, "tiny"),
        ON(all_that_a_controller_publishes_is_granted, "cxgb4"),
        ON(all_that_a_controller_publishes_is_granted, "mlx4"),
        WITH(all_that_a_controller_publishes_is_granted, " with 1 MiB of locked memory",
             .profile = "cxgb4", .network.locked_bytes = MIB),
        WITH(all_that_a_controller_publishes_is_granted, " with the least memory",
             .profile = "cxgb4", .memory_limit_bytes = MEMORY_LIMIT_BYTES_MIN),
        WITH(little_memory_costs_queues_and_in_capsule_data_but_no_depth, "",
             .memory_limit_bytes = 128 * MIB),
        WITH(a_promise_of_in_capsule_data_is_kept_when_memory_has_become_short, "",
             .memory_limit_bytes = 128 * MIB),
        NVME_RDMA_TEST(commands_beyond_the_depth_wait_in_their_receives),
        NVME_RDMA_TEST(in_capsule_data_is_taken_from_its_offset_and_stored_aligned),
        NVME_RDMA_TEST(a_bad_descriptor_gets_its_status_and_has_no_effect),
        NVME_RDMA_TEST(a_short_capsule_or_a_wrong_key_costs_only_its_queue),
        WITH(a_key_is_invalidated_only_when_the_host_asks, "", .profile = "mlx5"),
        WITH(a_command_takes_the_fewest_requests_and_completions, "", .store = WATCHED_RAM),
        WITH(a_read_of_a_ram_disk_takes_no_buffer, "", .store = WATCHED_RAM),
        WITH(keep_alive_passes_transfers, "", .profile = "tiny",
             .network.listener_lag_ns = MILLISECOND_NS),
    };
    fill_seeded(written, sizeof written, 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
