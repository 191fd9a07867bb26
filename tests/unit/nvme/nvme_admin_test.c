/* Identify, the features, the log pages and Abort. */
#include "support/nvme_host.h"

static uint8_t data[64 * KIB];

static uint16_t identify(struct raw_queue *admin, uint8_t kind, uint32_t nsid) {
    return raw_run(
        raw_dword(raw_command(admin, NVME_IDENTIFY, nsid, data, NVME_IDENTIFY_BYTES), 10, kind));
}

static const uint8_t *read_log(struct raw_queue *admin, uint8_t log, uint32_t length_bytes) {
    memset(data, 0xee, length_bytes);
    expect_success(raw_run(raw_log(admin, log, 0, data, length_bytes)));
    return data;
}

/* NULL if the namespace has no descriptor of that type. */
static const uint8_t *find_descriptor(struct raw_queue *admin, uint32_t nsid, uint8_t type) {
    for (const uint8_t *at = raw_identify(admin, NVME_IDENTIFY_DESCRIPTORS, nsid); at[0];
         at += NVME_DESCRIPTOR_HEADER_BYTES + at[1]) {
        assert_int_equal(at[1], at[0] == NVME_ID_EUI64 ? 8 : 16);
        if (at[0] == type)
            return at + NVME_DESCRIPTOR_HEADER_BYTES;
    }
    return NULL;
}

/* ---- Identify ---- */

static void the_controller_is_one_that_linux_accepts(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    uint32_t version = raw_get_property(admin, NVME_VS);
    const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0);
    assert_string_equal((const char *)page + NVME_CTRL_SUBNQN, NVME_RIG_SUBSYSTEM);
    assert_int_equal(get_le32(page + NVME_CTRL_VER), version);
    assert_int_equal(page[NVME_CTRL_CNTRLTYPE], 1);
    assert_int_equal(page[NVME_CTRL_CMIC], 0x0b);
    assert_int_equal(PAGE_BYTES << page[NVME_CTRL_MDTS], 4 * MIB);
    assert_int_equal(get_le32(page + NVME_CTRL_OAES), NVME_EVENTS_NAMESPACES | NVME_EVENTS_ANA);
    assert_int_equal(get_le32(page + NVME_CTRL_CTRATT) & 0x41, 0x01); /* 128-bit ids; no TBKAS */
    assert_int_not_equal(get_le16(page + NVME_CTRL_KAS), 0);
    assert_int_equal(page[NVME_CTRL_SQES], 0x66);
    assert_int_equal(page[NVME_CTRL_CQES], 0x44);
    assert_int_equal(get_le16(page + NVME_CTRL_MAXCMD), admin->io_entries);
    assert_int_equal(get_le16(page + NVME_CTRL_ONCS), 0x2d);
    assert_int_equal(get_le16(page + NVME_CTRL_FUSES), 1);
    assert_int_equal(page[NVME_CTRL_VWC] & 1, 1);
    assert_in_range(get_le32(page + NVME_CTRL_MNAN), 1, get_le32(page + NVME_CTRL_NN));
    assert_true(get_le32(page + NVME_CTRL_ANAGRPMAX) >= NVME_NSID_MAX && page[NVME_CTRL_ANATT]);
    assert_true(get_le32(page + NVME_CTRL_IOCCSZ) >= 4);
    assert_int_equal(get_le32(page + NVME_CTRL_IORCSZ), 1);
    assert_int_equal(get_le16(page + NVME_CTRL_ICDOFF), 0);
    uint32_t sgls = get_le32(page + NVME_CTRL_SGLS);
    assert_int_equal(sgls & 7, nvme_rig->options.is_rdma ? 5 : 1);
    assert_true(sgls & NVME_SGLS_OFFSETS);
    for (size_t i = NVME_CTRL_SN; i < NVME_CTRL_FR + NVME_FIRMWARE_CHARACTERS; i++)
        assert_in_range(page[i], ' ', '~');
}

static void a_subsystem_has_the_identity_that_it_was_given(void **state) {
    nvme_rig->subsystem =
        (struct nvme_subsystem){"0123456789abcdefghij", "Linux", "6.12", 0x0a0b0c};
    nvme_rig_apply(nvme_rig);
    struct raw_queue *admin = raw_admin(NULL);
    const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0);
    assert_memory_equal(page + NVME_CTRL_SN, "0123456789abcdefghijLinux     ", 30);
    assert_memory_equal(page + NVME_CTRL_FR, "6.12    ", 8);
    assert_memory_equal(page + NVME_CTRL_IEEE, "\x0c\x0b\x0a", 3);
    assert_memory_equal(read_log(admin, NVME_LOG_FIRMWARE, 512) + 8, "6.12    ", 8);
    assert_int_equal(data[0], 1);
}

static void prepare_geometry(struct nvme_rig *rig, unsigned index,
                             struct block_disk_options *options) {
    options->block_bytes = index == 1 ? 4096 : 512;
    options->physical_block_bytes = index ? 4096 : 512;
    options->read_only = index == 2;
}

/* A file, a device of 512-byte sectors and one of 4 KiB, each configured with 4 KiB. */
static void prepare_physical_blocks(struct nvme_rig *rig, unsigned index,
                                    struct block_disk_options *options) {
    options->physical_block_bytes = 4096;
    rig->stores[index].store.is_block_device = index > 0;
    rig->stores[index].store.physical_block_bytes = index == 1 ? 512 : 4096;
}

static void a_device_of_small_sectors_has_no_atomic_pages(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    for (uint32_t nsid = 1; nsid <= 3; nsid++) {
        const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_NAMESPACE, nsid);
        assert_int_equal(get_le16(page + NVME_NS_NPWG), 7);
        assert_int_equal(get_le16(page + NVME_NS_NAWUPF), nsid == 2 ? 0 : 7);
    }
}

static void a_namespace_has_its_disks_geometry(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    for (uint32_t nsid = 1; nsid <= 3; nsid++) {
        const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_NAMESPACE, nsid);
        unsigned exponent = nsid == 2 ? 12 : 9;
        assert_int_equal(page[NVME_NS_LBAF + 4 * page[NVME_NS_FLBAS] + 2], exponent);
        assert_int_equal(get_le64(page + NVME_NS_NSZE), NVME_RIG_DISK_BYTES >> exponent);
        assert_int_equal(get_le64(page + NVME_NS_NCAP), NVME_RIG_DISK_BYTES >> exponent);
        assert_int_equal(page[NVME_NS_NMIC], 1);
        assert_int_equal(get_le32(page + NVME_NS_ANAGRPID), nsid);
        assert_int_equal(page[NVME_NS_NSATTR], nsid == 3);
        assert_int_equal(page[NVME_NS_NSFEAT] & 0x12, 0x12);
        /* Linux takes the lesser of these two for the physical block. */
        assert_int_equal(min32(get_le16(page + NVME_NS_NPWG), get_le16(page + NVME_NS_NAWUPF)),
                         nsid == 3 ? 7 : 0);
    }
    memset(data, 7, 8192);
    expect_success(raw_run(raw_dword(raw_io(io, NVME_WRITE, 2, 3, data, 8192), 12, 1)));
    assert_memory_equal(nvme_rig->stores[1].bytes + 3 * 4096, data, 8192);
    expect_status(raw_write_block(io, 3, 0, 1), NVME_WRITE_PROTECTED);
}

static void prepare_ids(struct nvme_rig *rig, unsigned index, struct block_disk_options *options) {
    if (index == 1)
        memset(options->unique_ids.uuid, 0x11, 16);
    if (index == 2)
        options->unique_ids = (struct disk_unique_ids){.nguid = {[15] = 2}, .eui64 = {3}};
}

/* Linux removes a disk that gains an identifier, as it would after a move from nvmet. */
static void identifiers_are_exactly_those_configured(void **state) {
    static const uint8_t naa[16] = {0x60, 1};
    struct raw_queue *admin = raw_admin(NULL);
    assert_memory_equal(find_descriptor(admin, 1, NVME_ID_NGUID), naa, 16);
    assert_false(is_zeroed(find_descriptor(admin, 1, NVME_ID_UUID), 16));
    assert_memory_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1) + NVME_NS_NGUID, naa, 16);

    assert_memory_equal(find_descriptor(admin, 2, NVME_ID_UUID), memset(data, 0x11, 16), 16);
    assert_null(find_descriptor(admin, 2, NVME_ID_NGUID));
    assert_null(find_descriptor(admin, 2, NVME_ID_EUI64));
    assert_true(is_zeroed(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 2) + NVME_NS_NGUID, 24));

    assert_null(find_descriptor(admin, 3, NVME_ID_UUID));
    assert_int_equal(find_descriptor(admin, 3, NVME_ID_NGUID)[15], 2);
    assert_int_equal(find_descriptor(admin, 3, NVME_ID_EUI64)[0], 3);
    assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 3)[NVME_NS_EUI64], 3);
}

static void the_list_of_namespaces_starts_after_the_one_named(void **state) {
    nvme_rig->namespaces[1].number = 300;
    nvme_rig->namespaces[2].number = NVME_NSID_MAX;
    nvme_rig_apply(nvme_rig);
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    const uint32_t all[] = {htole32(1), htole32(300), htole32(NVME_NSID_MAX), 0};
    assert_memory_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 0), all, 16);
    assert_memory_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 1), all + 1, 12);
    assert_true(is_zeroed(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 0x10000), 4096));
    expect_status(identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 0xfffffffe),
                  NVME_INVALID_NAMESPACE);
    expect_success(raw_write_block(io, NVME_NSID_MAX, 0, 9));
    assert_int_equal(nvme_rig->stores[2].bytes[0], 9);
}

static void an_inactive_namespace_is_zeros_and_an_invalid_one_is_refused(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    assert_true(is_zeroed(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 4), NVME_IDENTIFY_BYTES));
    expect_status(identify(admin, NVME_IDENTIFY_NAMESPACE, 0), NVME_INVALID_NAMESPACE);
    expect_status(identify(admin, NVME_IDENTIFY_NAMESPACE, 0x10001), NVME_INVALID_NAMESPACE);
    expect_status(identify(admin, NVME_IDENTIFY_DESCRIPTORS, 0x10001), NVME_INVALID_NAMESPACE);
    assert_int_not_equal(identify(admin, NVME_IDENTIFY_DESCRIPTORS, 4), NVME_SUCCESS);
    expect_status(identify(admin, 0x7e, 0), NVME_INVALID_FIELD);
    assert_false(admin->last->may_retry);
    expect_status(raw_run(raw_command(admin, NVME_IDENTIFY, 1, data, 512)),
                  NVME_SGL_LENGTH_INVALID);
}

static void a_host_may_have_the_most_namespaces(void **state) {
    static struct disk_mapping many[NVME_NAMESPACES_MAX];
    for (unsigned i = 0; i < NVME_NAMESPACES_MAX; i++)
        many[i] = (struct disk_mapping){.number = 2 * i + 1, .disk = nvme_rig->disks[i % 3]};
    nvme_rig->rules[0].map = (struct disk_map){many, NVME_NAMESPACES_MAX};
    nvme_rig_apply(nvme_rig);
    struct raw_queue *admin = raw_admin(NULL);
    assert_int_equal(get_le32(raw_identify(admin, NVME_IDENTIFY_NAMESPACE_LIST, 0) + 4092), 2047);
    const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0);
    uint32_t log_bytes =
        16 + 32 * get_le32(page + NVME_CTRL_NANAGRPID) + 4 * get_le32(page + NVME_CTRL_MNAN);
    assert_true(log_bytes <= sizeof data);
    const uint8_t *group = read_log(admin, NVME_LOG_ANA, log_bytes) + NVME_ANA_HEADER_BYTES;
    assert_int_equal(get_le16(data + NVME_ANA_GROUP_COUNT), NVME_NAMESPACES_MAX);
    for (size_t i = 0; i < NVME_NAMESPACES_MAX; i++, group += NVME_ANA_GROUP_BYTES + 4)
        assert_int_equal(get_le32(group + NVME_ANA_GROUP_BYTES), many[i].number);
}

/* ---- Features ---- */

static uint16_t feature(struct raw_queue *admin, uint8_t opcode, uint32_t dword_10) {
    return raw_run(raw_dword(raw_command(admin, opcode, 0, NULL, 0), 10, dword_10));
}

static void the_number_of_queues_is_set_before_there_are_any(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    expect_status(raw_set_feature(admin, NVME_FEATURE_QUEUE_COUNT, 0xffff), NVME_INVALID_FIELD);
    expect_success(raw_set_feature(admin, NVME_FEATURE_QUEUE_COUNT, 0x30003));
    uint32_t given = admin->last->result;
    assert_true((given & 0xffff) >= 3 && given >> 16 == (given & 0xffff));
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_QUEUE_COUNT), given);
    raw_io_queue(admin, 4, 0);
    expect_status(raw_set_feature(admin, NVME_FEATURE_QUEUE_COUNT, 0), NVME_SEQUENCE_ERROR);
}

static void every_mandatory_feature_can_be_read(void **state) {
    static const uint8_t mandatory[] = {0x01, 0x02, 0x04, 0x05, 0x06, 0x07, 0x0a, 0x0b, 0x0f};
    struct raw_queue *admin = raw_admin(NULL);
    for (size_t i = 0; i < array_length(mandatory); i++)
        expect_success(feature(admin, NVME_GET_FEATURES, mandatory[i]));
    expect_status(feature(admin, NVME_GET_FEATURES, 0x7b), NVME_INVALID_FIELD);
    expect_status(feature(admin, NVME_SET_FEATURES, 0x7b), NVME_INVALID_FIELD);
    expect_status(feature(admin, NVME_GET_FEATURES, 0x407), NVME_INVALID_FIELD);
}

static void a_feature_has_only_its_current_value(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    expect_success(raw_set_feature(admin, NVME_FEATURE_EVENTS, NVME_EVENTS_ANA));
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_EVENTS), NVME_EVENTS_ANA);
    expect_status(feature(admin, NVME_GET_FEATURES, 0x100 | NVME_FEATURE_EVENTS),
                  NVME_INVALID_FIELD);
    expect_status(feature(admin, NVME_SET_FEATURES, 0x80000000 | NVME_FEATURE_EVENTS),
                  NVME_FEATURE_NOT_SAVEABLE);
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_EVENTS), NVME_EVENTS_ANA);
}

static void the_hosts_behavior_is_kept(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    for (unsigned opcode = NVME_SET_FEATURES; opcode <= NVME_GET_FEATURES; opcode++) {
        struct raw_command *command = raw_command(admin, opcode, 0, memset(data, 0, 512), 512);
        data[0] = opcode == NVME_SET_FEATURES; /* it takes retry delays */
        expect_success(raw_run(raw_dword(command, 10, NVME_FEATURE_HOST_BEHAVIOR)));
        expect_status(feature(admin, opcode, NVME_FEATURE_HOST_BEHAVIOR), NVME_SGL_LENGTH_INVALID);
    }
    assert_int_equal(data[0], 1);
}

static void the_host_id_is_that_of_connect(void **state) {
    struct raw_queue *admin = raw_admin(RAW(.host_id = 0x42));
    struct raw_command *get = raw_command(admin, NVME_GET_FEATURES, 0, data, NVME_HOST_ID_BYTES);
    expect_success(raw_run(raw_dword(raw_dword(get, 10, NVME_FEATURE_HOST_ID), 11, 1)));
    assert_memory_equal(data, memset(data + 16, 0x42, 16), 16);
    struct raw_command *set = raw_command(admin, NVME_SET_FEATURES, 0, data, NVME_HOST_ID_BYTES);
    expect_status(raw_run(raw_dword(raw_dword(set, 10, NVME_FEATURE_HOST_ID), 11, 1)),
                  NVME_SEQUENCE_ERROR);
}

static void a_write_cache_that_is_said_to_be_off_is_off(void **state) {
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    expect_success(raw_run(raw_command(io, NVME_FLUSH, 1, NULL, 0)));
    expect_success(raw_set_feature(admin, NVME_FEATURE_WRITE_CACHE, 0));
    assert_int_equal(raw_get_feature(admin, NVME_FEATURE_WRITE_CACHE), 0);
    expect_success(raw_write_block(io, 1, 0, 1));
    assert_int_equal(nvme_rig->stores[0].durable_count, 1);
}

/* ---- Logs ---- */

static void the_effects_log_lists_exactly_the_commands_that_are_served(void **state) {
    struct raw_queue *queues[2];
    queues[1] = raw_host(NULL, &queues[0]);
    read_log(queues[0], NVME_LOG_EFFECTS, 4096);
    for (unsigned i = 0; i < 512; i++) {
        uint8_t opcode = i % 256;
        if (opcode == NVME_FABRICS || i == NVME_EVENT_REQUEST)
            continue;
        uint16_t status = raw_run(raw_command(queues[i / 256], opcode, 1, NULL, 0));
        if ((status != NVME_INVALID_OPCODE) != (data[4 * i] & 1))
            fail_msg("entry %#x of the log is %#x, but its status %#x", i, data[4 * i], status);
    }
    assert_int_equal(data[4 * (256 + NVME_WRITE)], 3); /* it changes blocks */
    assert_int_equal(data[4 * (256 + NVME_READ)], 1);
}

static void a_log_may_be_read_in_parts_and_is_padded_with_zeros(void **state) {
    static const uint8_t logs[] = {NVME_LOG_ERRORS,  NVME_LOG_HEALTH, NVME_LOG_FIRMWARE,
                                   NVME_LOG_EFFECTS, NVME_LOG_ANA,    NVME_LOG_CHANGED_NAMESPACES};
    struct raw_queue *admin = raw_admin(NULL);
    for (size_t i = 0; i < array_length(logs); i++) {
        read_log(admin, logs[i], sizeof data);
        assert_true(is_zeroed(data + 4096, sizeof data - 4096));
        for (uint32_t offset_bytes = 0; offset_bytes < 60; offset_bytes += 12) {
            uint8_t part[12];
            expect_success(raw_run(raw_log(admin, logs[i], offset_bytes, part, sizeof part)));
            assert_memory_equal(part, data + offset_bytes, sizeof part);
        }
        expect_status(raw_run(raw_log(admin, logs[i], 2, data, 4)), NVME_INVALID_FIELD);
        expect_status(raw_run(raw_log(admin, logs[i], MIB, data, 4)), NVME_INVALID_FIELD);
        expect_status(raw_run(raw_log(admin, logs[i], UINT64_MAX - 3, data, 8)),
                      NVME_INVALID_FIELD);
    }
}

static void the_first_log_lists_exactly_the_logs_that_are_served(void **state) {
    struct raw_queue *admins[] = {raw_admin(NULL), raw_admin(RAW(.subsystem = NVME_DISCOVERY_NQN))};
    for (size_t i = 0; i < array_length(admins); i++) {
        read_log(admins[i], NVME_LOG_SUPPORTED, 1024);
        for (unsigned log = 0; log < 256; log++)
            expect_status(raw_run(raw_log(admins[i], log, 0, data + 1024, 64)),
                          data[4 * log] & 1 ? NVME_SUCCESS : NVME_INVALID_LOG_PAGE);
    }
}

static void an_unknown_log_or_a_wrong_length_is_refused(void **state) {
    struct raw_queue *admin = raw_admin(NULL);
    expect_status(raw_run(raw_log(admin, 0x6b, 0, data, 512)), NVME_INVALID_LOG_PAGE);
    expect_status(raw_run(raw_log(admin, NVME_LOG_DISCOVERY, 0, data, 512)), NVME_INVALID_LOG_PAGE);
    struct raw_command *command = raw_log(admin, NVME_LOG_HEALTH, 0, data, 512);
    put_le32(command->entry + NVME_LOG_DWORDS, 0x40000000 + 127); /* 512 bytes, modulo 2^32 */
    assert_int_not_equal(raw_run(command), NVME_SUCCESS);
    command = raw_log(admin, NVME_LOG_HEALTH, 0, data, 512);
    put_le32(command->entry + NVME_LOG_DWORDS, 255);
    expect_status(raw_run(command), NVME_SGL_LENGTH_INVALID);
}

static void the_health_log_counts_the_hosts_io(void **state) {
    enum { UNITS_READ = 32, UNITS_WRITTEN = 48, READS = 64, WRITES = 80 };
    struct raw_queue *admin = raw_admin(NULL), *io = raw_io_queue(admin, 1, 1);
    for (int i = 0; i < 10; i++)
        expect_success(raw_run(raw_io(io, NVME_WRITE, 1 + i % 2, 0, data, sizeof data)));
    expect_success(raw_read_block(io, 1, 0));
    read_log(admin, NVME_LOG_HEALTH, 512);
    assert_int_equal(data[0], 0);
    assert_int_equal(get_le64(data + WRITES), 10);
    assert_int_equal(get_le64(data + READS), 1);
    assert_int_equal(get_le64(data + UNITS_WRITTEN), 2); /* thousands of blocks, rounded up */
    assert_int_equal(get_le64(data + UNITS_READ), 1);
}

/* ---- Abort ---- */

static void an_abort_that_does_nothing_says_so(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    nvme_rig->stores[0].is_held = true;
    struct raw_command *write = raw_post(raw_io(io, NVME_WRITE, 1, 0, memset(data, 1, 512), 512));
    nvme_settle();
    uint32_t target = (uint32_t)get_le16(write->entry + NVME_COMMAND_ID) << 16 | io->id;
    expect_success(feature(admin, NVME_ABORT, target));
    assert_int_equal(admin->last->result & 1, 1);
    watched_store_release(&nvme_rig->stores[0]);
    expect_success(raw_finish(write));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(the_controller_is_one_that_linux_accepts),
        NVME_TEST(a_subsystem_has_the_identity_that_it_was_given),
        NVME_TEST_WITH(a_namespace_has_its_disks_geometry, "", .prepare_disk = prepare_geometry,
                       .store = WATCHED_RAM),
        NVME_TEST_WITH(a_device_of_small_sectors_has_no_atomic_pages, "",
                       .prepare_disk = prepare_physical_blocks),
        NVME_TEST_WITH(identifiers_are_exactly_those_configured, "", .prepare_disk = prepare_ids),
        NVME_TEST(the_list_of_namespaces_starts_after_the_one_named),
        NVME_TEST(an_inactive_namespace_is_zeros_and_an_invalid_one_is_refused),
        NVME_TESTS(a_host_may_have_the_most_namespaces),
        NVME_TEST(the_number_of_queues_is_set_before_there_are_any),
        NVME_TEST(every_mandatory_feature_can_be_read),
        NVME_TEST(a_feature_has_only_its_current_value),
        NVME_TESTS(the_hosts_behavior_is_kept),
        NVME_TESTS(the_host_id_is_that_of_connect),
        NVME_TEST(a_write_cache_that_is_said_to_be_off_is_off),
        NVME_TESTS(the_effects_log_lists_exactly_the_commands_that_are_served),
        NVME_TESTS(a_log_may_be_read_in_parts_and_is_padded_with_zeros),
        NVME_TEST(the_first_log_lists_exactly_the_logs_that_are_served),
        NVME_TEST(an_unknown_log_or_a_wrong_length_is_refused),
        NVME_TEST(the_health_log_counts_the_hosts_io),
        NVME_TEST(an_abort_that_does_nothing_says_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
