/* EXTENDED COPY and token copy, and each way in which they are refused. */
#include "block/state/disk_state.h"
#include "unit/scsi/rig.h"

#include <errno.h>

enum { TOKEN_BYTES = 512, DELETE_TOKEN = 2 };

static uint8_t reply[PAGE_BYTES], token[TOKEN_BYTES], before[DISK_BLOCKS * BLOCK];

static uint8_t *block_at(unsigned disk, uint64_t lba) {
    return rig->stores[disk].bytes + lba * BLOCK;
}

static struct host *copying_host(const struct disk_map *luns) {
    fill_randomly(before, sizeof before, 1);
    memcpy(block_at(0, 0), before, sizeof before);
    return rig_host(rig, 0, 0, luns);
}

static void expect_copied(unsigned disk, uint64_t lba, uint64_t from_lba, size_t block_count) {
    assert_true(memcmp(block_at(disk, lba), before + from_lba * BLOCK, block_count * BLOCK) == 0);
}

static void expect_untouched(unsigned disk) {
    assert_null(memchr(rig->stores[disk].is_mapped, true, DISK_BLOCKS));
}

/* Sent to LUN 2, so that neither end is the LUN that the command names. */
static void start_copy(struct request *request, struct host *host, unsigned from, uint64_t from_lba,
                       unsigned to, uint64_t to_lba, uint16_t count) {
    static uint8_t list[108];
    const uint8_t segment[] = {2, 0, 0, 24, 0, 0, 0, 1, BE32(count), BE64(from_lba), BE64(to_lba)};
    memcpy(list, (uint8_t[16]){7, 0, 0, 64, [11] = 28}, 16);
    memcpy(list + 16, (uint8_t[32]){0xe4, [4] = 1, 3, 0, 16, 0x60, from, [30] = 2}, 32);
    memcpy(list + 48, (uint8_t[32]){0xe4, [4] = 1, 3, 0, 16, 0x60, to, [30] = 2}, 32);
    memcpy(list + 80, segment, sizeof segment);
    start(request, host, 2, CDB(SCSI_OP_COPY_OUT, [13] = 108), SCSI_DATA_OUT, list, 108);
}

static uint32_t copy(struct host *host, unsigned from, uint64_t from_lba, unsigned to,
                     uint64_t to_lba, uint16_t count) {
    start_copy(&host->last, host, from, from_lba, to, to_lba, count);
    return finish(&host->last);
}

static void ask_about(struct host *host, unsigned lun, unsigned action) {
    expect(run(host, lun, CDB(SCSI_OP_COPY_IN, action, BE32(7), [12] = 16), SCSI_DATA_IN, reply,
               sizeof reply),
           GOOD);
}

/* For blocks 100 to 1099 and then 3000 to 3009 of disk 0. */
static void populate(struct host *host) {
    uint8_t list[48] = {0, 46, [15] = 32, BE64(100), BE32(1000), BE32(0), BE64(3000), BE32(10)};
    expect(run(host, 0, CDB(SCSI_OP_COPY_OUT, SCSI_ACTION_POPULATE_TOKEN, [9] = 7, [13] = 48),
               SCSI_DATA_OUT, list, sizeof list),
           GOOD);
    ask_about(host, 0, SCSI_ACTION_ROD_TOKEN_INFORMATION);
    assert_int_equal(get_be64(reply + 16), 1010);
    assert_int_equal(get_be32(reply + 32), 2 + TOKEN_BYTES);
    memcpy(token, reply + 38, TOKEN_BYTES);
}

/* To block 0 of LUN 1. */
static void start_use(struct request *request, struct host *host, uint64_t skipped, uint32_t count,
                      uint8_t flags) {
    static uint8_t list[552];
    memcpy(list, (uint8_t[552]){BE16(550), flags, [8] = BE64(skipped), [535] = 16}, 552);
    memcpy(list + 16, token, TOKEN_BYTES);
    put_be32(list + 544, count);
    start(request, host, 1,
          CDB(SCSI_OP_COPY_OUT, SCSI_ACTION_WRITE_USING_TOKEN, [9] = 7, BE32(552)), SCSI_DATA_OUT,
          list, sizeof list);
}

static uint32_t use_token(struct host *host, uint64_t skipped, uint32_t count, uint8_t flags) {
    start_use(&host->last, host, skipped, count, flags);
    return finish(&host->last);
}

static void expect_both_refused(struct host *host, uint32_t copy_outcome, uint32_t token_outcome) {
    expect(copy(host, 0, 0, 1, 0, 8), copy_outcome);
    expect(use_token(host, 0, 8, 0), token_outcome);
    expect_untouched(1);
}

static void reserve(unsigned lun, unsigned type) {
    struct host *holder = rig_host(rig, 5, 0, NULL);
    expect(reserve_out(holder, lun, SCSI_ACTION_REGISTER, 0, 0, 1, 0), GOOD);
    expect(reserve_out(holder, lun, SCSI_ACTION_RESERVE, type, 1, 0, 0), GOOD);
}

static void copies_cross_disks_and_survive_overlap(void **state) {
    struct host *host = copying_host(NULL);
    expect(copy(host, 0, 5, 1, 9, 3000), GOOD);
    expect_copied(1, 9, 5, 3000);
    ask_about(host, 2, SCSI_ACTION_COPY_STATUS_LID4);
    assert_int_equal(reply[5], 1);
    assert_int_equal(get_be64(reply + 16), 3000);
    expect(copy(host, 0, 0, 0, 100, 3000), GOOD);
    expect_copied(0, 100, 0, 3000);
    expect(copy(host, 0, 100, 0, 7, 3000), GOOD);
    expect_copied(0, 7, 0, 3000);
}

static void copy_stays_within_both_disks(void **state) {
    struct host *host = copying_host(NULL);
    expect(copy(host, 0, DISK_BLOCKS - 1, 1, 0, 2), SENSE_COPY_ABORTED);
    expect(copy(host, 0, 0, 1, UINT64_MAX, 2), SENSE_COPY_ABORTED);
    expect_untouched(1);
    ask_about(host, 2, SCSI_ACTION_COPY_STATUS_LID4);
    assert_int_equal(reply[5], 2);
    assert_int_equal(scsi_sense_parse(reply + 32, reply[14]), SENSE_COPY_ABORTED);
}

static void unmapped_disks_cannot_be_reached(void **state) {
    populate(copying_host(NULL));
    struct host *host = rig_host(rig, 1, 0, &(struct disk_map){rig->luns + 1, 2});
    expect_both_refused(host, SENSE_COPY_TARGET_UNREACHABLE, SENSE_TOKEN_UNKNOWN);
    expect(copy(host, 1, 0, 0, 0, 8), SENSE_COPY_TARGET_UNREACHABLE);
    expect_untouched(0);
}

static void read_only_destination_is_refused(void **state) {
    rig->luns[0].read_only = rig->luns[1].read_only = true;
    struct host *host = copying_host(NULL);
    populate(host);
    expect_both_refused(host, SENSE_WRITE_PROTECTED, SENSE_WRITE_PROTECTED);
    expect(copy(host, 0, 0, 2, 0, 8), GOOD);
}

static void reserved_source_is_refused(void **state) {
    struct host *host = copying_host(NULL);
    populate(host);
    reserve(0, 3);
    expect_both_refused(host, CONFLICT, CONFLICT);
}

static void reserved_destination_is_refused(void **state) {
    struct host *host = copying_host(NULL);
    populate(host);
    reserve(1, 1);
    expect_both_refused(host, CONFLICT, CONFLICT);
    expect(copy(host, 1, 0, 2, 0, 8), GOOD);
}

static void standby_and_offline_ends_are_refused(void **state) {
    struct host *host = copying_host(NULL);
    populate(host);
    expect(set_port_group(host, 0, 1, PORT_STANDBY), GOOD);
    expect_both_refused(host, SENSE_COPY_TARGET_UNREACHABLE, SENSE_COPY_TARGET_UNREACHABLE);
    expect(set_port_group(host, 0, 1, PORT_ACTIVE_OPTIMIZED), GOOD);
    expect(set_port_group(host, 1, 1, PORT_STANDBY), GOOD);
    expect_both_refused(host, SENSE_COPY_TARGET_UNREACHABLE, SENSE_STANDBY);
    expect(set_port_group(host, 1, 1, PORT_ACTIVE_OPTIMIZED), GOOD);
    rig_detach(rig, 0);
    expect_both_refused(host, SENSE_COPY_TARGET_UNREACHABLE, SENSE_TOKEN_UNKNOWN);
}

static void running_copy_stops_at_a_new_reservation(void **state) {
    struct host *host = copying_host(NULL);
    struct request request;
    rig->stores[0].is_stalled = true;
    start_copy(&request, host, 0, 0, 1, 0, 3000);
    rig_run_until_idle();
    expect(copy(host, 1, 0, 2, 0, 8), SENSE_OPERATION_IN_PROGRESS);
    reserve(1, 1);
    store_resume(&rig->stores[0]);
    expect(finish(&request), CONFLICT);
    expect_untouched(1);
}

static void copy_that_is_stuck_in_its_read_gives_way_to_a_newer_write(void **state) {
    struct request request;
    rig->stores[0].is_stalled = true;
    start_copy(&request, copying_host(NULL), 0, 0, 1, 0, 8);
    rig_pass(5 * SECOND_NS);
    expect(write_block(rig_host(rig, 1, 1, NULL), 1, 3, 0x77), GOOD);
    store_resume(&rig->stores[0]);
    expect(finish(&request), ABORTED);
    assert_int_equal(*block_at(1, 3), 0x77);
}

static void token_stands_for_its_ranges(void **state) {
    populate(copying_host(NULL));
    struct host *other = rig_host(rig, 1, 1, NULL);
    expect(use_token(other, 1010, 1, 0), SENSE_INVALID_PARAMETER);
    expect(use_token(other, 4, 2000, 0), GOOD);
    expect_copied(1, 0, 104, 996);
    expect_copied(1, 996, 3000, 10);
    assert_false(rig->stores[1].is_mapped[1006]);
    ask_about(other, 1, SCSI_ACTION_ROD_TOKEN_INFORMATION);
    assert_int_equal(reply[5], 4);
    assert_int_equal(get_be64(reply + 16), 1006);
    expect(use_token(other, 0, 1, DELETE_TOKEN), GOOD);
    expect(use_token(other, 0, 1, 0), SENSE_TOKEN_DELETED);

    memcpy(token, (uint8_t[TOKEN_BYTES]){0xff, 0xff, 0, 1, 0, 0, BE16(504)}, TOKEN_BYTES);
    expect(use_token(other, 0, 4, 0), GOOD);
    assert_memory_equal(block_at(1, 0), block_at(2, 0), 4 * BLOCK);
}

static void tokens_cannot_be_guessed_or_altered(void **state) {
    struct host *host = copying_host(NULL);
    uint8_t first[TOKEN_BYTES];
    populate(host);
    memcpy(first, token, TOKEN_BYTES);
    populate(host);
    assert_memory_not_equal(first + 256, token + 256, 32);
    for (size_t i = 0; i < TOKEN_BYTES; i++) {
        token[i] ^= 1;
        assert_int_equal(use_token(host, 0, 1, 0) >> 8, SENSE_TOKEN_UNKNOWN >> 8);
        token[i] ^= 1;
    }
    expect_untouched(1);
}

static void tokens_expire_and_make_way(void **state) {
    struct host *host = copying_host(NULL);
    populate(host);
    for (int i = 0; i < 2; i++) {
        rig_pass(59 * SECOND_NS);
        expect(use_token(host, 0, 1, 0), GOOD);
    }
    rig_pass(60 * SECOND_NS);
    expect(use_token(host, 0, 1, 0), SENSE_TOKEN_EXPIRED);

    uint8_t oldest[TOKEN_BYTES];
    populate(host);
    memcpy(oldest, token, TOKEN_BYTES);
    for (int i = 0; i < 128; i++)
        populate(host);
    memcpy(token, oldest, TOKEN_BYTES);
    expect(use_token(host, 0, 1, 0), SENSE_TOKEN_UNKNOWN);
}

static void token_dies_when_its_source_changes(void **state) {
    struct host *host = copying_host(NULL), *writer = rig_host(rig, 1, 0, NULL);
    populate(host);
    expect(write_block(writer, 0, 1100, 1), GOOD); /* between its ranges */
    expect(use_token(host, 0, 1, 0), GOOD);
    expect(write_block(writer, 0, 3009, 1), GOOD);
    expect(use_token(host, 0, 1, 0), SENSE_TOKEN_REVOKED);
    populate(host);
    expect(run(writer, 0, BLOCKS_CDB(SCSI_OP_WRITE_SAME_16, 9, 93, 8), SCSI_NO_DATA, NULL, 0),
           GOOD);
    expect(use_token(host, 0, 1, 0), SENSE_TOKEN_REVOKED);
    populate(host);
    expect(copy(writer, 1, 0, 0, 500, 1), GOOD);
    expect(use_token(host, 0, 1, 0), SENSE_TOKEN_REVOKED);
}

static void change_during_a_token_copy_is_not_copied(void **state) {
    struct host *host = copying_host(NULL);
    struct request use, write;
    populate(host);
    rig->stores[0].is_stalled = true;
    start_use(&use, host, 0, 8, 0);
    rig_run_until_idle();
    start_write(&write, rig_host(rig, 1, 0, NULL), 0, 100);
    rig_run_until_idle();
    store_resume(&rig->stores[0]);
    expect(finish(&use), SENSE_TOKEN_REVOKED);
    expect(finish(&write), GOOD);
    expect_untouched(1);
}

/* ---- Between stores that can share blocks ---- */

#define SOURCE (&rig->stores[0])
#define DESTINATION (&rig->stores[1])

static void reattach(unsigned disk, uint64_t file_system_id, bool is_sparse) {
    rig_detach(rig, disk);
    rig->stores[disk].store.sharing = (struct store_sharing){file_system_id, 8 * BLOCK};
    rig->stores[disk].store.is_sparse = is_sparse;
    rig_attach(rig, disk);
    rig->stores[disk].flush_count = 0;
}

static int set_up_sharing(void **state) {
    rig_set_up(state);
    for (unsigned disk = 0; disk < RIG_DISKS; disk++)
        reattach(disk, 1, true);
    return 0;
}
#define SHARING_TEST(function) \
    { "shared: " #function, function, set_up_sharing, rig_tear_down, NULL }

/* Blocks 0 to 63 of disk 0, to the same blocks of disk 1. */
static void start_stalled_share(struct request *request, struct host *host) {
    DESTINATION->is_stalled = true;
    start_copy(request, host, 0, 0, 1, 0, 64);
    assert_int_equal(store_request_count(DESTINATION), 1);
}

static void start_swap(struct request *request, struct host *host, unsigned lun, uint64_t lba) {
    static uint8_t zeros[2 * BLOCK];
    start(request, host, lun, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, lba, 1), SCSI_DATA_OUT,
          zeros, sizeof zeros);
    rig_run_until_idle();
}

static void only_whole_units_that_line_up_are_shared(void **state) {
    static const struct {
        unsigned to, from_lba, to_lba, count, shared_count;
    } cases[] = {
        {1, 0, 8, 3000, 3000}, {1, 3, 11, 3000, 2992}, {1, 3, 12, 3000, 0}, {1, 3, 3, 12, 0},
        {1, 3, 3, 13, 8},      {0, 0, 800, 800, 800},  {0, 0, 792, 800, 0}, {0, 792, 0, 800, 0},
    };
    struct host *host = copying_host(NULL);
    for (size_t i = 0; i < array_length(cases); i++) {
        struct test_store *to = &rig->stores[cases[i].to];
        memset(block_at(1, 0), 0, sizeof before);
        memcpy(block_at(0, 0), before, sizeof before);
        to->shared_bytes = 0;
        expect(copy(host, 0, cases[i].from_lba, cases[i].to, cases[i].to_lba, cases[i].count),
               GOOD);
        expect_copied(cases[i].to, cases[i].to_lba, cases[i].from_lba, cases[i].count);
        assert_int_equal(to->shared_bytes, cases[i].shared_count * BLOCK);
        assert_int_equal(get_be64(block_at(1, cases[i].to_lba + cases[i].count)), 0);
    }
}

static void other_file_systems_and_fully_allocated_files_get_a_copy(void **state) {
    reattach(1, 2, true);
    reattach(2, 1, false);
    struct host *host = copying_host(NULL);
    for (unsigned disk = 1; disk <= 2; disk++) {
        expect(copy(host, 0, 0, disk, 0, 64), GOOD);
        expect_copied(disk, 0, 0, 64);
        assert_int_equal(rig->stores[disk].shared_bytes, 0);
    }
    memset(block_at(0, 0), 0, 64 * BLOCK);
    for (unsigned disk = 1; disk <= 2; disk++) {
        expect(copy(host, 0, 0, disk, 0, 64), GOOD);
        assert_memory_equal(block_at(disk, 0), block_at(0, 0), 64 * BLOCK);
        assert_int_equal(rig->stores[disk].is_mapped[0], disk == 2);
    }
}

static void what_the_store_will_not_share_is_copied(void **state) {
    DESTINATION->refuses_to_share = true;
    expect(copy(copying_host(NULL), 0, 0, 1, 0, 3000), GOOD);
    expect_copied(1, 0, 0, 3000);
}

static void sharing_is_durable_and_needs_a_flushed_source(void **state) {
    struct host *host = copying_host(NULL);
    SOURCE->failure = EIO;
    expect(copy(host, 0, 0, 1, 0, 64), SENSE_WRITE_ERROR);
    expect_untouched(1);
    SOURCE->failure = 0;
    expect(copy(host, 0, 0, 1, 0, 64), GOOD);
    assert_int_equal(SOURCE->flush_count, 1);
    assert_int_equal(DESTINATION->durable_count, 1);
}

static void note_detached(void *is_detached, int code) {
    *(bool *)is_detached = true;
}

static void source_stays_attached_while_it_is_shared(void **state) {
    struct request request;
    bool is_detached = false;
    start_stalled_share(&request, copying_host(NULL));
    assert_true(block_disk_detach(rig->disks[0], &rig->shards[1], note_detached, &is_detached));
    rig_pass(SECOND_NS);
    assert_false(is_detached);
    store_resume(DESTINATION);
    expect(finish(&request), GOOD);
    rig_await(&is_detached);
}

static void locks_on_either_end_wait_for_sharing(void **state) {
    struct host *locker = rig_host(rig, 1, 0, NULL);
    struct request request, swaps[2];
    start_stalled_share(&request, copying_host(NULL));
    for (unsigned lun = 0; lun < 2; lun++)
        start_swap(&swaps[lun], locker, lun, 5);
    assert_int_equal(swaps[0].outcome, UNANSWERED);
    assert_int_equal(store_request_count(DESTINATION), 1);
    store_resume(DESTINATION);
    expect(finish(&request), GOOD);
    expect(finish(&swaps[0]), SENSE_MISCOMPARE);
    expect(finish(&swaps[1]), SENSE_MISCOMPARE);
}

static void sharing_waits_for_a_lock_and_meanwhile_holds_no_source(void **state) {
    struct host *host = copying_host(NULL), *locker = rig_host(rig, 1, 0, NULL);
    struct request request, swap;
    start_swap(&swap, locker, 0, 5); /* so that the source's accesses are tracked */
    expect(finish(&swap), SENSE_MISCOMPARE);
    DESTINATION->is_stalled = true;
    start_swap(&swap, locker, 1, 5);
    start_copy(&request, host, 0, 0, 1, 0, 3000);
    assert_int_equal(store_request_count(DESTINATION), 1);
    start_swap(&locker->last, locker, 0, 5);
    expect(finish(&locker->last), SENSE_MISCOMPARE);
    store_resume(DESTINATION);
    expect(finish(&swap), GOOD);
    expect(finish(&request), GOOD);
    expect_copied(1, 0, 0, 3000);
    assert_int_not_equal(DESTINATION->shared_bytes, 0);
}

static void aborted_sharing_is_awaited_and_newer_writes_follow_it(void **state) {
    struct host *host = copying_host(NULL);
    struct request request, write;
    struct function_call abort;
    start_stalled_share(&request, host);
    start_function(&abort, host, SCSI_ABORT_TASK, 2, request.command.tag);
    start_write(&write, rig_host(rig, 1, 1, NULL), 1, 3);
    rig_pass(SECOND_NS);
    assert_false(abort.is_done);
    assert_int_equal(store_request_count(DESTINATION), 1);
    store_resume(DESTINATION);
    rig_pass(SECOND_NS);
    assert_true(abort.is_done);
    expect(finish(&write), GOOD);
    assert_int_equal(*block_at(1, 3), STARTED_VALUE);
    assert_true(list_is_empty(&rig->disks[0]->io_channels[0].accesses));
}

/* The token starts at block 100, so its blocks line up once four are skipped. */
static void writes_wait_for_the_part_of_a_token_that_is_being_shared(void **state) {
    struct host *host = copying_host(NULL), *writer = rig_host(rig, 1, 0, NULL);
    struct request use, write;
    populate(host);
    DESTINATION->is_stalled = true;
    start_use(&use, host, 4, 64, 0);
    assert_int_equal(store_request_count(DESTINATION), 1);
    expect(write_block(writer, 0, 168, 1), GOOD); /* it revokes the token, but not the pin */
    start_write(&write, writer, 0, 167);
    rig_pass(SECOND_NS);
    assert_int_equal(write.outcome, UNANSWERED);
    store_resume(DESTINATION);
    expect(finish(&use), GOOD);
    expect_copied(1, 0, 104, 64);
    assert_int_equal(DESTINATION->shared_bytes, 64 * BLOCK);
    rig_pass(SECOND_NS);
    expect(finish(&write), GOOD);
    assert_int_equal(rig->disks[0]->tokens_end_bytes, 0);
}

static void token_that_is_revoked_during_the_flush_is_not_shared(void **state) {
    struct host *host = copying_host(NULL);
    struct request use, write;
    populate(host);
    SOURCE->is_stalled = true;
    start_use(&use, host, 4, 64, 0);
    start_write(&write, rig_host(rig, 1, 0, NULL), 0, 104);
    assert_int_equal(store_request_count(SOURCE), 2);
    store_resume(SOURCE);
    expect(finish(&use), SENSE_TOKEN_REVOKED);
    expect(finish(&write), GOOD);
    expect_untouched(1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(copies_cross_disks_and_survive_overlap),
        RIG_TEST(copy_stays_within_both_disks),
        RIG_TEST(unmapped_disks_cannot_be_reached),
        RIG_TEST(read_only_destination_is_refused),
        RIG_TEST(reserved_source_is_refused),
        RIG_TEST(reserved_destination_is_refused),
        RIG_TEST(standby_and_offline_ends_are_refused),
        RIG_TEST(running_copy_stops_at_a_new_reservation),
        RIG_TEST(copy_that_is_stuck_in_its_read_gives_way_to_a_newer_write),
        RIG_TEST(token_stands_for_its_ranges),
        RIG_TEST(tokens_cannot_be_guessed_or_altered),
        RIG_TEST(tokens_expire_and_make_way),
        RIG_TEST(token_dies_when_its_source_changes),
        RIG_TEST(change_during_a_token_copy_is_not_copied),
        SHARING_TEST(only_whole_units_that_line_up_are_shared),
        SHARING_TEST(other_file_systems_and_fully_allocated_files_get_a_copy),
        SHARING_TEST(what_the_store_will_not_share_is_copied),
        SHARING_TEST(sharing_is_durable_and_needs_a_flushed_source),
        SHARING_TEST(source_stays_attached_while_it_is_shared),
        SHARING_TEST(locks_on_either_end_wait_for_sharing),
        SHARING_TEST(sharing_waits_for_a_lock_and_meanwhile_holds_no_source),
        SHARING_TEST(aborted_sharing_is_awaited_and_newer_writes_follow_it),
        SHARING_TEST(writes_wait_for_the_part_of_a_token_that_is_being_shared),
        SHARING_TEST(token_that_is_revoked_during_the_flush_is_not_shared),
        SHARING_TEST(running_copy_stops_at_a_new_reservation),
        SHARING_TEST(copy_that_is_stuck_in_its_read_gives_way_to_a_newer_write),
        SHARING_TEST(token_stands_for_its_ranges),
        SHARING_TEST(token_dies_when_its_source_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
