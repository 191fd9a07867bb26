/* The server's end of RPC over RDMA, against chunk lists that are written out word by word. */
#include "rdma/loopback/loopback.h"
#include "rpc/chunks.h"
#include "support/rpc_rig.h"

enum { PROGRAM = 400000, VERSION = 1, ECHO = 1, CALL_HEADER_BYTES = 60 };
enum { NO_MORE, MORE };

/* Places in the client's memory. */
#define REPLY_AT 0
#define MESSAGE_AT (16 * KIB)
#define SOURCE_AT MIB
#define SINK_AT (5 * MIB / 2)

static struct provider *provider;
static struct provider_listener *listener;
static struct pair_end client;
static unsigned padding_words; /* added to each reply */

static void echo(struct rpc_call *call) {
    struct xdr_bytes payload = xdr_get_payload(&call->arguments);
    if (call->origin->transfer_bytes < RPC_PAYLOAD_BYTES_MAX)
        rpc_payload_room(call, 0, XDR_UNIT_BYTES, &payload.length_bytes);
    rpc_put_payload(call, payload.bytes, payload.length_bytes);
    xdr_put32(&call->results, xdr_get32(&call->arguments));
    for (unsigned word = 0; word < padding_words; word++)
        xdr_put32(&call->results, word);
    if (call->arguments.failed)
        rpc_fail(call, RPC_GARBAGE_ARGUMENTS);
    else
        rpc_reply(call);
}

static void serve(struct rpc_call *call) {
    rpc_reserve(call, RPC_MESSAGE_BYTES_MAX, echo);
}

static void admit(void *context, struct queue_pair *pair) {
    rpc_serve_queue_pair(rpc_rig.service, &rpc_rig.shard, pair);
}

static void connect_client(const void *offer, size_t offer_bytes) {
    end_dial(&client, provider, rpc_rig.loop, &listener->address);
    end_open(&client, rpc_rig.loop, 8, 8);
    end_connect(&client, offer, offer_bytes);
    turn_until(rpc_rig.loop, client.is_established);
    fill_seeded(client.memory + SOURCE_AT, RPC_MESSAGE_BYTES_MAX, 1);
}

/* The client sends no private data, so both inline thresholds are 1024 bytes. `state` is the limit
 * on locked memory, if there is one. */
static int start(void **state) {
    static const struct rpc_program program = {PROGRAM, VERSION, 2, 0, serve};
    static const struct rpc_service service = {"test", &program, 1};
    rpc_rig_start(loop_create_simulated(), &service);
    provider = loopback_provider_create(
        &(struct loopback_provider_options){.locked_bytes = (uintptr_t)*state});
    listener = end_listen(provider, rpc_rig.loop, admit, NULL);
    padding_words = 0;
    connect_client(NULL, 0);
    return 0;
}

static int stop(void **state) {
    end_destroy(&client);
    rpc_rig_stop();
    listener->close(listener);
    provider->destroy(provider);
    loop_destroy(rpc_rig.loop);
    return 0;
}

static struct xdr_writer begin(enum rpc_rdma_kind kind) {
    struct xdr_writer message = xdr_writer(client.memory + MESSAGE_AT, 8 * KIB);
    put_words(&message, rpc_rig.xid + 1, 1, 32, kind);
    return message;
}

static void put_segment(struct xdr_writer *message, size_t at_bytes, uint32_t length_bytes) {
    put_words(message, client.region->remote_key, length_bytes);
    xdr_put64(message, (uintptr_t)client.memory + at_bytes);
}

static void put_read(struct xdr_writer *message, uint32_t position, size_t at_bytes,
                     uint32_t length_bytes) {
    put_words(message, MORE, position);
    put_segment(message, at_bytes, length_bytes);
}

/* Without `bytes`, only the payload's length is put. A last word follows the payload. */
static void put_echo(struct xdr_writer *message, const uint8_t *bytes, uint32_t length_bytes) {
    struct xdr_writer call = rpc_rig_begin(PROGRAM, VERSION, ECHO);
    xdr_put_fixed(message, call.start, xdr_written_bytes(&call));
    xdr_put32(message, length_bytes);
    xdr_put_fixed(message, bytes, bytes ? length_bytes : 0);
    xdr_put32(message, 0xfeed);
}

static void post(const struct xdr_writer *message) {
    end_post_receive(&client, REPLY_AT, 8 * KIB);
    end_post(&client, end_request(&client, REQUEST_SEND, MESSAGE_AT, xdr_written_bytes(message)));
}

static struct xdr_reader exchange(const struct xdr_writer *message,
                                  struct rpc_rdma_header *header) {
    size_t count = client.receive_count;
    post(message);
    turn_until(rpc_rig.loop, client.receive_count > count && client.send_count > count);
    const struct completion *reply = &client.receives[count % END_RECORDS_MAX];
    if (reply->failed)
        fail_msg("%s", client.reason);
    struct xdr_reader reader = xdr_reader(client.memory + REPLY_AT, reply->length_bytes);
    assert_int_equal(rpc_rdma_get_header(&reader, header), RDMA_ERR_NONE);
    assert_int_equal(header->xid, get_be32(message->start));
    assert_in_range(header->credits, 2, RPC_RDMA_CREDITS);
    return reader;
}

static void expect_error(const struct xdr_writer *message, enum rpc_rdma_error error) {
    struct rpc_rdma_header header;
    exchange(message, &header);
    assert_int_equal(header.kind, RDMA_ERROR);
    assert_int_equal(header.error, error);
}

static void expect_status(struct xdr_reader *reply, enum rpc_status status) {
    uint32_t xid;
    assert_int_equal(rpc_get_reply(reply, &xid), status);
}

static void payloads_cross_in_chunks_of_uneven_segments(void **state) {
    const uint32_t sizes[] = {3, 1021, 4096, 65537, RPC_PAYLOAD_BYTES_MAX - 1};
    for (size_t index = 0; index < array_length(sizes); index++) {
        uint32_t size_bytes = sizes[index];
        memset(client.memory + SINK_AT, 0, size_bytes + 8);
        struct xdr_writer message = begin(RDMA_MSG);
        put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, 1);
        put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, 0);
        put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT + 1, size_bytes - 1);
        put_words(&message, NO_MORE, MORE, 3);
        put_segment(&message, SINK_AT, 2);
        put_segment(&message, SINK_AT + 2, size_bytes - 2);
        put_segment(&message, SINK_AT + size_bytes, 4); /* as Linux offers, for padding */
        put_words(&message, NO_MORE, NO_MORE);
        put_echo(&message, NULL, size_bytes);

        struct rpc_rdma_header header;
        struct xdr_reader reply = exchange(&message, &header);
        expect_status(&reply, RPC_SUCCESS);
        assert_int_equal(xdr_get64(&reply), (uint64_t)size_bytes << 32 | 0xfeed);
        assert_int_equal(header.write.segment_count, 3);
        assert_int_equal(header.write.length_bytes, size_bytes);
        assert_true(memcmp(client.memory + SINK_AT, client.memory + SOURCE_AT, size_bytes) == 0);
        assert_true(is_zeroed(client.memory + SINK_AT + size_bytes, 8));
    }
}

static void with_little_memory_a_payload_is_cut_short(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, MIB);
    put_words(&message, NO_MORE, MORE, 1);
    put_segment(&message, SINK_AT, MIB);
    put_words(&message, NO_MORE, NO_MORE);
    put_echo(&message, NULL, MIB);
    struct rpc_rdma_header header;
    struct xdr_reader reply = exchange(&message, &header);
    expect_status(&reply, RPC_SUCCESS);
    uint32_t moved_bytes = xdr_get32(&reply);
    assert_in_range(moved_bytes, 64 * KIB, MIB / 2);
    assert_int_equal(header.write.length_bytes, moved_bytes);
    assert_true(memcmp(client.memory + SINK_AT, client.memory + SOURCE_AT, moved_bytes) == 0);
}

static struct xdr_reader echo_long_call(uint32_t size_bytes, uint32_t reply_chunk_bytes) {
    static uint8_t data[RPC_PAYLOAD_BYTES_MAX];
    fill_seeded(data, size_bytes, size_bytes);
    struct xdr_writer message = begin(RDMA_NOMSG);
    struct xdr_writer call = xdr_writer(client.memory + SOURCE_AT, RPC_MESSAGE_BYTES_MAX);
    put_echo(&call, data, size_bytes);
    put_read(&message, 0, SOURCE_AT, xdr_written_bytes(&call));
    put_words(&message, NO_MORE, NO_MORE, MORE, 1);
    put_segment(&message, SINK_AT, reply_chunk_bytes);
    struct rpc_rdma_header header;
    struct xdr_reader reply = exchange(&message, &header);
    assert_int_equal(header.kind, header.reply.length_bytes ? RDMA_NOMSG : RDMA_MSG);
    return header.kind == RDMA_MSG ? reply
                                   : xdr_reader(client.memory + SINK_AT, header.reply.length_bytes);
}

static void long_calls_get_long_replies(void **state) {
    const uint32_t sizes[] = {1, 940, 944, 945, 5085, 5089, 5200, RPC_PAYLOAD_BYTES_MAX};
    for (size_t index = 0; index < array_length(sizes); index++) {
        struct xdr_reader reply = echo_long_call(sizes[index], sizes[index] + 40);
        expect_status(&reply, RPC_SUCCESS);
        struct xdr_bytes echoed = xdr_get_opaque(&reply, UINT32_MAX);
        assert_int_equal(echoed.length_bytes, sizes[index]);
        assert_true(memcmp(echoed.bytes, client.memory + SOURCE_AT + CALL_HEADER_BYTES + 4,
                           sizes[index]) == 0);
        assert_int_equal(xdr_get32(&reply), 0xfeed);
    }
}

static void a_long_call_may_have_its_payload_in_a_second_chunk(void **state) {
    enum { PAYLOAD_BYTES = 70001, CALL_AT = MESSAGE_AT + 8 * KIB };
    for (unsigned payload_is_first = 0; payload_is_first < 2; payload_is_first++) {
        struct xdr_writer message = begin(RDMA_NOMSG);
        struct xdr_writer call = xdr_writer(client.memory + CALL_AT, KIB);
        put_echo(&call, NULL, PAYLOAD_BYTES);
        memset(client.memory + SINK_AT, 0, PAYLOAD_BYTES);
        if (payload_is_first)
            put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, PAYLOAD_BYTES);
        put_read(&message, 0, CALL_AT, 10);
        put_read(&message, 0, CALL_AT + 10, xdr_written_bytes(&call) - 10);
        if (!payload_is_first)
            put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, PAYLOAD_BYTES);
        put_words(&message, NO_MORE, MORE, 1);
        put_segment(&message, SINK_AT, PAYLOAD_BYTES);
        put_words(&message, NO_MORE, NO_MORE);
        struct rpc_rdma_header header;
        struct xdr_reader reply = exchange(&message, &header);
        expect_status(&reply, RPC_SUCCESS);
        assert_int_equal(xdr_get64(&reply), (uint64_t)PAYLOAD_BYTES << 32 | 0xfeed);
        assert_true(memcmp(client.memory + SINK_AT, client.memory + SOURCE_AT, PAYLOAD_BYTES) == 0);
    }
}

static void a_reply_never_overruns_its_chunk(void **state) {
    struct xdr_reader reply = echo_long_call(9000, 8000);
    expect_status(&reply, RPC_SYSTEM_ERROR);
    assert_true(is_zeroed(client.memory + SINK_AT, 10000));
}

static void expect_bad_lists(struct xdr_writer *message) {
    put_echo(message, NULL, 0);
    expect_error(message, RDMA_ERR_CHUNK);
}

static void bad_read_lists_are_refused(void **state) {
    const struct {
        enum rpc_rdma_kind kind;
        uint32_t count, position, position_step, length_bytes;
    } lists[] = {
        {RDMA_MSG, 1, 63, 0, 8},                         /* an unaligned position */
        {RDMA_MSG, 1, 400, 0, 8},                        /* beyond the message */
        {RDMA_MSG, 1, 0, 0, 8},                          /* zero, which is for long calls */
        {RDMA_NOMSG, 1, 64, 0, 8},                       /* a long call that is not there */
        {RDMA_NOMSG, 0, 0, 0, 0},                        /* or has no chunk */
        {RDMA_NOMSG, 2, 0, 12, 8},                       /* a payload beyond its long call */
        {RDMA_NOMSG, 3, 0, 4, 8},                        /* two payloads */
        {RDMA_MSG, 2, 60, 4, 8},                         /* two chunks */
        {RDMA_MSG, RPC_RDMA_SEGMENTS_MAX + 1, 64, 0, 8}, /* too many segments */
        {RDMA_MSG, 1, 64, 0, RPC_MESSAGE_BYTES_MAX + 1}, /* too long */
        {RDMA_MSG, 2, 64, 0, 0x80000004},                /* a sum that wraps */
    };
    for (size_t index = 0; index < array_length(lists); index++) {
        struct xdr_writer message = begin(lists[index].kind);
        for (uint32_t count = 0; count < lists[index].count; count++)
            put_read(&message, lists[index].position + count * lists[index].position_step,
                     SOURCE_AT, lists[index].length_bytes);
        put_words(&message, NO_MORE, NO_MORE, NO_MORE);
        expect_bad_lists(&message);
    }
}

static void other_bad_headers_are_refused(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, MORE, UINT32_MAX, NO_MORE, NO_MORE); /* segments of a Write */
    expect_bad_lists(&message);
    message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, MORE, 0, MORE, 0, NO_MORE, NO_MORE); /* two Write chunks */
    expect_bad_lists(&message);
    message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, NO_MORE, MORE, 1, 7, 8, UINT32_MAX, UINT32_MAX); /* wraps */
    expect_bad_lists(&message);
    message = begin(2); /* RDMA_MSGP, which is obsolete */
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    expect_bad_lists(&message);
    message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    rpc_rig.xid++; /* so that the two XIDs differ */
    expect_bad_lists(&message);
}

static void another_version_is_refused_in_that_version(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    xdr_patch32(&message, 4, 2);
    post(&message);
    turn_until(rpc_rig.loop, client.receive_count);
    const uint32_t expected[] = {
        rpc_rig.xid + 1, 2, RPC_RDMA_CREDITS, RDMA_ERROR, RDMA_ERR_VERS, 1, 1};
    assert_int_equal(client.receives[0].length_bytes, sizeof expected);
    for (size_t index = 0; index < array_length(expected); index++)
        assert_int_equal(get_be32(client.memory + REPLY_AT + 4 * index), expected[index]);
}

static void a_message_shorter_than_any_header_is_discarded(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    end_post_receive(&client, REPLY_AT, 8 * KIB);
    for (uint32_t length_bytes = 0; length_bytes < 28; length_bytes++) {
        end_post(&client, end_request(&client, REQUEST_SEND, MESSAGE_AT, length_bytes));
        turn_until(rpc_rig.loop, client.send_count > length_bytes);
    }
    while (loop_turn(rpc_rig.loop, MILLISECOND_NS))
        continue;
    assert_int_equal(client.receive_count, 0);
    assert_false(client.has_ended);
}

static void every_truncation_gets_an_error(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, 8);
    put_words(&message, NO_MORE, MORE, 1);
    put_segment(&message, SINK_AT, 8);
    put_words(&message, NO_MORE, NO_MORE);
    put_echo(&message, NULL, 8);
    while (xdr_written_bytes(&message) > 28) {
        xdr_rewind(&message, xdr_written_bytes(&message) - 1);
        struct rpc_rdma_header header;
        struct xdr_reader reply = exchange(&message, &header);
        if (header.kind != RDMA_ERROR)
            expect_status(&reply, RPC_GARBAGE_ARGUMENTS);
    }
    assert_true(is_zeroed(client.memory + SINK_AT, 8));
}

static void a_payload_longer_than_its_chunk_is_garbage(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_read(&message, CALL_HEADER_BYTES + 4, SOURCE_AT, 8);
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    put_echo(&message, NULL, 9);
    struct rpc_rdma_header header;
    struct xdr_reader reply = exchange(&message, &header);
    expect_status(&reply, RPC_GARBAGE_ARGUMENTS);
}

/* The payload fills the Write chunk, and what follows it is too long to go inline. */
static void post_call_with_two_results(size_t sink_at_bytes) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_words(&message, NO_MORE, MORE, 1);
    put_segment(&message, sink_at_bytes, 8);
    put_words(&message, NO_MORE, MORE, 1);
    put_segment(&message, SINK_AT + PAGE_BYTES, PAGE_BYTES);
    put_echo(&message, client.memory + SOURCE_AT, 8);
    padding_words = 512;
    post(&message);
}

static void a_reply_in_two_chunks_arrives_or_ends_with_its_connection(void **state) {
    post_call_with_two_results(SINK_AT);
    turn_until(rpc_rig.loop, client.receive_count);
    assert_memory_equal(client.memory + SINK_AT, client.memory + SOURCE_AT, 8);
    assert_int_equal(get_be32(client.memory + SINK_AT + PAGE_BYTES), rpc_rig.xid);
    post_call_with_two_results(END_MEMORY_BYTES);
    turn_until(rpc_rig.loop, client.has_ended && rpc_rig.shard.peer_count == 0);
}

static void a_false_key_ends_the_connection(void **state) {
    struct xdr_writer message = begin(RDMA_MSG);
    put_words(&message, MORE, CALL_HEADER_BYTES + 4, ~client.region->remote_key, 8, 0, 4096);
    put_words(&message, NO_MORE, NO_MORE, NO_MORE);
    put_echo(&message, NULL, 8);
    post(&message);
    turn_until(rpc_rig.loop, !rpc_rig.shard.peer_count);
    assert_true(loop_now_ns(rpc_rig.loop) < RPC_IDLE_NS);
}

static void private_data_raises_the_thresholds_and_allows_invalidation(void **state) {
    end_destroy(&client);
    connect_client("\xf6\xab\x0e\x18\1\1\3\3", 8);
    assert_memory_equal(client.pair->peer_data, "\xf6\xab\x0e\x18\1\1\3\3", 8);
    struct xdr_writer message = begin(RDMA_MSG);
    struct region *sink = client.pair->operations->register_memory(
        client.pair, client.memory + SINK_AT, 4096, ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE);
    put_words(&message, NO_MORE, MORE, 1, sink->remote_key, 4096);
    xdr_put64(&message, (uintptr_t)client.memory + SINK_AT);
    put_words(&message, NO_MORE, NO_MORE);
    put_echo(&message, client.memory + SOURCE_AT, 3900);
    struct rpc_rdma_header header;
    exchange(&message, &header);
    assert_memory_equal(client.memory + SINK_AT, client.memory + SOURCE_AT, 3900);
    assert_true(client.receives[0].invalidated);
    assert_int_equal(client.receives[0].invalidated_key, sink->remote_key);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(payloads_cross_in_chunks_of_uneven_segments),
        cmocka_unit_test_prestate_setup_teardown(with_little_memory_a_payload_is_cut_short, start,
                                                 stop, (void *)MIB),
        TEST(long_calls_get_long_replies),
        TEST(a_long_call_may_have_its_payload_in_a_second_chunk),
        TEST(another_version_is_refused_in_that_version),
        TEST(a_message_shorter_than_any_header_is_discarded),
        TEST(a_reply_never_overruns_its_chunk),
        TEST(bad_read_lists_are_refused),
        TEST(other_bad_headers_are_refused),
        TEST(every_truncation_gets_an_error),
        TEST(a_payload_longer_than_its_chunk_is_garbage),
        TEST(a_reply_in_two_chunks_arrives_or_ends_with_its_connection),
        TEST(a_false_key_ends_the_connection),
        TEST(private_data_raises_the_thresholds_and_allows_invalidation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
