/* Two device servers on one store, joined by a cluster that lives in memory. */
#include "block/control/cluster.h"
#include "unit/scsi/fake_cluster.h"
#include "unit/scsi/rig.h"

#include <errno.h>

static struct fake_cluster cluster;
static struct fake_gateway *const gateways = cluster.gateways;
static struct rig *left, *right;
static uint8_t *right_bytes; /* that it was opened with */
static uint8_t reply[PAGE_BYTES];

static struct rig *open_gateway(unsigned number) {
    struct rig *own = rig_open(&(struct block_disk_options){.name = "shared", .shared = true});
    own->stores[0].store.cluster = &gateways[number].cluster;
    rig_attach(own, 0);
    return own;
}

static int set_up(void **state) {
    fake_cluster_init(&cluster, 2);
    left = open_gateway(0);
    right = open_gateway(1);
    right_bytes = right->stores[0].bytes;
    right->stores[0].bytes = left->stores[0].bytes;
    return 0;
}

static int tear_down(void **state) {
    right->stores[0].bytes = right_bytes;
    rig_close(right);
    rig_close(left);
    fake_cluster_destroy(&cluster);
    return 0;
}

static uint32_t ask(struct host *host, const uint8_t *cdb) {
    return run(host, 0, cdb, SCSI_DATA_IN, reply, sizeof reply);
}

static struct host *registered_host(struct rig *gateway, unsigned number, uint64_t key) {
    struct host *host = rig_host(gateway, number, 0, NULL);
    expect(reserve_out(host, 0, SCSI_ACTION_REGISTER, 0, 0, key, 0), GOOD);
    return host;
}

static unsigned key_count(struct host *host) {
    expect(ask(host, CDB(SCSI_OP_PERSISTENT_RESERVE_IN, [7] = 16)), GOOD);
    return get_be32(reply + 4) / 8;
}

static void await_outcome(struct host *host, uint32_t outcome) {
    uint64_t deadline_ns = monotonic_ns() + 60 * SECOND_NS;
    while (read_block(host, 0, 0) != outcome) {
        assert_true(monotonic_ns() < deadline_ns);
        rig_run_until_idle();
    }
}

static void one_identity_has_a_port_on_each_gateway(void **state) {
    uint8_t first[PAGE_BYTES];
    struct host *host = rig_host(right, 0, 0, NULL);
    expect(ask(rig_host(left, 0, 0, NULL), CDB(SCSI_OP_INQUIRY, 1, 0x83, 16)), GOOD);
    memcpy(first, reply, sizeof first);
    expect(ask(host, CDB(SCSI_OP_INQUIRY, 1, 0x83, 16)), GOOD);
    size_t port = 24 + 4 + reply[27]; /* after the NAA and T10 designators */
    assert_memory_equal(first, reply, port);
    assert_int_equal(reply[23], 1);
    assert_int_equal(get_be16(first + port + 6), 1);
    assert_int_equal(get_be16(reply + port + 6), 257);
    expect(ask(host, CDB(SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_PORT_GROUPS, [8] = 1)), GOOD);
    assert_memory_equal(reply + 8, ((uint8_t[]){BE32(2), BE32(1), BE32(257)}), 12);
}

static void identity_awaits_the_store(void **state) {
    struct rig *late = rig_open(&(struct block_disk_options){.shared = true});
    expect(ask(rig_host(late, 0, 0, NULL), CDB(SCSI_OP_INQUIRY, 1, 0x83, 16)), SENSE_OFFLINE);
    rig_close(late);

    struct error error;
    rig_detach(right, 0);
    gateways[1].cluster.store_id[0]++;
    assert_false(block_disk_attach(right->disks[0], &right->stores[0].store, &error));
}

static void fencing_awaits_the_other_gateway(void **state) {
    struct host *victim = registered_host(right, 0, 10), *fencer = registered_host(left, 1, 11);
    struct request write, owed, fence;
    expect(reserve_out(victim, 0, SCSI_ACTION_RESERVE, 5, 10, 0, 0), GOOD);
    expect(write_block(rig_host(left, 0, 0, NULL), 0, 0, 1), CONFLICT); /* another nexus */
    right->stores[0].is_stalled = true;
    start_write(&write, victim, 0, 1);
    victim->withholds_data = true;
    start_write(&owed, victim, 0, 3);
    victim->withholds_data = false;
    rig_run_until_idle();
    uint8_t list[24] = {BE64(11), BE64(10)};
    start(&fence, fencer, 0,
          CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, SCSI_ACTION_PREEMPT_AND_ABORT, 5, [8] = 24),
          SCSI_DATA_OUT, list, 24);
    while (!right->disks[0]->io_channels[0].is_holding)
        rig_run_until_idle();
    expect(write_block(fencer, 0, 2, 1), GOOD); /* this gateway's barrier is free meanwhile */
    expect(fence.outcome, UNANSWERED);
    store_resume(&right->stores[0]);
    expect(finish(&fence), GOOD);
    expect(write.outcome, GOOD); /* it was drained first */
    scsi_step_done(&owed.command, SCSI_STEP_OK);
    expect(finish(&owed), ABORTED);
    expect(test_ready(victim, 0), SENSE_REGISTRATIONS_PREEMPTED);
    expect(write_block(victim, 0, 0, 1), CONFLICT);
}

static void racing_changes_are_all_kept(void **state) {
    for (unsigned round = 0; round < 30; round++) {
        struct host *hosts[] = {rig_host(left, round, 0, NULL), rig_host(right, round, 0, NULL)};
        struct request requests[2];
        uint8_t list[24] = {[15] = 1};
        for (size_t i = 0; i < 2; i++)
            start(&requests[i], hosts[i], 0, CDB(SCSI_OP_PERSISTENT_RESERVE_OUT, [8] = 24),
                  SCSI_DATA_OUT, list, 24);
        expect(finish(&requests[0]) | finish(&requests[1]), GOOD);
        for (size_t i = 0; i < 2; i++) {
            assert_int_equal(key_count(hosts[i]), 2 * (round + 1));
            host_close(hosts[i]);
        }
    }
}

static void all_target_ports_means_every_gateway(void **state) {
    struct host *host = rig_host(left, 0, 0, NULL);
    expect(reserve_out(host, 0, SCSI_ACTION_REGISTER, 0, 0, 10, 0x04), GOOD);
    expect(reserve_out(host, 0, SCSI_ACTION_RESERVE, 6, 10, 0, 0), GOOD);
    expect(write_block(rig_host(right, 0, 1, NULL), 0, 0, 1), GOOD);
    expect(write_block(rig_host(right, 1, 1, NULL), 0, 0, 1), CONFLICT);
}

static void settings_and_resets_reach_the_other_gateway(void **state) {
    struct host *near = rig_host(left, 0, 0, NULL), *far = rig_host(right, 1, 1, NULL);
    uint8_t protect[16] = {[4] = 0x0a, 10, 0x22, 0x10, 0x08, 0x40, 0, 0, 0xff, 0xff};
    expect(run(near, 0, CDB(SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 16), SCSI_DATA_OUT, protect, 16),
           GOOD);
    expect(test_ready(far, 0), SENSE_MODE_CHANGED);
    expect(write_block(far, 0, 0, 1), SENSE_SOFTWARE_WRITE_PROTECTED);

    struct request read;
    right->stores[0].is_stalled = true;
    start_read(&read, far, 0, 0);
    assert_int_equal(manage(near, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_COMPLETE);
    expect(read.outcome, ABORTED);
    store_resume(&right->stores[0]);
    expect(test_ready(near, 0) & test_ready(far, 0), SENSE_LUN_RESET);
    expect(write_block(far, 0, 0, 1), GOOD);

    expect(set_port_group(near, 0, 2, PORT_STANDBY), GOOD);
    expect(test_ready(far, 0), SENSE_ACCESS_STATE_CHANGED);
    expect(read_block(far, 0, 0), SENSE_STANDBY);
    block_disk_set_port_group(left->disks[0], &(struct port_group_options){2, PORT_UNAVAILABLE});
    await_outcome(far, SENSE_UNAVAILABLE);
}

static void reserve_ends_with_its_nexus_or_its_gateway(void **state) {
    struct host *holder = rig_host(right, 0, 0, NULL), *other = rig_host(left, 1, 0, NULL);
    expect(run(holder, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    expect(read_block(other, 0, 0), CONFLICT);
    host_close(holder);
    expect(read_block(other, 0, 0), GOOD);

    expect(run(rig_host(right, 0, 0, NULL), 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0),
           GOOD);
    gateways[1].is_fenced = true;
    left->disks[0]->reserved_ns = monotonic_ns();
    expect(read_block(other, 0, 0), CONFLICT);
    left->disks[0]->reserved_ns -= RESERVE_GRACE_NS;
    expect(read_block(other, 0, 0), GOOD);
}

static void count_closing(void *count) {
    ++*(unsigned *)count;
}

static void logout_awaits_only_its_own_release_and_not_for_ever(void **state) {
    struct host *holder = rig_host(right, 1, 0, NULL), *other = rig_host(left, 2, 0, NULL);
    struct host *bystander = rig_host(right, 0, 0, NULL);
    unsigned closings = 0;
    expect(run(holder, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0), GOOD);
    pthread_mutex_lock(&gateways[0].listener_lock);
    block_session_close(holder->session, count_closing, &closings);
    holder->session = NULL;
    rig_run_until_idle();
    host_close(bystander);
    rig_pass(2 * SECOND_NS - MILLISECOND_NS);
    unsigned early_closings = closings;
    rig_pass(2 * MILLISECOND_NS);
    pthread_mutex_unlock(&gateways[0].listener_lock);
    assert_true(early_closings == 0 && closings == 1);
    await_outcome(other, GOOD);
    rig_detach(right, 0);
    assert_int_equal(closings, 1);
    pool_destroy(holder->pool);
}

static uint64_t writing_since_ns(const struct fake_gateway *gateway) {
    return gateway->listener->writing_since_ns(gateway->context);
}

static void others_are_told_of_a_command_between_its_store_requests(void **state) {
    struct host *host = rig_host(right, 0, 0, NULL);
    struct request write;
    uint64_t start_ns = loop_now_ns(rig_loop);
    right->stores[0].is_stalled = true;
    start_write(&write, host, 0, 1);
    rig_pass(3 * SECOND_NS);
    assert_in_range(writing_since_ns(&gateways[1]), start_ns, start_ns + SECOND_NS);
    store_resume(&right->stores[0]);
    expect(finish(&write), GOOD);
    assert_int_equal(writing_since_ns(&gateways[1]), UINT64_MAX);
}

static void write_that_waited_unknown_to_others_is_not_sent(void **state) {
    struct host *first = rig_host(right, 0, 0, NULL), *second = rig_host(right, 1, 0, NULL);
    struct request stuck, waiting;
    right->stores[0].is_stalled = true;
    start_write(&stuck, first, 0, 1);
    rig_pass(SECOND_NS);
    start_write(&waiting, second, 0, 1);
    rig_pass(3 * SECOND_NS);
    store_resume(&right->stores[0]);
    expect(finish(&stuck), GOOD);
    expect(finish(&waiting), SCSI_STATUS_BUSY << 24);
}

static void fenced_gateway_sends_hosts_elsewhere(void **state) {
    struct host *host = rig_host(right, 0, 0, NULL);
    gateways[1].is_fenced = true;
    right->stores[0].failure = ESHUTDOWN;
    expect(test_ready(host, 0), SENSE_BECOMING_READY); /* for all it knows, only an OSD hangs */
    right->stores[0].store.cluster->is_lost = true;
    expect(test_ready(host, 0), SENSE_OFFLINE);
    expect(read_block(host, 0, 0), SENSE_OFFLINE);
    expect(write_block(host, 0, 0, 1), SENSE_OFFLINE);
    expect(ask(host, CDB(SCSI_OP_PERSISTENT_RESERVE_IN, [7] = 16)), SENSE_OFFLINE);
    assert_int_equal(manage(host, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_REJECTED);

    registered_host(left, 1, 11);
    rig_detach(right, 0);
    gateways[1].is_fenced = false;
    rig_attach(right, 0);
    expect(test_ready(host, 0), SENSE_BECAME_READY);
    assert_int_equal(key_count(host), 1);
}

static void change_that_was_not_announced_is_not_confirmed(void **state) {
    struct host *near = rig_host(left, 0, 0, NULL), *far = rig_host(right, 1, 0, NULL);
    gateways[0].is_mute = true;
    expect(reserve_out(near, 0, SCSI_ACTION_REGISTER, 0, 0, 10, 0), SENSE_OFFLINE);
    expect(reserve_out(far, 0, SCSI_ACTION_RESERVE, 1, 99, 0, 0), CONFLICT);
    assert_int_equal(key_count(far), 1);
}

static void retry_announces_what_the_first_attempt_could_not(void **state) {
    struct host *victim = registered_host(right, 0, 10), *fencer = registered_host(left, 1, 11);
    expect(reserve_out(victim, 0, SCSI_ACTION_RESERVE, 5, 10, 0, 0), GOOD);
    gateways[0].is_mute = true;
    expect(reserve_out(fencer, 0, SCSI_ACTION_PREEMPT, 5, 11, 10, 0), SENSE_OFFLINE);
    gateways[0].is_mute = false;
    expect(reserve_out(fencer, 0, SCSI_ACTION_PREEMPT, 5, 11, 10, 0), CONFLICT);
    expect(write_block(victim, 0, 0, 1), CONFLICT);
}

static void offline_gateway_confirms_no_change(void **state) {
    struct host *host = rig_host(right, 0, 0, NULL);
    rig_detach(right, 0);
    assert_int_equal(manage(host, SCSI_LUN_RESET, 0, 0), SCSI_FUNCTION_REJECTED);
    expect(set_port_group(host, 0, 2, PORT_STANDBY), SENSE_OFFLINE);
}

static void damaged_record_stops_the_disk(void **state) {
    struct error error;
    struct host *host = registered_host(right, 0, 10);
    rig_detach(left, 0);
    cluster.record.bytes[cluster.record.length_bytes / 2] ^= 1;
    assert_false(block_disk_attach(left->disks[0], &left->stores[0].store, &error));
    assert_non_null(strstr(error.message, "damaged"));
    expect(reserve_out(host, 0, SCSI_ACTION_CLEAR, 0, 10, 0, 0), SENSE_OFFLINE);
}

static void only_what_is_atomic_everywhere_is_offered(void **state) {
    struct host *near = rig_host(left, 0, 0, NULL), *far = rig_host(right, 1, 0, NULL);
    uint8_t blocks[4 * BLOCK] = {[BLOCK + 9] = 1};
    const uint8_t *one = BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, 0, 1);
    expect(run(near, 0, one, SCSI_DATA_OUT, blocks, 2 * BLOCK), GOOD);
    expect(run(far, 0, one, SCSI_DATA_OUT, blocks, 2 * BLOCK), SENSE_MISCOMPARE);
    assert_int_equal(get_be32(far->last.command.sense + 3), 9);
    expect(run(far, 0, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, 0, 2), SCSI_DATA_OUT, blocks,
               4 * BLOCK),
           SENSE_INVALID_CDB_FIELD);
    expect(run(far, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0, 8, 99), SCSI_DATA_OUT, blocks + BLOCK,
               BLOCK),
           GOOD);
    assert_int_equal(left->stores[0].bytes[106 * BLOCK + 9], 1);
    expect(ask(far, CDB(SCSI_OP_INQUIRY, 1, 0xb0, 0, 64)), GOOD);
    assert_int_equal(get_be64(reply + 36), 128 * MIB / BLOCK);
    expect(run(far, 0, BLOCKS_CDB(SCSI_OP_ORWRITE_16, 0, 0, 1), SCSI_DATA_OUT, blocks, BLOCK),
           SENSE_INVALID_OPCODE);
    expect(ask(far, CDB(SCSI_OP_COPY_OUT, SCSI_ACTION_POPULATE_TOKEN)), SENSE_INVALID_OPCODE);
}

#define GATEWAY_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        GATEWAY_TEST(one_identity_has_a_port_on_each_gateway),
        GATEWAY_TEST(identity_awaits_the_store),
        GATEWAY_TEST(fencing_awaits_the_other_gateway),
        GATEWAY_TEST(racing_changes_are_all_kept),
        GATEWAY_TEST(all_target_ports_means_every_gateway),
        GATEWAY_TEST(settings_and_resets_reach_the_other_gateway),
        GATEWAY_TEST(reserve_ends_with_its_nexus_or_its_gateway),
        GATEWAY_TEST(logout_awaits_only_its_own_release_and_not_for_ever),
        GATEWAY_TEST(others_are_told_of_a_command_between_its_store_requests),
        GATEWAY_TEST(write_that_waited_unknown_to_others_is_not_sent),
        GATEWAY_TEST(fenced_gateway_sends_hosts_elsewhere),
        GATEWAY_TEST(change_that_was_not_announced_is_not_confirmed),
        GATEWAY_TEST(retry_announces_what_the_first_attempt_could_not),
        GATEWAY_TEST(offline_gateway_confirms_no_change),
        GATEWAY_TEST(damaged_record_stops_the_disk),
        GATEWAY_TEST(only_what_is_atomic_everywhere_is_offered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
