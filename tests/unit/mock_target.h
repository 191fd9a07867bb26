/* The real client, on a simulated clock, against a small iSCSI and iSER target that a test can make
 * misbehave. It has two paths, each with a TCP and an iSER URL. Link with --wrap=socket_connect. */
#pragma once

#include "client/embedded.h"
#include "iscsi/pdu_stream.h"
#include "rdma/channel.h"
#include "support/test.h"

enum { MOCK_BLOCK_BYTES = 512, MOCK_DISK_BYTES = 1 << 20, MOCK_CONNECTIONS_MAX = 512 };
#define MOCK_TIMEOUT_NS (8 * SECOND_NS)
#define MOCK_URL(scheme, port) scheme "://127.0.0.1:" #port "/iqn.2026-12.test:mock/0?timeout=8"

struct mock_path {
    bool refuses;   /* new connections */
    bool is_silent; /* it receives, and never answers */
    const char *serial;
    unsigned portal_group;
    struct mock_connection *connection; /* the latest */
    struct provider_listener *listener;
};

/* One connection. */
struct mock_connection {
    struct mock_path *path;
    struct pdu_stream pdus;
    struct channel *channel;
    struct remote_segment read_buffer; /* of the latest iSER read */
    uint8_t isid[6], arriving[8192];
};

extern struct mock {
    struct loop *loop;
    struct provider *provider;
    struct penstock *disk;
    struct mock_path paths[2];
    struct mock_connection *connections[MOCK_CONNECTIONS_MAX];
    size_t connection_count;
    uint8_t content[MOCK_DISK_BYTES];
    uint8_t management_result;

    /* Sees each PDU first. True if it has dealt with it. */
    bool (*intercept)(struct mock_connection *connection, const uint8_t *header);
    const uint8_t *intercepted_data;
    /* May change each PDU that the target sends. */
    void (*damage)(uint8_t *header, uint8_t *data, uint32_t data_bytes);
    /* What arrived, each word ending in its path's number: "login1 write1 reset2 ". */
    char journal[8192];
} mock;

int mock_set_up(void **state);
int mock_tear_down(void **state);
#define MOCK_TEST(test) cmocka_unit_test_setup_teardown(test, mock_set_up, mock_tear_down)

/* ---- The target ---- */

/* The SCSI opcode of a command, or -1 for another PDU. */
int mock_command(const uint8_t *header);

void mock_start_reply(uint8_t *reply, const uint8_t *request, unsigned opcode, unsigned flags);
void mock_send(struct mock_connection *connection, const uint8_t *reply, const void *data,
               uint32_t data_bytes);
void mock_send_data(struct mock_connection *connection, const uint8_t *request,
                    const uint8_t *data);
void mock_send_status(struct mock_connection *connection, const uint8_t *request, uint8_t status,
                      uint32_t sense);
void mock_cut(struct mock_connection *connection);

/* iSER only. A message is sent as it is, with invalidation unless the key is 0. */
void mock_send_message(struct mock_connection *connection, const void *bytes, uint32_t length_bytes,
                       uint32_t key);
void mock_write_remote(struct mock_connection *connection, struct remote_segment segment,
                       const void *data);

/* ---- The client ---- */

struct mock_request {
    bool ended;
    int result;
    uint64_t started_ns, ended_ns;
    char message[512];
};

/* Pass these two to a queued call, then its result to mock_await, which returns the final one. */
#define MOCK_DONE(request) mock_done, mock_begin(request)
struct mock_request *mock_begin(struct mock_request *request);
void mock_done(void *context, int result);
int mock_await(struct mock_request *request, int queued_result);
void mock_pass_time(uint64_t time_ns);

/* Blocking forms. Each asserts that it ended within the timeout. `second_url` may be NULL. */
extern struct mock_request mock_last;
int mock_open(const char *url, const char *second_url); /* empties the journal on success */
int mock_read(void *buffer, size_t length_bytes, uint64_t offset_bytes);
int mock_write_block(uint8_t fill, uint64_t offset_bytes);

#define assert_mentions(text, part)                            \
    do {                                                       \
        if (!strstr(text, part))                               \
            fail_msg("expected '%s' in '%s'", (part), (text)); \
    } while (0)
