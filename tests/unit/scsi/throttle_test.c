/* A disk's limits on operations and bytes, on a simulated clock. */
#include "unit/scsi/fake_cluster.h"
#include "unit/scsi/rig.h"

enum { DEPTH_MAX = RIG_COMMANDS };

static uint8_t data[4 * MIB];

/* Keeps `depth` commands outstanding. */
struct load {
    struct host *host;
    unsigned lun, depth;
    uint32_t length_bytes;
    bool writes;
    unsigned done_count, refused_count;
    struct request requests[DEPTH_MAX];
};

static void start_one(struct load *load, unsigned index) {
    start(&load->requests[index], load->host, load->lun,
          BLOCKS_CDB(load->writes ? SCSI_OP_WRITE_16 : SCSI_OP_READ_16, 0, 0,
                     load->length_bytes / BLOCK),
          load->writes ? SCSI_DATA_OUT : SCSI_DATA_IN, data, load->length_bytes);
}

static void refill(struct load *load) {
    for (unsigned i = 0; i < load->depth; i++) {
        const struct request *request = &load->requests[i];
        if (request->host && !request->is_released)
            continue;
        load->done_count += request->host && request->outcome == GOOD;
        load->refused_count += request->host && request->outcome == SET_FULL;
        start_one(load, i);
    }
}

static void run_loads(struct load *loads, size_t count, uint64_t duration_ns) {
    for (uint64_t passed_ns = 0; passed_ns < duration_ns; passed_ns += MILLISECOND_NS) {
        for (size_t i = 0; i < count; i++)
            refill(&loads[i]);
        rig_pass(MILLISECOND_NS);
    }
}

static void limit(unsigned disk, uint32_t iops, uint32_t mib_per_s) {
    block_disk_set_limits(rig->disks[disk], (struct disk_limits){iops, mib_per_s});
}

static void end_loads(struct load *loads, size_t count) {
    limit(0, 0, 0);
    rig_pass(SECOND_NS);
    for (size_t i = 0; i < count; i++)
        for (unsigned j = 0; j < loads[i].depth; j++)
            assert_true(loads[i].requests[j].is_released);
}

static struct host *lone_host(unsigned number) {
    return rig_host(rig, number, 0, &(struct disk_map){rig->luns, 1});
}

static uint64_t time_to_finish(struct request *request) {
    uint64_t start_ns = loop_now_ns(rig_loop);
    while (!request->is_released)
        rig_pass(MILLISECOND_NS);
    expect(request->outcome, GOOD);
    return (loop_now_ns(rig_loop) - start_ns) / MILLISECOND_NS;
}

static void operations_are_limited_across_shards(void **state) {
    struct load loads[] = {{lone_host(0), 0, 8, BLOCK}, {lone_host(1), 0, 8, BLOCK, true}};
    limit(0, 1000, 0);
    run_loads(loads, 2, 2 * SECOND_NS);
    assert_in_range(loads[0].done_count + loads[1].done_count, 2090, 2101);
    end_loads(loads, 2);
}

static void an_idle_disk_saves_up_a_tenth_of_a_second(void **state) {
    struct host *host = lone_host(0);
    limit(0, 50, 0);
    rig_pass(3600 * SECOND_NS);
    for (unsigned i = 0; i < 6; i++)
        expect(read_block(host, 0, 0), GOOD);
    start_read(&host->last, host, 0, 0);
    assert_int_equal(time_to_finish(&host->last), 20);
}

static void both_limits_can_be_reached_at_once(void **state) {
    struct load loads[] = {{lone_host(0), 0, 4, MIB}, {lone_host(1), 0, 16, BLOCK}};
    limit(0, 200, 10);
    run_loads(loads, 2, 10 * SECOND_NS);
    assert_in_range(loads[0].done_count, 90, 101);
    assert_in_range(loads[0].done_count + loads[1].done_count, 1900, 2021);
    end_loads(loads, 2);
}

static void hosts_get_equal_parts_whatever_their_queues(void **state) {
    struct load loads[] = {{lone_host(0), 0, 16, MIB},
                           {lone_host(0), 0, 16, MIB}, /* the same host's second connection */
                           {lone_host(1), 0, 1, 64 * KIB}};
    limit(0, 0, 8);
    run_loads(loads, 3, 5 * SECOND_NS);
    assert_in_range(loads[0].done_count + loads[1].done_count, 18, 22);
    assert_in_range(loads[2].done_count / 16, 18, 22);
    end_loads(loads, 3);
}

static void a_new_limit_reaches_waiting_commands(void **state) {
    struct host *host = lone_host(0);
    struct load load = {host, 0, 8, 4 * MIB};
    limit(0, 0, 1);
    run_loads(&load, 1, SECOND_NS);
    assert_int_equal(load.done_count, 0);
    limit(0, 0, 1000);
    rig_pass(20 * MILLISECOND_NS);
    for (unsigned i = 0; i < load.depth; i++)
        expect(load.requests[i].outcome, GOOD);
}

static void a_waiting_command_holds_no_buffer_and_no_probe(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    struct load load = {host, 0, RIG_COMMANDS * 3 / 4, 4 * MIB, true};
    struct block_session_report report;
    limit(0, 0, 1);
    run_loads(&load, 1, SECOND_NS);
    block_session_describe(host->session, &report);
    assert_int_equal(report.tasks[AWAITS_LIMIT], load.depth);
    assert_int_equal(pool_used_bytes(host->pool), 0);
    uint64_t before_ns = loop_now_ns(rig_loop);
    expect(test_ready(host, 0), GOOD);
    expect(flush_cache(host, 0), GOOD);
    expect(run(host, 1, BLOCKS_CDB(SCSI_OP_READ_16, 0, 0, 8192), SCSI_DATA_IN, data, 4 * MIB),
           GOOD);
    assert_int_equal(loop_now_ns(rig_loop), before_ns);
    end_loads(&load, 1);
}

static void credits_are_left_for_the_hosts_other_disks(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    struct load load = {host, 0, RIG_COMMANDS - 1, BLOCK};
    struct block_session_report report;
    rig_pass(60 * SECOND_NS);
    limit(0, 100, 0);
    run_loads(&load, 1, 2 * SECOND_NS);
    block_session_describe(host->session, &report);
    assert_in_range(report.tasks[AWAITS_LIMIT], 1, RIG_COMMANDS * 3 / 4);
    assert_true(load.refused_count > 0);
    assert_in_range(load.done_count, 205, 211);
    assert_in_range(report.traffic.reads, load.done_count, load.done_count + 2);
    end_loads(&load, 1);
}

static void a_command_is_refused_before_its_host_times_out(void **state) {
    struct load load = {lone_host(0), 0, 8, 4 * MIB};
    limit(0, 0, 1);
    refill(&load);
    rig_pass(25 * SECOND_NS);
    for (unsigned i = 0; i < load.depth; i++)
        expect(load.requests[i].outcome, i < 6 ? GOOD : SET_FULL);
}

static void waiting_commands_can_be_aborted(void **state) {
    struct host *host = lone_host(0), *other = lone_host(1);
    struct load load = {host, 0, 3, 4 * MIB, true};
    memset(data, 1, sizeof data);
    limit(0, 0, 1);
    refill(&load);
    expect(manage(host, SCSI_ABORT_TASK, 0, load.requests[0].command.tag), SCSI_FUNCTION_COMPLETE);
    expect(finish(&load.requests[0]), UNANSWERED);
    expect(manage(other, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_COMPLETE);
    expect(finish(&load.requests[1]), ABORTED);
    expect(test_ready(host, 0), SENSE_LUN_RESET);
    start_one(&load, 0);
    host_close(host);
    assert_int_equal(rig->stores[0].bytes[0], 0);

    /* No timer is left to wake the shard. */
    rig_run_until_idle();
    assert_false(loop_turn(rig_loop, 60 * SECOND_NS));
}

static void a_waiting_write_does_not_land_on_a_newer_one(void **state) {
    struct load load = {lone_host(0), 0, 1, 4 * MIB, true};
    struct host *other = lone_host(1);
    memset(data, 1, sizeof data);
    limit(0, 0, 1);
    refill(&load);
    rig_pass(SECOND_NS);
    start_write(&other->last, other, 0, 5);
    time_to_finish(&other->last);
    rig_pass(5 * SECOND_NS);
    expect(load.requests[0].outcome, ABORTED);
    assert_int_equal(rig->stores[0].bytes[5 * BLOCK], STARTED_VALUE);
}

static void write_same_counts_its_blocks_and_unmapping_does_not(void **state) {
    struct host *host = lone_host(0);
    limit(0, 0, 1);
    for (uint8_t value = 0; value < 2; value++) {
        memset(data, value, BLOCK);
        start(&host->last, host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0, 0, 8192), SCSI_DATA_OUT,
              data, BLOCK);
        assert_in_range(time_to_finish(&host->last), 3600, 3700);
        rig_pass(SECOND_NS);
    }
    memset(data, 0, BLOCK);
    expect(
        run(host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0x08, 0, 8192), SCSI_DATA_OUT, data, BLOCK),
        GOOD);
}

static uint64_t time_copy(struct host *host, unsigned from, unsigned to) {
    uint8_t list[108] = {7, 0, 0, 64, [11] = 28, [80] = 2, 0, 0, 24, 0, 0, 0, 1, BE32(8192)};
    memcpy(list + 16, (uint8_t[32]){0xe4, [4] = 1, 3, 0, 16, 0x60, from, [30] = 2}, 32);
    memcpy(list + 48, (uint8_t[32]){0xe4, [4] = 1, 3, 0, 16, 0x60, to, [30] = 2}, 32);
    rig_pass(SECOND_NS);
    start(&host->last, host, 2, CDB(SCSI_OP_COPY_OUT, [13] = 108), SCSI_DATA_OUT, list, 108);
    return time_to_finish(&host->last);
}

static void a_copy_counts_at_both_of_its_ends(void **state) {
    for (unsigned shares = 0; shares < 2; shares++) {
        for (unsigned disk = 0; disk < 2; disk++) {
            rig_detach(rig, disk);
            memset(rig->stores[disk].bytes, 1, DISK_BLOCKS * BLOCK);
            rig->stores[disk].store.is_sparse = true;
            rig->stores[disk].store.sharing.unit_bytes = shares * PAGE_BYTES;
            rig_attach(rig, disk);
        }
        struct host *host = rig_host(rig, shares, 0, NULL);
        limit(0, 0, 1);
        assert_in_range(time_copy(host, 0, 1), 3600, 3700);
        assert_in_range(time_copy(host, 1, 0), 3600, 3700);
        assert_int_equal(rig->stores[0].shared_bytes, shares * 4 * MIB);
    }
}

/* The store would refuse a write that had waited 2 s, after it had used up its part of the limit.
 */
static void a_deep_queue_of_writes_gets_on_beside_other_gateways(void **state) {
    struct fake_cluster cluster;
    fake_cluster_init(&cluster, 2);
    rig = rig_open(&(struct block_disk_options){.shared = true, .limits.mib_per_s = 1});
    rig->stores[0].store.cluster = &cluster.gateways[0].cluster;
    rig_attach(rig, 0);
    struct load load = {lone_host(0), 0, 8, MIB, true};
    run_loads(&load, 1, 10 * SECOND_NS);
    assert_in_range(load.done_count, 9, 11);
    end_loads(&load, 1);
    rig_close(rig);
    fake_cluster_destroy(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(operations_are_limited_across_shards),
        RIG_TEST(an_idle_disk_saves_up_a_tenth_of_a_second),
        RIG_TEST(both_limits_can_be_reached_at_once),
        RIG_TEST(hosts_get_equal_parts_whatever_their_queues),
        RIG_TEST(a_new_limit_reaches_waiting_commands),
        RIG_TEST(a_waiting_command_holds_no_buffer_and_no_probe),
        RIG_TEST(credits_are_left_for_the_hosts_other_disks),
        RIG_TEST(a_command_is_refused_before_its_host_times_out),
        RIG_TEST(waiting_commands_can_be_aborted),
        RIG_TEST(a_waiting_write_does_not_land_on_a_newer_one),
        RIG_TEST(write_same_counts_its_blocks_and_unmapping_does_not),
        RIG_TEST(a_copy_counts_at_both_of_its_ends),
        cmocka_unit_test(a_deep_queue_of_writes_gets_on_beside_other_gateways),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
