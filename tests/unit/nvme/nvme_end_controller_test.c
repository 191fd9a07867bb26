/* The command with which Penstock's client ends a controller that it has lost. */
#include "support/nvme_host.h"

static uint16_t end_controller(struct raw_queue *admin, uint32_t id) {
    return raw_run(raw_dword(raw_command(admin, NVME_END_CONTROLLER, 0, NULL, 0), 10, id));
}

static void a_new_write_lands_after_those_of_the_ended_controller(void **state) {
    static uint8_t blocks[2][RAW_BLOCK_BYTES] = {{1}, {2}};
    struct watched_store *store = &nvme_rig->stores[0];
    struct raw_queue *old_admin, *old_io = raw_host(NULL, &old_admin);
    struct raw_queue *admin, *io = raw_host(RAW(.shard = 1, .portal = 1), &admin);
    store->is_held = true;
    assert_true(
        raw_is_pending(raw_post(raw_io(old_io, NVME_WRITE, 1, 0, blocks[0], RAW_BLOCK_BYTES))));
    expect_status(end_controller(admin, old_admin->controller_id), NVME_INTERRUPTED);
    expect_success(end_controller(admin, old_admin->controller_id));
    assert_true(raw_was_dropped(old_admin));

    store->is_held = false;
    struct raw_command *write = raw_post(raw_io(io, NVME_WRITE, 1, 0, blocks[1], RAW_BLOCK_BYTES));
    assert_true(raw_is_pending(write));
    watched_store_release(store);
    expect_success(raw_finish(write));
    assert_int_equal(store->bytes[0], 2);
}

static void only_another_controller_of_the_same_host_is_ended(void **state) {
    struct raw_queue *admins[3];
    struct raw_queue *queues[] = {raw_host(RAW(.host_id = 1), &admins[0]),
                                  raw_host(RAW(.host_id = 2), &admins[1]),
                                  raw_host(RAW(.host_id = 1, .host = RAW_OTHER_HOST), &admins[2])};
    for (size_t i = 0; i < array_length(queues); i++) {
        expect_success(end_controller(admins[0], admins[i]->controller_id));
        raw_expect_alive(admins[i]);
        raw_expect_alive(queues[i]);
    }
    expect_status(end_controller(admins[0], 1 << 16), NVME_INVALID_FIELD);
    expect_status(end_controller(raw_admin(RAW(.subsystem = NVME_DISCOVERY_NQN)), 1),
                  NVME_INVALID_OPCODE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(a_new_write_lands_after_those_of_the_ended_controller),
        NVME_TEST(only_another_controller_of_the_same_host_is_ended),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
