/* The NVMe target when memory is short, a disk has stalled or a host is slow. */
#include "support/nvme_host.h"

enum { BLOCK = RAW_BLOCK_BYTES, HOSTS_MAX = 400 };

static uint8_t written[8 * MIB], read_back[8 * MIB];

static void fill_the_queue_and_verify(struct raw_queue *io, uint32_t length_bytes) {
    struct raw_command *commands[128];
    size_t count = io->entries - 1;
    fill_seeded(written, count * length_bytes, io->controller_id);
    for (int reads = 0; reads < 2; reads++) {
        for (size_t i = 0; i < count; i++)
            commands[i] =
                raw_post(raw_io(io, reads ? NVME_READ : NVME_WRITE, 1, i * length_bytes / BLOCK,
                                (reads ? read_back : written) + i * length_bytes, length_bytes));
        for (size_t i = 0; i < count; i++)
            expect_success(raw_finish(commands[i]));
    }
    assert_true(memcmp(written, read_back, count * length_bytes) == 0);
}

/* NULL if it is refused, which must never be for good. */
static struct raw_queue *try_connect(struct raw_queue *queue) {
    uint16_t status = raw_connect(queue);
    if (status == NVME_SUCCESS)
        return queue;
    assert_true(status == RAW_UNANSWERED ||
                (status == NVME_CONNECT_BUSY && queue->last->may_retry));
    return NULL;
}

static struct raw_queue *try_host(struct raw_queue **admin) {
    *admin = try_connect(raw_dial(NULL, 0));
    if (!*admin)
        return NULL;
    raw_enable(*admin);
    return try_connect(raw_dial_io(*admin, 1, 1));
}

/* Linux keeps the depth of its first connection for good. */
static void hosts_keep_their_depth_until_memory_runs_out(void **state) {
    struct raw_queue *first_admin, *first = try_host(&first_admin), *last = first, *admin;
    unsigned count = 1;
    for (struct raw_queue *io; count < HOSTS_MAX && (io = try_host(&admin)); count++) {
        assert_int_equal(io->entries, 128);
        last = io;
    }
    assert_in_range(count, 8, HOSTS_MAX - 1);
    assert_true(last->capsule_bytes < first->capsule_bytes);
    fill_the_queue_and_verify(last, 64 * KIB);
    fill_the_queue_and_verify(first, 4 * KIB);
    struct memory_report report = memory_budget_report(nvme_rig->budget);
    assert_true(report.most_used_bytes <= report.limit_bytes);

    nvme_rig->stores[0].is_held = true; /* so that the queue closes with commands that wait */
    for (int i = 0; i < 127; i++)
        raw_post(raw_io(last, NVME_READ, 1, 0, read_back, BLOCK));
    nvme_settle();
    raw_close(last);
    raw_close(first_admin);
    nvme_pass(2 * SECOND_NS);
    assert_non_null(try_host(&admin));
}

/* Linux gives up on a command after five tries, unless its status is a path's. */
static void a_stalled_disk_leaves_room_for_the_others(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_command *reads[127];
    unsigned refused_count = 0;
    nvme_rig->stores[1].is_held = true;
    for (size_t i = 0; i < array_length(reads) - 1; i++)
        reads[i] = raw_post(raw_io(io, NVME_READ, 2, 0, read_back, MIB));
    reads[126] = raw_post(raw_io(io, NVME_READ, 1, 0, written, MIB));
    nvme_pass(20 * SECOND_NS);
    expect_success(reads[126]->status);
    watched_store_release(&nvme_rig->stores[1]);
    for (size_t i = 0; i < array_length(reads); i++) {
        if (raw_finish(reads[i]) == NVME_SUCCESS)
            continue;
        expect_status(reads[i]->status, NVME_INTERNAL_PATH_ERROR);
        assert_true(reads[i]->may_retry);
        refused_count++;
    }
    assert_int_not_equal(refused_count, 0);
}

static void many_writes_to_a_ram_disk_are_asked_for_in_smaller_parts(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_command *writes[16];
    for (size_t i = 0; i < array_length(writes); i++) {
        writes[i] = raw_post(raw_io(io, NVME_WRITE, 1, i * MIB / BLOCK, written, MIB));
        writes[i]->withholds = true;
    }
    nvme_settle();
    assert_int_equal(writes[0]->asked_bytes, 256 * KIB);
    assert_int_equal(writes[7]->asked_bytes, 80 * KIB);
    assert_int_equal(writes[15]->asked_bytes, 64 * KIB);
}

static void a_host_has_20_seconds_for_each_part_of_a_writes_data(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    struct raw_command *write = raw_io(io, NVME_WRITE, 1, 0, written, 64 * KIB);
    raw_post(write)->withholds = true;
    nvme_pass(18 * SECOND_NS);
    raw_tcp_send_data(write, BLOCK);
    nvme_pass(19 * SECOND_NS);
    assert_false(raw_was_dropped(io));
    nvme_pass(2 * SECOND_NS);
    assert_true(raw_was_dropped(io));
    raw_expect_alive(admin);
}

static void a_host_that_reads_no_reply_is_not_read_either(void **state) {
    struct raw_queue *admin = raw_dial(NULL, 0);
    struct raw_command *command = raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0);
    admin->is_deaf = true;
    for (int i = 0; i < 300000; i++)
        raw_post(command);
    nvme_settle();
    assert_true(admin->output.end - admin->output.start > MIB);
}

static void a_queue_can_be_connected_again_before_its_end_is_seen(void **state) {
    uint8_t data[NVME_CONNECT_DATA_BYTES];
    struct raw_queue *admin, *old = raw_host(NULL, &admin), *io = raw_dial_io(admin, 1, 1);
    struct raw_command *connect = raw_post(raw_connect_command(io, data));
    nvme_pass(100 * MILLISECOND_NS);
    nvme_rig_apply(nvme_rig);
    raw_close(old);
    nvme_pass(100 * MILLISECOND_NS);
    expect_success(connect->status);
    raw_expect_alive(io);
}

static void a_controller_may_end_while_its_replies_wait(void **state) {
    for (int turn_count = 0; turn_count < 12; turn_count++) {
        struct raw_queue *admin = raw_admin(NULL);
        admin->is_deaf = true;
        for (int i = 0; i < 4; i++)
            raw_post(raw_log(admin, NVME_LOG_ANA, 0, read_back, MIB));
        for (int i = 0; i < turn_count; i++)
            loop_turn(nvme_loop, 0);
        raw_close(admin);
        nvme_await(nvme_rig_peer_count(nvme_rig) == 0);
        assert_int_equal(memory_budget_report(nvme_rig->budget).borrowed_bytes, 0);
    }
}

/* Linux does not ask again, and would get no further event until it had read the log. */
static void the_ana_log_waits_for_memory(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *leaving = raw_admin(NULL);
    struct memory_account other = {0};
    struct peer peer = {0};
    struct error error;
    assert_true(memory_open(&other, &nvme_rig->shards[0], &peer, &nvme_rig->portals[1].address, 1,
                            0, &error));
    memory_log_in(&other);
    assert_true(memory_borrow_heap(&other, 64 * MIB));
    struct raw_command *log = raw_post(raw_log(admin, NVME_LOG_ANA, 0, read_back, 36 * KIB));
    raw_post(raw_log(leaving, NVME_LOG_ANA, 0, written, 36 * KIB));
    nvme_pass(SECOND_NS);
    bool has_waited = raw_is_pending(log);
    raw_expect_alive(admin);
    raw_close(leaving);
    nvme_settle();
    memory_return_heap(&other, 64 * MIB);
    memory_close(&other);
    nvme_pass(SECOND_NS);
    assert_true(has_waited);
    expect_success(log->status);
}

static void a_host_that_is_refused_again_and_again_keeps_no_old_catalog(void **state) {
    nvme_rig_begin_apply(nvme_rig);
    struct raw_queue *refused = raw_dial(RAW(.subsystem = "nqn.2026-12.test:absent"), 0);
    expect_status(raw_connect(refused), NVME_CONNECT_INVALID_PARAMETERS);
    struct peer *peer = container_of(list_first(&nvme_rig->shards[0].peers), struct peer, node);
    bool is_current = peer->reconfigure(peer);
    nvme_rig_finish_apply(nvme_rig);
    assert_true(is_current);
}

#define SHORT(function, suffix, ...) \
    NVME_TEST_WITH(function, suffix, .memory_limit_bytes = 64 * MIB, __VA_ARGS__)

int main(void) {
    const struct CMUnitTest tests[] = {
        SHORT(hosts_keep_their_depth_until_memory_runs_out, ""),
        NVME_TESTS(a_stalled_disk_leaves_room_for_the_others),
        NVME_TEST(a_host_has_20_seconds_for_each_part_of_a_writes_data),
        NVME_TEST_WITH(many_writes_to_a_ram_disk_are_asked_for_in_smaller_parts, "",
                       .store = WATCHED_RAM),
        NVME_TEST(a_host_that_reads_no_reply_is_not_read_either),
        NVME_TESTS(a_queue_can_be_connected_again_before_its_end_is_seen),
        SHORT(the_ana_log_waits_for_memory, ""),
        NVME_TEST(a_host_that_is_refused_again_and_again_keeps_no_old_catalog),
        SHORT(a_controller_may_end_while_its_replies_wait, ""),
        SHORT(a_controller_may_end_while_its_replies_wait, " on RDMA", .is_rdma = true),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
