/* Snapshots, with the test as their copier. */
#include "base/random.h"
#include "block/snapshot.h"
#include "unit/scsi/rig.h"

#define DISK_BYTES ((uint64_t)DISK_BLOCKS * BLOCK)
#define STEP_BYTES (128 * KIB)

struct copier {
    struct block_snapshot *snapshot;
    uint64_t copied_bytes;
    uint8_t expected[DISK_BYTES], copy[DISK_BYTES];
};

static struct copier copiers[2];

static void set_flag(void *flag, int code) {
    *(bool *)flag = true;
}

static void begin(struct copier *copier, uint64_t size_bytes) {
    bool is_done = false;
    memset(copier, 0, sizeof *copier);
    copier->snapshot =
        block_snapshot_begin(rig->disks[0], rig->shards, size_bytes, set_flag, &is_done);
    rig_await(&is_done);
    memcpy(copier->expected, rig->stores[0].bytes, size_bytes);
}

static void end(struct copier *copier) {
    bool is_done = false;
    block_snapshot_end(copier->snapshot, set_flag, &is_done);
    rig_await(&is_done);
}

/* Hosts get a turn between the copier's choice of a range and its read. */
static bool step(struct copier *copier) {
    struct byte_range range = block_snapshot_next(copier->snapshot, STEP_BYTES, &(bool){false});
    rig_run_until_idle();
    memcpy(copier->copy + range.offset_bytes, rig->stores[0].bytes + range.offset_bytes,
           range.length_bytes);
    copier->copied_bytes += range.length_bytes;
    if (range.length_bytes)
        block_snapshot_release(copier->snapshot, range);
    return range.length_bytes > 0;
}

static void a_write_waits_only_for_its_own_part(void **state) {
    struct host *host = rig_host(rig, 1, 0, NULL);
    struct request write;
    begin(copiers, DISK_BYTES);
    start_write(&write, host, 0, 5000);
    expect(read_block(host, 0, 5000), GOOD);
    assert_false(write.is_released);
    step(copiers);
    assert_int_equal(copiers->copied_bytes, 64 * KIB);
    step(copiers);
    expect(write.outcome, GOOD);
    assert_int_equal(copiers->copy[5000 * BLOCK], 0);
    expect(write_block(host, 0, 5001, 1), GOOD);
    end(copiers);
}

static void write_somewhere(struct request *request, struct host *host, struct seeded *generator) {
    static uint8_t bytes[2 * MIB];
    uint32_t count = 1 + seeded_next(generator) % (seeded_next(generator) % 16 ? 16 : 4096);
    uint64_t lba = seeded_next(generator) % (DISK_BLOCKS - count + 1);
    memset(bytes, (int)seeded_next(generator), sizeof bytes);
    if (seeded_next(generator) % 4)
        start(request, host, 0, BLOCKS_CDB(SCSI_OP_WRITE_16, 0, lba, count), SCSI_DATA_OUT, bytes,
              count * BLOCK);
    else
        start(request, host, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 0, lba, count), SCSI_DATA_OUT,
              bytes, BLOCK);
}

static void keep_writing(struct request *requests, size_t count, struct seeded *generator) {
    for (size_t i = 0; i < count; i++)
        if (!requests[i].host || requests[i].is_released)
            write_somewhere(&requests[i], &rig->hosts[i % 2], generator);
}

static void overlapping_snapshots_end_and_are_exact_under_constant_writes(void **state) {
    rig_host(rig, 0, 0, NULL);
    rig_host(rig, 1, 0, NULL);
    for (uint64_t seed = 1; seed <= 6; seed++) {
        struct seeded generator = {seed};
        struct request requests[4] = {0};
        uint64_t size_bytes = DISK_BYTES - seed % 3 * 5 * BLOCK;
        fill_randomly(rig->stores[0].bytes, DISK_BYTES, seed);
        begin(&copiers[0], size_bytes);
        for (unsigned i = 0; i < 10; i++) {
            keep_writing(requests, 4, &generator);
            step(&copiers[0]);
        }
        begin(&copiers[1], size_bytes);
        for (bool has_more = true; has_more;) {
            keep_writing(requests, 4, &generator);
            has_more = step(&copiers[0]);
            has_more |= step(&copiers[1]);
        }
        for (unsigned i = 0; i < 4; i++)
            expect(finish(&requests[i]), GOOD);
        for (struct copier *copier = copiers; copier < copiers + 2; copier++) {
            assert_int_equal(copier->copied_bytes, size_bytes);
            assert_true(memcmp(copier->copy, copier->expected, DISK_BYTES) == 0);
            end(copier);
        }
    }
}

static void a_copier_that_hangs_loses_its_snapshot_and_fails_no_write(void **state) {
    struct host *host = rig_host(rig, 1, 0, NULL);
    begin(copiers, DISK_BYTES);
    rig_pass(60 * SECOND_NS);
    assert_false(block_snapshot_is_abandoned(copiers->snapshot));
    start_write(&host->last, host, 0, 0);
    rig_pass(SNAPSHOT_PATIENCE_NS - SECOND_NS / 2);
    assert_false(host->last.is_released);
    rig_pass(SECOND_NS);
    expect(host->last.outcome, GOOD);
    assert_true(block_snapshot_is_abandoned(copiers->snapshot));
    end(copiers);
}

static void ending_early_lets_the_writes_go(void **state) {
    struct host *host = rig_host(rig, 1, 0, NULL);
    begin(copiers, DISK_BYTES);
    start_write(&host->last, host, 0, 0);
    end(copiers);
    expect(finish(&host->last), GOOD);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_write_waits_only_for_its_own_part),
        RIG_TEST(overlapping_snapshots_end_and_are_exact_under_constant_writes),
        RIG_TEST(a_copier_that_hangs_loses_its_snapshot_and_fails_no_write),
        RIG_TEST(ending_early_lets_the_writes_go),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
