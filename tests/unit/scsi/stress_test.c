/* Seeded random commands, aborts, resets and closes, against a store that answers in any order.
 * Each request is checked against its command at the moment that the store carries it out. */
#include "base/random.h"
#include "block/task/task.h"
#include "unit/scsi/rig.h"

#include <errno.h>

#define STORE (&rig->stores[0])
#define TRANSFER_BLOCKS_MAX (3 * DISK_BLOCKS / 8) /* six of the rig's windows */

enum { CLIENTS = 4, SEEDS = 24, STEPS = 1500 };

/* A block always holds one value in all its bytes, so its first byte stands for it. */
struct trial {
    struct request request;
    bool is_active;
    uint8_t opcode, expected, value;
    uint32_t lba, block_count, stored_blocks;
    uint8_t read_values[TRANSFER_BLOCKS_MAX];
};

struct client {
    struct host *host;
    struct trial trials[RIG_COMMANDS];
    struct function_call function;
    bool is_closing, is_closed;
};

static struct client clients[CLIENTS];
static struct seeded generator;
static bool is_detaching, is_detached;
static unsigned swap_count, miscompare_count, long_transfer_count, abort_count;

static uint32_t below(uint32_t bound) {
    return seeded_below(&generator, bound);
}

/* ---- The store ---- */

static void check_block(struct trial *trial, const struct store_request *request, uint32_t index) {
    uint64_t lba = request->offset_bytes / BLOCK + index;
    uint8_t present = STORE->bytes[lba * BLOCK];
    assert_in_range(lba, trial->lba, trial->lba + trial->block_count - 1);
    if (request->action == STORE_READ) {
        trial->read_values[lba - trial->lba] = present;
        return;
    }
    if (trial->opcode == SCSI_OP_COMPARE_AND_WRITE)
        assert_int_equal(present, trial->expected);
    assert_int_equal(request->buffer[index * BLOCK],
                     trial->opcode == SCSI_OP_ORWRITE_16 ? present | trial->value : trial->value);
    trial->stored_blocks++;
}

static void check_request(const struct store_request *request) {
    if (request->action == STORE_FLUSH)
        return;
    struct scsi_command *command = container_of(request, struct access, request)->task->command;
    if (!command) { /* only a read may outlive its command */
        assert_int_equal(request->action, STORE_READ);
        return;
    }
    for (uint32_t i = 0; i < request->length_bytes / BLOCK; i++)
        check_block(container_of(command, struct trial, request.command), request, i);
}

static void answer_any_request(void) {
    struct list_node *chosen = NULL;
    uint32_t count = 0;
    list_each (node, &STORE->waiting)
        if (below(++count) == 0)
            chosen = node;
    if (!chosen)
        return;
    struct store_request *request = container_of(chosen, struct store_request, workspace);
    STORE->failure = below(200) ? 0 : EIO;
    if (!STORE->failure)
        check_request(request);
    store_complete(STORE, request);
    STORE->failure = 0;
}

/* ---- Commands ---- */

static void plan_trial(struct trial *trial) {
    static const uint8_t opcodes[] = {SCSI_OP_READ_16, SCSI_OP_WRITE_16, SCSI_OP_ORWRITE_16,
                                      SCSI_OP_COMPARE_AND_WRITE};
    trial->opcode = opcodes[below(array_length(opcodes))];
    trial->lba = below(3) * 512 + below(3); /* they crowd where windows and chunks begin */
    trial->block_count = 1 + below(2);
    if (trial->opcode != SCSI_OP_COMPARE_AND_WRITE && below(8) == 0)
        trial->block_count = 1 + below(TRANSFER_BLOCKS_MAX);
    trial->expected = STORE->bytes[trial->lba * BLOCK];
    trial->value = trial->opcode == SCSI_OP_ORWRITE_16 ? 1 << below(8) : below(4);
    trial->stored_blocks = 0;
}

static void start_trial(struct client *client, struct trial *trial) {
    static const uint32_t first_bytes[] = {0, 100, 2 * BLOCK, 64 * KIB};
    plan_trial(trial);
    uint32_t length_bytes = trial->block_count * BLOCK;
    uint32_t compared_bytes = trial->opcode == SCSI_OP_COMPARE_AND_WRITE ? length_bytes : 0;
    uint8_t *data = malloc(compared_bytes + length_bytes);
    memset(data, trial->expected, compared_bytes);
    memset(data + compared_bytes, trial->value, length_bytes);
    client->host->first_bytes = first_bytes[below(array_length(first_bytes))];
    client->host->attribute = below(50) ? SCSI_SIMPLE : SCSI_ORDERED;
    trial->is_active = true;
    start(&trial->request, client->host, 0,
          BLOCKS_CDB(trial->opcode, 0, trial->lba, trial->block_count),
          trial->opcode == SCSI_OP_READ_16 ? SCSI_DATA_IN : SCSI_DATA_OUT, data,
          compared_bytes + length_bytes);
}

/* A RAM disk's reads and writes do not pass through the store, so they are not seen there. */
static void check_success(const struct trial *trial) {
    bool is_plain = trial->opcode == SCSI_OP_READ_16 || trial->opcode == SCSI_OP_WRITE_16;
    swap_count += trial->opcode == SCSI_OP_COMPARE_AND_WRITE;
    long_transfer_count += is_plain && trial->block_count > 4 * 512;
    if (is_plain && STORE->store.memory)
        return;
    if (trial->opcode != SCSI_OP_READ_16) {
        assert_int_equal(trial->stored_blocks, trial->block_count);
        return;
    }
    for (uint32_t i = 0; i < trial->block_count; i++)
        assert_int_equal(trial->request.data[i * BLOCK], trial->read_values[i]);
}

static void finish_trial(struct trial *trial) {
    uint32_t outcome = trial->request.outcome;
    if (outcome == GOOD)
        check_success(trial);
    else if (trial->opcode == SCSI_OP_COMPARE_AND_WRITE && outcome != UNANSWERED)
        assert_int_equal(trial->stored_blocks, 0);
    miscompare_count += outcome == SENSE_MISCOMPARE;
    abort_count += outcome == ABORTED || outcome == UNANSWERED;
    free(trial->request.data);
    trial->is_active = false;
}

/* ---- Hosts ---- */

static void set_flag(void *flag) {
    *(bool *)flag = true;
}

static void open_client(struct client *client) {
    client->host = rig_host(rig, (unsigned)(client - clients), 0, NULL);
    client->function.is_done = true;
    client->is_closing = client->is_closed = false;
}

/* True if the client has nothing in progress. */
static bool collect(struct client *client) {
    bool is_idle = client->function.is_done && client->is_closing == client->is_closed;
    for (struct trial *trial = client->trials; trial < client->trials + RIG_COMMANDS; trial++) {
        if (trial->is_active && trial->request.is_released)
            finish_trial(trial);
        is_idle &= !trial->is_active;
    }
    if (!client->is_closed)
        return is_idle;
    assert_true(is_idle);
    assert_int_equal(pool_used_bytes(client->host->pool), 0);
    pool_destroy(client->host->pool);
    client->host->session = NULL;
    open_client(client);
    return true;
}

static void disturb(struct client *client, const struct trial *trial) {
    static const enum scsi_function functions[] = {SCSI_ABORT_TASK_SET, SCSI_LUN_RESET,
                                                   SCSI_NEXUS_RESET};
    uint32_t choice = below(30);
    if (choice == 0) {
        client->is_closing = true;
        block_session_close(client->host->session, set_flag, &client->is_closed);
    } else if (client->function.is_done) {
        start_function(&client->function, client->host,
                       choice <= array_length(functions) ? functions[choice - 1] : SCSI_ABORT_TASK,
                       0, trial->request.command.tag);
    }
}

static void act(struct client *client) {
    struct trial *trial = &client->trials[below(RIG_COMMANDS)];
    collect(client);
    if (client->is_closing)
        return;
    if (!trial->is_active)
        start_trial(client, trial);
    else if (below(4) == 0)
        disturb(client, trial);
}

/* ---- The run ---- */

static void detached(void *context, int code) {
    is_detached = true;
}

static void take_step(void) {
    uint32_t choice = below(1000);
    if (is_detached) {
        is_detaching = is_detached = false;
        rig_attach(rig, 0);
    } else if (choice == 0 && !is_detaching) {
        is_detaching = block_disk_detach(rig->disks[0], &rig->shards[0], detached, NULL);
    } else if (choice < 10) {
        rig_pass((1 + below(900)) * MILLISECOND_NS); /* long enough to make writes late */
    } else if (choice < 250) {
        act(&clients[below(CLIENTS)]);
    } else if (choice < 600) {
        loop_turn(rig_loop, 0);
    } else {
        answer_any_request();
    }
}

/* Nothing is aborted here, so a task that has missed its wake-up stays behind. */
static void drain(void) {
    bool is_idle = false;
    for (unsigned round = 0; !is_idle; round++) {
        assert_true(round < 1000);
        for (rig_pass(10 * MILLISECOND_NS); !list_is_empty(&STORE->waiting); rig_run_until_idle())
            answer_any_request();
        is_idle = is_detaching == is_detached;
        for (size_t i = 0; i < CLIENTS; i++)
            is_idle &= collect(&clients[i]);
    }
    for (size_t i = 0; i < CLIENTS; i++)
        assert_int_equal(pool_used_bytes(clients[i].host->pool), 0);
    assert_true(list_is_empty(&rig->disks[0]->range_locks.queue));
    assert_true(list_is_empty(&rig->disks[0]->late_writes));
}

static void run_seeds(bool is_ram) {
    swap_count = miscompare_count = long_transfer_count = abort_count = 0;
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        generator = (struct seeded){seed};
        is_detaching = is_detached = false;
        rig = rig_open(&(struct block_disk_options){.name = "disk"});
        STORE->store.memory = is_ram ? STORE->bytes : NULL;
        STORE->is_stalled = true;
        rig_attach(rig, 0);
        for (size_t i = 0; i < CLIENTS; i++)
            open_client(&clients[i]);
        for (unsigned step = 1; step <= STEPS; step++) {
            take_step();
            if (step % (STEPS / 3) == 0)
                drain();
        }
        rig_close(rig);
    }
    assert_true(swap_count && miscompare_count && long_transfer_count && abort_count);
}

static void commands_stay_atomic_and_all_end(void **state) {
    run_seeds(false);
}

static void commands_stay_atomic_and_all_end_on_a_ram_disk(void **state) {
    run_seeds(true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(commands_stay_atomic_and_all_end),
        cmocka_unit_test(commands_stay_atomic_and_all_end_on_a_ram_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
