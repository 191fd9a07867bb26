/* The limits of a disk, at and just beyond the values in docs/reference/limits.md. */
#include "block/state/draft.h"
#include "unit/scsi/rig.h"

#include <errno.h>

static uint8_t list[256 * KIB + 2 * PAGE_BYTES], reply[64 * KIB];

static uint32_t send_list(struct host *host, const uint8_t *cdb, uint32_t length_bytes) {
    uint32_t outcome = run(host, 0, cdb, SCSI_DATA_OUT, list, length_bytes);
    memset(list, 0, sizeof list);
    return outcome;
}

/* ---- Commands of a given size ---- */

static uint32_t read_blocks(struct host *host, uint32_t count) {
    return run(host, 0, BLOCKS_CDB(SCSI_OP_READ_16, 0, 0, count), SCSI_DATA_IN, reply, PAGE_BYTES);
}

static uint32_t write_blocks(struct host *host, uint32_t count) {
    return send_list(host, BLOCKS_CDB(SCSI_OP_WRITE_16, 0, 0, count), PAGE_BYTES);
}

static uint32_t verify_blocks(struct host *host, uint32_t count) {
    return run(host, 0, BLOCKS_CDB(SCSI_OP_VERIFY_16, 0, 0, count), SCSI_NO_DATA, NULL, 0);
}

static uint32_t compare_blocks(struct host *host, uint32_t count) {
    return send_list(host, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, 0, count),
                     2 * count * rig->stores[0].store.block_bytes);
}

static uint32_t unmap(struct host *host, uint32_t range_count, uint32_t blocks_each) {
    uint32_t length_bytes = 8 + 16 * range_count;
    put_be16(list, length_bytes - 2);
    put_be16(list + 2, length_bytes - 8);
    for (size_t i = 0; i < range_count; i++)
        put_be32(list + 16 + 16 * i, blocks_each);
    return send_list(host, CDB(SCSI_OP_UNMAP, [7] = BE16(length_bytes)), length_bytes);
}

static uint32_t unmap_blocks(struct host *host, uint32_t count) {
    return unmap(host, 1, count);
}

static uint32_t unmap_ranges(struct host *host, uint32_t count) {
    return unmap(host, count, 1);
}

static uint32_t copy(struct host *host, uint32_t disk_count, uint32_t segment_count) {
    uint8_t *next = list + 16;
    put_be16(list + 2, 32 * disk_count);
    put_be32(list + 8, 28 * segment_count);
    for (uint32_t i = 0; i < disk_count; i++)
        next = mempcpy(next, (uint8_t[32]){0xe4, [4] = 1, 3, 0, 16, 0x60, 1}, 32);
    for (uint32_t i = 0; i < segment_count; i++)
        next = mempcpy(next, (uint8_t[28]){2, 0, 0, 24, [11] = 1, [27] = 1}, 28);
    return send_list(host, CDB(SCSI_OP_COPY_OUT, [10] = BE32(next - list)), next - list);
}

static uint32_t copy_disks(struct host *host, uint32_t count) {
    return copy(host, count, 1);
}

static uint32_t copy_segments(struct host *host, uint32_t count) {
    return copy(host, 1, count);
}

static uint32_t populate(struct host *host, uint32_t list_id, uint32_t range_count,
                         uint32_t blocks_each, uint32_t spare_bytes) {
    uint32_t length_bytes = 16 + 16 * range_count;
    put_be16(list, length_bytes - 2);
    put_be16(list + 14, length_bytes - 16);
    for (size_t i = 0; i < range_count; i++)
        put_be32(list + 24 + 16 * i, blocks_each);
    length_bytes += spare_bytes;
    return send_list(
        host,
        CDB(SCSI_OP_COPY_OUT, SCSI_ACTION_POPULATE_TOKEN, [6] = BE32(list_id), BE32(length_bytes)),
        length_bytes);
}

static uint32_t token_blocks(struct host *host, uint32_t count) {
    return populate(host, 1, 1, count, 0);
}

static uint32_t token_ranges(struct host *host, uint32_t count) {
    return populate(host, 1, count, 1, 0);
}

static uint32_t token_seconds(struct host *host, uint32_t seconds) {
    put_be32(list + 4, seconds);
    return populate(host, 1, 1, 1, 0);
}

static uint32_t list_bytes(struct host *host, uint32_t length_bytes) {
    return populate(host, 1, 1, 1, length_bytes - 32);
}

static uint32_t port_group_words(struct host *host, uint32_t count) {
    for (size_t i = 1; i < count; i++)
        put_be32(list + 4 * i, 1);
    return send_list(host,
                     CDB(SCSI_OP_MAINTENANCE_OUT, SCSI_ACTION_PORT_GROUPS, [6] = BE32(4 * count)),
                     4 * count);
}

/* ---- Tests ---- */

/* Disk 0 is far larger than its memory, so its store fails whatever gets as far as that. */
static void each_command_is_refused_just_beyond_its_limit(void **state) {
    static const struct {
        uint32_t (*attempt)(struct host *host, uint32_t size);
        uint32_t block_bytes, limit, at_limit, beyond;
    } rows[] = {
        {read_blocks, 512, GIB / 512, SENSE_READ_ERROR, SENSE_INVALID_CDB_FIELD},
        {write_blocks, 4096, GIB / 4096, SENSE_WRITE_ERROR, SENSE_INVALID_CDB_FIELD},
        {verify_blocks, 512, GIB / 512, SENSE_READ_ERROR, SENSE_INVALID_CDB_FIELD},
        {compare_blocks, 512, 255, SENSE_READ_ERROR, SENSE_INVALID_CDB_FIELD},
        {compare_blocks, 4096, 128 * KIB / 4096, SENSE_READ_ERROR, SENSE_INVALID_CDB_FIELD},
        {unmap_blocks, 512, 512 * MIB / 512, SENSE_WRITE_ERROR, SENSE_INVALID_PARAMETER},
        {unmap_ranges, 512, 256, SENSE_WRITE_ERROR, SENSE_INVALID_PARAMETER},
        {copy_disks, 512, 8, GOOD, SENSE_TOO_MANY_TARGETS},
        {copy_segments, 512, 64, GOOD, SENSE_TOO_MANY_SEGMENTS},
        {token_blocks, 512, 4 * GIB / 512, GOOD, SENSE_INVALID_PARAMETER},
        {token_ranges, 512, 64, GOOD, SENSE_TOO_MANY_SEGMENTS},
        {token_seconds, 512, 3600, GOOD, SENSE_INVALID_PARAMETER},
        {list_bytes, 512, 64 * KIB, GOOD, SENSE_PARAMETER_LIST_LENGTH},
        {port_group_words, 512, 4 * KIB / 4, GOOD, SENSE_PARAMETER_LIST_LENGTH},
    };
    struct test_store *store = &rig->stores[0];
    store->failure = EIO;
    for (size_t i = 0; i < array_length(rows); i++) {
        rig_detach(rig, 0);
        store->store.size_bytes = 8 * GIB;
        store->store.block_bytes = store->store.physical_block_bytes = rows[i].block_bytes;
        rig_attach(rig, 0);
        struct host *host = rig_host(rig, i, 0, NULL);
        uint32_t at_limit = rows[i].attempt(host, rows[i].limit);
        uint32_t beyond = rows[i].attempt(host, rows[i].limit + 1);
        if (at_limit != rows[i].at_limit || beyond != rows[i].beyond)
            fail_msg("row %zu gave %#x at its limit and %#x beyond", i, at_limit, beyond);
        host_close(host);
    }
}

static void a_long_list_of_extents_is_cut(void **state) {
    for (size_t lba = 0; lba < DISK_BLOCKS; lba += 2)
        rig->stores[0].is_mapped[lba] = true;
    expect(run(rig_host(rig, 0, 0, NULL), 0,
               BLOCKS_CDB(SCSI_OP_SERVICE_ACTION_IN_16, 0x12, 0, sizeof reply), SCSI_DATA_IN, reply,
               sizeof reply),
           GOOD);
    assert_int_equal(get_be32(reply), 4 + 255 * 16);
}

static void (*real_submit)(struct store_queue *queue, struct store_request *request);
static uint64_t submitted_bytes;

static void count_bytes(struct store_queue *queue, struct store_request *request) {
    submitted_bytes += request->length_bytes;
    request->offset_bytes = 0;
    real_submit(queue, request);
}

static void a_long_prefetch_is_cut(void **state) {
    struct test_store *store = &rig->stores[0];
    block_disk_grow(rig->disks[0], store->store.size_bytes = GIB);
    real_submit = store->queue.submit;
    store->queue.submit = count_bytes;
    expect(run(rig_host(rig, 0, 0, NULL), 0,
               BLOCKS_CDB(SCSI_OP_PREFETCH_16, 0, 0, 4 * MIB / BLOCK + 1), SCSI_NO_DATA, NULL, 0),
           GOOD);
    assert_int_equal(submitted_bytes, 4 * MIB);
}

static uint32_t ask_about(struct host *host, uint32_t list_id) {
    return run(host, 0,
               CDB(SCSI_OP_COPY_IN, SCSI_ACTION_ROD_TOKEN_INFORMATION, BE32(list_id), [12] = 16),
               SCSI_DATA_IN, reply, PAGE_BYTES);
}

static void the_oldest_copy_result_makes_way(void **state) {
    struct host *host = rig_host(rig, 0, 0, NULL);
    for (uint32_t list_id = 1; list_id <= 64 + 1; list_id++)
        expect(populate(host, list_id, 1, 1, 0), GOOD);
    expect(ask_about(host, 1), SENSE_INVALID_CDB_FIELD);
    expect(ask_about(host, 2), GOOD);
}

static void a_65th_running_copy_is_busy(void **state) {
    static struct request requests[64 + 1];
    struct host *host = &rig->hosts[0];
    host_open(host, rig->server,
              (struct scsi_session_options){.shard = &rig->shards[0],
                                            .target = &rig->target,
                                            .portal = &rig->portals[0],
                                            .luns = &rig->map,
                                            .protocol = PROTOCOL_ISCSI,
                                            .host_name = "host",
                                            .commands_max = 128});
    test_ready(host, 0);
    rig->stores[1].is_stalled = true;
    uint8_t copy_list[16 + 32 + 28] = {[3] = 32, [11] = 28, [16] = 0xe4, [20] = 1, 3,
                                       0,        16,        0x60,        1,        [48] = 2,
                                       0,        0,         24,          [59] = 1, [75] = 1};
    const uint8_t *cdb = CDB(SCSI_OP_COPY_OUT, [13] = sizeof copy_list);
    for (size_t i = 0; i <= 64; i++) {
        copy_list[0] = i;
        start(&requests[i], host, 0, cdb, SCSI_DATA_OUT, copy_list, sizeof copy_list);
        rig_run_until_idle();
        expect(requests[i].outcome, i < 64 ? UNANSWERED : SCSI_STATUS_BUSY << 24);
    }
    store_resume(&rig->stores[1]);
    for (size_t i = 0; i < 64; i++)
        expect(finish(&requests[i]), GOOD);
    expect(run(host, 0, cdb, SCSI_DATA_OUT, copy_list, sizeof copy_list), GOOD);
}

static void ports_beyond_a_groups_limit_are_omitted(void **state) {
    static struct catalog_portal portals[255 + 1];
    for (size_t i = 0; i < array_length(portals); i++)
        portals[i] = (struct catalog_portal){.relative_port = i + 1, .port_group = 1};
    rig->target.portals = portals;
    rig->target.portal_count = array_length(portals);
    expect(run(rig_host(rig, 0, 0, NULL), 0,
               CDB(SCSI_OP_MAINTENANCE_IN, SCSI_ACTION_PORT_GROUPS, [8] = 16), SCSI_DATA_IN, reply,
               PAGE_BYTES),
           GOOD);
    assert_int_equal(reply[4 + 7], 255);
    assert_int_equal(get_be32(reply), 8 + 255 * 4);
}

static void shared_state_has_a_limit_of_port_groups(void **state) {
    static struct draft draft;
    for (uint16_t id = 1; id <= 256 + 1; id++)
        assert_int_equal(draft_set_group(&draft, &(struct group_state){.id = id}), id <= 256);
    assert_true(draft_set_group(&draft, &(struct group_state){.id = 1}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(each_command_is_refused_just_beyond_its_limit),
        RIG_TEST(a_long_list_of_extents_is_cut),
        RIG_TEST(a_long_prefetch_is_cut),
        RIG_TEST(the_oldest_copy_result_makes_way),
        RIG_TEST(a_65th_running_copy_is_busy),
        RIG_TEST(ports_beyond_a_groups_limit_are_omitted),
        cmocka_unit_test(shared_state_has_a_limit_of_port_groups),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
