/* A server's and a client's bare channel, joined in memory, on a simulated clock. */
#pragma once

#include "rdma/loopback/loopback.h"
#include "rdma/registration.h"
#include "rdma/strict/strict.h"
#include "support/test.h"

enum { JOBS = 500, REGISTRATIONS = 300, MESSAGE_BYTES = 64, WANTED_CREDITS = 1000 };
#define AREA_BYTES (4 * MIB)

struct end {
    struct channel *channel;
    unsigned received;
    bool holds_messages, has_closed;
    int close_code;
    uint64_t closed_ns;
};

struct job {
    struct channel_work work;
    unsigned finish_order; /* from 1 */
    size_t pairs_at_finish;
    bool was_composed, was_complete;
};

extern struct rig {
    struct loop *loop;
    struct provider *network, *provider;
    struct provider_listener *listener;
    struct end server, client;
    struct job jobs[JOBS];
    struct memory_registration registrations[REGISTRATIONS];
    bool is_ready[REGISTRATIONS], is_deregistered[REGISTRATIONS];
    unsigned job_count, finished_count, registration_count;
    /* Sees each incoming pair first, and may change it. */
    void (*before_adoption)(struct queue_pair *pair);
    struct error refusal; /* why the server has no channel */
} rig;

extern uint8_t area[AREA_BYTES];
extern const struct iovec whole_area;

/* With no profile, regions are cheap and there are no memory windows, as on the built-in iWARP. */
void rig_listen(const char *profile);
void rig_dial(void);
void connect_as(const char *profile); /* both, and expects them to succeed */
int tear_down(void **state);          /* expects nothing to be left out */

void run_until_idle(void); /* until nothing happens for a second */
void pass_time(uint64_t duration_ns);
void expect_no_violation(void);

/* The server's work. */
uint32_t compose(struct channel_work *work, uint8_t *message);
void finished(struct channel_work *work, bool complete);
struct job *submit(struct channel_work work);
struct job *send_message(enum channel_priority priority);
struct job *move(enum channel_transfer transfer, const struct remote_segment *segment,
                 uint32_t length_bytes);

/* The client's registrations, numbered from 0. */
const struct remote_segment *register_buffers(const struct iovec *vector, uint32_t length_bytes,
                                              bool peer_writes);
void deregister_buffers(unsigned index);

#define TEST(function) cmocka_unit_test_teardown(function, tear_down)
#define TEST_ON(function, profile) \
    { #function " on " #profile, function, NULL, tear_down, profile }
