/* The device server between a test transport and test stores. Time is simulated. */
#pragma once

#include "block/observe.h"
#include "scsi/transport.h"
#include "scsi/wire.h"
#include "support/test.h"

#include <stdlib.h>

enum { BLOCK = 512, DISK_BLOCKS = 8192, RIG_DISKS = 3, RIG_HOSTS = 8, RIG_COMMANDS = 16 };

/* A command's outcome is its sense code, or else one of these. */
enum {
    GOOD = 0,
    CONFLICT = SCSI_STATUS_RESERVATION_CONFLICT << 24,
    ABORTED = SCSI_STATUS_TASK_ABORTED << 24,
    SET_FULL = SCSI_STATUS_TASK_SET_FULL << 24,
    UNANSWERED = 0x7f << 24,
};

#define CDB(...) ((const uint8_t[SCSI_CDB_BYTES]){__VA_ARGS__})
#define BE16(value) (uint8_t)((value) >> 8), (uint8_t)(value)
#define BE32(value) BE16((uint32_t)(value) >> 16), BE16(value)
#define BE64(value) BE32((uint64_t)(value) >> 32), BE32(value)
#define BLOCKS_CDB(opcode, flags, lba, count) CDB(opcode, flags, BE64(lba), BE32(count))

#define expect(outcome, expected) assert_int_equal(outcome, expected)

/* It fails the test on a buffer, offset or length that is not aligned. */
struct test_store {
    struct store store;
    struct store_queue queue;
    uint8_t *bytes;
    bool *is_mapped; /* for each block */
    bool is_stalled, refuses_to_share;
    int failure;
    unsigned flush_count, durable_count;
    uint64_t shared_bytes;
    struct list waiting;
    struct deferred work;
};

struct request {
    struct scsi_command command;
    struct host *host;
    uint8_t *data;
    uint32_t outcome, received_bytes;
    bool is_released;
    struct deferred step;
    enum scsi_step_result step_result;
};

struct host {
    struct block_session *session;
    struct loop *loop;
    struct pool *pool;
    uint32_t first_bytes;                /* of a write, sent with its command */
    bool withholds_data, is_unreachable; /* then no status is ever delivered */
    enum scsi_attribute attribute;
    uint64_t next_tag;
    struct request last; /* of `run` */
};

/* LUN n is disk n. Portal 0 is port 1 in group 1, and portal 1 is port 2 in group 2. */
struct rig {
    struct shard shards[2];
    struct workers *workers;
    struct block_server *server;
    struct test_store stores[RIG_DISKS];
    struct block_disk *disks[RIG_DISKS];
    struct disk_mapping luns[RIG_DISKS];
    struct disk_map map;
    struct catalog_portal portals[2];
    struct catalog_target target;
    struct host hosts[RIG_HOSTS];
};

extern struct loop *rig_loop;

/* `options`, which may be NULL, are disk 0's; it is then left offline. */
struct rig *rig_open(const struct block_disk_options *options);
void rig_close(struct rig *own);
void rig_attach(struct rig *own, unsigned disk);
void rig_detach(struct rig *own, unsigned disk);
void rig_run_until_idle(void); /* until nothing is left to do but wait */
void rig_pass(uint64_t duration_ns);
void rig_await(const bool *flag);
void store_resume(struct test_store *store);

/* For a stalled store: how many requests it has, and the answer to one of them, oldest first. */
size_t store_request_count(struct test_store *store);
void store_answer(struct test_store *store, size_t index);

/* Answers one of the requests in `waiting`, and does not turn the loop. */
void store_complete(struct test_store *store, struct store_request *request);

/* cmocka fixtures, for `rig`. */
extern struct rig *rig;
int rig_set_up(void **state);
int rig_tear_down(void **state);
#define RIG_TEST(function) cmocka_unit_test_setup_teardown(function, rig_set_up, rig_tear_down)

/* Hosts are named "host0" and so on, and alternate between the shards. `luns` may be NULL for all.
 * rig_host also clears the attentions of a new nexus. */
struct host *rig_host(struct rig *own, unsigned number, unsigned portal,
                      const struct disk_map *luns);
void host_open(struct host *host, struct block_server *server, struct scsi_session_options options);
void host_close(struct host *host);

void start(struct request *request, struct host *host, unsigned lun, const uint8_t *cdb,
           enum scsi_direction direction, void *data, uint32_t length_bytes);
uint32_t finish(struct request *request);
uint32_t run(struct host *host, unsigned lun, const uint8_t *cdb, enum scsi_direction direction,
             void *data, uint32_t length_bytes);

uint32_t test_ready(struct host *host, unsigned lun);
uint32_t flush_cache(struct host *host, unsigned lun);
uint32_t read_block(struct host *host, unsigned lun, uint64_t lba);
uint32_t write_block(struct host *host, unsigned lun, uint64_t lba, uint8_t value);
/* These two use one buffer for all their requests. */
void start_read(struct request *request, struct host *host, unsigned lun, uint64_t lba);
void start_write(struct request *request, struct host *host, unsigned lun, uint64_t lba);
enum { STARTED_VALUE = 0xee };

/* `flags` is byte 20 of the list. */
uint32_t reserve_out(struct host *host, unsigned lun, unsigned action, unsigned type, uint64_t key,
                     uint64_t action_key, uint8_t flags);
uint32_t set_port_group(struct host *host, unsigned lun, uint16_t group, unsigned state);

struct function_call {
    struct scsi_management management;
    enum scsi_function_result result;
    bool is_done;
};

void start_function(struct function_call *call, struct host *host, enum scsi_function function,
                    unsigned lun, uint64_t tag);
enum scsi_function_result manage(struct host *host, enum scsi_function function, unsigned lun,
                                 uint64_t tag);

/* Where the last command's fixed-format sense data points: a CDB's byte, or PARAMETER + a list's.
 */
enum { PARAMETER = 0x10000 };
unsigned field_pointer(const struct host *host);

void fill_randomly(uint8_t *bytes, size_t length_bytes, uint64_t seed);
