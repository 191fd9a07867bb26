/* Reads, writes and the commands that describe a disk. */
#include "base/random.h"
#include "unit/scsi/rig.h"

#include <errno.h>

static uint8_t data[DISK_BLOCKS * BLOCK], reply[DISK_BLOCKS * BLOCK];

static uint32_t ask(struct host *host, unsigned lun, const uint8_t *cdb) {
    memset(reply, 0, PAGE_BYTES);
    return run(host, lun, cdb, SCSI_DATA_IN, reply, PAGE_BYTES);
}

static void write_and_compare(struct host *host, uint32_t first_bytes, uint32_t block_count) {
    uint8_t *source = data + first_bytes % 251;
    host->first_bytes = first_bytes;
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_WRITE_16, 0, 3, block_count), SCSI_DATA_OUT, source,
               block_count * BLOCK),
           GOOD);
    assert_true(memcmp(rig->stores[0].bytes + 3 * BLOCK, source, block_count * BLOCK) == 0);
}

static void store_sees_aligned_buffers_for_every_immediate_length(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    fill_randomly(data, MIB, 1);
    for (uint32_t first_bytes = 0; first_bytes <= 64 * KIB; first_bytes++) {
        uint32_t covering_blocks = max32(1, (first_bytes + BLOCK - 1) / BLOCK);
        write_and_compare(host, first_bytes, covering_blocks);
        if (first_bytes <= 2 * KIB || first_bytes % 97 == 0)
            write_and_compare(host, first_bytes, covering_blocks + 9);
    }
}

static void transfers_larger_than_the_pool_arrive_whole(void **state) {
    for (unsigned lun = 0; lun < 2; lun++) {
        rig_detach(rig, lun);
        rig->stores[lun].store.memory = lun ? rig->stores[lun].bytes : NULL;
        rig_attach(rig, lun);
        struct host *host = rig_host(rig, lun, 0, NULL);
        host->first_bytes = 40001;
        fill_randomly(data, sizeof data, lun);
        expect(run(host, lun, BLOCKS_CDB(SCSI_OP_WRITE_16, 0, 0, DISK_BLOCKS), SCSI_DATA_OUT, data,
                   sizeof data),
               GOOD);
        expect(run(host, lun, BLOCKS_CDB(SCSI_OP_READ_16, 0, 0, DISK_BLOCKS), SCSI_DATA_IN, reply,
                   sizeof reply),
               GOOD);
        assert_true(memcmp(data, reply, sizeof data) == 0);
    }
}

static void full_and_failing_disks_say_so(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    const uint8_t *flush = CDB(SCSI_OP_SYNCHRONIZE_CACHE_10);
    rig->stores[0].failure = ENOSPC;
    expect(write_block(host, 0, 0, 1), SENSE_SPACE_ALLOCATION_FAILED);
    expect(run(host, 0, flush, SCSI_NO_DATA, NULL, 0), SENSE_SPACE_ALLOCATION_FAILED);
    rig->stores[0].failure = EDQUOT;
    expect(write_block(host, 0, 0, 1), SENSE_SPACE_ALLOCATION_FAILED);
    rig->stores[0].failure = EIO;
    expect(write_block(host, 0, 0, 1), SENSE_WRITE_ERROR);
    expect(run(host, 0, flush, SCSI_NO_DATA, NULL, 0), SENSE_WRITE_ERROR);
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 1, 0, 8), SCSI_NO_DATA, NULL, 0),
           SENSE_WRITE_ERROR);
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_VERIFY_16, 0, 0, 8), SCSI_NO_DATA, NULL, 0),
           SENSE_READ_ERROR);
    expect(read_block(host, 0, 0), SENSE_READ_ERROR);
    assert_int_equal(host->last.received_bytes, 0);

    expect(ask(host, 0, CDB(SCSI_OP_LOG_SENSE, 0, 0x43, [7] = 1)), GOOD);
    assert_int_equal(get_be64(reply + 8), 2);
}

static void writes_are_durable_when_asked(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL), *other = rig_host(rig, 1, 0, NULL);
    struct test_store *store = &rig->stores[0];
    expect(flush_cache(host, 0), GOOD);
    expect(flush_cache(other, 0), GOOD);
    expect(write_block(host, 0, 0, 1), GOOD);
    assert_int_equal(store->durable_count, 0);
    expect(
        run(host, 0, BLOCKS_CDB(SCSI_OP_WRITE_16, SCSI_CDB_FUA, 0, 1), SCSI_DATA_OUT, data, BLOCK),
        GOOD);
    assert_int_equal(store->durable_count, 1);

    const uint8_t *sense_caching = CDB(SCSI_OP_MODE_SENSE_6, 0x08, 0x08, 0, 255);
    expect(ask(host, 0, sense_caching), GOOD);
    assert_int_equal(reply[6], 0x04);
    uint8_t list[24] = {[4] = 0x08, 18};
    expect(run(host, 0, CDB(SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 24), SCSI_DATA_OUT, list, 24), GOOD);
    assert_int_equal(store->flush_count, 3);
    expect(test_ready(other, 0), SENSE_MODE_CHANGED);
    expect(write_block(other, 0, 0, 1), GOOD);
    assert_int_equal(store->durable_count, 2);
    expect(ask(host, 0, sense_caching), GOOD);
    assert_int_equal(reply[6], 0);
}

static void absent_lun_zero_leads_to_the_others(void **state) {
    struct disk_mapping luns[] = {{100, false, rig->disks[0]}, {16383, false, rig->disks[1]}};
    struct host *host = rig_host(rig, 0, 0, &(struct disk_map){luns, 2});
    expect(ask(host, 0, CDB(SCSI_OP_INQUIRY, 0, 0, 0, 96)), GOOD);
    assert_int_equal(reply[0], 0x7f);
    assert_memory_equal(reply + 8, "PENSTOCK", 8);
    expect(ask(host, 0, CDB(SCSI_OP_REPORT_LUNS, [8] = 1)), GOOD);
    assert_int_equal(get_be32(reply), 16);
    assert_int_equal(get_be16(reply + 8), 100);
    assert_int_equal(get_be16(reply + 16), 0x7fff);
    expect(test_ready(host, 0), SENSE_NO_SUCH_LUN);
    expect(read_block(host, 16383, 0), GOOD);
}

static void bad_fields_are_pointed_at(void **state) {
    static const struct {
        uint8_t cdb[SCSI_CDB_BYTES];
        uint32_t sense;
        unsigned pointer;
        uint32_t list_bytes;
        uint8_t list[32];
    } cases[] = {
        {{0xff}, SENSE_INVALID_OPCODE, 0},
        {{SCSI_OP_SERVICE_ACTION_IN_16, 0x1f}, SENSE_INVALID_CDB_FIELD, 1},
        {{SCSI_OP_TEST_UNIT_READY, [5] = 0x04}, SENSE_INVALID_CDB_FIELD, 5},
        {{SCSI_OP_READ_10, 0x20}, SENSE_INVALID_CDB_FIELD, 1},
        {{SCSI_OP_READ_16, 0, BE64(UINT64_MAX), BE32(2)}, SENSE_LBA_OUT_OF_RANGE, 2},
        {{SCSI_OP_INQUIRY, 1, 0x77}, SENSE_INVALID_CDB_FIELD, 2},
        {{SCSI_OP_MODE_SENSE_6, 0, 0x08, 7}, SENSE_INVALID_CDB_FIELD, 3},
        {{SCSI_OP_MODE_SENSE_6, 0, 0xc8}, SENSE_SAVING_UNSUPPORTED, 2},
        {{SCSI_OP_LOG_SENSE, 0, 0x77}, SENSE_INVALID_CDB_FIELD, 2},
        {{SCSI_OP_REPORT_LUNS, 0, 9}, SENSE_INVALID_CDB_FIELD, 2},
        {{SCSI_OP_WRITE_SAME_16, 1}, SENSE_INVALID_CDB_FIELD, 10},
        {{SCSI_OP_COMPARE_AND_WRITE, [13] = 1}, SENSE_INVALID_CDB_FIELD, 13},
        {{SCSI_OP_PERSISTENT_RESERVE_OUT, [8] = 23}, SENSE_PARAMETER_LIST_LENGTH, 5},
        {{SCSI_OP_PERSISTENT_RESERVE_OUT, 1, 2, [8] = 24}, SENSE_INVALID_CDB_FIELD, 2},
        {{SCSI_OP_UNMAP, [8] = 24}, SENSE_INVALID_PARAMETER, PARAMETER + 2, 24, {0, 22, 0, 32}},
        {{SCSI_OP_UNMAP, [8] = 24},
         SENSE_LBA_OUT_OF_RANGE,
         PARAMETER + 8,
         24,
         {0, 22, 0, 16, [8] = BE64(DISK_BLOCKS), BE32(1)}},
        {{SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 24},
         SENSE_INVALID_PARAMETER,
         PARAMETER + 6,
         24,
         {[4] = 0x08, 18, 0x05}},
        {{SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 9}, SENSE_PARAMETER_LIST_LENGTH, 4, 9, {[4] = 8, 18}},
        {{SCSI_OP_MAINTENANCE_OUT, 0x0a, [9] = 8},
         SENSE_INVALID_PARAMETER,
         PARAMETER + 6,
         8,
         {[7] = 99}},
    };
    struct host *host = rig_host(rig, 0, 0, NULL);
    for (size_t i = 0; i < array_length(cases); i++) {
        expect(
            run(host, 0, cases[i].cdb, SCSI_DATA_OUT, (void *)cases[i].list, cases[i].list_bytes),
            cases[i].sense);
        assert_int_equal(field_pointer(host), cases[i].pointer);
    }
}

static void descriptor_sense_carries_the_same_facts(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    const uint8_t *sense = host->last.command.sense;
    uint8_t list[16] = {[4] = 0x0a, 10, 0x26, 0x10, 0, 0x40, 0, 0, 0xff, 0xff};
    expect(run(host, 0, CDB(SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 16), SCSI_DATA_OUT, list, 16), GOOD);
    expect(read_block(host, 0, DISK_BLOCKS), SENSE_LBA_OUT_OF_RANGE);
    assert_memory_equal(sense, ((uint8_t[]){0x72, 5, 0x21, [7] = 8, 2, 6, 0, 0, 0xc0, 0, 2, 0}),
                        16);

    uint8_t blocks[2 * BLOCK] = {[700] = 1};
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_VERIFY_16, 2, 0, 2), SCSI_DATA_OUT, blocks, 2 * BLOCK),
           SENSE_MISCOMPARE);
    assert_int_equal(get_be64(sense + 12), 700);
}

static void holes_are_made_and_reported(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    fill_randomly(data, BLOCK, 2);
    /* With a pattern, the request to unmap must not turn it into zeros. */
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, SCSI_CDB_UNMAP, 1, 2000), SCSI_DATA_OUT,
               data, BLOCK),
           GOOD);
    expect(run(host, 0, BLOCKS_CDB(SCSI_OP_VERIFY_16, 6, 1, 2000), SCSI_DATA_OUT, data, BLOCK),
           GOOD);
    uint8_t list[24] = {0, 22, 0, 16, [8] = BE64(10), BE32(20)};
    expect(run(host, 0, CDB(SCSI_OP_UNMAP, [8] = 24), SCSI_DATA_OUT, list, 24), GOOD);
    expect(ask(host, 0, BLOCKS_CDB(SCSI_OP_SERVICE_ACTION_IN_16, 0x12, 5, 1000)), GOOD);
    const uint8_t expected[][16] = {{BE64(5), BE32(5), 0},
                                    {BE64(10), BE32(20), 1},
                                    {BE64(30), BE32(1971), 0},
                                    {BE64(2001), BE32(DISK_BLOCKS - 2001), 1}};
    assert_int_equal(get_be32(reply), 4 + sizeof expected);
    assert_memory_equal(reply + 8, expected, sizeof expected);
}

static void port_groups_gate_commands(void **state) {
    struct host *first = rig_host(rig, 0, 0, NULL), *second = rig_host(rig, 0, 1, NULL);
    const uint8_t *report = CDB(SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_PORT_GROUPS, [8] = 1);
    expect(set_port_group(first, 0, 2, PORT_STANDBY), GOOD);
    expect(test_ready(second, 0), SENSE_ACCESS_STATE_CHANGED);
    expect(write_block(second, 0, 0, 1), SENSE_STANDBY);
    expect(write_block(second, 1, 0, 1), GOOD);
    expect(write_block(first, 0, 0, 1), GOOD);
    expect(ask(second, 0, report), GOOD);
    const uint8_t expected[] = {BE32(24), 0,    0x8f,    BE16(1),       BE32(1), BE32(1),
                                2,        0x8f, BE16(2), BE32(0x10001), BE32(2)};
    assert_memory_equal(reply, expected, sizeof expected);

    block_disk_set_port_group(rig->disks[0], &(struct port_group_options){2, PORT_TRANSITIONING});
    expect(read_block(second, 0, 0), SENSE_TRANSITIONING);
    block_disk_set_port_group(rig->disks[0], &(struct port_group_options){2, PORT_UNAVAILABLE});
    expect(test_ready(first, 0), SENSE_ACCESS_STATE_CHANGED);
    expect(test_ready(second, 0), SENSE_ACCESS_STATE_CHANGED);
    expect(read_block(second, 0, 0), SENSE_UNAVAILABLE);
    expect(set_port_group(second, 0, 2, PORT_ACTIVE_NON_OPTIMIZED), GOOD);
    expect(read_block(second, 0, 0), GOOD);
}

static void hosts_hear_of_a_disk_that_leaves_returns_and_grows(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    rig_detach(rig, 0);
    assert_int_equal(rig->stores[0].flush_count, 1);
    expect(read_block(host, 0, 0), SENSE_OFFLINE);
    expect(ask(host, 0, CDB(SCSI_OP_INQUIRY, 0, 0, 0, 96)), GOOD);
    rig->stores[0].store.size_bytes /= 2;
    rig_attach(rig, 0);
    expect(test_ready(host, 0), SENSE_BECAME_READY);
    expect(test_ready(host, 0), SENSE_CAPACITY_CHANGED);
    expect(read_block(host, 0, DISK_BLOCKS - 1), SENSE_LBA_OUT_OF_RANGE);
    block_disk_grow(rig->disks[0], rig->stores[0].store.size_bytes *= 2);
    expect(test_ready(host, 0), SENSE_CAPACITY_CHANGED);
    expect(read_block(host, 0, DISK_BLOCKS - 1), GOOD);
}

static uint8_t sparse_byte(struct seeded *generator, unsigned rarity) {
    if (seeded_below(generator, rarity))
        return 0;
    return (uint8_t)(seeded_next(generator) >> (56 + seeded_below(generator, 8)));
}

static void read_only_host_cannot_change_write_protection(void **state) {
    struct disk_mapping lun = rig->luns[0];
    lun.read_only = true;
    struct disk_map map = {.entries = &lun, .count = 1};
    struct host *reader = rig_host(rig, 0, 0, &map), *writer = rig_host(rig, 1, 0, NULL);
    uint8_t protect[16] = {[4] = 0x0a, 10, 0x22, 0x10, 0x08, 0x40, 0, 0, 0xff, 0xff};
    expect(run(reader, 0, CDB(SCSI_OP_MODE_SELECT_6, 0x10, 0, 0, 16), SCSI_DATA_OUT, protect, 16),
           SENSE_WRITE_PROTECTED);
    expect(write_block(writer, 0, 0, 1), GOOD);
    host_close(reader);
}

/* Each supported command, with mostly small values in the fields that it evaluates. */
static void random_commands_are_answered_and_spare_read_only_disks(void **state) {
    rig->luns[1].read_only = true;
    memset(rig->stores[1].bytes, 0x5a, sizeof data);
    struct host *host = rig_host(rig, 0, 0, NULL);
    expect(ask(host, 0, CDB(SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_REPORT_OPCODES, [8] = 16)), GOOD);
    uint8_t listed[PAGE_BYTES];
    memcpy(listed, reply, sizeof listed);
    struct seeded generator = {3};
    for (unsigned round = 0; round < 15000; round++) {
        const uint8_t *entry = listed + 4 + 8 * seeded_below(&generator, get_be32(listed) / 8);
        expect(ask(host, 2, CDB(SCSI_OP_MAINTENANCE_IN, 0x0c, 3, entry[0], 0, entry[3], [9] = 99)),
               GOOD);
        uint8_t cdb[SCSI_CDB_BYTES] = {entry[0], entry[3]};
        for (unsigned i = entry[5] & 1 ? 2 : 1; i < entry[7]; i++)
            cdb[i] = reply[4 + i] & sparse_byte(&generator, i + 4 >= entry[7] ? 2 : 6);
        uint32_t length_bytes = BLOCK * seeded_below(&generator, 4);
        uint8_t *list = malloc(length_bytes + 1);
        for (size_t i = 0; i < length_bytes; i++)
            list[i] = sparse_byte(&generator, 8);
        host->first_bytes = seeded_below(&generator, 2 * BLOCK);
        enum scsi_direction direction = length_bytes ? 1 + seeded_below(&generator, 2) : 0;
        assert_int_not_equal(run(host, round % 2, cdb, direction, list, length_bytes), UNANSWERED);
        free(list);
        if (round % 500 == 0) /* or reservations would soon refuse most commands */
            manage(host, SCSI_LUN_RESET, 0, 0);
    }
    memset(data, 0x5a, sizeof data);
    assert_true(memcmp(rig->stores[1].bytes, data, sizeof data) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(store_sees_aligned_buffers_for_every_immediate_length),
        RIG_TEST(transfers_larger_than_the_pool_arrive_whole),
        RIG_TEST(full_and_failing_disks_say_so),
        RIG_TEST(writes_are_durable_when_asked),
        RIG_TEST(absent_lun_zero_leads_to_the_others),
        RIG_TEST(bad_fields_are_pointed_at),
        RIG_TEST(descriptor_sense_carries_the_same_facts),
        RIG_TEST(holes_are_made_and_reported),
        RIG_TEST(port_groups_gate_commands),
        RIG_TEST(hosts_hear_of_a_disk_that_leaves_returns_and_grows),
        RIG_TEST(read_only_host_cannot_change_write_protection),
        RIG_TEST(random_commands_are_answered_and_spare_read_only_disks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
