/* A second front end, which knows nothing of SCSI, on a disk that SCSI hosts use too. */
#include "block/control/task_change.h"
#include "block/io/read_write.h"
#include "block/session/paths.h"
#include "block/state/reservation_file.h"
#include "block/task/gate.h"
#include "block/task/lifecycle.h"
#include "unit/scsi/rig.h"

#define STORE (&rig->stores[0])

enum { KEY = 9 };

struct command {
    enum { DO_READ, DO_WRITE, DO_RESERVE } action;
    uint8_t data[BLOCK];
    enum block_result result;
    bool is_released;
};

/* ---- The front end ---- */

/* The host registers once, for all of the target's ports. */
static bool register_and_reserve(struct block_task *task, struct draft *draft) {
    struct registrant host = itl_registrant(task->path->itl);
    host.spans_ports = true;
    draft->edits_reservations = true;
    draft_register(draft->reservations, &host, KEY);
    return draft_reserve(draft->reservations, reservations_find(draft->reservations, &host),
                         WRITE_EXCLUSIVE) == RESERVATION_DONE;
}

static void dispatch(struct block_task *task) {
    const struct command *command = task->command;
    unsigned stopped_by = command->action == DO_READ ? STOPS_READ : STOPS_WRITE;
    task->total_bytes = BLOCK;
    if (!task_admit(task, stopped_by & ~STOP_EVENT))
        return;
    if (command->action == DO_READ) {
        task->kind = TASK_READ;
        task_read(task, false);
    } else if (command->action == DO_WRITE) {
        task->kind = TASK_WRITE;
        task_write(task);
    } else {
        task_change_state(task, HOLD_WRITES, register_and_reserve, NULL);
    }
}

static void respond(struct block_task *task) {
    ((struct command *)task->command)->result = task->result;
    task_step_done(task, STEP_OK);
}

static void send_data(struct block_task *task, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    assert_true(with_status);
    memcpy(((struct command *)task->command)->data, data, length_bytes);
    respond(task);
}

static void release(struct block_session *session, void *command) {
    ((struct command *)command)->is_released = true;
}

/* ---- Its host ---- */

static struct block_session *sessions[2]; /* one at each of the target's ports */
static struct pool *pools[2];

static int set_up(void **state) {
    static const struct block_front_end front_end = {
        .dispatch = dispatch, .send = send_data, .respond = respond, .release = release};
    rig_set_up(state);
    for (size_t port = 0; port < 2; port++)
        sessions[port] = block_session_open(
            rig->server, &(struct block_session_options){.front_end = &front_end,
                                                         .shard = &rig->shards[port],
                                                         .pool = pools[port] = pool_create(MIB),
                                                         .commands_max = 1,
                                                         .first_data_bytes_max = BLOCK,
                                                         .target = &rig->target,
                                                         .portal = &rig->portals[port],
                                                         .map = &rig->map,
                                                         .host_kind = REGISTRANT_UNIQUE_ID,
                                                         .host_id = {42},
                                                         .host_name = "other"});
    return 0;
}

static void set_flag(void *flag) {
    *(bool *)flag = true;
}

static int tear_down(void **state) {
    for (size_t port = 0; port < 2; port++) {
        bool is_closed = false;
        block_session_close(sessions[port], set_flag, &is_closed);
        rig_await(&is_closed);
        pool_destroy(pools[port]);
    }
    return rig_tear_down(state);
}

static void submit(struct command *command, size_t port, int action, uint8_t value) {
    *command = (struct command){.action = action, .result = -1, .data = {value}};
    struct block_task *task =
        task_create(sessions[port], command, command->data, action == DO_WRITE ? BLOCK : 0);
    task->path = path_find(sessions[port], 0);
    task_start(task);
}

static struct command perform(size_t port, int action, uint8_t value) {
    struct command command;
    submit(&command, port, action, value);
    rig_await(&command.is_released);
    return command;
}

/* ---- Tests ---- */

static void both_see_the_same_blocks_and_are_counted_together(void **state) {
    struct host *scsi = rig_host(rig, 0, 0, NULL);
    expect(write_block(scsi, 0, 0, 1), GOOD);
    assert_int_equal(perform(0, DO_READ, 0).data[0], 1);
    assert_int_equal(perform(0, DO_WRITE, 2).result, BLOCK_OK);
    expect(read_block(scsi, 0, 0), GOOD);
    assert_int_equal(scsi->last.data[0], 2);
    struct block_counts counts = {0};
    block_disk_count(rig->disks[0], &rig->shards[0], &counts);
    assert_true(counts.traffic.reads == 2 && counts.traffic.written_bytes == 2 * BLOCK);
}

static void a_scsi_reservation_drains_and_fences_it(void **state) {
    struct host *scsi = rig_host(rig, 0, 0, NULL);
    struct command write;
    struct request reserve;
    STORE->is_stalled = true;
    submit(&write, 1, DO_WRITE, 1);
    start(&reserve, scsi, 0, CDB(SCSI_OP_RESERVE_6), SCSI_NO_DATA, NULL, 0);
    rig_run_until_idle();
    expect(reserve.outcome, UNANSWERED);
    store_resume(STORE);
    expect(finish(&reserve), GOOD);
    assert_int_equal(write.result, BLOCK_OK);
    assert_int_equal(perform(1, DO_WRITE, 2).result, BLOCK_CONFLICT);
}

static void its_reservation_spans_its_ports_and_fences_scsi(void **state) {
    assert_int_equal(perform(0, DO_RESERVE, 0).result, BLOCK_OK);
    assert_int_equal(perform(1, DO_WRITE, 1).result, BLOCK_OK);
    expect(write_block(rig_host(rig, 0, 0, NULL), 0, 0, 2), CONFLICT);
}

static void a_registrant_that_spans_ports_is_stored_as_one(void **state) {
    struct registration stored = {.id = {.kind = REGISTRANT_UNIQUE_ID, .spans_ports = true}}, read;
    uint8_t record[REGISTRATION_BYTES] = {0};
    registration_encode(record, &stored);
    registration_decode(record, &read);
    struct registrant at_one_port = {.kind = REGISTRANT_UNIQUE_ID, .relative_port = 3};
    assert_true(registrant_covers(&read.id, &at_one_port));
    assert_false(registrant_covers(&at_one_port, &read.id));
    at_one_port.kind = REGISTRANT_NAMED_HOST;
    assert_false(registrant_covers(&read.id, &at_one_port));
}

static void taking_the_disk_offline_stops_it(void **state) {
    rig_detach(rig, 0);
    assert_int_equal(perform(0, DO_WRITE, 1).result, BLOCK_OFFLINE);
    assert_int_equal(STORE->bytes[0], 0);
}

#define FRONT_END_TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        FRONT_END_TEST(both_see_the_same_blocks_and_are_counted_together),
        FRONT_END_TEST(a_scsi_reservation_drains_and_fences_it),
        FRONT_END_TEST(its_reservation_spans_its_ports_and_fences_scsi),
        cmocka_unit_test(a_registrant_that_spans_ports_is_stored_as_one),
        FRONT_END_TEST(taking_the_disk_offline_stops_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
