/* Both ends of RPC over TCP against raw records, and the reply cache. */
#include "base/net/socket.h"
#include "rpc/client.h"
#include "rpc/reply_cache.h"
#include "support/rpc_rig.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { PROGRAM = 400000, VERSION = 5 };
enum { ECHO = 1, HOLD, HOLD_LARGE, COUNT_ONCE, PROCEDURE_COUNT };

static struct reply_cache *cache;
static struct rpc_call *held[2 * RPC_TCP_CALLS_MAX];
static size_t held_count;
static uint8_t data[RPC_PAYLOAD_BYTES_MAX];

static void echo(struct rpc_call *call) {
    struct xdr_bytes payload = xdr_get_payload(&call->arguments);
    rpc_put_payload(call, payload.bytes, payload.length_bytes);
    rpc_reply(call);
}

static void hold(struct rpc_call *call) {
    held[held_count++] = call;
    xdr_put32(&call->results, held_count);
}

static void serve(struct rpc_call *call) {
    struct reply_cache_entry *entry = call->workspace;
    *entry = (struct reply_cache_entry){.call = call, .proceed = hold};
    if (call->header.procedure == ECHO)
        rpc_reserve(call, xdr_unread_bytes(&call->arguments), echo);
    else if (call->header.procedure == HOLD)
        hold(call);
    else if (call->header.procedure == HOLD_LARGE)
        rpc_reserve(call, MIB - KIB, hold);
    else
        reply_cache_enter(cache, entry, xdr_get_opaque(&call->arguments, 100));
}

static int start(void **state) {
    static const struct rpc_program program = {PROGRAM, VERSION, PROCEDURE_COUNT,
                                               sizeof(struct reply_cache_entry), serve};
    static const struct rpc_service service = {"test", &program, 1};
    rpc_rig_start(loop_create_simulated(), &service);
    cache = reply_cache_create();
    held_count = 0;
    fill_seeded(data, sizeof data, 1);
    return 0;
}

static int stop(void **state) {
    rpc_rig_stop();
    reply_cache_destroy(cache);
    loop_destroy(rpc_rig.loop);
    return 0;
}

static struct xdr_writer begin_echo(size_t length_bytes) {
    struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, ECHO);
    xdr_put_opaque(&call, data, length_bytes);
    return call;
}

static void expect_echo(int fd, size_t length_bytes) {
    struct xdr_reader results;
    assert_int_equal(rpc_rig_receive(fd, &results), RPC_SUCCESS);
    struct xdr_bytes echoed = xdr_get_opaque(&results, UINT32_MAX);
    assert_int_equal(echoed.length_bytes, length_bytes);
    assert_true(memcmp(echoed.bytes, data, length_bytes) == 0);
    assert_int_equal(xdr_unread_bytes(&results), 0);
}

static void write_mark(int fd, uint32_t mark) {
    uint8_t bytes[4];
    put_be32(bytes, mark);
    rpc_rig_write(fd, bytes, sizeof bytes);
}

static void write_fragments(int fd, const struct xdr_writer *message, size_t fragment_bytes) {
    for (const uint8_t *next = message->start; next < message->next; next += fragment_bytes) {
        size_t length_bytes = min_size(fragment_bytes, message->next - next);
        write_mark(fd, length_bytes);
        rpc_rig_write(fd, next, length_bytes);
    }
    write_mark(fd, RPC_LAST_FRAGMENT);
}

static void calls_of_every_size_arrive_whole_or_in_fragments(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    const size_t sizes[] = {0, 1, 1000, 5050, 5057, 5090, 5095, 5121, 70001, sizeof data};
    for (size_t index = 0; index < array_length(sizes); index++) {
        struct xdr_writer call = begin_echo(sizes[index]);
        rpc_rig_send(fd, &call);
        expect_echo(fd, sizes[index]);
        write_fragments(fd, &call, 3 + sizes[index] / 7);
        expect_echo(fd, sizes[index]);
    }
    close(fd);
}

static void expect_refusal(int fd, size_t word, uint32_t value, enum rpc_status status) {
    struct xdr_reader results;
    struct xdr_writer call = begin_echo(0);
    xdr_patch32(&call, 4 * word, value);
    assert_int_equal(rpc_rig_call(fd, &call, &results), status);
    if (status == RPC_PROGRAM_MISMATCH)
        assert_int_equal(xdr_get64(&results), (uint64_t)VERSION << 32 | VERSION);
}

static void bad_headers_get_the_protocols_errors(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    expect_refusal(fd, 2, 3, RPC_VERSION_MISMATCH);
    expect_refusal(fd, 3, PROGRAM + 1, RPC_PROGRAM_UNAVAILABLE);
    expect_refusal(fd, 4, VERSION + 1, RPC_PROGRAM_MISMATCH);
    expect_refusal(fd, 5, PROCEDURE_COUNT, RPC_PROCEDURE_UNAVAILABLE);
    expect_refusal(fd, 6, 6, RPC_BAD_CREDENTIAL);          /* Kerberos */
    expect_refusal(fd, 7, UINT32_MAX, RPC_BAD_CREDENTIAL); /* its length */
    expect_refusal(fd, 9, 256, RPC_BAD_CREDENTIAL);        /* the machine's name */
    expect_refusal(fd, 12, RPC_GROUPS_MAX + 1, RPC_BAD_CREDENTIAL);
    expect_refusal(fd, 14, 401, RPC_BAD_CREDENTIAL); /* the verifier's length */
    for (size_t length_bytes = 8; length_bytes < 60; length_bytes++) {
        struct xdr_reader results;
        struct xdr_writer call = begin_echo(0);
        xdr_rewind(&call, length_bytes);
        assert_int_equal(rpc_rig_call(fd, &call, &results),
                         length_bytes < 24 ? RPC_GARBAGE_ARGUMENTS : RPC_BAD_CREDENTIAL);
    }
    close(fd);
}

static void what_is_not_a_call_ends_the_connection(void **state) {
    const uint32_t marks[] = {RPC_LAST_FRAGMENT, RPC_LAST_FRAGMENT | (RPC_MESSAGE_BYTES_MAX + 1),
                              0x47455420 /* "GET " */};
    uint64_t start_ns = loop_now_ns(rpc_rig.loop);
    for (size_t index = 0; index < array_length(marks); index++) {
        int fd = rpc_rig_connect("192.0.2.1");
        write_mark(fd, marks[index]);
        rpc_rig_expect_hang_up(fd);
    }
    int fd = rpc_rig_connect("192.0.2.1");
    write_mark(fd, sizeof data);
    rpc_rig_write(fd, data, sizeof data);
    write_mark(fd, RPC_OVERHEAD_BYTES_MAX + 1);
    rpc_rig_expect_hang_up(fd);
    assert_true(loop_now_ns(rpc_rig.loop) - start_ns < SECOND_NS);
}

static void expect_disconnect_after(int fd, uint64_t limit_ns) {
    uint64_t start_ns = loop_now_ns(rpc_rig.loop);
    rpc_rig_expect_hang_up(fd);
    assert_in_range(loop_now_ns(rpc_rig.loop) - start_ns, limit_ns - SECOND_NS,
                    limit_ns + 6 * SECOND_NS);
}

static void silent_peers_are_dropped_in_time(void **state) {
    expect_disconnect_after(rpc_rig_connect("192.0.2.1"), RPC_FIRST_CALL_NS);
    int fd = rpc_rig_connect("192.0.2.1");
    write_mark(fd, RPC_LAST_FRAGMENT | 100);
    expect_disconnect_after(fd, RPC_RECORD_NS);
    fd = rpc_rig_connect("192.0.2.1");
    expect_refusal(fd, 5, 0, RPC_SUCCESS);
    expect_disconnect_after(fd, RPC_IDLE_NS);
}

static void run_until_idle(void) {
    while (loop_turn(rpc_rig.loop, 0))
        continue;
}

static void calls_beyond_the_limit_wait_and_outlive_their_connection(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    for (size_t count = 0; count < RPC_TCP_CALLS_MAX + 5; count++) {
        struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, HOLD);
        rpc_rig_send(fd, &call);
    }
    run_until_idle();
    assert_int_equal(held_count, RPC_TCP_CALLS_MAX);
    rpc_reply(held[0]);
    run_until_idle();
    assert_int_equal(held_count, RPC_TCP_CALLS_MAX + 1);
    close(fd);
    for (size_t index = 1; index < held_count; index++) {
        assert_int_equal(rpc_rig.shard.peer_count, 1);
        rpc_reply(held[index]);
        run_until_idle();
    }
    assert_int_equal(rpc_rig.shard.peer_count, 0);
}

/* ---- The reply cache ---- */

/* Returns the number of the call that the reply comes from. */
static uint32_t call_to_count(const char *host, uint32_t xid, const char *arguments, bool keeps) {
    int fd = rpc_rig_connect(host);
    size_t count_before = held_count;
    rpc_rig.xid = xid - 1;
    struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, COUNT_ONCE);
    xdr_put_string(&call, arguments);
    rpc_rig_send(fd, &call);
    run_until_idle();
    if (held_count > count_before)
        reply_cache_reply(held[count_before]->workspace, keeps);
    struct xdr_reader results;
    assert_int_equal(rpc_rig_receive(fd, &results), RPC_SUCCESS);
    close(fd);
    return xdr_get32(&results);
}

static void only_the_same_call_from_the_same_host_is_a_duplicate(void **state) {
    assert_int_equal(call_to_count("192.0.2.1:700", 7, "a", true), 1);
    assert_int_equal(call_to_count("192.0.2.1:701", 7, "a", true), 1);
    assert_int_equal(call_to_count("192.0.2.33:700", 7, "a", true), 2);
    assert_int_equal(call_to_count("192.0.2.1:700", 7, "b", true), 3);
    assert_int_equal(call_to_count("192.0.2.1:700", 8, "a", false), 4);
    assert_int_equal(call_to_count("192.0.2.1:700", 8, "a", true), 5);
}

static void the_oldest_reply_makes_way(void **state) {
    for (uint32_t xid = 1; xid <= REPLY_CACHE_GROUP_REPLIES + 1; xid++, held_count = 0)
        call_to_count("192.0.2.1", xid, "a", true);
    call_to_count("192.0.2.1", 2, "a", true);
    assert_int_equal(held_count, 0);
    call_to_count("192.0.2.1", 1, "a", true);
    assert_int_equal(held_count, 1);
}

static void pass_time(uint64_t duration_ns) {
    struct loop *loop = rpc_rig.loop;
    for (uint64_t end_ns = loop_now_ns(loop) + duration_ns; loop_now_ns(loop) < end_ns;)
        loop_turn(loop, end_ns - loop_now_ns(loop));
}

static void a_reply_is_kept_for_300_seconds(void **state) {
    assert_int_equal(call_to_count("192.0.2.1", 7, "a", true), 1);
    pass_time(299 * SECOND_NS);
    assert_int_equal(call_to_count("192.0.2.1", 7, "a", true), 1);
    pass_time(2 * SECOND_NS);
    assert_int_equal(call_to_count("192.0.2.1", 7, "a", true), 2);
}

/* A little of the 8 MiB is kept for small replies. */
static void replies_beyond_8_mib_wait_for_memory(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    for (int count = 0; count < 7 + 1; count++) {
        struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, HOLD_LARGE);
        rpc_rig_send(fd, &call);
    }
    run_until_idle();
    assert_int_equal(held_count, 7);
    rpc_reply(held[0]);
    run_until_idle();
    assert_int_equal(held_count, 7 + 1);
    while (held_count > 1)
        rpc_reply(held[--held_count]);
    close(fd);
}

static void a_call_beyond_8_mib_of_calls_waits_for_memory(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    for (int count = 0; count < 7; count++) {
        struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, HOLD);
        xdr_put_opaque(&call, data, MIB - KIB);
        rpc_rig_send(fd, &call);
    }
    struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, HOLD);
    write_mark(fd, RPC_LAST_FRAGMENT | (MIB - KIB));
    rpc_rig_write(fd, call.start, xdr_written_bytes(&call));
    run_until_idle();
    assert_int_equal(held_count, 7);
    assert_int_equal(send(fd, data, 8 * KIB, 0), 8 * KIB);
    run_until_idle();
    int unread_bytes;
    assert_true(ioctl(fd, TIOCOUTQ, &unread_bytes) == 0 && unread_bytes > 0);
    rpc_reply(held[0]);
    rpc_rig_write(fd, data, MIB - KIB - 8 * KIB - xdr_written_bytes(&call));
    run_until_idle();
    assert_int_equal(held_count, 7 + 1);
    while (held_count > 1)
        rpc_reply(held[--held_count]);
    close(fd);
}

static void a_wait_for_memory_ends_with_its_connection(void **state) {
    int fd = rpc_rig_connect("192.0.2.1");
    for (int count = 0; count < 7 + 2; count++) {
        struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, HOLD_LARGE);
        rpc_rig_send(fd, &call);
    }
    close(fd);
    for (size_t index = 0; run_until_idle(), index < held_count; index++)
        rpc_reply(held[index]);
    assert_int_equal(rpc_rig.shard.peer_count, 0);
}

static void a_duplicate_waits_for_the_call_in_progress(void **state) {
    int lost = rpc_rig_connect("192.0.2.1:700"), fd = rpc_rig_connect("192.0.2.1:701");
    struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, COUNT_ONCE);
    xdr_put_string(&call, "a");
    rpc_rig_send(lost, &call);
    close(lost);
    rpc_rig_send(fd, &call);
    run_until_idle();
    assert_int_equal(held_count, 1);
    reply_cache_reply(held[0]->workspace, true);
    struct xdr_reader results;
    assert_int_equal(rpc_rig_receive(fd, &results), RPC_SUCCESS);
    assert_int_equal(xdr_get32(&results), 1);
    assert_int_equal(held_count, 1);
    close(fd);
}

/* ---- The client ---- */

enum { ASKED_BYTES = 3001 };
static enum { WAITING, ANSWERED, LOST } outcome;
static bool is_closed;

static uint32_t parse_length(struct rpc_request *request, struct xdr_reader *results) {
    return xdr_get32(results);
}

static void note_outcome(struct rpc_request *request, bool is_lost) {
    outcome = is_lost ? LOST : ANSWERED;
}

static void note_closed(void *owner, struct rpc_client *client, const struct error *why) {
    is_closed = true;
}

/* The reply says that it has `claimed_bytes`. RPC_SYSTEM_ERROR stands for a lost connection. */
static enum rpc_status reply_to_client(uint32_t xid, uint32_t claimed_bytes, size_t sent_bytes,
                                       size_t fragment_bytes) {
    struct tcp_listener tcp_listener = {0};
    struct address address;
    struct error error;
    address_parse(&address, "127.0.0.1", 0);
    assert_true(tcp_listener_open(&tcp_listener, rpc_rig.loop, &address, &error));
    struct rpc_client *client =
        rpc_client_dial(rpc_rig.loop, &tcp_listener.address, NULL, NULL, note_closed, NULL, &error);
    assert_int_equal(poll(&(struct pollfd){tcp_listener.watch.fd, POLLIN}, 1, 60000), 1);
    int fd = accept(tcp_listener.watch.fd, NULL, NULL);
    tcp_listener_close(&tcp_listener);

    uint8_t first[700], second[ASKED_BYTES - sizeof first], message[2 * ASKED_BYTES];
    struct iovec vector[] = {{first, sizeof first}, {second, sizeof second}};
    struct rpc_request request = {.message = {"\0\0\0\1", 4},
                                  .direction = RPC_RECEIVES_PAYLOAD,
                                  .payload = {vector, 0},
                                  .payload_bytes = ASKED_BYTES,
                                  .parse = parse_length,
                                  .done = note_outcome};
    outcome = WAITING;
    is_closed = false;
    rpc_client_send(client, &request);
    struct xdr_writer reply = xdr_writer(message, sizeof message);
    put_words(&reply, xid, RPC_REPLY, 0, RPC_AUTH_NONE, 0, RPC_SUCCESS, claimed_bytes);
    xdr_put_fixed(&reply, data, sent_bytes);
    if (fragment_bytes) {
        write_fragments(fd, &reply, fragment_bytes);
    } else {
        rpc_rig_send(fd, &reply);
    }
    turn_until(rpc_rig.loop, outcome != WAITING);
    close(fd);
    turn_until(rpc_rig.loop, is_closed);
    if (outcome == ANSWERED && request.status == RPC_SUCCESS) {
        assert_memory_equal(first, data, sizeof first);
        assert_memory_equal(second, data + sizeof first, sizeof second);
    }
    return outcome == LOST ? RPC_SYSTEM_ERROR : request.status;
}

static void the_client_places_fragments_and_distrusts_lengths(void **state) {
    const size_t fragments[] = {0, 3, 28, 511, 512, 1000};
    for (size_t index = 0; index < array_length(fragments); index++)
        assert_int_equal(reply_to_client(1, ASKED_BYTES, ASKED_BYTES, fragments[index]),
                         RPC_SUCCESS);
    assert_int_equal(reply_to_client(1, ASKED_BYTES + 1, ASKED_BYTES + 1, 0), RPC_MALFORMED);
    assert_int_equal(reply_to_client(1, ASKED_BYTES, 2000, 0), RPC_MALFORMED);
    assert_int_equal(reply_to_client(2, ASKED_BYTES, ASKED_BYTES, 0), RPC_SYSTEM_ERROR);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(calls_of_every_size_arrive_whole_or_in_fragments),
        TEST(bad_headers_get_the_protocols_errors),
        TEST(what_is_not_a_call_ends_the_connection),
        TEST(silent_peers_are_dropped_in_time),
        TEST(calls_beyond_the_limit_wait_and_outlive_their_connection),
        TEST(only_the_same_call_from_the_same_host_is_a_duplicate),
        TEST(the_oldest_reply_makes_way),
        TEST(a_reply_is_kept_for_300_seconds),
        TEST(replies_beyond_8_mib_wait_for_memory),
        TEST(a_call_beyond_8_mib_of_calls_waits_for_memory),
        TEST(a_wait_for_memory_ends_with_its_connection),
        TEST(a_duplicate_waits_for_the_call_in_progress),
        TEST(the_client_places_fragments_and_distrusts_lengths),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
