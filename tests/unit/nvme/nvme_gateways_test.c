/* Three gateways make one subsystem. Namespace 1 is a disk that they share. */
#include "base/random.h"
#include "block/state/disk_state.h"
#include "support/nvme_host.h"
#include "unit/scsi/fake_cluster.h"
#include "unit/scsi/rig.h"

enum { A, B, C, GATEWAYS, NOBODY = GATEWAYS };

static struct fake_cluster cluster;
static struct nvme_rig *rigs[GATEWAYS];
static struct store *own_stores[GATEWAYS];
static unsigned opening;

#define GATEWAY(number) (&cluster.gateways[number])
#define STORE(number) (&rigs[number]->stores[0])

struct controller {
    struct raw_queue *admin, *io;
};

/* Each gateway's portals have port groups of their own: 1 and 2, 3 and 4, and so on. */
static void number_port_groups(struct nvme_rig *own) {
    for (unsigned i = 0; i < NVME_RIG_PORTALS; i++)
        own->portals[i].port_group = (uint16_t)(2 * opening + i + 1);
}

static void share_first_disk(struct nvme_rig *own, unsigned index,
                             struct block_disk_options *options) {
    if (index)
        return;
    options->shared = true;
    own->stores[0].store.cluster = &GATEWAY(opening)->cluster;
    own->stores[0].store.has_write_cache = false;
    own_stores[opening] = own->stores[0].inner;
    own->stores[0].inner = own_stores[A];
}

static int set_up(void **state) {
    fake_cluster_init(&cluster, GATEWAYS);
    for (opening = 0; opening < GATEWAYS; opening++)
        rigs[opening] = nvme_rig_open(&(struct nvme_rig_options){
            .prepare_disk = share_first_disk, .prepare_catalog = number_port_groups});
    return 0;
}

static int tear_down(void **state) {
    for (unsigned number = GATEWAYS; number--;) {
        watched_store_release(STORE(number));
        nvme_settle();
        STORE(number)->inner = own_stores[number];
        nvme_rig_close(rigs[number]);
    }
    fake_cluster_destroy(&cluster);
    return 0;
}

static unsigned ana_state(struct controller controller) {
    static uint8_t log[PAGE_BYTES];
    expect_success(raw_run(raw_log(controller.admin, NVME_LOG_ANA, 0, log, sizeof log)));
    assert_int_equal(get_le32(log + NVME_ANA_HEADER_BYTES + NVME_ANA_GROUP_ID), 1);
    return log[NVME_ANA_HEADER_BYTES + NVME_ANA_STATE];
}

/* Like Linux, it reads the ANA log as it connects. */
static struct controller connect_to(unsigned gateway, const char *host) {
    struct controller controller;
    controller.io = raw_host(RAW(.rig = rigs[gateway], .host = host), &controller.admin);
    ana_state(controller);
    return controller;
}

static void disconnect(struct controller controller) {
    raw_close(controller.io);
    raw_close(controller.admin);
    nvme_settle();
}

static void send_heartbeats(void) {
    for (unsigned i = 0; i < 3 * GATEWAYS; i++) {
        fake_heartbeat(GATEWAY(i % GATEWAYS));
        nvme_settle();
    }
}

static unsigned owner(void) {
    unsigned found = NOBODY;
    for (unsigned number = 0; number < GATEWAYS; number++) {
        if (disk_is_owned_here(rigs[number]->disks[0])) {
            assert_int_equal(found, NOBODY);
            found = number;
        }
    }
    return found;
}

static void expect_accessible(struct controller controller) {
    assert_int_equal(ana_state(controller), NVME_ANA_STATE_OPTIMIZED);
    expect_success(raw_write_block(controller.io, 1, 100, 1));
}

static void expect_inaccessible(struct controller controller) {
    assert_int_equal(ana_state(controller), NVME_ANA_STATE_INACCESSIBLE);
    expect_status(raw_write_block(controller.io, 1, 100, 1), NVME_ANA_INACCESSIBLE);
    assert_true(controller.io->last->may_retry);
    expect_status(raw_read_block(controller.io, 1, 100), NVME_ANA_INACCESSIBLE);
}

/* One host reaches A, which is the owner, and B. */
static struct controller at_a, at_b;

static void connect_to_both(void) {
    at_a = connect_to(A, RAW_HOST);
    at_b = connect_to(B, RAW_HOST);
    send_heartbeats();
    expect_accessible(at_a);
    expect_inaccessible(at_b);
}

static struct raw_command *start_stuck_write(struct controller controller, unsigned gateway) {
    static uint8_t old[RAW_BLOCK_BYTES] = {0x01};
    STORE(gateway)->is_held = true;
    struct raw_command *write = raw_post(raw_io(controller.io, NVME_WRITE, 1, 0, old, sizeof old));
    nvme_await(STORE(gateway)->held_count == 1);
    return write;
}

/* The host resends through B, which must refuse until A's copy has landed. */
static void expect_move_only_after_drain(void) {
    send_heartbeats();
    assert_int_equal(owner(), NOBODY);
    expect_inaccessible(at_b);
    watched_store_release(STORE(A));
    nvme_settle();
    send_heartbeats();
    expect_success(raw_write_block(at_b.io, 1, 0, 2));
    nvme_pass(SECOND_NS);
    assert_int_equal(STORE(A)->bytes[0], 2);
}

static void set_group(unsigned gateway, enum port_state state, bool is_preferred) {
    struct port_group_options group = {2 * gateway + 1, state, is_preferred};
    uint64_t generation = rigs[gateway]->disks[0]->record_generation;
    assert_true(block_disk_set_port_group(rigs[gateway]->disks[0], &group));
    for (unsigned number = 0; number < GATEWAYS; number++)
        nvme_await(rigs[number]->disks[0]->record_generation > generation &&
                   list_is_empty(&rigs[number]->disks[0]->barriers));
}

/* ---- Who owns the disk ---- */

static void one_gateway_offers_the_shared_disk_and_all_their_own(void **state) {
    connect_to_both();
    expect_success(raw_write_block(at_b.io, 2, 0, 1));
    struct controller other_at_b = connect_to(B, RAW_OTHER_HOST);
    struct controller other_at_a = connect_to(A, RAW_OTHER_HOST);
    send_heartbeats();
    expect_accessible(other_at_a);
    expect_inaccessible(other_at_b);
}

static void a_lone_gateway_owns_the_disk_before_a_host_connects(void **state) {
    assert_true(GATEWAY(C)->wants_heartbeat);
    fake_heartbeat(GATEWAY(C));
    expect_accessible(connect_to(C, RAW_HOST));
}

static void gateways_without_hosts_bid_only_once(void **state) {
    send_heartbeats();
    for (unsigned number = 0; number < GATEWAYS; number++)
        assert_false(fake_bid_begin(GATEWAY(number)));
}

static void the_disk_follows_a_host_that_reaches_only_another_gateway(void **state) {
    send_heartbeats();
    assert_int_equal(owner(), A);
    struct controller controller = connect_to(C, RAW_HOST);
    assert_true(GATEWAY(C)->wants_heartbeat);
    assert_int_equal(ana_state(controller), NVME_ANA_STATE_CHANGE);
    expect_success(raw_set_feature(controller.admin, NVME_FEATURE_EVENTS, NVME_EVENTS_ANA));
    struct raw_command *event =
        raw_post(raw_command(controller.admin, NVME_EVENT_REQUEST, 0, NULL, 0));
    assert_true(raw_is_pending(event));
    send_heartbeats();
    expect_success(raw_finish(event));
    assert_int_equal(event->result, NVME_EVENT_ANA);
    expect_accessible(controller);
}

static void the_disk_moves_to_the_gateway_that_every_host_reaches(void **state) {
    connect_to_both();
    struct controller other = connect_to(B, RAW_OTHER_HOST);
    send_heartbeats();
    expect_accessible(other);
    expect_accessible(at_b);
    expect_inaccessible(at_a);
}

static void no_host_loses_the_disk_to_hosts_of_another_gateway(void **state) {
    struct controller first = connect_to(A, RAW_HOST);
    send_heartbeats();
    struct controller second = connect_to(B, RAW_OTHER_HOST);
    connect_to(B, "nqn.2026-12.test:third");
    assert_true(fake_bid_begin(GATEWAY(B)));
    assert_int_equal(fake_bid_end(GATEWAY(B)), BID_CONTESTED);
    send_heartbeats();
    expect_accessible(first);
    expect_inaccessible(second);
}

static void of_gateways_that_bid_at_once_one_wins(void **state) {
    for (unsigned number = 0; number < GATEWAYS; number++) {
        connect_to(number, RAW_HOST);
        assert_true(fake_bid_begin(GATEWAY(number)));
    }
    for (unsigned number = GATEWAYS; number--;)
        fake_bid_end(GATEWAY(number));
    assert_int_equal(owner(), A);
}

/* B's bid is granted by A before A bids, and B then grants A's. */
static void granting_a_bid_withdraws_ones_own(void **state) {
    connect_to(A, RAW_HOST);
    connect_to(B, RAW_HOST);
    assert_true(fake_bid_begin(GATEWAY(B)));
    fake_bid_ask(GATEWAY(B), A);
    fake_heartbeat(GATEWAY(A));
    assert_int_equal(fake_bid_end(GATEWAY(B)), BID_GRANTED);
    assert_int_equal(owner(), A);
}

static void a_failed_heartbeat_wins_nothing(void **state) {
    struct controller controller = connect_to(A, RAW_HOST);
    GATEWAY(A)->is_mute = true;
    fake_heartbeat(GATEWAY(A));
    expect_inaccessible(controller);
}

static void scsi_hosts_use_every_gateway(void **state) {
    struct host host;
    struct catalog_portal portal = {.protocols = PROTOCOL_ISCSI, .relative_port = 9};
    struct disk_map luns = {&(struct disk_mapping){.disk = rigs[B]->disks[0]}, 1};
    connect_to_both();
    rig_loop = nvme_loop;
    host_open(&host, rigs[B]->server,
              (struct scsi_session_options){.shard = &rigs[B]->shards[0],
                                            .target = &(struct catalog_target){.name = "target"},
                                            .portal = &portal,
                                            .luns = &luns,
                                            .protocol = PROTOCOL_ISCSI,
                                            .host_name = "scsi"});
    test_ready(&host, 0);
    send_heartbeats();
    expect(write_block(&host, 0, 0, 7), GOOD);
    assert_int_equal(STORE(A)->bytes[0], 7);
    assert_int_equal(owner(), A);
    host_close(&host);
}

/* ---- Moving it ---- */

static void a_lost_controllers_write_lands_before_the_disk_moves(void **state) {
    connect_to_both();
    start_stuck_write(at_a, A);
    disconnect(at_a);
    expect_move_only_after_drain();
}

static void an_owner_that_sees_no_failure_keeps_the_disk(void **state) {
    connect_to_both();
    start_stuck_write(at_a, A);
    nvme_pass(10 * SECOND_NS);
    send_heartbeats();
    expect_inaccessible(at_b);
}

static void a_preferred_gateway_takes_over_after_a_drain(void **state) {
    connect_to_both();
    set_group(B, PORT_ACTIVE_OPTIMIZED, true);
    struct raw_command *write = start_stuck_write(at_a, A);
    expect_move_only_after_drain();
    assert_true(raw_finish(write) == NVME_SUCCESS || write->may_retry);
    expect_inaccessible(at_a);
}

static void standby_moves_the_disk_and_it_stays_there(void **state) {
    connect_to_both();
    set_group(A, PORT_STANDBY, false);
    send_heartbeats();
    expect_accessible(at_b);
    set_group(A, PORT_ACTIVE_OPTIMIZED, false);
    send_heartbeats();
    expect_accessible(at_b);
    expect_inaccessible(at_a);
}

static void note_done(void *flag, int code) {
    *(bool *)flag = true;
}

static void going_offline_moves_the_disk_after_a_drain(void **state) {
    bool is_offline = false;
    connect_to_both();
    start_stuck_write(at_a, A);
    assert_true(block_disk_detach(rigs[A]->disks[0], &rigs[A]->shards[0], note_done, &is_offline));
    send_heartbeats();
    expect_inaccessible(at_b);
    watched_store_release(STORE(A));
    nvme_await(is_offline);
    send_heartbeats();
    expect_accessible(at_b);
    nvme_rig_attach(rigs[A], 0);
    send_heartbeats();
    expect_inaccessible(at_a);
}

/* Only stuck writes get a gateway fenced, so nothing else would end the wait. */
static void a_stuck_read_does_not_keep_the_disk_at_an_owner_that_goes_offline(void **state) {
    static uint8_t block[RAW_BLOCK_BYTES];
    static bool is_offline;
    is_offline = false;
    connect_to_both();
    STORE(A)->is_held = true;
    raw_post(raw_io(at_a.io, NVME_READ, 1, 0, block, sizeof block));
    nvme_await(STORE(A)->held_count == 1);
    assert_true(block_disk_detach(rigs[A]->disks[0], &rigs[A]->shards[0], note_done, &is_offline));
    send_heartbeats();
    expect_accessible(at_b);
    assert_false(is_offline);
    watched_store_release(STORE(A));
    nvme_await(is_offline);
    nvme_rig_attach(rigs[A], 0);
}

static void a_fenced_owner_is_replaced_and_sends_its_hosts_away(void **state) {
    connect_to_both();
    GATEWAY(A)->is_fenced = true;
    fake_heartbeat(GATEWAY(B));
    expect_accessible(at_b);
    block_disk_note_lease(rigs[A]->disks[0], false);
    expect_inaccessible(at_a);
}

static void a_write_that_awaited_its_data_does_not_land_when_the_disk_returns(void **state) {
    static uint8_t old[RAW_BLOCK_BYTES] = {0x01};
    connect_to_both();
    struct raw_command *write =
        raw_describe(raw_io(at_a.io, NVME_WRITE, 1, 0, old, sizeof old), false);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    set_group(A, PORT_STANDBY, false);
    send_heartbeats();
    expect_success(raw_write_block(at_b.io, 1, 0, 2));
    set_group(A, PORT_ACTIVE_OPTIMIZED, true);
    send_heartbeats();
    assert_int_equal(owner(), A);
    raw_answer(write);
    assert_int_not_equal(raw_finish(write), NVME_SUCCESS);
    assert_int_equal(STORE(A)->bytes[0], 2);
}

/* ---- Any order of events ---- */

enum { HOSTS = 2 };
static struct controller controllers[GATEWAYS][HOSTS];

static void take_random_step(struct seeded *random) {
    static uint8_t data[RAW_BLOCK_BYTES];
    unsigned number = seeded_below(random, GATEWAYS), host = seeded_below(random, HOSTS);
    struct controller *controller = &controllers[number][host];
    unsigned choice = seeded_below(random, 16);
    if (choice == 0 && controller->admin) {
        disconnect(*controller);
        controller->admin = NULL;
    } else if (choice == 1 && !controller->admin && !STORE(number)->held_count) {
        *controller = connect_to(number, host ? RAW_OTHER_HOST : RAW_HOST);
    } else if (choice == 2 || choice == 3) {
        if (controller->admin &&
            controller->io->command_count - controller->io->completion_count < 8)
            raw_post(raw_io(controller->io, NVME_WRITE, 1, host, data, sizeof data));
    } else if (choice == 4) {
        while (STORE(number)->held_count)
            watched_store_release_one(STORE(number), 0);
    } else if (choice > 4 && !GATEWAY(number)->bid) {
        fake_bid_begin(GATEWAY(number));
    } else if (choice > 12) {
        fake_bid_end(GATEWAY(number));
    } else if (choice > 4) {
        fake_bid_ask(GATEWAY(number), seeded_below(random, GATEWAYS));
    }
    nvme_settle();
}

static void only_one_gateway_ever_has_writes_in_the_store(void **state) {
    struct seeded random = {18};
    unsigned last_writer = NOBODY, move_count = 0;
    for (unsigned number = 0; number < GATEWAYS; number++)
        STORE(number)->is_held = true;
    for (unsigned step = 0; step < 6000; step++) {
        take_random_step(&random);
        unsigned writer = NOBODY, current = owner();
        for (unsigned number = 0; number < GATEWAYS; number++) {
            if (!STORE(number)->held_count)
                continue;
            assert_true(writer == NOBODY && (current == NOBODY || current == number));
            move_count += last_writer != number;
            writer = last_writer = number;
        }
    }
    assert_true(move_count >= 10);
}

#define GATEWAY_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        GATEWAY_TEST(one_gateway_offers_the_shared_disk_and_all_their_own),
        GATEWAY_TEST(a_lone_gateway_owns_the_disk_before_a_host_connects),
        GATEWAY_TEST(gateways_without_hosts_bid_only_once),
        GATEWAY_TEST(the_disk_follows_a_host_that_reaches_only_another_gateway),
        GATEWAY_TEST(the_disk_moves_to_the_gateway_that_every_host_reaches),
        GATEWAY_TEST(no_host_loses_the_disk_to_hosts_of_another_gateway),
        GATEWAY_TEST(of_gateways_that_bid_at_once_one_wins),
        GATEWAY_TEST(granting_a_bid_withdraws_ones_own),
        GATEWAY_TEST(a_failed_heartbeat_wins_nothing),
        GATEWAY_TEST(scsi_hosts_use_every_gateway),
        GATEWAY_TEST(a_lost_controllers_write_lands_before_the_disk_moves),
        GATEWAY_TEST(an_owner_that_sees_no_failure_keeps_the_disk),
        GATEWAY_TEST(a_preferred_gateway_takes_over_after_a_drain),
        GATEWAY_TEST(standby_moves_the_disk_and_it_stays_there),
        GATEWAY_TEST(going_offline_moves_the_disk_after_a_drain),
        GATEWAY_TEST(a_stuck_read_does_not_keep_the_disk_at_an_owner_that_goes_offline),
        GATEWAY_TEST(a_fenced_owner_is_replaced_and_sends_its_hosts_away),
        GATEWAY_TEST(a_write_that_awaited_its_data_does_not_land_when_the_disk_returns),
        GATEWAY_TEST(only_one_gateway_ever_has_writes_in_the_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
