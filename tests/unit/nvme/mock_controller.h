/* The real client, on a simulated clock, against a small NVMe target that a test can make
 * misbehave. It has two paths, each with a TCP and an RDMA URL. Link with --wrap for
 * socket_connect and socket_is_retransmitting. */
#pragma once

#include "client/embedded.h"
#include "nvme/pdu_stream.h"
#include "rdma/channel.h"
#include "support/test.h"

enum { FAKE_BLOCK_BYTES = 512, FAKE_DISK_BYTES = 1 << 20, FAKE_QUEUES_MAX = 1024 };

/* The default timeout, and so a keep-alive timeout of 5 s. */
#define FAKE_TIMEOUT_NS (30 * SECOND_NS)
#define FAKE_URL(transport, port) "nvme+" transport "://127.0.0.1:" #port "/nqn.2026-12.test:mock/1"

struct fake_path {
    bool refuses;                  /* new connections */
    bool is_silent;                /* it receives, and never answers */
    uint8_t ana_state, uuid;       /* each byte of the UUID */
    uint32_t server;               /* in the origin; 0 for a target that is not Penstock */
    struct fake_queue *admin, *io; /* the latest */
    struct provider_listener *listener;
};

struct fake_queue {
    struct fake_path *path;
    struct pdu_stream pdus;
    struct channel *channel;
    uint16_t id;
    uint8_t event_request[NVME_ENTRY_BYTES], awaiting_data[NVME_ENTRY_BYTES];
    uint8_t arriving[FAKE_DISK_BYTES / 16];
};

extern struct fake_target {
    struct loop *loop;
    struct provider *provider;
    struct penstock *disk;
    struct fake_path paths[2];
    struct fake_queue *queues[FAKE_QUEUES_MAX];
    size_t queue_count;

    /* What it answers with. */
    uint8_t initialization[NVME_PDU_INITIALIZE_BYTES];
    uint8_t controller[NVME_IDENTIFY_BYTES], namespace[NVME_IDENTIFY_BYTES];
    uint64_t capabilities;
    uint32_t connect_flags;
    bool is_retransmitting; /* what the client's kernel says of each of its sockets */
    uint8_t content[FAKE_DISK_BYTES];

    /* Sees each command first. True if it has dealt with it. */
    bool (*intercept)(struct fake_queue *queue, const uint8_t *entry);
    /* May change each reply's data or completion, and on TCP each header. */
    void (*damage)(uint8_t *bytes, uint32_t length_bytes);

    /* What arrived, each word ending in its path's number: "connect1 write1 end2 ". */
    char journal[8192];
    char notices[8192];
    uint8_t last_io[NVME_ENTRY_BYTES];
    uint64_t last_io_ns;
    unsigned keep_alives, last_data_start;
    uint32_t longest_host_data_bytes;
} fake;

int fake_set_up(void **state);
int fake_tear_down(void **state);
#define FAKE_TEST(test) cmocka_unit_test_setup_teardown(test, fake_set_up, fake_tear_down)

/* ---- The target ---- */

static inline bool fake_is_io(const struct fake_queue *queue, const uint8_t *entry, int opcode) {
    return queue->id && entry[NVME_OPCODE] == opcode;
}

void fake_complete(struct fake_queue *queue, const uint8_t *entry, uint16_t status,
                   uint64_t result);
/* All that the command has room for, and then success. */
void fake_reply(struct fake_queue *queue, const uint8_t *entry, const uint8_t *data);
void fake_cut(struct fake_queue *queue);

/* TCP only: a C2HData or an R2T, whose header may say anything. */
void fake_send_transfer(struct fake_queue *queue, const uint8_t *entry, enum nvme_pdu_type type,
                        uint8_t flags, uint32_t offset_bytes, uint32_t length_bytes);

/* RDMA only. It invalidates the key unless that is 0. */
void fake_send_message(struct fake_queue *queue, const void *bytes, uint32_t length_bytes,
                       uint32_t key);
void fake_write_remote(struct fake_queue *queue, const uint8_t *entry, const void *data,
                       uint32_t length_bytes);

/* ---- The client ---- */

/* Pass FAKE_DONE to queued calls, and the result of the last to fake_await. That waits for them
 * all, asserts that they ended within the timeout, and returns the first failure. */
#define FAKE_DONE fake_done, fake_count_request()
void *fake_count_request(void);
void fake_done(void *context, int result);
int fake_await(int queued_result);
const char *fake_error(void);
void fake_pass_time(uint64_t time_ns);

int fake_open(const char *url, const char *second_url); /* empties the journal on success */
int fake_read(void *buffer, size_t length_bytes);
int fake_write(size_t length_bytes, unsigned flags); /* of bytes that are all 'w' */

#define assert_contains(text, part)                          \
    do {                                                     \
        if (!strstr(text, part))                             \
            fail_msg("'%s' is not in '%s'", (part), (text)); \
    } while (0)
