/* Changes under a running host: asynchronous events, namespaces, ANA states and discovery. */
#include "unit/nvme/reservation_host.h"

#define DISCOVERY(...) RAW(.subsystem = NVME_DISCOVERY_NQN, __VA_ARGS__)

static uint8_t page[32 * KIB];

static struct raw_command *await_event(struct raw_queue *admin) {
    return raw_post(raw_command(admin, NVME_EVENT_REQUEST, 0, NULL, 0));
}

static struct raw_command *listen_for_events(struct raw_queue *admin) {
    uint32_t offered = get_le32(raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0) + NVME_CTRL_OAES);
    expect_success(raw_set_feature(admin, NVME_FEATURE_EVENTS, offered));
    assert_true(raw_is_pending(await_event(admin)));
    return admin->last;
}

static void expect_event(struct raw_command *request, uint32_t result) {
    assert_false(raw_is_pending(request));
    expect_success(request->status);
    assert_int_equal(request->result, result);
}

static void read_log(struct raw_queue *admin, uint8_t log, uint8_t flags) {
    struct raw_command *command = raw_log(admin, log, 0, page, sizeof page);
    command->entry[NVME_LOG_FLAGS] = flags;
    expect_success(raw_run(command));
}

static void expect_changed(struct raw_queue *admin, uint32_t first, uint32_t second) {
    read_log(admin, NVME_LOG_CHANGED_NAMESPACES, 0);
    assert_int_equal(get_le32(page), first);
    assert_int_equal(get_le32(page + 4), second);
    assert_true(is_zeroed(page + 8, 4088));
}

static void show_namespaces(size_t count) {
    nvme_rig->rules[0].map.count = count;
    nvme_rig_apply(nvme_rig);
}

static void set_read_only(size_t index, bool read_only) {
    nvme_rig->namespaces[index].read_only = read_only;
    nvme_rig_apply(nvme_rig);
}

/* ---- Namespaces ---- */

static void a_namespace_is_added_and_removed(void **state) {
    show_namespaces(2);
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *request = listen_for_events(admin);
    expect_status(raw_read_block(io, 3, 0), NVME_INVALID_NAMESPACE);
    show_namespaces(3);
    expect_event(request, NVME_EVENT_NAMESPACES);
    expect_changed(admin, 3, 0);
    expect_success(raw_write_block(io, 3, 0, 1));

    assert_true(raw_is_pending(request = await_event(admin)));
    show_namespaces(1);
    expect_event(request, NVME_EVENT_NAMESPACES);
    expect_changed(admin, 2, 3);
    expect_status(raw_write_block(io, 3, 0, 2), NVME_INVALID_NAMESPACE);
    assert_int_equal(get_le32(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 1)), 0);
    assert_int_equal(nvme_rig->stores[2].bytes[0], 1);
    raw_expect_alive(io);
}

/* Its admin queue may have told the host of it before this shard is reconfigured. */
static void a_new_namespace_can_be_used_as_soon_as_it_is_served(void **state) {
    show_namespaces(2);
    struct raw_queue *io = raw_host(NULL, NULL);
    nvme_rig->rules[0].map.count = 3;
    nvme_service_set_catalog(nvme_rig->service, &nvme_rig->catalog);
    expect_success(raw_read_block(io, 3, 0));
    nvme_rig_apply(nvme_rig);
}

static void a_host_may_begin_with_no_namespace(void **state) {
    show_namespaces(0);
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    struct raw_command *request = listen_for_events(admin);
    expect_status(raw_read_block(io, 1, 0), NVME_INVALID_NAMESPACE);
    show_namespaces(1);
    expect_event(request, NVME_EVENT_NAMESPACES);
    raw_expect_alive(io);
}

static void a_namespace_is_removed_under_its_io(void **state) {
    struct raw_queue *io = raw_host(RAW(.avoids_capsule_data = true), NULL);
    struct raw_command *write = raw_io(io, NVME_WRITE, 3, 0, memset(page, 1, 4096), 4096);
    write->withholds = true;
    assert_true(raw_is_pending(raw_post(write)));
    nvme_rig->rules[0].map.count = 2;
    nvme_rig_begin_apply(nvme_rig);
    raw_answer(write);
    nvme_rig_finish_apply(nvme_rig);
    assert_int_not_equal(raw_finish(write), NVME_SUCCESS);
    assert_int_equal(nvme_rig->stores[2].bytes[0], 0);
    raw_expect_alive(io);
}

static void prepare_half(struct nvme_rig *rig, unsigned index, struct block_disk_options *options) {
    rig->stores[index].store.size_bytes /= 2;
}

static void a_namespace_grows(void **state) {
    enum { LAST_LBA = NVME_RIG_DISK_BYTES / RAW_BLOCK_BYTES - 1 };
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *request = listen_for_events(admin);
    expect_status(raw_read_block(io, 2, LAST_LBA), NVME_LBA_OUT_OF_RANGE);
    block_disk_grow(nvme_rig->disks[1], NVME_RIG_DISK_BYTES);
    expect_event(request, NVME_EVENT_NAMESPACES);
    expect_changed(admin, 2, 0);
    assert_int_equal(get_le64(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 2)), LAST_LBA + 1);
    expect_success(raw_read_block(io, 2, LAST_LBA));
}

static void a_namespace_becomes_read_only_and_writable(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *request = listen_for_events(admin);
    for (int read_only = 1; read_only >= 0; read_only--, request = await_event(admin)) {
        set_read_only(0, read_only);
        expect_event(request, NVME_EVENT_NAMESPACES);
        expect_changed(admin, 1, 0);
        assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1)[NVME_NS_NSATTR],
                         read_only);
        expect_status(raw_write_block(io, 1, 0, 1), read_only ? NVME_WRITE_PROTECTED : 0);
        raw_expect_alive(io);
    }
}

/* NVMe has no unit attention to stop a host that has not yet seen the event. */

static void a_write_meant_for_one_disk_never_reaches_its_successor(void **state) {
    show_namespaces(2);
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    expect_success(raw_write_block(io, 2, 0, 1));
    nvme_rig->namespaces[1].disk = nvme_rig->disks[2];
    nvme_rig_apply(nvme_rig);
    expect_status(raw_write_block(io, 2, 0, 2), RAW_UNANSWERED);
    assert_true(raw_was_dropped(admin));
    assert_int_equal(nvme_rig->stores[2].bytes[0], 0);
}

static void a_host_that_is_no_longer_admitted_loses_its_controller(void **state) {
    static const char *names[] = {RAW_OTHER_HOST};
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_queue *other_admin, *other = raw_host(RAW(.host = RAW_OTHER_HOST), &other_admin);
    struct raw_command *request = listen_for_events(other_admin);
    nvme_rig->rules[0].names = names;
    nvme_rig_apply(nvme_rig);
    assert_true(raw_was_dropped(admin) && raw_was_dropped(io));
    raw_expect_alive(other);
    assert_true(raw_is_pending(request));
    nvme_rig->catalog.target_count = 0;
    nvme_rig_apply(nvme_rig);
    assert_true(raw_was_dropped(other_admin) && raw_was_dropped(other));
}

/* ---- Events ---- */

static void an_event_is_masked_until_its_log_is_read_without_retaining_it(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_command *request = listen_for_events(admin);
    set_read_only(0, true);
    expect_event(request, NVME_EVENT_NAMESPACES);
    request = await_event(admin);
    set_read_only(2, true);
    read_log(admin, NVME_LOG_CHANGED_NAMESPACES, NVME_LOG_RETAIN_EVENT);
    set_read_only(2, false);
    assert_true(raw_is_pending(request));
    expect_changed(admin, 1, 3);
    assert_true(raw_is_pending(request));
    expect_changed(admin, 0, 0);
    set_read_only(1, true);
    expect_event(request, NVME_EVENT_NAMESPACES);
}

static void an_event_waits_for_a_request(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    expect_success(raw_set_feature(admin, NVME_FEATURE_EVENTS, NVME_EVENTS_NAMESPACES));
    set_read_only(0, true);
    expect_event(await_event(admin), NVME_EVENT_NAMESPACES);
}

static void an_event_that_is_not_enabled_is_not_sent(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_command *request = await_event(admin);
    set_read_only(0, true);
    nvme_pass(300 * SECOND_NS);
    assert_true(raw_is_pending(request));
    expect_changed(admin, 1, 0);
}

static void requests_are_limited_and_a_reset_drops_them(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    unsigned limit = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0)[NVME_CTRL_AERL] + 1;
    for (int round = 0; round < 3; round++) {
        for (unsigned i = 0; i < limit; i++)
            assert_true(raw_is_pending(await_event(admin)));
        expect_status(raw_finish(await_event(admin)), NVME_EVENT_LIMIT_EXCEEDED);
        expect_success(raw_set_property(admin, NVME_CC, 0));
        raw_enable(admin);
    }
}

static uint16_t notice_mask(struct raw_queue *admin, uint8_t opcode, uint32_t nsid, uint32_t mask) {
    struct raw_command *command = raw_command(admin, opcode, nsid, NULL, 0);
    return raw_run(raw_dword(raw_dword(command, 10, NVME_FEATURE_RESERVATION_MASK), 11, mask));
}

static void a_reservation_notice_can_be_masked_for_each_namespace(void **state) {
    enum { REGISTRATION_PREEMPTED = 1 };
    struct raw_queue *admin, *victim = registrant(1, &admin), *other = registrant(2, NULL);
    struct raw_command *request = await_event(admin);
    expect_status(notice_mask(admin, NVME_SET_FEATURES, 4, 0), NVME_INVALID_NAMESPACE);
    expect_status(notice_mask(admin, NVME_GET_FEATURES, 4, 0), NVME_INVALID_NAMESPACE);
    expect_success(
        notice_mask(admin, NVME_SET_FEATURES, NVME_ALL_NAMESPACES, 1 << REGISTRATION_PREEMPTED));
    expect_success(acquire(other, PREEMPT | WRITES, 2, 1));
    assert_true(raw_is_pending(request));
    assert_int_equal(next_notification(admin), 0);

    expect_success(notice_mask(admin, NVME_SET_FEATURES, 1, 0));
    expect_success(notice_mask(admin, NVME_GET_FEATURES, 2, 0));
    assert_int_equal(admin->last->result, 1 << REGISTRATION_PREEMPTED);
    expect_success(register_key(victim, REGISTER, 0, 1));
    expect_success(acquire(other, PREEMPT | WRITES, 2, 1));
    expect_event(request, NVME_EVENT_RESERVATION);
    assert_int_equal(next_notification(admin), REGISTRATION_PREEMPTED);
}

/* ---- ANA ---- */

static void set_state(unsigned disk, uint16_t group, enum port_state state) {
    assert_true(block_disk_set_port_group(nvme_rig->disks[disk],
                                          &(struct port_group_options){group, state}));
}

static uint8_t ana_state(struct raw_queue *admin, uint32_t nsid) {
    read_log(admin, NVME_LOG_ANA, 0);
    const uint8_t *group = page + NVME_ANA_HEADER_BYTES + (nsid - 1) * (NVME_ANA_GROUP_BYTES + 4);
    assert_int_equal(get_le16(page + NVME_ANA_GROUP_COUNT), NVME_RIG_DISKS);
    assert_int_equal(get_le32(group + NVME_ANA_GROUP_ID), nsid);
    assert_int_equal(get_le32(group + NVME_ANA_NSID_COUNT), 1);
    assert_int_equal(get_le32(group + NVME_ANA_GROUP_BYTES), nsid);
    return group[NVME_ANA_STATE];
}

static void a_port_groups_state_is_the_ana_state_of_its_portals(void **state) {
    static const struct {
        enum port_state port_state;
        uint8_t ana_state;
        uint16_t status;
    } steps[] = {
        {PORT_ACTIVE_NON_OPTIMIZED, NVME_ANA_STATE_NON_OPTIMIZED, NVME_SUCCESS},
        {PORT_STANDBY, NVME_ANA_STATE_INACCESSIBLE, NVME_ANA_INACCESSIBLE},
        {PORT_TRANSITIONING, NVME_ANA_STATE_CHANGE, NVME_ANA_TRANSITION},
        {PORT_UNAVAILABLE, NVME_ANA_STATE_INACCESSIBLE, NVME_ANA_INACCESSIBLE},
        {PORT_ACTIVE_OPTIMIZED, NVME_ANA_STATE_OPTIMIZED, NVME_SUCCESS},
    };
    struct raw_queue *admin = raw_admin(RAW(.portal = 1)), *io = raw_io_queue(admin, 1, 1);
    struct raw_queue *other_admin, *other = raw_host(NULL, &other_admin);
    struct raw_command *request = listen_for_events(admin);
    struct raw_command *other_request = listen_for_events(other_admin);
    uint64_t change_count = 0;
    for (size_t i = 0; i < array_length(steps); i++, request = await_event(admin)) {
        set_state(1, 2, steps[i].port_state);
        expect_event(request, NVME_EVENT_ANA);
        assert_int_equal(ana_state(admin, 2), steps[i].ana_state);
        assert_true(get_le64(page) > change_count);
        change_count = get_le64(page);
        expect_status(raw_read_block(io, 2, 0), steps[i].status);
        expect_status(raw_run(raw_command(io, NVME_FLUSH, 2, NULL, 0)), steps[i].status);
        expect_status(raw_write_block(io, 2, i, 1), steps[i].status);
        assert_true(io->last->may_retry); /* or Linux would not fail over */
        assert_int_equal(nvme_rig->stores[1].bytes[i * RAW_BLOCK_BYTES], !steps[i].status);
        assert_int_not_equal(get_le64(raw_identify(admin, 0, 2) + NVME_NS_NCAP), 0);
        assert_int_equal(ana_state(admin, 1), NVME_ANA_STATE_OPTIMIZED);
        expect_success(raw_read_block(other, 2, 0));
    }
    assert_true(raw_is_pending(other_request));
}

static void an_offline_disk_is_inaccessible_and_stays_listed(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    struct raw_command *request = listen_for_events(admin);
    nvme_rig_detach(nvme_rig, 0);
    expect_event(request, NVME_EVENT_ANA);
    assert_int_equal(ana_state(admin, 1), NVME_ANA_STATE_INACCESSIBLE);
    expect_status(raw_read_block(io, 1, 0), NVME_ANA_INACCESSIBLE);
    assert_int_equal(get_le32(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 0)), 1);
    assert_int_not_equal(get_le64(raw_identify(admin, 0, 1) + NVME_NS_NCAP), 0);
    request = await_event(admin);
    nvme_rig_attach(nvme_rig, 0);
    expect_event(request, NVME_EVENT_ANA);
    raw_expect_alive(io);
}

/* The host has parked the path, and only an event makes it look again. */
static void a_state_that_comes_and_goes_between_two_reads_of_the_log_is_reported(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_command *request = listen_for_events(admin);
    set_state(0, 1, PORT_STANDBY);
    expect_event(request, NVME_EVENT_ANA);
    request = await_event(admin);
    set_state(0, 1, PORT_ACTIVE_OPTIMIZED);
    assert_true(raw_is_pending(request));
    set_state(0, 1, PORT_STANDBY); /* the log is read before the controller is told */
    assert_int_equal(ana_state(admin, 1), NVME_ANA_STATE_INACCESSIBLE);
    set_state(0, 1, PORT_ACTIVE_OPTIMIZED);
    expect_event(request, NVME_EVENT_ANA);
}

static void the_ana_log_may_have_the_groups_alone(void **state) {
    read_log(raw_admin(NULL), NVME_LOG_ANA, NVME_LOG_GROUPS_ONLY);
    for (size_t i = 0; i < NVME_RIG_DISKS; i++)
        assert_int_equal(get_le64(page + NVME_ANA_HEADER_BYTES + i * NVME_ANA_GROUP_BYTES), i + 1);
}

/* ---- Discovery ---- */

static const uint8_t *record(size_t index) {
    return page + (index + 1) * NVME_DISCOVERY_RECORD_BYTES;
}

/* Of the log that was read last. */
static const uint8_t *find_record(const char *nqn, uint8_t transport, const char *address) {
    for (size_t i = 0; i < get_le64(page + NVME_DISCOVERY_ENTRY_COUNT); i++) {
        const char *text = (const char *)record(i) + NVME_DISCOVERY_TRADDR;
        if (strcmp((const char *)record(i) + NVME_DISCOVERY_SUBNQN, nqn) == 0 &&
            record(i)[NVME_DISCOVERY_TRTYPE] == transport &&
            strcspn(text, " ") == strlen(address) && strncmp(text, address, strlen(address)) == 0)
            return record(i);
    }
    return NULL;
}

static void add_private_subsystem(void) {
    static const char *names[] = {RAW_OTHER_HOST};
    nvme_rig->rules[1] = (struct host_rule){names, 1, .map = nvme_rig->rules[0].map};
    nvme_rig->targets[1] = nvme_rig->targets[0];
    nvme_rig->targets[1].name = "private";
    nvme_rig->targets[1].rules = &nvme_rig->rules[1];
    nvme_rig->catalog.target_count = 2;
    nvme_rig_apply(nvme_rig);
}

static void discovery_describes_each_port_of_a_subsystem(void **state) {
    struct raw_queue *admin = raw_admin(DISCOVERY());
    const uint8_t *identity = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0);
    assert_string_equal((const char *)identity + NVME_CTRL_SUBNQN, NVME_DISCOVERY_NQN);
    assert_int_equal(identity[NVME_CTRL_CNTRLTYPE], 2);
    assert_int_equal(get_le32(identity + NVME_CTRL_OAES), NVME_EVENTS_DISCOVERY);
    assert_true(identity[NVME_CTRL_LPA] & 4); /* offsets */
    assert_int_equal(get_le32(identity + NVME_CTRL_SGLS) & 7, nvme_rig->options.is_rdma ? 5 : 1);
    read_log(admin, NVME_LOG_DISCOVERY, 0);
    for (unsigned i = 0; i < 4; i++) {
        const uint8_t *found =
            find_record(NVME_RIG_SUBSYSTEM, i / 2 ? NVME_TRTYPE_RDMA : NVME_TRTYPE_TCP,
                        i % 2 ? "127.0.0.2" : "127.0.0.1");
        assert_non_null(found);
        assert_int_equal(found[NVME_DISCOVERY_ADRFAM], NVME_ADRFAM_IPV4);
        assert_int_equal(found[NVME_DISCOVERY_SUBTYPE], NVME_SUBTYPE_NVM);
        assert_int_equal(found[NVME_DISCOVERY_TREQ] & 3, 0); /* any other turns TLS on */
        assert_int_equal(get_le16(found + NVME_DISCOVERY_PORTID), i % 2 + 1);
        assert_int_equal(get_le16(found + NVME_DISCOVERY_CNTLID), NVME_ANY_CONTROLLER);
        assert_int_equal(get_le16(found + NVME_DISCOVERY_ASQSZ), NVME_ADMIN_ENTRIES);
        assert_memory_equal(found + NVME_DISCOVERY_TRSVCID, "4420", 4);
        assert_int_equal(found[NVME_DISCOVERY_TSAS], i / 2); /* reliable connected, or no TLS */
    }
    uint8_t part[1000];
    expect_success(raw_run(raw_log(admin, NVME_LOG_DISCOVERY, 1500, part, sizeof part)));
    assert_memory_equal(part, page + 1500, sizeof part);
}

static void discovery_shows_a_host_only_what_admits_it(void **state) {
    static const uint16_t tags[] = {1};
    static struct network network;
    network_parse(&network, "127.0.0.0/29");
    add_private_subsystem();
    nvme_rig->rules[1] = (struct host_rule){nvme_rig->rules[1].names, 1, &network, 1, tags, 1};
    nvme_rig_apply(nvme_rig);
    read_log(raw_admin(DISCOVERY()), NVME_LOG_DISCOVERY, 0);
    assert_null(memmem(page, sizeof page, "private", 7));
    read_log(raw_admin(DISCOVERY(.host = RAW_OTHER_HOST, .address = "127.0.0.9")),
             NVME_LOG_DISCOVERY, 0);
    assert_null(memmem(page, sizeof page, "private", 7));
    read_log(raw_admin(DISCOVERY(.host = RAW_OTHER_HOST)), NVME_LOG_DISCOVERY, 0);
    assert_non_null(find_record("private", NVME_TRTYPE_TCP, "127.0.0.1"));
    assert_null(find_record("private", NVME_TRTYPE_TCP, "127.0.0.2"));
}

static void discovery_gives_the_dialled_address_for_a_wildcard(void **state) {
    struct catalog_portal portals[] = {{.protocols = PROTOCOL_NVME_TCP, .relative_port = 1},
                                       {.protocols = PROTOCOL_NVME_TCP, .relative_port = 2},
                                       {.protocols = 1, .relative_port = 3}};
    address_parse(&portals[0].address, "0.0.0.0", NVME_DEFAULT_PORT);
    address_parse(&portals[1].address, "::1", 4421);
    address_parse(&portals[2].address, "127.0.0.3", 3260);
    nvme_rig->targets[0].portals = portals;
    nvme_rig->targets[0].portal_count = array_length(portals);
    nvme_rig_apply(nvme_rig);
    read_log(raw_admin(DISCOVERY(.portal = 1)), NVME_LOG_DISCOVERY, 0);
    assert_non_null(find_record(NVME_RIG_SUBSYSTEM, NVME_TRTYPE_TCP, "127.0.0.2"));
    assert_null(find_record(NVME_RIG_SUBSYSTEM, NVME_TRTYPE_RDMA, "127.0.0.2"));
    assert_null(memmem(page, sizeof page, "127.0.0.3", 9));
    assert_int_equal(find_record(NVME_RIG_SUBSYSTEM, NVME_TRTYPE_TCP, "::1")[NVME_DISCOVERY_ADRFAM],
                     NVME_ADRFAM_IPV6);
}

static void a_persistent_discovery_controller_hears_of_its_own_changes(void **state) {
    struct raw_queue *admin = raw_admin(DISCOVERY(.host = RAW_OTHER_HOST, .keep_alive_ms = 30000));
    struct raw_queue *stranger = raw_admin(DISCOVERY(.keep_alive_ms = 30000));
    struct raw_command *request = listen_for_events(admin);
    struct raw_command *strangers_request = listen_for_events(stranger);
    read_log(admin, NVME_LOG_DISCOVERY, 0);
    uint64_t generation = get_le64(page);
    for (int i = 0; i < 10; i++) {
        nvme_pass(20 * SECOND_NS);
        raw_expect_alive(admin);
        raw_expect_alive(stranger);
    }
    add_private_subsystem();
    expect_event(request, NVME_EVENT_DISCOVERY);
    assert_true(raw_is_pending(strangers_request));
    read_log(admin, NVME_LOG_DISCOVERY, 0);
    assert_true(get_le64(page) > generation);
    assert_non_null(find_record("private", NVME_TRTYPE_TCP, "127.0.0.1"));
    request = await_event(admin);
    nvme_rig->catalog.target_count = 1;
    nvme_rig_apply(nvme_rig);
    expect_event(request, NVME_EVENT_DISCOVERY);
}

static void a_discovery_controller_without_keep_alive_lasts_two_minutes(void **state) {
    struct raw_queue *admin = raw_admin(DISCOVERY());
    nvme_pass(118 * SECOND_NS);
    assert_false(raw_was_dropped(admin));
    nvme_pass(4 * SECOND_NS);
    assert_true(raw_was_dropped(admin));
}

static void a_discovery_controller_reaches_no_disk(void **state) {
    struct raw_queue *admin = raw_admin(DISCOVERY());
    assert_int_not_equal(raw_connect(raw_dial_io(admin, 1, 0)), NVME_SUCCESS);
    for (uint8_t kind = 0; kind < 8; kind++) {
        struct raw_command *command = raw_command(admin, NVME_IDENTIFY, 1, page, 4096);
        assert_int_equal(raw_run(raw_dword(command, 10, kind)) == NVME_SUCCESS, kind == 1);
    }
    assert_int_not_equal(raw_run(raw_log(admin, NVME_LOG_ANA, 0, page, 4096)), NVME_SUCCESS);
    assert_int_not_equal(raw_run(raw_log(admin, NVME_LOG_HEALTH, 0, page, 512)), NVME_SUCCESS);
    for (uint32_t feature = 0; feature < 256; feature++)
        assert_int_not_equal(
            raw_run(raw_dword(raw_command(admin, NVME_GET_FEATURES, 1, NULL, 0), 10, feature)),
            RAW_UNANSWERED);
    expect_success(raw_set_property(admin, NVME_CC, NVME_CC_ENABLE | NVME_CC_SHUTDOWN));
    nvme_await(raw_get_property(admin, NVME_CSTS) & NVME_CSTS_SHUT_DOWN);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(a_namespace_is_added_and_removed),
        NVME_TEST(a_new_namespace_can_be_used_as_soon_as_it_is_served),
        NVME_TEST(a_host_may_begin_with_no_namespace),
        NVME_TEST(a_namespace_is_removed_under_its_io),
        NVME_TEST_WITH(a_namespace_grows, "", .prepare_disk = prepare_half),
        NVME_TEST(a_namespace_becomes_read_only_and_writable),
        NVME_TEST(a_write_meant_for_one_disk_never_reaches_its_successor),
        NVME_TESTS(a_host_that_is_no_longer_admitted_loses_its_controller),
        NVME_TEST(an_event_is_masked_until_its_log_is_read_without_retaining_it),
        NVME_TEST(an_event_waits_for_a_request),
        NVME_TEST(an_event_that_is_not_enabled_is_not_sent),
        NVME_TESTS(requests_are_limited_and_a_reset_drops_them),
        NVME_TEST(a_reservation_notice_can_be_masked_for_each_namespace),
        NVME_TESTS(a_port_groups_state_is_the_ana_state_of_its_portals),
        NVME_TEST(an_offline_disk_is_inaccessible_and_stays_listed),
        NVME_TEST(a_state_that_comes_and_goes_between_two_reads_of_the_log_is_reported),
        NVME_TEST(the_ana_log_may_have_the_groups_alone),
        NVME_TESTS(discovery_describes_each_port_of_a_subsystem),
        NVME_TEST(discovery_shows_a_host_only_what_admits_it),
        NVME_TEST(discovery_gives_the_dialled_address_for_a_wildcard),
        NVME_TESTS(a_persistent_discovery_controller_hears_of_its_own_changes),
        NVME_TEST(a_discovery_controller_without_keep_alive_lasts_two_minutes),
        NVME_TEST(a_discovery_controller_reaches_no_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
