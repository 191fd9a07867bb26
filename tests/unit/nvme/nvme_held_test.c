/* Commands that a freeze or a disk's limit holds. Without native multipath, Linux fails a command
 * that has been refused five times. */
#include "block/freeze.h"
#include "support/nvme_host.h"

enum { DEPTH = 127 };

static uint8_t data[RAW_BLOCK_BYTES], ana_log[PAGE_BYTES];
static struct raw_command *writes[DEPTH];

static void set_flag(void *flag, int code) {
    *(bool *)flag = true;
}

static struct raw_queue *connect_host(bool has_multipath) {
    struct raw_queue *admin = raw_admin(NULL);
    if (has_multipath)
        expect_success(raw_run(raw_log(admin, NVME_LOG_ANA, 0, ana_log, sizeof ana_log)));
    struct raw_queue *io = raw_io_queue(admin, 1, 0);
    /* So does an administrator's tool, which says nothing of the host. */
    expect_success(raw_run(raw_log(admin, NVME_LOG_ANA, 0, ana_log, sizeof ana_log)));
    expect_success(raw_read_block(io, 2, 0));
    return io;
}

static void fill_queue(struct raw_queue *io) {
    for (unsigned i = 0; i < DEPTH; i++)
        writes[i] = raw_post(raw_io(io, NVME_WRITE, 1, i, data, sizeof data));
    nvme_pass(2 * SECOND_NS);
}

static unsigned count_refused(void) {
    unsigned count = 0;
    for (unsigned i = 0; i < DEPTH; i++)
        count += raw_finish(writes[i]) != NVME_SUCCESS;
    return count;
}

static unsigned count_refused_in_a_freeze(struct raw_queue *io) {
    bool is_frozen = false, is_thawed = false;
    struct block_freeze *freeze =
        block_disk_freeze(nvme_rig->disks[0], nvme_rig->shards, set_flag, &is_frozen);
    nvme_await(is_frozen);
    fill_queue(io);
    block_disk_thaw(freeze, set_flag, &is_thawed);
    nvme_await(is_thawed);
    return count_refused();
}

static void a_freeze_refuses_nothing_to_a_host_without_multipath(void **state) {
    assert_int_equal(count_refused_in_a_freeze(connect_host(false)), 0);
}

static void a_freeze_leaves_a_multipath_host_room_for_its_other_namespaces(void **state) {
    struct raw_queue *io = connect_host(true);
    nvme_pass(60 * SECOND_NS);
    assert_in_range(count_refused_in_a_freeze(io), DEPTH / 4 - 1, DEPTH / 4 + 1);
}

static void a_limit_refuses_nothing_that_it_can_serve_in_time(void **state) {
    struct raw_queue *io = connect_host(true);
    block_disk_set_limits(nvme_rig->disks[0], (struct disk_limits){.iops = 100});
    fill_queue(io);
    assert_int_equal(count_refused(), 0);
}

static void a_limited_write_whose_data_does_not_come_gives_way(void **state) {
    struct raw_queue *first = raw_host(NULL, NULL), *second = raw_host(RAW(.portal = 1), NULL);
    block_disk_set_limits(nvme_rig->disks[0], (struct disk_limits){.iops = 10});
    for (unsigned i = 0; i < 3; i++)
        raw_post(raw_io(first, NVME_WRITE, 1, 1 + i, data, sizeof data));
    struct raw_command *lost =
        raw_describe(raw_io(first, NVME_WRITE, 1, 0, data, sizeof data), false);
    lost->withholds = true;
    assert_true(raw_is_pending(raw_post(lost)));
    struct raw_command *resent = raw_post(raw_io(second, NVME_WRITE, 1, 0, data, sizeof data));
    nvme_pass(2 * SECOND_NS);
    assert_false(raw_is_pending(resent));
    expect_success(resent->status);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TEST(a_freeze_refuses_nothing_to_a_host_without_multipath),
        NVME_TEST(a_freeze_leaves_a_multipath_host_room_for_its_other_namespaces),
        NVME_TEST(a_limit_refuses_nothing_that_it_can_serve_in_time),
        NVME_TEST(a_limited_write_whose_data_does_not_come_gives_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
