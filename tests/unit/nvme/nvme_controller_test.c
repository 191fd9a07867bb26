/* A controller's life: Connect and its refusals, the properties, reset, shutdown and keep-alive. */
#include "support/nvme_host.h"

#include <errno.h>

enum { ENABLED = NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE };

static uint8_t data[NVME_IDENTIFY_BYTES];

static void expect_refusal(struct raw_command *connect, uint16_t status) {
    expect_status(raw_run(connect), status);
    assert_false(connect->may_retry);
}

static void expect_invalid(struct raw_command *connect, uint32_t place) {
    expect_refusal(connect, NVME_CONNECT_INVALID_PARAMETERS);
    assert_int_equal(connect->result, place);
}

static struct raw_command *admin_connect(const struct raw_options *options) {
    return raw_connect_command(raw_dial(options, 0), data);
}

static struct raw_command *identify_controller(struct raw_queue *admin) {
    return raw_dword(raw_command(admin, NVME_IDENTIFY, 0, data, sizeof data), 10, 1);
}

/* ---- Connect ---- */

static void each_controller_has_an_id_of_its_own(void **state) {
    struct raw_queue *first = raw_admin(NULL), *second = raw_admin(RAW(.shard = 1));
    assert_in_range(first->controller_id, 1, NVME_CONTROLLER_ID_MAX);
    assert_in_range(second->controller_id, 1, NVME_CONTROLLER_ID_MAX);
    assert_int_not_equal(first->controller_id, second->controller_id);
    assert_int_equal(get_le16(raw_identify(second, NVME_IDENTIFY_CONTROLLER, 0) + NVME_CTRL_CNTLID),
                     second->controller_id);
    raw_expect_alive(first); /* a host may have two through one port */
}

static void a_full_range_of_ids_refuses_until_one_is_free(void **state) {
    nvme_rig->subsystem =
        (struct nvme_subsystem){.first_controller_id = 7, .last_controller_id = 8};
    nvme_rig_apply(nvme_rig);
    struct raw_queue *first = raw_admin(NULL), *second = raw_admin(NULL);
    assert_int_equal(first->controller_id + second->controller_id, 7 + 8);
    struct raw_command *third = admin_connect(NULL);
    expect_status(raw_run(third), NVME_CONNECT_BUSY);
    assert_true(third->may_retry); /* Linux would give the controller up for good */
    raw_close(second);
    nvme_settle();
    assert_int_equal(raw_admin(NULL)->controller_id, second->controller_id);
}

static void connect_names_the_parameter_that_is_wrong(void **state) {
    enum { IN_DATA = NVME_CONNECT_FAULT_IS_IN_DATA };
    expect_invalid(admin_connect(RAW(.subsystem = "nqn.2026-12.test:absent")),
                   IN_DATA | NVME_CONNECT_SUBSYSTEM_NQN);

    struct raw_command *connect = admin_connect(NULL);
    memset(data + NVME_CONNECT_HOST_NQN, 'n', NVME_NQN_FIELD_BYTES);
    expect_invalid(connect, IN_DATA | NVME_CONNECT_HOST_NQN);
    connect = admin_connect(NULL);
    memset(data + NVME_CONNECT_SUBSYSTEM_NQN, 'n', NVME_NQN_FIELD_BYTES);
    expect_invalid(connect, IN_DATA | NVME_CONNECT_SUBSYSTEM_NQN);
    connect = admin_connect(NULL);
    put_le16(data + NVME_CONNECT_CONTROLLER_ID, 1);
    expect_invalid(connect, IN_DATA | NVME_CONNECT_CONTROLLER_ID);
    connect = admin_connect(NULL);
    put_le16(connect->entry + NVME_CONNECT_QUEUE_SIZE, 0);
    expect_invalid(connect, NVME_CONNECT_QUEUE_SIZE);
    connect = admin_connect(NULL);
    put_le16(connect->entry + NVME_CONNECT_QUEUE_SIZE, UINT16_MAX);
    expect_invalid(connect, NVME_CONNECT_QUEUE_SIZE);
    connect = admin_connect(NULL);
    put_le16(connect->entry + NVME_CONNECT_FORMAT, 1);
    expect_refusal(connect, NVME_CONNECT_INCOMPATIBLE_FORMAT);
    expect_refusal(raw_fabrics(raw_dial(NULL, 0), NVME_CONNECT, data, 512),
                   NVME_SGL_LENGTH_INVALID);
}

static void a_host_name_may_have_223_bytes(void **state) {
    char name[225] = {0};
    raw_expect_alive(raw_host(RAW(.host = memset(name, 'n', 223)), NULL));
    expect_invalid(admin_connect(RAW(.host = memset(name, 'n', 224))),
                   NVME_CONNECT_FAULT_IS_IN_DATA | NVME_CONNECT_HOST_NQN);
}

static void a_host_without_a_name_is_named_after_its_id(void **state) {
    static const char *names[] = {
        "nqn.2014-08.org.nvmexpress:uuid:abababab-abab-abab-abab-abababababab"};
    struct host_rule *rule = &nvme_rig->rules[0];
    *rule = (struct host_rule){names, 1, .map = rule->map};
    nvme_rig_apply(nvme_rig);
    raw_expect_alive(raw_host(RAW(.host = "", .host_id = 0xab), NULL));
    expect_refusal(admin_connect(RAW(.host = "", .host_id = 0xac)), NVME_CONNECT_INVALID_HOST);
}

static void hosts_are_admitted_by_name_address_and_portal(void **state) {
    static const char *names[] = {RAW_HOST};
    static const uint16_t tags[] = {1};
    static struct network network;
    network_parse(&network, "127.0.0.0/29");
    struct host_rule *rule = &nvme_rig->rules[0];
    *rule = (struct host_rule){names, 1, &network, 1, tags, 1, .map = rule->map};
    nvme_rig_apply(nvme_rig);
    expect_refusal(admin_connect(RAW(.host = RAW_OTHER_HOST)), NVME_CONNECT_INVALID_HOST);
    expect_refusal(admin_connect(RAW(.address = "127.0.0.8")), NVME_CONNECT_INVALID_HOST);
    expect_refusal(admin_connect(RAW(.portal = 1)), NVME_CONNECT_INVALID_HOST);

    struct raw_queue *admin;
    raw_expect_alive(raw_host(RAW(.address = "127.0.0.7"), &admin));
    admin->options.address = "127.0.0.8";
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 2, 0)), NVME_SUCCESS);
}

static void a_subsystem_is_served_only_on_its_own_protocols(void **state) {
    nvme_rig->portals[0].protocols =
        nvme_rig->options.is_rdma ? PROTOCOL_NVME_TCP : PROTOCOL_NVME_RDMA;
    nvme_rig_apply(nvme_rig);
    expect_status(raw_run(admin_connect(NULL)), NVME_CONNECT_INVALID_PARAMETERS);
    raw_admin(RAW(.portal = 1));
}

static void an_io_queue_joins_only_its_own_hosts_controller(void **state) {
    nvme_rig->targets[1] = nvme_rig->targets[0];
    nvme_rig->targets[1].name = "nqn.2026-12.test:second";
    nvme_rig->catalog.target_count = 2;
    nvme_rig_apply(nvme_rig);
    struct raw_queue *admin = raw_admin(RAW(.host_id = 1));
    for (int change = 0; change < 5; change++) {
        struct raw_options own = admin->options;
        admin->options.portal = change == 0;
        struct raw_queue *queue = raw_dial_io(admin, 1, 1);
        admin->options = own;
        queue->controller_id += change == 1;
        queue->options.host_id += change == 2;
        queue->options.host = change == 3 ? RAW_OTHER_HOST : RAW_HOST;
        queue->options.subsystem = nvme_rig->targets[change == 4].name;
        if (raw_connect(queue) != NVME_CONNECT_INVALID_PARAMETERS)
            fail_msg("change %d got status %#x", change, queue->last->status);
    }
    raw_expect_alive(raw_io_queue(admin, 1, 1));
}

static void an_io_queue_needs_a_free_id_and_a_size_on_offer(void **state) {
    struct raw_queue *admin, *first = raw_host(NULL, &admin);
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 1, 1)), NVME_SUCCESS);
    expect_invalid(raw_connect_command(raw_dial_io(admin, admin->io_queue_count + 1, 0), data),
                   NVME_CONNECT_QUEUE_ID);
    struct raw_queue *queue = raw_dial_io(admin, 2, 0);
    queue->entries++;
    expect_invalid(raw_connect_command(queue, data), NVME_CONNECT_QUEUE_SIZE);
    raw_expect_alive(raw_io_queue(admin, admin->io_queue_count, 1));
    raw_expect_alive(first);
}

static void an_io_queue_needs_an_enabled_controller(void **state) {
    struct raw_queue *admin = raw_dial(RAW(.entries = 8), 0);
    expect_success(raw_connect(admin));
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 1, 0)), NVME_SUCCESS);
    raw_enable(admin);
    raw_expect_alive(raw_io_queue(admin, 1, 0));
}

static void connect_comes_first_and_only_once(void **state) {
    struct raw_queue *queue = raw_dial(NULL, 0);
    expect_status(raw_run(identify_controller(queue)), NVME_SEQUENCE_ERROR);
    queue = raw_dial(NULL, 0);
    expect_status(raw_set_property(queue, NVME_CC, ENABLED), NVME_SEQUENCE_ERROR);

    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    expect_status(raw_write_block(raw_dial_io(admin, 2, 0), 1, 0, 1), NVME_SEQUENCE_ERROR);
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
    expect_status(raw_run(raw_connect_command(io, data)), NVME_SEQUENCE_ERROR);
    expect_status(raw_run(raw_connect_command(admin, data)), NVME_SEQUENCE_ERROR);
}

static void two_connects_at_once_make_one_controller(void **state) {
    struct raw_queue *admin = raw_dial(NULL, 0);
    struct raw_command *first = raw_connect_command(admin, data);
    struct raw_command *second = raw_connect_command(admin, data);
    raw_post(raw_describe(first, false));
    raw_post(raw_describe(second, false));
    assert_in_range((raw_finish(first) == NVME_SUCCESS) + (raw_finish(second) == NVME_SUCCESS), 0,
                    1);
}

/* Linux opens all of its connections before it sends the first Connect. */
static void a_connection_has_30_seconds_to_connect(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_queue *slow = raw_dial_io(admin, 1, 0), *silent = raw_dial_io(admin, 2, 1);
    nvme_pass(29 * SECOND_NS);
    expect_success(raw_connect(slow));
    assert_false(raw_was_dropped(silent));
    nvme_pass(3 * SECOND_NS);
    assert_true(raw_was_dropped(silent));
    raw_expect_alive(slow);
}

/* ---- The properties ---- */

static void the_properties_are_those_that_linux_needs(void **state) {
    struct raw_queue *admin = raw_dial(NULL, 0);
    expect_success(raw_connect(admin));
    uint64_t capabilities = raw_get_property(admin, NVME_CAP);
    assert_in_range(capabilities & 0xffff, 1, 127);     /* MQES */
    assert_int_equal(capabilities >> 16 & 1, 1);        /* CQR, as fabrics require */
    assert_int_not_equal(capabilities >> 24 & 0xff, 0); /* TO */
    assert_int_equal(capabilities >> 37 & 0xff, 1);     /* the NVM command set alone */
    assert_int_equal(capabilities >> 48 & 0xf, 0);      /* MPSMIN */
    assert_in_range(raw_get_property(admin, NVME_VS), 0x10300, 0x10400);
    assert_int_equal(raw_get_property(admin, NVME_CSTS), 0);
    expect_status(raw_run(identify_controller(admin)), NVME_SEQUENCE_ERROR);
    expect_success(raw_set_property(admin, NVME_CC, NVME_CC_ENTRY_SIZES));
    assert_int_equal(raw_get_property(admin, NVME_CSTS), 0);
    expect_success(raw_set_property(admin, NVME_CC, ENABLED));
    assert_int_equal(raw_get_property(admin, NVME_CC), ENABLED);
    assert_int_equal(raw_get_property(admin, NVME_CSTS), NVME_CSTS_READY);
    expect_success(raw_run(identify_controller(admin)));
}

static uint16_t get_property(struct raw_queue *queue, bool is_wide, uint32_t offset) {
    struct raw_command *command = raw_fabrics(queue, NVME_PROPERTY_GET, NULL, 0);
    return raw_run(raw_dword(raw_dword(command, 10, is_wide), 11, offset));
}

static void other_properties_are_refused(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    expect_status(get_property(admin, false, 0x24), NVME_INVALID_FIELD);
    expect_status(get_property(admin, true, NVME_CSTS), NVME_INVALID_FIELD);
    expect_status(raw_set_property(admin, NVME_CSTS, 0), NVME_INVALID_FIELD);
    expect_status(raw_set_property(admin, 0x20, 0x4e564d65), NVME_INVALID_FIELD); /* NSSR */
    assert_int_not_equal(get_property(io, false, NVME_CSTS), NVME_SUCCESS);
    assert_int_not_equal(raw_set_property(io, NVME_CC, 0), NVME_SUCCESS);
    expect_status(raw_run(raw_fabrics(admin, 0x7c, NULL, 0)), NVME_INVALID_OPCODE);
    raw_expect_alive(io);
    raw_expect_alive(admin);
}

static void a_configuration_that_is_not_on_offer_never_becomes_ready(void **state) {
    const uint32_t wrong[] = {ENABLED | 1 << 4, ENABLED | 1 << 7, ENABLED | 1 << 11};
    for (size_t i = 0; i < array_length(wrong); i++) { /* CSS, MPS and AMS */
        struct raw_queue *admin = raw_dial(NULL, 0);
        expect_success(raw_connect(admin));
        uint16_t status = raw_set_property(admin, NVME_CC, wrong[i]);
        assert_int_equal(raw_get_property(admin, NVME_CSTS), status ? 0 : NVME_CSTS_FATAL);
    }
}

/* ---- Reset and shutdown ---- */

static void a_reset_ends_the_io_queues_and_the_features(void **state) {
    struct raw_queue *admin, *first = raw_host(NULL, &admin), *second = raw_io_queue(admin, 2, 1);
    expect_success(raw_set_feature(admin, NVME_FEATURE_EVENTS, NVME_EVENTS_ANA));
    expect_success(raw_set_property(admin, NVME_CC, NVME_CC_ENTRY_SIZES));
    assert_true(raw_was_dropped(first) && raw_was_dropped(second));
    assert_int_equal(raw_get_property(admin, NVME_CSTS), 0);
    expect_status(raw_run(identify_controller(admin)), NVME_SEQUENCE_ERROR);
    raw_enable(admin);
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_EVENTS), 0);
    raw_expect_alive(raw_io_queue(admin, 1, 1));
}

static void a_shutdown_is_complete_only_once_the_writes_are_flushed(void **state) {
    struct watched_store *store = &nvme_rig->stores[1];
    nvme_rig_detach(nvme_rig, 0);
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    expect_success(raw_run(raw_command(io, NVME_FLUSH, 2, NULL, 0)));
    expect_success(raw_write_block(io, 2, 0, 1));
    assert_int_equal(store->durable_count, 0);
    raw_close(io); /* as Linux does */
    store->is_held = true;
    struct raw_command *shutdown = raw_fabrics(admin, NVME_PROPERTY_SET, NULL, 0);
    raw_post(raw_dword(raw_dword(shutdown, 11, NVME_CC), 12, ENABLED | NVME_CC_SHUTDOWN));
    nvme_settle();
    assert_int_equal(store->held_count, 1);
    assert_int_equal(raw_get_property(admin, NVME_CSTS) & 0xc, NVME_CSTS_SHUTTING_DOWN);
    watched_store_release(store);
    expect_success(raw_finish(shutdown));
    assert_int_equal(raw_get_property(admin, NVME_CSTS) & 0xc, NVME_CSTS_SHUT_DOWN);
}

static void a_shutdown_whose_flush_fails_is_never_complete(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    nvme_rig->stores[2].failure = EIO;
    expect_status(raw_set_property(admin, NVME_CC, ENABLED | NVME_CC_SHUTDOWN), NVME_WRITE_FAULT);
    assert_false(raw_get_property(admin, NVME_CSTS) & NVME_CSTS_SHUT_DOWN);
}

static void a_controller_that_is_shut_down_takes_no_write(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    expect_success(raw_set_property(admin, NVME_CC, ENABLED | NVME_CC_SHUTDOWN));
    nvme_await(raw_get_property(admin, NVME_CSTS) & NVME_CSTS_SHUT_DOWN);
    assert_int_not_equal(raw_write_block(io, 1, 0, 1), NVME_SUCCESS);
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 2, 0)), NVME_SUCCESS);
    assert_int_equal(nvme_rig->stores[0].bytes[0], 0);
}

static void the_admin_queue_outlives_an_io_queue_and_ends_them_all(void **state) {
    struct raw_queue *admin, *first = raw_host(NULL, &admin), *second = raw_io_queue(admin, 2, 1);
    raw_close(first);
    nvme_pass(SECOND_NS);
    raw_expect_alive(admin);
    raw_close(admin);
    assert_true(raw_was_dropped(second));
    assert_int_equal(nvme_rig_peer_count(nvme_rig), 0);
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 3, 0)), NVME_SUCCESS);
}

/* ---- Keep-alive ---- */

static void only_keep_alive_keeps_a_controller(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.keep_alive_ms = 5000));
    struct raw_queue *io = raw_io_queue(admin, 1, 1);
    for (int i = 0; i < 4; i++) {
        nvme_pass(4900 * MILLISECOND_NS);
        raw_expect_alive(admin);
    }
    nvme_pass(4 * SECOND_NS);
    raw_expect_alive(io);
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_KEEP_ALIVE), 5000);
    nvme_pass(3 * SECOND_NS);
    assert_true(raw_was_dropped(admin) && raw_was_dropped(io));
}

static void the_timeout_can_be_changed_or_turned_off(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.keep_alive_ms = 5000));
    expect_success(raw_set_feature(admin, NVME_FEATURE_KEEP_ALIVE, 0));
    nvme_pass(1000 * SECOND_NS);
    expect_success(raw_set_feature(admin, NVME_FEATURE_KEEP_ALIVE, 20000));
    nvme_pass(19 * SECOND_NS);
    assert_false(raw_was_dropped(admin));
    nvme_pass(3 * SECOND_NS);
    assert_true(raw_was_dropped(admin));
}

static void ignore_end(void *context, int code) {
}

static void keep_alive_waits_for_no_store_and_no_barrier(void **state) {
    struct raw_queue *admin, *io = raw_host(RAW(.keep_alive_ms = 5000), &admin);
    nvme_rig->stores[0].is_held = true;
    assert_true(raw_is_pending(raw_post(raw_io(io, NVME_WRITE, 1, 0, data, 512))));
    block_disk_detach(nvme_rig->disks[0], &nvme_rig->shards[0], ignore_end, NULL);
    for (int i = 0; i < 16; i++)
        raw_post(raw_command(admin, NVME_IDENTIFY, 1, data, sizeof data));
    for (int i = 0; i < 4; i++) {
        nvme_pass(2500 * MILLISECOND_NS);
        assert_false(raw_is_pending(raw_post(raw_command(admin, NVME_KEEP_ALIVE, 0, NULL, 0))));
        expect_success(admin->last->status);
    }
}

static void an_idle_controller_without_keep_alive_has_no_timer(void **state) {
    raw_expect_alive(raw_host(NULL, NULL));
    nvme_pass(120 * SECOND_NS);
    assert_false(loop_turn(nvme_loop, 3600 * SECOND_NS));
}

/* ---- Flow control ---- */

static void the_head_follows_the_commands_round_the_queue(void **state) {
    struct raw_queue *io = raw_host(RAW(.entries = 5), NULL);
    assert_int_equal(io->last->head, 1);
    for (unsigned count = 2; count < 20; count++) {
        raw_read_block(io, count % 3 ? 1 : 99, 0);
        assert_false(io->last->has_no_response);
        assert_int_equal(io->last->head, count % 5);
    }
}

static void a_host_may_do_without_flow_control(void **state) {
    struct raw_queue *io = raw_host(RAW(.without_flow_control = true), NULL);
    assert_int_equal(io->last->head, NVME_NO_QUEUE_HEAD);
    raw_expect_alive(io);
    assert_int_equal(io->last->has_no_response, !nvme_rig->options.is_rdma);
    expect_status(raw_read_block(io, 1, NVME_RIG_DISK_BYTES), NVME_LBA_OUT_OF_RANGE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(each_controller_has_an_id_of_its_own),
        NVME_TEST(a_full_range_of_ids_refuses_until_one_is_free),
        NVME_TESTS(connect_names_the_parameter_that_is_wrong),
        NVME_TEST(a_host_name_may_have_223_bytes),
        NVME_TEST(a_host_without_a_name_is_named_after_its_id),
        NVME_TESTS(hosts_are_admitted_by_name_address_and_portal),
        NVME_TESTS(a_subsystem_is_served_only_on_its_own_protocols),
        NVME_TESTS(an_io_queue_joins_only_its_own_hosts_controller),
        NVME_TESTS(an_io_queue_needs_a_free_id_and_a_size_on_offer),
        NVME_TESTS(an_io_queue_needs_an_enabled_controller),
        NVME_TESTS(connect_comes_first_and_only_once),
        NVME_TESTS(two_connects_at_once_make_one_controller),
        NVME_TESTS(a_connection_has_30_seconds_to_connect),
        NVME_TESTS(the_properties_are_those_that_linux_needs),
        NVME_TEST(other_properties_are_refused),
        NVME_TEST(a_configuration_that_is_not_on_offer_never_becomes_ready),
        NVME_TESTS(a_reset_ends_the_io_queues_and_the_features),
        NVME_TESTS(a_shutdown_is_complete_only_once_the_writes_are_flushed),
        NVME_TEST(a_shutdown_whose_flush_fails_is_never_complete),
        NVME_TESTS(a_controller_that_is_shut_down_takes_no_write),
        NVME_TESTS(the_admin_queue_outlives_an_io_queue_and_ends_them_all),
        NVME_TESTS(only_keep_alive_keeps_a_controller),
        NVME_TEST(the_timeout_can_be_changed_or_turned_off),
        NVME_TESTS(keep_alive_waits_for_no_store_and_no_barrier),
        NVME_TEST(an_idle_controller_without_keep_alive_has_no_timer),
        NVME_TESTS(the_head_follows_the_commands_round_the_queue),
        NVME_TESTS(a_host_may_do_without_flow_control),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
