/* Every I/O command, on each kind of store and over both data movers. */
#include "base/random.h"
#include "support/nvme_host.h"

#include <errno.h>

enum { BLOCK = RAW_BLOCK_BYTES, DISK_BLOCKS = NVME_RIG_DISK_BYTES / BLOCK };

static uint8_t written[8 * MIB], read_back[8 * MIB];

#define STORE (&nvme_rig->stores[0])

static void round_trip(struct raw_queue *io, uint64_t lba, uint32_t length_bytes) {
    static uint64_t seed;
    fill_seeded(written, length_bytes, ++seed);
    expect_success(raw_run(raw_io(io, NVME_WRITE, 1, lba, written, length_bytes)));
    assert_true(memcmp(STORE->bytes + lba * BLOCK, written, length_bytes) == 0);
    expect_success(raw_run(raw_io(io, NVME_READ, 1, lba, read_back, length_bytes)));
    assert_true(memcmp(read_back, written, length_bytes) == 0);
}

static struct raw_command *with_control(struct raw_command *command, uint16_t control) {
    put_le16(command->entry + NVME_IO_CONTROL, control);
    return command;
}

static uint8_t ranges[256 * NVME_RANGE_BYTES];

static void set_range(size_t index, uint64_t lba, uint32_t block_count) {
    put_le64(ranges + index * NVME_RANGE_BYTES + NVME_RANGE_LBA, lba);
    put_le32(ranges + index * NVME_RANGE_BYTES + NVME_RANGE_BLOCKS, block_count);
}

static struct raw_command *deallocate(struct raw_queue *io, uint32_t count, uint32_t list_bytes) {
    struct raw_command *command = raw_command(io, NVME_DATASET_MANAGEMENT, 1, ranges, list_bytes);
    return raw_dword(raw_dword(command, 10, count - 1), 11, NVME_DATASET_DEALLOCATE);
}

/* The store was all ones. */
static void expect_zeroed_blocks(uint64_t lba, uint32_t block_count) {
    assert_true(is_zeroed(STORE->bytes + lba * BLOCK, (size_t)block_count * BLOCK));
    assert_int_equal(STORE->bytes[lba * BLOCK - 1], 1);
    assert_int_equal(STORE->bytes[(lba + block_count) * BLOCK], 1);
}

/* ---- Each command ---- */

static void reads_and_writes_of_every_size_keep_their_data(void **state) {
    static const uint32_t sizes[] = {BLOCK,     4 * KIB,     16 * KIB,    16 * KIB + BLOCK,
                                     128 * KIB, MIB - BLOCK, MIB + BLOCK, 4 * MIB + BLOCK};
    struct raw_queue *hosts[] = {
        raw_host(NULL, NULL),
        raw_host(RAW(.shard = 1, .avoids_capsule_data = true, .without_flow_control = true,
                     .header_digest = true, .data_digest = true, .invalidates = true),
                 NULL)};
    for (size_t i = 0; i < 2 * array_length(sizes); i++)
        round_trip(hosts[i % 2], 3 * i, sizes[i / 2]);
    round_trip(hosts[0], DISK_BLOCKS - 1, BLOCK);
}

static void full_queues_of_mixed_commands_all_complete(void **state) {
    enum { SLOT_BYTES = 32 * KIB, QUEUES = 2, DEPTH_MAX = 128 };
    struct raw_queue *admin = raw_admin(NULL);
    struct raw_queue *queues[] = {raw_io_queue(admin, 1, 0), raw_io_queue(admin, 2, 1)};
    struct raw_command *commands[QUEUES * DEPTH_MAX];
    size_t count = QUEUES * (queues[0]->entries - 1);
    fill_seeded(written, count * SLOT_BYTES, 1);
    for (size_t round = 0; round < 3; round++) {
        for (size_t i = 0; i < count; i++) {
            uint8_t opcode = (uint8_t[]){NVME_WRITE, NVME_READ, NVME_COMPARE}[round];
            uint8_t *data = (opcode == NVME_READ ? read_back : written) + i * SLOT_BYTES;
            commands[i] = raw_post(raw_io(queues[i % QUEUES], opcode, 1, i * SLOT_BYTES / BLOCK,
                                          data, (i * 7 % 64 + 1) * BLOCK));
        }
        for (size_t i = 0; i < count; i++) {
            expect_success(raw_finish(commands[i]));
            assert_true(memcmp(commands[i]->data, STORE->bytes + i * SLOT_BYTES,
                               commands[i]->data_bytes) == 0);
        }
    }
}

static void compare_finds_any_difference_and_writes_nothing(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    for (uint32_t length_bytes = BLOCK; length_bytes <= 2 * MIB; length_bytes *= 64) {
        round_trip(io, 5, length_bytes);
        expect_success(raw_run(raw_io(io, NVME_COMPARE, 1, 5, written, length_bytes)));
        for (size_t at = 0; at < length_bytes; at += length_bytes - 1) {
            written[at] ^= 1;
            expect_status(raw_run(raw_io(io, NVME_COMPARE, 1, 5, written, length_bytes)),
                          NVME_COMPARE_FAILED);
            assert_false(io->last->may_retry);
            written[at] ^= 1;
        }
        assert_true(memcmp(STORE->bytes + 5 * BLOCK, written, length_bytes) == 0);
    }
}

static void write_zeroes_clears_exactly_its_blocks(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    for (unsigned control = 0; control <= NVME_IO_DEALLOCATE; control += NVME_IO_DEALLOCATE) {
        for (uint32_t count = 1; count < DISK_BLOCKS; count *= 101) {
            memset(STORE->bytes, 1, (count + 4) * BLOCK);
            expect_success(raw_run(
                with_control(raw_io(io, NVME_WRITE_ZEROES, 1, 3, NULL, count * BLOCK), control)));
            expect_zeroed_blocks(3, count);
        }
    }
}

static void a_disk_that_cannot_discard_ignores_deallocation(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1)[NVME_NS_DLFEAT], 0);
    STORE->bytes[0] = 1;
    set_range(0, 0, 8);
    expect_success(raw_run(deallocate(io, 1, NVME_RANGE_BYTES)));
    assert_int_equal(STORE->bytes[0], 1);
}

static void deallocation_goes_by_the_count_of_ranges(void **state) {
    struct raw_queue *admin, *io = raw_host(NULL, &admin);
    assert_int_equal(raw_identify(admin, NVME_IDENTIFY_NAMESPACE, 1)[NVME_NS_DLFEAT], 0x09);
    memset(STORE->bytes, 1, 2 * MIB);
    for (size_t i = 0; i < 256; i++)
        set_range(i, 1 + 16 * i, i % 15);
    expect_success(raw_run(raw_dword(deallocate(io, 3, sizeof ranges), 11, 0x03))); /* only hints */
    assert_int_equal(STORE->bytes[17 * BLOCK], 1);
    expect_success(raw_run(deallocate(io, 3, sizeof ranges))); /* as Linux sends it */
    expect_zeroed_blocks(33, 2);
    assert_int_equal(STORE->bytes[49 * BLOCK], 1);
    expect_success(raw_run(raw_describe(deallocate(io, 256, sizeof ranges), false)));
    for (size_t i = 0; i < 256; i++)
        expect_zeroed_blocks(1 + 16 * i, i % 15);
}

/* ---- Refusals ---- */

static void a_range_past_the_end_changes_nothing(void **state) {
    static const uint8_t opcodes[] = {NVME_READ, NVME_WRITE, NVME_COMPARE, NVME_WRITE_ZEROES};
    static const uint64_t lbas[] = {DISK_BLOCKS - 1, DISK_BLOCKS, UINT64_MAX, UINT64_C(1) << 55};
    struct raw_queue *io = raw_host(NULL, NULL);
    STORE->bytes[0] = STORE->bytes[NVME_RIG_DISK_BYTES - 1] = 1;
    memset(written, 0, 2 * BLOCK);
    for (size_t i = 0; i < array_length(lbas); i++) {
        for (size_t j = 0; j < array_length(opcodes); j++) {
            uint8_t *data = opcodes[j] == NVME_WRITE_ZEROES ? NULL : written;
            expect_status(raw_run(raw_io(io, opcodes[j], 1, lbas[i], data, 2 * BLOCK)),
                          NVME_LBA_OUT_OF_RANGE);
            assert_false(io->last->may_retry);
        }
        set_range(0, 0, 8);
        set_range(1, lbas[i], 2);
        expect_status(raw_run(deallocate(io, 2, 32)), NVME_LBA_OUT_OF_RANGE);
    }
    assert_true(STORE->bytes[0] == 1 && STORE->bytes[NVME_RIG_DISK_BYTES - 1] == 1);
}

static void a_namespace_that_the_host_does_not_have_is_refused(void **state) {
    static const uint32_t nsids[] = {0, 4, 0x10001, NVME_ALL_NAMESPACES};
    struct raw_queue *io = raw_host(NULL, NULL);
    for (size_t i = 0; i < array_length(nsids); i++) {
        expect_status(raw_write_block(io, nsids[i], 0, 1), NVME_INVALID_NAMESPACE);
        expect_status(raw_read_block(io, nsids[i], 0), NVME_INVALID_NAMESPACE);
    }
    assert_int_equal(STORE->bytes[0], 0);
}

static void a_read_only_namespace_refuses_every_change(void **state) {
    nvme_rig->namespaces[0].read_only = true;
    nvme_rig_apply(nvme_rig);
    struct raw_queue *io = raw_host(NULL, NULL);
    memset(STORE->bytes, 1, 4 * KIB);
    set_range(0, 0, 8);
    expect_status(raw_write_block(io, 1, 0, 2), NVME_WRITE_PROTECTED);
    assert_false(io->last->may_retry);
    expect_status(raw_run(raw_io(io, NVME_WRITE_ZEROES, 1, 0, NULL, BLOCK)), NVME_WRITE_PROTECTED);
    expect_status(raw_run(deallocate(io, 1, NVME_RANGE_BYTES)), NVME_WRITE_PROTECTED);
    expect_success(raw_run(raw_io(io, NVME_COMPARE, 1, 0, memset(written, 1, 4 * KIB), 4 * KIB)));
    expect_success(raw_run(raw_command(io, NVME_FLUSH, 1, NULL, 0)));
}

static void a_failing_store_fails_each_command_and_no_connection(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    STORE->failure = EIO;
    expect_status(raw_run(raw_io(io, NVME_READ, 1, 0, read_back, 2 * MIB)), NVME_READ_ERROR);
    expect_status(raw_run(raw_io(io, NVME_WRITE, 1, 0, written, 2 * MIB)), NVME_WRITE_FAULT);
    expect_status(raw_run(raw_io(io, NVME_COMPARE, 1, 0, written, BLOCK)), NVME_READ_ERROR);
    expect_status(raw_run(raw_io(io, NVME_WRITE_ZEROES, 1, 0, NULL, BLOCK)), NVME_WRITE_FAULT);
    STORE->failure = ENOSPC;
    expect_status(raw_write_block(io, 1, 0, 1), NVME_CAPACITY_EXCEEDED);
    STORE->failure = 0;
    round_trip(io, 0, MIB);
    STORE->failure = EIO;
    expect_status(raw_run(raw_command(io, NVME_FLUSH, 1, NULL, 0)), NVME_WRITE_FAULT);
    assert_int_not_equal(raw_run(raw_command(io, NVME_FLUSH, NVME_ALL_NAMESPACES, NULL, 0)), 0);
}

/* ---- Durability ---- */

static void prepare_cache(struct nvme_rig *rig, unsigned index,
                          struct block_disk_options *options) {
    options->write_cache = WRITE_CACHE_ON;
}

static unsigned sync_count(void) {
    return STORE->durable_count + STORE->counts[STORE_FLUSH];
}

/* The last that the command asks of the store makes it durable, and it waits for that. */
static void expect_durable(struct raw_command *command) {
    unsigned count_before = sync_count();
    STORE->is_held = true;
    raw_post(command);
    for (nvme_settle(); STORE->held_count; nvme_settle()) {
        assert_false(command->is_done);
        watched_store_release_one(STORE, 0);
    }
    STORE->is_held = false;
    expect_success(raw_finish(command));
    assert_true(sync_count() > count_before);
}

static void fua_and_flush_reach_the_store(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    round_trip(io, 0, 64 * KIB);
    assert_int_equal(sync_count(), 0);
    expect_durable(with_control(raw_io(io, NVME_WRITE, 1, 0, written, BLOCK), NVME_IO_FUA));
    expect_durable(with_control(raw_io(io, NVME_WRITE, 1, 0, written, 2 * MIB), NVME_IO_FUA));
    expect_durable(with_control(raw_io(io, NVME_WRITE_ZEROES, 1, 0, NULL, MIB), NVME_IO_FUA));
    round_trip(io, 0, BLOCK);
    expect_durable(with_control(raw_io(io, NVME_READ, 1, 0, read_back, BLOCK), NVME_IO_FUA));
    round_trip(io, 0, BLOCK);
    expect_durable(raw_command(io, NVME_FLUSH, 1, NULL, 0));
}

static void a_flush_of_all_namespaces_reaches_each_store(void **state) {
    struct raw_queue *admin, *writer = raw_host(NULL, &admin), *io = raw_io_queue(admin, 2, 1);
    unsigned support = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0)[NVME_CTRL_VWC] >> 1;
    for (uint32_t nsid = 1; nsid <= NVME_RIG_DISKS; nsid++)
        expect_success(raw_write_block(writer, nsid, 0, 1));
    expect_status(raw_run(raw_command(io, NVME_FLUSH, NVME_ALL_NAMESPACES, NULL, 0)),
                  support == 3 ? NVME_SUCCESS : NVME_INVALID_NAMESPACE);
    for (size_t i = 0; i < NVME_RIG_DISKS; i++)
        assert_int_equal(nvme_rig->stores[i].counts[STORE_FLUSH], support == 3);
}

static void writes_are_durable_until_the_host_shows_that_it_flushes(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    expect_durable(raw_io(io, NVME_WRITE, 1, 0, written, BLOCK));
    expect_success(raw_run(raw_command(io, NVME_FLUSH, 1, NULL, 0)));
    unsigned count_before = sync_count();
    round_trip(io, 0, BLOCK);
    assert_int_equal(sync_count(), count_before);
}

/* ---- TCP ---- */

static void pdus_may_be_cut_anywhere(void **state) {
    for (unsigned digests = 0; digests < 4; digests++) {
        struct raw_queue *io = raw_host(
            RAW(.header_digest = digests & 1, .data_digest = digests & 2, .host_data_bytes = 300),
            NULL);
        for (size_t cut = 1; cut < 620; cut += cut < 90 || cut > 575 ? 1 : 97) {
            io->fragment_bytes = cut;
            io->options.avoids_capsule_data = false;
            round_trip(io, cut, BLOCK);
            io->options.avoids_capsule_data = true;
            round_trip(io, cut, BLOCK);
        }
    }
}

static void the_controller_aligns_its_data_as_the_host_asks(void **state) {
    for (unsigned alignment = 0; alignment <= NVME_PDU_ALIGNMENT_MAX; alignment++) {
        struct raw_queue *io = raw_host(
            RAW(.alignment = alignment, .header_digest = alignment % 3, .data_digest = true), NULL);
        round_trip(io, 0, 300 * KIB);
    }
}

static void the_data_of_several_writes_may_be_interleaved(void **state) {
    enum { WRITES = 8, WRITE_BYTES = 32 * KIB };
    struct raw_queue *io = raw_host(RAW(.data_digest = true), NULL);
    struct raw_command *writes[WRITES];
    struct seeded random = {1};
    fill_seeded(written, WRITES * WRITE_BYTES, 2);
    for (size_t i = 0; i < WRITES; i++) {
        writes[i] = raw_io(io, NVME_WRITE, 1, i * WRITE_BYTES / BLOCK, written + i * WRITE_BYTES,
                           WRITE_BYTES);
        raw_post(writes[i])->withholds = true;
    }
    for (int step = 0; step < 1000; step++) {
        struct raw_command *write = writes[seeded_next(&random) % WRITES];
        uint32_t wanted_bytes = write->asked_bytes - write->moved_bytes;
        if (wanted_bytes)
            raw_tcp_send_data(write, min32(wanted_bytes, 4 + seeded_next(&random) % 1000 * 4));
        if (step % 3 == 0)
            nvme_settle();
    }
    for (size_t i = 0; i < WRITES; i++)
        expect_success(raw_finish(writes[i]));
    assert_true(memcmp(STORE->bytes, written, WRITES * WRITE_BYTES) == 0);
}

static void a_digest_matches_though_the_blocks_change_before_they_are_sent(void **state) {
    struct raw_queue *reader = raw_host(RAW(.data_digest = true), NULL);
    struct raw_queue *writer = raw_host(RAW(.host = RAW_OTHER_HOST), NULL);
    reader->is_deaf = true;
    struct raw_command *read = raw_post(raw_io(reader, NVME_READ, 1, 0, written + 4 * MIB, MIB));
    nvme_settle();
    round_trip(writer, 0, MIB);
    reader->is_deaf = false;
    expect_success(raw_finish(read));
}

static void a_host_that_pauses_its_reading_gets_every_reply(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    struct raw_command *reads[127];
    fill_seeded(STORE->bytes, sizeof read_back, 3);
    io->is_deaf = true;
    for (size_t i = 0; i < array_length(reads); i++)
        reads[i] = raw_post(raw_io(io, NVME_READ, 1, i * 128, read_back + i * 64 * KIB, 64 * KIB));
    nvme_pass(3 * SECOND_NS);
    io->is_deaf = false;
    for (size_t i = 0; i < array_length(reads); i++)
        expect_success(raw_finish(reads[i]));
    assert_true(memcmp(STORE->bytes, read_back, array_length(reads) * 64 * KIB) == 0);
}

static void a_queue_works_again_after_it_was_idle(void **state) {
    struct raw_queue *io = raw_host(NULL, NULL);
    round_trip(io, 0, MIB);
    nvme_pass(120 * SECOND_NS);
    size_t idle_bytes = memory_budget_report(nvme_rig->budget).borrowed_bytes;
    round_trip(io, 0, BLOCK);
    round_trip(io, 0, 4 * MIB);
    assert_int_equal(idle_bytes, 0);
}

#define ON_STORE(function, name, kind)                      \
    NVME_TEST_WITH(function, " on " name, .store = (kind)), \
        NVME_TEST_WITH(function, " on " name " and RDMA", .store = (kind), .is_rdma = true)
#define ON_EVERY_STORE(function) \
    ON_STORE(function, "RAM", WATCHED_RAM), ON_STORE(function, "a file", WATCHED_FILE)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_STORE(reads_and_writes_of_every_size_keep_their_data),
        ON_EVERY_STORE(full_queues_of_mixed_commands_all_complete),
        ON_EVERY_STORE(compare_finds_any_difference_and_writes_nothing),
        ON_EVERY_STORE(write_zeroes_clears_exactly_its_blocks),
        ON_STORE(a_disk_that_cannot_discard_ignores_deallocation, "RAM", WATCHED_RAM),
        ON_STORE(deallocation_goes_by_the_count_of_ranges, "a file", WATCHED_FILE),
        NVME_TESTS(a_range_past_the_end_changes_nothing),
        NVME_TESTS(a_namespace_that_the_host_does_not_have_is_refused),
        NVME_TESTS(a_read_only_namespace_refuses_every_change),
        NVME_TESTS(a_failing_store_fails_each_command_and_no_connection),
        NVME_TEST_WITH(fua_and_flush_reach_the_store, "", .prepare_disk = prepare_cache),
        NVME_TEST_WITH(fua_and_flush_reach_the_store, " on RDMA", .is_rdma = true,
                       .prepare_disk = prepare_cache),
        NVME_TEST_WITH(a_flush_of_all_namespaces_reaches_each_store, "",
                       .prepare_disk = prepare_cache),
        NVME_TESTS(writes_are_durable_until_the_host_shows_that_it_flushes),
        NVME_TEST(pdus_may_be_cut_anywhere),
        NVME_TEST_WITH(pdus_may_be_cut_anywhere, " on RAM", .store = WATCHED_RAM),
        NVME_TEST_WITH(the_controller_aligns_its_data_as_the_host_asks, "", .store = WATCHED_RAM),
        NVME_TEST(the_data_of_several_writes_may_be_interleaved),
        NVME_TEST_WITH(a_digest_matches_though_the_blocks_change_before_they_are_sent, "",
                       .store = WATCHED_RAM),
        NVME_TEST(a_host_that_pauses_its_reading_gets_every_reply),
        NVME_TEST_WITH(a_host_that_pauses_its_reading_gets_every_reply, " on RAM",
                       .store = WATCHED_RAM),
        NVME_TEST_WITH(a_queue_works_again_after_it_was_idle, "", .memory_limit_bytes = 64 * MIB),
        NVME_TEST_WITH(a_queue_works_again_after_it_was_idle, " on RDMA", .is_rdma = true,
                       .memory_limit_bytes = 64 * MIB),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
