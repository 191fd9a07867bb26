#include "base/net/stream.h"
#include "support/test.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Records are a 4-byte length and a payload, which the reader places after those before it. */
static struct end {
    struct stream *stream;
    size_t placed_bytes, placing_bytes;
    bool pauses, closed;
    int close_code;
} writer, reader;

static struct loop *loop;
static uint8_t sent[4 * MIB], arrived[4 * MIB];
static unsigned seed;

static size_t received(void *owner, const uint8_t *bytes, size_t length_bytes) {
    if (reader.pauses && rand_r(&seed) % 2) {
        stream_pause(reader.stream);
        stream_resume(reader.stream);
        return 0;
    }
    if (length_bytes < 4)
        return 0;
    memcpy(&reader.placing_bytes, bytes, 4);
    stream_place(reader.stream, arrived + reader.placed_bytes, reader.placing_bytes);
    return 4;
}

static void placed(void *owner) {
    reader.placed_bytes += reader.placing_bytes;
    if (reader.pauses && rand_r(&seed) % 2) {
        stream_pause(reader.stream);
        stream_resume(reader.stream);
    }
}

static void closed(void *owner, int code) {
    struct end *end = owner;
    stream_destroy(end->stream);
    end->stream = NULL;
    end->closed = true;
    end->close_code = code;
}

static int connect_ends(void **state) {
    static const struct stream_handler handler = {received, placed, closed};
    int fds[2];
    loop = loop_create_simulated();
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    writer = (struct end){.stream = stream_create(loop, fds[0], &handler, &writer)};
    reader = (struct end){.stream = stream_create(loop, fds[1], &handler, &reader)};
    seed = 3;
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = i * 7 + i / 251;
    memset(arrived, 0, sizeof arrived);
    return 0;
}

static int destroy_ends(void **state) {
    stream_destroy(writer.stream);
    stream_destroy(reader.stream);
    loop_destroy(loop);
    return 0;
}

static void send_record(size_t offset_bytes, uint32_t length_bytes) {
    memcpy(stream_append(writer.stream, 4), &length_bytes, 4);
    (rand_r(&seed) % 2 ? stream_copy : stream_send_zero_copy)(writer.stream, sent + offset_bytes,
                                                              length_bytes);
}

static void records_of_any_size_arrive_whole_before_the_end(void **state) {
    for (size_t offset_bytes = 0, length_bytes; offset_bytes < sizeof sent;
         offset_bytes += length_bytes) {
        length_bytes = min_size(1 + rand_r(&seed) % (300 * KIB >> rand_r(&seed) % 16),
                                sizeof sent - offset_bytes);
        send_record(offset_bytes, length_bytes);
        if (rand_r(&seed) % 8 == 0)
            loop_turn(loop, 0);
    }
    while (reader.placed_bytes < sizeof sent && loop_turn(loop, 0))
        continue;
    stream_finish(writer.stream);
    while (loop_turn(loop, 0))
        continue;
    assert_memory_equal(arrived, sent, sizeof sent);
    assert_true(reader.closed);
    assert_int_equal(reader.close_code, 0);
}

static void pausing_loses_no_input(void **state) {
    reader.pauses = true;
    records_of_any_size_arrive_whole_before_the_end(state);
}

static int marker_result;

static void reached(struct stream_marker *marker, bool written) {
    marker_result = written ? 1 : -1;
}

static void a_peer_that_stops_reading_is_dropped(void **state) {
    struct stream_marker marker = {.reached = reached};
    uint64_t start_ns = loop_now_ns(loop);
    stream_pause(reader.stream);
    send_record(0, sizeof sent);
    stream_mark(writer.stream, &marker);
    while (!writer.closed && loop_turn(loop, LOOP_FOREVER))
        continue;
    assert_int_equal(writer.close_code, ETIMEDOUT);
    assert_int_equal(loop_now_ns(loop) - start_ns, STREAM_STALL_NS);
    assert_int_equal(marker_result, -1);
}

static void a_paused_stream_notices_a_dead_peer(void **state) {
    stream_pause(reader.stream);
    stream_close(writer.stream, 0);
    for (int i = 0; i < 10; i++)
        loop_turn(loop, 0);
    assert_true(reader.closed);
}

static void an_abandoned_placement_is_left_alone(void **state) {
    static const uint8_t zeroes[100];
    uint32_t length_bytes = 200;
    stream_copy(writer.stream, &length_bytes, 4);
    stream_copy(writer.stream, sent, 100);
    while (loop_turn(loop, 0))
        continue;
    stream_abandon_placement(reader.stream);
    stream_copy(writer.stream, sent + 100, 100);
    while (loop_turn(loop, 0))
        continue;
    assert_int_equal(reader.placed_bytes, 200);
    assert_memory_equal(arrived + 100, zeroes, 100);
}

#define connected(test) cmocka_unit_test_setup_teardown(test, connect_ends, destroy_ends)

int main(void) {
    const struct CMUnitTest tests[] = {
        connected(records_of_any_size_arrive_whole_before_the_end),
        connected(pausing_loses_no_input),
        connected(a_peer_that_stops_reading_is_dropped),
        connected(a_paused_stream_notices_a_dead_peer),
        connected(an_abandoned_placement_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
