/* The NVMe target on two shards, with a catalog that tests can change. Its RDMA device is the
 * strict provider over the loopback one. Time is simulated, and all rigs that are open share one
 * loop, so they can be gateways. support/nvme_host.h has the hosts. */
#pragma once

#include "base/memory/budget.h"
#include "block/disk.h"
#include "nvme/target/service.h"
#include "rdma/loopback/loopback.h"
#include "rdma/strict/strict.h"
#include "support/nvme_store.h"
#include "support/test.h"

#define NVME_RIG_SUBSYSTEM "nqn.2026-12.test:store"
#define NVME_RIG_DISK_BYTES (16 * MIB)
enum { NVME_RIG_SHARDS = WATCHED_SHARDS, NVME_RIG_DISKS = 3, NVME_RIG_PORTALS = 2 };

struct nvme_rig;

/* A field that is zero takes its default. */
struct nvme_rig_options {
    enum watched_kind store;
    bool is_rdma;              /* of hosts that do not choose */
    bool is_threaded;          /* each shard has a thread and the real clock; TCP only */
    const char *profile;       /* of the target's device; "cxgb4" */
    size_t memory_limit_bytes; /* none */
    struct loopback_provider_options network;
    /* Called before each disk is made. It may change the disk's options and its store. */
    void (*prepare_disk)(struct nvme_rig *rig, unsigned index, struct block_disk_options *options);
    void (*prepare_catalog)(struct nvme_rig *rig); /* before the service is made */
};

struct nvme_rig {
    struct nvme_rig_options options;
    struct shard shards[NVME_RIG_SHARDS];
    struct workers *workers;
    struct memory_budget *budget;
    struct block_server *server;
    struct nvme_service *service;
    struct provider *network, *strict;
    char directory[64]; /* the rig's own, which it removes */

    struct watched_store stores[NVME_RIG_DISKS];
    struct block_disk *disks[NVME_RIG_DISKS];

    /* Change these, or point them elsewhere, and call nvme_rig_apply. At first there is one target
     * with one rule, which shows anyone disk n as namespace n + 1. Portal n is 127.0.0.(n +
     * 1):4420, and has both protocols, and n + 1 as its tag, relative port and port group. */
    struct catalog catalog;
    struct catalog_target targets[4];
    struct catalog_portal portals[NVME_RIG_PORTALS];
    struct host_rule rules[4];
    struct disk_mapping namespaces[NVME_RIG_DISKS];
    struct nvme_subsystem subsystem;

    /* The rig's own. */
    struct catalog *applied, *replaced;
    struct file_io *file_io;
    struct provider_listener *listeners[NVME_RIG_PORTALS];
    unsigned incoming_shard;
    pthread_t threads[NVME_RIG_SHARDS];
    struct list_node node;
};

/* Whatever speaks to a rig. It is polled whenever a test waits, and destroyed with the rig. */
struct nvme_rig_client {
    bool (*poll)(struct nvme_rig_client *client); /* true if anything happened */
    void (*destroy)(struct nvme_rig_client *client);
    struct nvme_rig *rig;
    struct list_node node;
};

extern struct loop *nvme_loop;
extern struct nvme_rig *nvme_rig; /* the oldest that is open */

struct nvme_rig *nvme_rig_open(const struct nvme_rig_options *options); /* which may be NULL */
void nvme_rig_close(struct nvme_rig *rig); /* fails on a connection that stays, or a violation */

/* Serves a copy of the catalog, reconfigures every connection and frees the last copy. Names,
 * accounts, networks and settings are not copied. */
void nvme_rig_apply(struct nvme_rig *rig);
/* Its two halves. The second waits for every command on a disk that was removed. */
void nvme_rig_begin_apply(struct nvme_rig *rig);
void nvme_rig_finish_apply(struct nvme_rig *rig);

void nvme_rig_detach(struct nvme_rig *rig, unsigned disk);
void nvme_rig_attach(struct nvme_rig *rig, unsigned disk);
size_t nvme_rig_peer_count(const struct nvme_rig *rig);

void nvme_rig_add_client(struct nvme_rig_client *client);
/* Returns the host's end of a new socket pair. */
int nvme_rig_connect(struct nvme_rig *rig, unsigned shard, const struct address *local,
                     const struct address *remote);

/* Runs all that is due, in hosts and stores too, without moving the clock. */
void nvme_settle(void);
void nvme_pass(uint64_t duration_ns);

/* Waits for something that must happen. The clock may move a little if a worker has it. */
#define nvme_await(condition)                                                              \
    for (uint64_t end_ns = (nvme_settle(), monotonic_ns() + 60 * SECOND_NS); !(condition); \
         nvme_pause())                                                                     \
    assert_true(monotonic_ns() < end_ns && "in time: " #condition)
void nvme_pause(void);

/* cmocka fixtures for `nvme_rig`. The state is NULL or the rig's options. */
int nvme_rig_set_up(void **state);
int nvme_rig_tear_down(void **state);

#define NVME_TEST_WITH(function, suffix, ...)                            \
    {                                                                    \
#function suffix, function, nvme_rig_set_up, nvme_rig_tear_down, \
            &(struct nvme_rig_options) {                                 \
            __VA_ARGS__                                                  \
        }                                                                \
    }
#define NVME_TEST(function) NVME_TEST_WITH(function, "", .is_rdma = false)
#define NVME_RDMA_TEST(function) NVME_TEST_WITH(function, " on RDMA", .is_rdma = true)
#define NVME_TESTS(function) NVME_TEST(function), NVME_RDMA_TEST(function)
