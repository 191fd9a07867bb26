/* Commands that must be atomic, raced by hosts on shards with threads of their own. */
#include "store/ram.h"
#include "unit/scsi/rig.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { RACERS = 3, INCREMENTS = 100, BITS_EACH = 64 };

static struct shard shards[RACERS];
static struct block_server *server;
static struct disk_mapping lun;
static atomic_uint ready_count, running_count;

static void (*ram_submit)(struct store_queue *, struct store_request *);

/* Lets the others in between a command's read and its write, even on one core. */
static void submit_slowly(struct store_queue *queue, struct store_request *request) {
    usleep(20);
    ram_submit(queue, request);
}

static void count_up(struct host *host) {
    uint8_t blocks[2 * BLOCK] = {0};
    for (unsigned done = 0; done < INCREMENTS;) {
        expect(run(host, 0, BLOCKS_CDB(SCSI_OP_READ_16, 0, 0, 1), SCSI_DATA_IN, blocks, BLOCK),
               GOOD);
        put_be32(blocks + BLOCK, get_be32(blocks) + 1);
        uint32_t outcome = run(host, 0, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, 0, 1),
                               SCSI_DATA_OUT, blocks, sizeof blocks);
        assert_true(outcome == GOOD || outcome == SENSE_MISCOMPARE);
        done += outcome == GOOD;
    }
}

static void set_bits(struct host *host, unsigned racer) {
    for (unsigned i = 0; i < BITS_EACH; i++) {
        uint8_t block[BLOCK] = {0};
        block[i] = 1 << racer;
        expect(run(host, 0, BLOCKS_CDB(SCSI_OP_ORWRITE_16, 0, 1, 1), SCSI_DATA_OUT, block, BLOCK),
               GOOD);
        expect(write_block(host, 0, 2 + racer, i), GOOD);
    }
}

enum { RISING_LBA = 8 };
static atomic_uint last_written;

static void write_rising_numbers(struct host *host) {
    uint8_t block[BLOCK];
    for (unsigned number = 1; number <= INCREMENTS; number++) {
        expect(write_block(host, 0, RISING_LBA, number), GOOD);
        atomic_store_explicit(&last_written, number, memory_order_relaxed);
        usleep(300);
        expect(
            run(host, 0, BLOCKS_CDB(SCSI_OP_READ_16, 0, RISING_LBA, 1), SCSI_DATA_IN, block, BLOCK),
            GOOD);
        assert_int_equal(block[0], number);
    }
}

/* If a write came between the compare and its write, this would put the older number back. */
static void replace_number_with_itself(struct host *host) {
    uint8_t blocks[2 * BLOCK];
    for (unsigned number = 0; number < INCREMENTS;) {
        number = atomic_load_explicit(&last_written, memory_order_relaxed);
        memset(blocks, number, sizeof blocks);
        run(host, 0, BLOCKS_CDB(SCSI_OP_COMPARE_AND_WRITE, 0, RISING_LBA, 1), SCSI_DATA_OUT, blocks,
            sizeof blocks);
    }
}

static void *race(void *shard_pointer) {
    static const struct catalog_portal portal = {.relative_port = 1};
    static const struct catalog_target target = {.name = "target"};
    struct shard *shard = shard_pointer;
    struct host host;
    host_open(&host, server,
              (struct scsi_session_options){.shard = shard,
                                            .target = &target,
                                            .portal = &portal,
                                            .luns = &(struct disk_map){&lun, 1},
                                            .protocol = shard->index ? PROTOCOL_ISER : PROTOCOL_SRP,
                                            .host_name = "host",
                                            .host_port_id = {shard->index}});
    expect(test_ready(&host, 0), SENSE_POWER_ON_OR_RESET);
    count_up(&host);
    set_bits(&host, shard->index);
    for (ready_count++; ready_count < RACERS;)
        loop_turn(shard->loop, MILLISECOND_NS);
    if (shard->index == 0)
        write_rising_numbers(&host);
    else
        replace_number_with_itself(&host);
    host_close(&host);
    for (running_count--; running_count;) /* the others' barriers still need this shard */
        loop_turn(shard->loop, MILLISECOND_NS);
    return NULL;
}

static void no_increment_and_no_bit_is_lost(void **state) {
    struct error error;
    struct shard *pointers[RACERS];
    pthread_t threads[RACERS];
    for (unsigned i = 0; i < RACERS; i++)
        shard_init(pointers[i] = &shards[i], i, loop_create(&error));
    struct store *store = ram_store_open(MIB, RACERS, &error);
    for (unsigned i = 0; i < RACERS; i++) {
        struct store_queue *queue = store->operations->queue(store, &shards[i]);
        ram_submit = queue->submit;
        queue->submit = submit_slowly;
    }
    server = block_server_create(pointers, RACERS, NULL, &error);
    lun.disk = block_disk_create(server, &(struct block_disk_options){0}, &error);
    assert_true(block_disk_attach(lun.disk, store, &error));

    running_count = RACERS;
    for (unsigned i = 0; i < RACERS; i++)
        pthread_create(&threads[i], NULL, race, &shards[i]);
    for (unsigned i = 0; i < RACERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(get_be32(store->memory), RACERS * INCREMENTS);
    for (unsigned i = 0; i < BITS_EACH; i++)
        assert_int_equal(store->memory[BLOCK + i], (1 << RACERS) - 1);

    block_disk_destroy(lun.disk);
    block_server_destroy(server);
    store->operations->close(store);
    for (unsigned i = 0; i < RACERS; i++)
        loop_destroy(shards[i].loop);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_increment_and_no_bit_is_lost)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
