/* The built-in iWARP against a peer that writes its bytes by hand, from the RFCs. */
#include "base/bytes.h"
#include "base/random.h"
#include "rdma/iwarp/iwarp.h"
#include "rdma/provider/queued_pair.h"
#include "support/pair_rig.h"

#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WRITE, READ_REQUEST, READ_RESPONSE, SEND, SEND_INVALIDATE, TERMINATE = 7 };
enum { MARKERS = 0x80, CRC = 0x40, REJECT = 0x20, ENHANCED = 0x10 };
enum { RECEIVE_BYTES = 64, PAYLOAD_BYTES_MAX = 128 };

struct fpdu {
    uint8_t bytes[PAYLOAD_BYTES_MAX + 32];
    size_t length_bytes;
};

static struct loop *loop;
static struct provider_listener *listener;
static struct pair_end server, incoming, bystander, bystander_server;
static int peer = -1, peer_segment_bytes;

static void run_until_idle(void) {
    while (loop_turn(loop, 0))
        continue;
}

static void adopt(struct pair_end *end) {
    turn_until(loop, incoming.pair);
    end_take_incoming(end, incoming.pair);
    incoming.pair = NULL;
    end_open(end, loop, 8, 8);
    end_post_receive(end, 0, RECEIVE_BYTES);
    end_accept(end, "hi", 2);
}

static int start(void **state) {
    struct error error;
    loop = loop_create(&error);
    listener = end_listen(iwarp_provider(false), loop, end_take_incoming, &incoming);
    end_dial(&bystander, iwarp_provider(true), loop, &listener->address);
    end_open(&bystander, loop, 8, 8);
    end_connect(&bystander, NULL, 0);
    adopt(&bystander_server);
    return 0;
}

/* Whatever a test did, the connection beside it still works. */
static int stop(void **state) {
    end_post(&bystander, end_request(&bystander, REQUEST_SEND, 0, 8));
    turn_until(loop, bystander_server.receive_count);
    assert_false(bystander_server.receives[0].failed);
    assert_true(is_zeroed(bystander_server.memory, RECEIVE_BYTES));
    end_destroy(&bystander);
    end_destroy(&bystander_server);
    end_destroy(&server);
    peer_segment_bytes = 0;
    listener->close(listener);
    loop_destroy(loop);
    return 0;
}

/* ---- The peer ---- */

static void connect_peer(void) {
    if (peer >= 0)
        close(peer);
    end_destroy(&server);
    peer = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(peer, IPPROTO_TCP, TCP_MAXSEG, &peer_segment_bytes, sizeof(int));
    assert_int_equal(connect(peer, &listener->address.any, address_bytes(&listener->address)), 0);
}

static void put(const void *bytes, size_t length_bytes) {
    send(peer, bytes, length_bytes, MSG_NOSIGNAL);
    run_until_idle();
}

/* False if the connection ended first. */
static bool get(uint8_t *bytes, size_t length_bytes) {
    for (size_t done_bytes = 0; done_bytes < length_bytes;) {
        ssize_t result;
        turn_until(loop, (result = recv(peer, bytes + done_bytes, length_bytes - done_bytes,
                                        MSG_DONTWAIT)) >= 0 ||
                             errno != EAGAIN);
        if (result <= 0)
            return false;
        done_bytes += result;
    }
    return true;
}

static void request(uint8_t flags, uint8_t revision, uint16_t ird, uint16_t ord) {
    uint8_t frame[24] = "MPA ID Req Frame";
    frame[16] = flags;
    frame[17] = revision;
    frame[19] = flags & ENHANCED ? 4 : 0;
    put_be16(frame + 20, ird);
    put_be16(frame + 22, ord);
    connect_peer();
    put(frame, 20 + frame[19]);
}

static void expect_bytes(const void *expected, size_t length_bytes) {
    uint8_t bytes[sizeof(struct fpdu)];
    assert_true(get(bytes, length_bytes));
    assert_memory_equal(bytes, expected, length_bytes);
}

static void log_in(void) {
    request(CRC | ENHANCED, 2, 2, 1);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x50\x02\x00\x06\x00\x04\x00\x02hi", 26);
}

static void seal(struct fpdu *fpdu) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < fpdu->length_bytes - 4; i++) {
        crc ^= fpdu->bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    for (size_t i = 0; i < 4; i++)
        fpdu->bytes[fpdu->length_bytes - 4 + i] = ~crc >> 8 * i;
}

static struct fpdu finish(struct fpdu fpdu, size_t header_bytes, const void *payload,
                          size_t payload_bytes) {
    put_be16(fpdu.bytes, header_bytes - 2 + payload_bytes);
    memcpy(fpdu.bytes + header_bytes, payload, payload_bytes);
    fpdu.length_bytes = round_up(header_bytes + payload_bytes, 4) + 4;
    seal(&fpdu);
    return fpdu;
}

static struct fpdu tagged(uint8_t opcode, uint32_t key, uint64_t offset, const char *text) {
    struct fpdu fpdu = {.bytes = {0, 0, 0xc1, 0x40 | opcode}};
    put_be32(fpdu.bytes + 4, key);
    put_be64(fpdu.bytes + 8, offset);
    return finish(fpdu, 16, text, strlen(text));
}

static struct fpdu untagged(uint8_t opcode, uint32_t queue, const void *payload, size_t bytes) {
    struct fpdu fpdu = {.bytes = {0, 0, 0x41, 0x40 | opcode}};
    put_be32(fpdu.bytes + 8, queue);
    put_be32(fpdu.bytes + 12, 1);
    return finish(fpdu, 20, payload, bytes);
}

static struct fpdu changed(struct fpdu fpdu, size_t offset_bytes, uint8_t value) {
    fpdu.bytes[offset_bytes] = value;
    seal(&fpdu);
    return fpdu;
}

static void put_fpdu(struct fpdu fpdu) {
    put(fpdu.bytes, fpdu.length_bytes);
}

static void expect_fpdu(struct fpdu fpdu) {
    expect_bytes(fpdu.bytes, fpdu.length_bytes);
}

static void expect_termination(uint16_t cause) {
    uint8_t control[4] = {cause >> 8, cause & 0xff};
    expect_fpdu(untagged(TERMINATE, 2, control, sizeof control));
    assert_false(get(control, 1));
    turn_until(loop, server.has_ended && server.receive_count);
    assert_true(server.receives[0].failed);
}

/* Turns the roles round: `server` dials, and the peer answers its request. */
static void reply(uint16_t ird, uint16_t ord) {
    struct address address = listener->address;
    uint8_t frame[24] = "MPA ID Rep Frame\x50\x02\x00\x04", asked[24];
    int door = socket(AF_INET, SOCK_STREAM, 0);
    address_set_port(&address, 0);
    assert_int_equal(bind(door, &address.any, address_bytes(&address)), 0);
    assert_int_equal(listen(door, 1), 0);
    getsockname(door, &address.any, &(socklen_t){sizeof address});
    close(peer);
    end_destroy(&server);
    end_dial(&server, iwarp_provider(true), loop, &address);
    end_open(&server, loop, 8, 8);
    end_post_receive(&server, 0, RECEIVE_BYTES);
    end_connect(&server, NULL, 0);
    peer = accept(door, NULL, NULL);
    close(door);
    assert_true(get(asked, sizeof asked));
    put_be16(frame + 20, ird);
    put_be16(frame + 22, ord);
    put(frame, sizeof frame);
}

/* ---- Tests ---- */

static void a_responder_waits_for_the_first_fpdu(void **state) {
    uint8_t byte;
    log_in();
    memcpy(server.memory + 100, "early", 5);
    end_post(&server, end_request(&server, REQUEST_SEND, 100, 5));
    run_until_idle();
    assert_int_equal(recv(peer, &byte, 1, MSG_DONTWAIT), -1);
    put_fpdu(tagged(WRITE, 0, 0, ""));
    expect_fpdu(untagged(SEND, 0, "early", 5));
}

static void revision_1_works_without_a_crc(void **state) {
    struct fpdu message = untagged(SEND, 0, "plain", 5);
    request(0, 1, 0, 0);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x00\x01\x00\x02hi", 22);
    memset(message.bytes + message.length_bytes - 4, 0, 4);
    put_fpdu(message);
    turn_until(loop, server.receive_count);
    end_post(&server, end_request(&server, REQUEST_SEND, 0, 5));
    expect_fpdu(message);
}

static void a_peer_to_peer_start_by_send_takes_no_receive(void **state) {
    request(CRC | ENHANCED, 2, 0xc002, 1);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x50\x02\x00\x06\xc0\x04\x00\x02hi", 26);
    put_fpdu(untagged(SEND, 0, "", 0));
    put_fpdu(changed(untagged(SEND, 0, "second", 6), 15, 2));
    turn_until(loop, server.receive_count);
    assert_string_equal((char *)server.memory, "second");
}

static void a_peer_to_peer_request_with_no_way_to_start_is_given_one(void **state) {
    request(CRC | ENHANCED, 2, 0x8002, 1);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x50\x02\x00\x06\x80\x04\x80\x02hi", 26);
}

static void a_read_limit_that_is_left_open_is_answered_so(void **state) {
    request(CRC | ENHANCED, 2, 0x3fff, 1);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x50\x02\x00\x06\x00\x04\x3f\xffhi", 26);
    request(CRC | ENHANCED, 2, 2, 0x3fff);
    adopt(&server);
    expect_bytes("MPA ID Rep Frame\x50\x02\x00\x06\x3f\xff\x00\x02hi", 26);
}

static void an_initiator_starts_with_an_empty_write_whose_key_is_not_0(void **state) {
    reply(0x8001, 0xbfff);
    expect_fpdu(tagged(WRITE, 1, 0, ""));
}

static void an_initiator_terminates_a_reply_that_it_cannot_honour(void **state) {
    reply(0x8001, 0x8000 | 129);
    expect_termination(0x2006);
    reply(0x8001, 0x4001);
    expect_termination(0x2007);
    reply(0x8001, 0x0001);
    expect_termination(0x2007);
}

/* Returns the longest FPDU of a WRITE, after checking its bytes. */
static size_t longest_fpdu_for(uint8_t flags, uint16_t ird, uint16_t ord) {
    enum { WRITE_BYTES = 5001 };
    uint8_t fpdu[WRITE_BYTES + 32];
    size_t longest_bytes = 0;
    request(flags | ENHANCED, 2, ird, ord);
    adopt(&server);
    assert_true(get(fpdu, 26));
    put_fpdu(tagged(WRITE, 1, 0, ""));
    fill_seeded(server.memory, WRITE_BYTES, 1);
    struct work_request write = end_request(&server, REQUEST_WRITE, 0, WRITE_BYTES);
    write.remote_address = 0;
    end_post(&server, write);
    for (size_t done_bytes = 0; done_bytes < WRITE_BYTES; done_bytes += get_be16(fpdu) - 14) {
        assert_true(get(fpdu, 2));
        size_t length_bytes = round_up(2 + get_be16(fpdu), 4) + 4;
        assert_true(get(fpdu + 2, length_bytes - 2));
        assert_int_equal(get_be64(fpdu + 8), done_bytes);
        assert_memory_equal(fpdu + 16, server.memory + done_bytes, get_be16(fpdu) - 14);
        longest_bytes = max_size(longest_bytes, length_bytes);
    }
    return longest_bytes;
}

static void a_host_with_an_adapter_gets_fpdus_that_fit_a_tcp_segment(void **state) {
    peer_segment_bytes = 1001;
    assert_in_range(longest_fpdu_for(CRC, 0x8020, 0x4001), 900, 1001); /* cxgb4 and irdma */
    assert_in_range(longest_fpdu_for(CRC, 0x0020, 0x0001), 900, 1001);
    assert_int_equal(longest_fpdu_for(0, 0x0020, 0x0001), 5024);   /* siw */
    assert_int_equal(longest_fpdu_for(CRC, 0x8020, 0x8001), 5024); /* Penstock */
}

static void an_fpdu_may_be_split_anywhere(void **state) {
    struct fpdu message = untagged(SEND, 0, "seven b", 7);
    for (size_t split = 1; split < message.length_bytes; split++) {
        log_in();
        put(message.bytes, split);
        put(message.bytes + split, message.length_bytes - split);
        turn_until(loop, server.receive_count);
        assert_false(server.receives[0].failed);
        assert_string_equal((char *)server.memory, "seven b");
    }
}

static char in_place_letters[8];

static bool take_all_but_c(void *owner, const uint8_t *bytes, const struct completion *completion) {
    strncat(in_place_letters, (const char *)bytes, completion->length_bytes);
    return *bytes != 'c';
}

static void an_in_place_message_takes_no_receive_and_passes_none_that_waits(void **state) {
    static struct queue_pair_handler handler;
    uint8_t bytes[4 * sizeof(struct fpdu)];
    size_t length_bytes = 0;
    log_in();
    end_post_receive(&server, RECEIVE_BYTES, RECEIVE_BYTES);
    handler = *server.pair->handler;
    handler.received_in_place = take_all_but_c;
    server.pair->handler = &handler;
    for (uint8_t i = 0; i < 4; i++) {
        struct fpdu message = changed(untagged(SEND, 0, &"abcd"[i], 1), 15, i + 1);
        memcpy(bytes + length_bytes, message.bytes, message.length_bytes);
        length_bytes += message.length_bytes;
    }
    put(bytes, length_bytes);
    turn_until(loop, server.receive_count == 2);
    assert_string_equal(in_place_letters, "abc");
    assert_string_equal((char *)server.memory, "c");
    assert_string_equal((char *)server.memory + RECEIVE_BYTES, "d");
}

static void bad_requests_are_dropped_before_any_pair_exists(void **state) {
    static const char *const requests[] = {
        "GET / HTTP/1.1\r\n\r\n\r\n", "MPA ID Rep Frame\x00\x01\x00\x00",
        "MPA ID Req Frame\x00\x01\x02\x01", /* 513 bytes of private data */
        "MPA ID Req Frame\x10\x02\x00\x03", /* too few for the READ limits */
    };
    uint8_t byte;
    for (size_t i = 0; i < array_length(requests); i++) {
        connect_peer();
        put(requests[i], 20);
        assert_false(get(&byte, 1));
    }
    request(MARKERS, 1, 0, 0);
    expect_bytes("MPA ID Rep Frame\x20\x01\x00\x00", 20);
    assert_false(get(&byte, 1));
    assert_null(incoming.pair);
}

static void a_malformed_fpdu_is_answered_with_its_cause(void **state) {
    static const uint8_t zeros[PAYLOAD_BYTES_MAX];
    struct fpdu message = untagged(SEND, 0, "text", 4);
    const struct {
        struct fpdu fpdu;
        uint16_t cause;
    } cases[] = {
        {changed(message, 1, 17), 0x02ff},   /* shorter than its header */
        {changed(message, 2, 0x42), 0x1206}, /* DDP version */
        {changed(message, 3, 0x83), 0x0205}, /* RDMAP version */
        {changed(message, 3, 0x48), 0x0206}, /* opcode */
        {changed(message, 3, 0x40), 0x0206}, /* an untagged WRITE */
        {changed(message, 11, 1), 0x1201},   /* queue */
        {changed(message, 15, 2), 0x1203},   /* message number */
        {changed(message, 19, 4), 0x1204},   /* message offset */
        {untagged(SEND, 0, zeros, RECEIVE_BYTES + 1), 0x1205},
        {untagged(SEND_INVALIDATE, 0, "", 0), 0x0109},
        {untagged(READ_REQUEST, 1, zeros, 27), 0x02ff},
        {tagged(SEND, 0, 0, "text"), 0x0206},
        {tagged(READ_RESPONSE, 0, 0, "text"), 0x0206},
        {tagged(WRITE, 0, 0, "text"), 0x1100},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        log_in();
        put_fpdu(cases[i].fpdu);
        expect_termination(cases[i].cause);
        assert_true(is_zeroed(server.memory, PAGE_BYTES));
    }
}

/* In one segment, so that no answer can leave between them. */
static void request_empty_reads(uint32_t count) {
    static const uint8_t empty_read[28];
    static uint8_t bytes[(128 + 1) * sizeof(struct fpdu)];
    uint8_t *end = bytes;
    for (uint32_t number = 1; number <= count; number++) {
        struct fpdu read = changed(untagged(READ_REQUEST, 1, empty_read, 28), 15, number);
        end = mempcpy(end, read.bytes, read.length_bytes);
    }
    put(bytes, end - bytes);
}

static void a_129th_open_read_ends_the_connection(void **state) {
    log_in();
    request_empty_reads(128);
    for (int count = 0; count < 128; count++)
        expect_fpdu(tagged(READ_RESPONSE, 0, 0, ""));
    log_in();
    request_empty_reads(128 + 1);
    turn_until(loop, server.has_ended);
}

static void a_wrong_crc_delivers_nothing_whole_or_in_pieces(void **state) {
    for (size_t split = 0; split <= 22; split += 22) {
        struct fpdu message = untagged(SEND, 0, "damaged", 7);
        message.bytes[25] ^= 1;
        log_in();
        put(message.bytes, split);
        put(message.bytes + split, message.length_bytes - split);
        expect_termination(0x2002);
        assert_int_equal(server.code, EBADMSG);
    }
}

static void the_key_of_another_connection_is_wrong(void **state) {
    log_in();
    put_fpdu(tagged(WRITE, bystander_server.region->remote_key,
                    (uintptr_t)bystander_server.memory + 8, "intruder"));
    turn_until(loop, server.has_ended);
    assert_int_equal(server.code, ENDED_BAD_KEY);
}

static void a_read_response_must_fill_its_read_exactly(void **state) {
    static const struct {
        uint32_t key_damage, offset_bytes;
        const char *text;
        uint16_t cause;
    } cases[] = {{1, 0, "four", 0x1100},
                 {0, 1, "our", 0x1101},
                 {0, 0, "fou", 0x1101},
                 {0, 0, "fours", 0x1101}};
    for (size_t i = 0; i < array_length(cases); i++) {
        uint8_t read[20 + 28 + 4];
        log_in();
        put_fpdu(tagged(WRITE, 0, 0, ""));
        end_post(&server, end_request(&server, REQUEST_READ, 100, 4));
        assert_true(get(read, sizeof read));
        put_fpdu(tagged(READ_RESPONSE, get_be32(read + 20) ^ cases[i].key_damage,
                        get_be64(read + 24) + cases[i].offset_bytes, cases[i].text));
        expect_termination(cases[i].cause);
        assert_true(server.sends[0].failed && is_zeroed(server.memory, PAGE_BYTES));
    }
}

static void deregistering_a_key_stops_a_write_in_progress(void **state) {
    log_in();
    struct region *region = server.pair->operations->register_memory(
        server.pair, server.memory + 100, 8, ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE);
    struct fpdu write =
        tagged(WRITE, region->remote_key, (uintptr_t)server.memory + 100, "halfmore");
    put(write.bytes, 20);
    turn_until(loop, server.memory[103]);
    server.pair->operations->deregister(server.pair, region);
    put(write.bytes + 20, write.length_bytes - 20);
    turn_until(loop, server.has_ended);
    assert_string_equal((char *)server.memory + 100, "half");
}

static void random_damage_reaches_no_memory_outside_the_receive(void **state) {
    struct seeded random = {1};
    for (unsigned round = 0; round < 200; round++) {
        uint8_t payload[RECEIVE_BYTES];
        fill_seeded(payload, sizeof payload, round);
        struct fpdu fpdu = untagged(seeded_below(&random, 8), seeded_below(&random, 3), payload,
                                    round % 2 ? 28 : sizeof payload);
        log_in();
        put_fpdu(changed(fpdu, seeded_below(&random, 20), seeded_below(&random, 256)));
        shutdown(peer, SHUT_WR);
        turn_until(loop, server.has_ended);
        assert_true(is_zeroed(server.memory + RECEIVE_BYTES, 64 * KIB));
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_responder_waits_for_the_first_fpdu),
        TEST(revision_1_works_without_a_crc),
        TEST(a_peer_to_peer_start_by_send_takes_no_receive),
        TEST(a_peer_to_peer_request_with_no_way_to_start_is_given_one),
        TEST(a_read_limit_that_is_left_open_is_answered_so),
        TEST(an_initiator_starts_with_an_empty_write_whose_key_is_not_0),
        TEST(an_initiator_terminates_a_reply_that_it_cannot_honour),
        TEST(a_host_with_an_adapter_gets_fpdus_that_fit_a_tcp_segment),
        TEST(an_fpdu_may_be_split_anywhere),
        TEST(an_in_place_message_takes_no_receive_and_passes_none_that_waits),
        TEST(bad_requests_are_dropped_before_any_pair_exists),
        TEST(a_malformed_fpdu_is_answered_with_its_cause),
        TEST(a_129th_open_read_ends_the_connection),
        TEST(a_wrong_crc_delivers_nothing_whole_or_in_pieces),
        TEST(the_key_of_another_connection_is_wrong),
        TEST(a_read_response_must_fill_its_read_exactly),
        TEST(deregistering_a_key_stops_a_write_in_progress),
        TEST(random_damage_reaches_no_memory_outside_the_receive),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
