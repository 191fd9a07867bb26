/* The promises of provider.h, on every provider that needs no adapter. */
#include "rdma/iwarp/iwarp.h"
#include "rdma/loopback/loopback.h"
#include "rdma/provider/queued_pair.h"
#include "support/pair_rig.h"

#include <stdlib.h>
#include <string.h>

enum { SLOTS = 64 };
enum kind { LOOPBACK, IWARP, IWARP_WITH_CRC };

/* Around the padding, the inline limit and the largest FPDU. */
static const uint32_t lengths[] = {0, 1, 2, 3, 4, 255, 256, 257, 4096, 64703, 64704, 64705, 300001};
#define STRIDE_BYTES (300 * KIB)

static struct loop *loop;
static struct provider *provider;
static struct provider_listener *listener;
static struct pair_end client, server;

static int start(void **state) {
    struct error error;
    enum kind kind = *(const enum kind *)*state;
    loop = kind == LOOPBACK ? loop_create_simulated() : loop_create(&error);
    provider = kind == LOOPBACK ? loopback_provider_create(&(struct loopback_provider_options){
                                      .seed = 1, .delay_ns_max = 50 * MICROSECOND_NS})
                                : iwarp_provider(kind == IWARP_WITH_CRC);
    listener = end_listen(provider, loop, end_take_incoming, &server);
    return 0;
}

static int stop(void **state) {
    end_destroy(&client);
    end_destroy(&server);
    if (listener)
        listener->close(listener);
    provider->destroy(provider);
    loop_destroy(loop);
    return 0;
}

static void request_connection(void) {
    end_destroy(&client);
    end_destroy(&server);
    end_dial(&client, provider, loop, &listener->address);
    end_open(&client, loop, SLOTS, SLOTS);
    end_connect(&client, "hello", 5);
    turn_until(loop, server.pair);
}

static void connect_ends(void) {
    request_connection();
    end_open(&server, loop, SLOTS, SLOTS);
    end_accept(&server, "welcome", 7);
    turn_until(loop, client.is_established && server.is_established);
}

static void expect_peer_data(const struct pair_end *end, const char *text) {
    assert_int_equal(end->pair->peer_data_bytes, strlen(text));
    assert_memory_equal(end->pair->peer_data, text, strlen(text));
}

static void both_ends_learn_of_each_other(void **state) {
    connect_ends();
    expect_peer_data(&server, "hello");
    expect_peer_data(&client, "welcome");
    assert_int_equal(server.pair->peer_reads_in, 4);
    assert_int_equal(client.pair->peer_reads_in, 4);
    assert_string_equal(address_text(&server.pair->remote).text,
                        address_text(&client.pair->local).text);
}

static void a_rejection_carries_its_data(void **state) {
    request_connection();
    server.pair->operations->reject(server.pair, "go away", 7);
    end_destroy(&server);
    turn_until(loop, client.has_ended);
    assert_int_equal(client.code, ECONNREFUSED);
    assert_true(client.pair->rejected);
    expect_peer_data(&client, "go away");
}

static void a_closed_port_is_no_rejection(void **state) {
    struct address address = listener->address;
    listener->close(listener);
    listener = NULL;
    end_dial(&client, provider, loop, &address);
    end_open(&client, loop, SLOTS, SLOTS);
    end_connect(&client, NULL, 0);
    turn_until(loop, client.has_ended);
    assert_int_equal(client.code, ECONNREFUSED);
    assert_false(client.pair->rejected);
}

static void expect_copies(const struct pair_end *from, const struct pair_end *to) {
    for (size_t i = 0; i < array_length(lengths); i++) {
        size_t offset_bytes = i * STRIDE_BYTES;
        assert_true(!memcmp(to->memory + offset_bytes, from->memory + offset_bytes, lengths[i]));
        assert_true(is_zeroed(to->memory + offset_bytes + lengths[i], STRIDE_BYTES - lengths[i]));
    }
}

static void messages_arrive_whole_and_in_order(void **state) {
    connect_ends();
    fill_seeded(server.memory, END_MEMORY_BYTES, 1);
    for (size_t i = 0; i < array_length(lengths); i++) {
        end_post_receive(&client, i * STRIDE_BYTES, STRIDE_BYTES);
        end_post(&server, end_request(&server, REQUEST_SEND, i * STRIDE_BYTES, lengths[i]));
    }
    turn_until(loop, client.receive_count == array_length(lengths));
    for (size_t i = 0; i < array_length(lengths); i++) {
        assert_false(client.receives[i].failed);
        assert_int_equal(client.receives[i].id, RECEIVE_ID_FLAG | i * STRIDE_BYTES);
        assert_int_equal(client.receives[i].length_bytes, lengths[i]);
    }
    expect_copies(&server, &client);
}

/* The parts lie apart, so a provider that read on past the first would send the wrong bytes. */
static void a_message_in_two_parts_arrives_as_one(void **state) {
    static const uint32_t head_lengths[] = {0, 1, 76, 255, 64703, 64704, 64705};
    connect_ends();
    assert_true(server.pair->limits.sends_two_parts);
    fill_seeded(server.memory, END_MEMORY_BYTES, 3);
    uint8_t *tail = server.memory + MIB;
    for (size_t i = 0; i < array_length(head_lengths) * array_length(lengths); i++) {
        uint32_t head_bytes = head_lengths[i / array_length(lengths)];
        uint32_t tail_bytes = lengths[i % array_length(lengths)];
        struct work_request send = end_request(&server, REQUEST_SEND, 0, head_bytes);
        send.tail = (struct iovec){tail, tail_bytes};
        memset(client.memory, 0, MIB);
        end_post_receive(&client, 0, MIB);
        end_post(&server, send);
        turn_until(loop, client.receive_count > i && server.send_count > i);
        assert_false(client.receives[i].failed);
        assert_int_equal(client.receives[i].length_bytes, head_bytes + tail_bytes);
        assert_true(!memcmp(client.memory, server.memory, head_bytes));
        assert_true(!memcmp(client.memory + head_bytes, tail, tail_bytes));
    }
}

/* Each tail is freed in the turn of its completion, and ASan would see a later read. */
static void a_tail_is_not_read_after_its_send_has_completed_or_failed(void **state) {
    void *tails[SLOTS];
    connect_ends();
    for (size_t i = 0; i < SLOTS; i++) {
        struct work_request send = end_request(&server, REQUEST_SEND, 0, 76);
        send.tail = (struct iovec){tails[i] = calloc(1, MIB), MIB};
        end_post_receive(&client, 0, 2 * MIB);
        end_post(&server, send);
    }
    for (size_t i = 0; i < SLOTS; i++) {
        turn_until(loop, server.send_count > i);
        free(tails[i]);
        if (i == 2)
            server.pair->operations->disconnect(server.pair);
    }
    turn_until(loop, client.has_ended);
    assert_true(!server.sends[2].failed && server.sends[SLOTS - 1].failed);
}

static void writes_land_before_the_message_behind_them(void **state) {
    connect_ends();
    fill_seeded(server.memory, END_MEMORY_BYTES, 2);
    end_post_receive(&client, 0, 0);
    for (size_t i = 0; i < array_length(lengths); i++) {
        struct work_request write =
            end_transfer(&server, REQUEST_WRITE, &client, i * STRIDE_BYTES, lengths[i]);
        write.signalled = false;
        end_post(&server, write);
    }
    end_post(&server, end_request(&server, REQUEST_SEND, 0, 0));
    turn_until(loop, client.receive_count);
    expect_copies(&server, &client);
    turn_until(loop, server.send_count);
    assert_int_equal(server.send_count, 1);
}

/* A RAM disk is sent like this. Its CRC must hold, and the peer's READs must still get through. */
static void unregistered_memory_may_change_while_it_is_written(void **state) {
    connect_ends();
    end_post_receive(&client, 0, 0);
    end_post_receive(&server, 0, 0);
    end_post(&client, end_request(&client, REQUEST_SEND, 0, 0));
    turn_until(loop, server.receive_count);
    for (unsigned round = 0; round < 2; round++) {
        fill_seeded(server.memory, END_MEMORY_BYTES, round);
        for (size_t i = 0; i < array_length(lengths); i++) {
            struct work_request write =
                end_transfer(&server, REQUEST_WRITE, &client, i * STRIDE_BYTES, lengths[i]);
            write.local_key = 0;
            end_post(&server, write);
        }
        if (round == 0)
            memset(server.memory, 0xff, END_MEMORY_BYTES);
        end_post(&client, end_transfer(&client, REQUEST_READ, &server, 0, 0));
        turn_until(loop, server.send_count == (round + 1) * array_length(lengths));
    }
    end_post(&server, end_request(&server, REQUEST_SEND, 0, 0));
    turn_until(loop, client.receive_count && client.send_count == 3);
    assert_false(client.has_ended);
    expect_copies(&server, &client);
}

/* There are more READs than may be out at once, and an inline message waits behind them. */
static void reads_complete_in_order_with_their_data(void **state) {
    uint8_t text[] = "copied at once";
    connect_ends();
    fill_seeded(client.memory, END_MEMORY_BYTES, 3);
    end_post_receive(&client, END_MEMORY_BYTES - sizeof text, sizeof text);
    for (size_t i = 0; i < array_length(lengths); i++)
        end_post(&server,
                 end_transfer(&server, REQUEST_READ, &client, i * STRIDE_BYTES, lengths[i]));
    end_post(&server, (struct work_request){.kind = REQUEST_SEND,
                                            .is_inline = true,
                                            .local = text,
                                            .length_bytes = sizeof text});
    memset(text, 0, sizeof text);
    turn_until(loop, server.send_count == array_length(lengths) && client.receive_count);
    for (size_t i = 0; i < array_length(lengths); i++) {
        assert_false(server.sends[i].failed);
        assert_int_equal(server.sends[i].id, i * STRIDE_BYTES);
    }
    expect_copies(&client, &server);
    assert_string_equal((char *)client.memory + END_MEMORY_BYTES - sizeof text, "copied at once");
}

/* The client has registered the second page of its memory, and nothing may change in any of it. */
static void expect_refusal(struct work_request request) {
    memset(server.memory, 0xff, 4 * PAGE_BYTES);
    end_post(&server, request);
    turn_until(loop, client.has_ended && server.has_ended);
    assert_int_equal(client.code, ENDED_BAD_KEY);
    assert_true(is_zeroed(client.memory, 4 * PAGE_BYTES));
    assert_null(memchr(server.memory, 0, 4 * PAGE_BYTES));
}

static struct region *register_page(unsigned access) {
    return client.pair->operations->register_memory(client.pair, client.memory + PAGE_BYTES,
                                                    PAGE_BYTES, ACCESS_LOCAL_WRITE | access);
}

static struct work_request transfer_by_key(enum request_kind kind, uint32_t key, size_t offset) {
    struct work_request request = end_transfer(&server, kind, &client, offset, PAGE_BYTES);
    request.remote_key = key;
    return request;
}

static void a_key_allows_only_its_range_and_access(void **state) {
    static const struct {
        enum request_kind kind;
        unsigned access;
        uint32_t key_damage;
        size_t offset_bytes;
    } cases[] = {
        {REQUEST_WRITE, ACCESS_REMOTE_WRITE, 1, PAGE_BYTES},
        {REQUEST_WRITE, ACCESS_REMOTE_WRITE, 0, PAGE_BYTES - 1},
        {REQUEST_WRITE, ACCESS_REMOTE_WRITE, 0, PAGE_BYTES + 1},
        {REQUEST_WRITE, ACCESS_REMOTE_READ, 0, PAGE_BYTES},
        {REQUEST_READ, ACCESS_REMOTE_READ, 1U << 31, PAGE_BYTES},
        {REQUEST_READ, ACCESS_REMOTE_READ, 0, PAGE_BYTES - 1},
        {REQUEST_READ, ACCESS_REMOTE_READ, 0, PAGE_BYTES + 1},
        {REQUEST_READ, ACCESS_REMOTE_WRITE, 0, PAGE_BYTES},
    };
    for (size_t i = 0; i < array_length(cases); i++) {
        connect_ends();
        uint32_t key = register_page(cases[i].access)->remote_key ^ cases[i].key_damage;
        expect_refusal(transfer_by_key(cases[i].kind, key, cases[i].offset_bytes));
    }
}

static void a_deregistered_key_is_invalid_even_when_its_index_is_reused(void **state) {
    connect_ends();
    struct region *region = register_page(ACCESS_REMOTE_WRITE);
    uint32_t key = region->remote_key;
    client.pair->operations->deregister(client.pair, region);
    register_page(ACCESS_REMOTE_WRITE);
    expect_refusal(transfer_by_key(REQUEST_WRITE, key, PAGE_BYTES));
}

static void a_key_is_no_use_on_another_connection(void **state) {
    static struct pair_end earlier_client, earlier_server;
    for (enum request_kind kind = REQUEST_WRITE; kind <= REQUEST_READ; kind++) {
        connect_ends();
        struct work_request request = end_transfer(&server, kind, &client, 0, PAGE_BYTES);
        earlier_client = client;
        earlier_server = server;
        client.pair->owner = &earlier_client;
        server.pair->owner = &earlier_server;
        client = server = (struct pair_end){0};
        connect_ends();
        request.local = server.memory;
        request.local_key = server.region->local_key;
        expect_refusal(request);
        assert_true(is_zeroed(earlier_client.memory, PAGE_BYTES));
        assert_false(earlier_client.has_ended);
        end_destroy(&earlier_client);
        end_destroy(&earlier_server);
    }
}

static void a_message_can_invalidate_a_key(void **state) {
    connect_ends();
    struct work_request message = end_request(&server, REQUEST_SEND_INVALIDATE, 0, 0);
    message.remote_key = register_page(ACCESS_REMOTE_WRITE)->remote_key;
    end_post_receive(&client, 0, 0);
    end_post(&server, message);
    turn_until(loop, client.receive_count);
    assert_true(client.receives[0].invalidated);
    assert_int_equal(client.receives[0].invalidated_key, message.remote_key);
    expect_refusal(transfer_by_key(REQUEST_WRITE, message.remote_key, PAGE_BYTES));
}

static void a_message_needs_a_receive_that_holds_it(void **state) {
    connect_ends();
    end_post(&client, end_request(&client, REQUEST_SEND, 0, 8));
    turn_until(loop, client.has_ended && server.has_ended);
    assert_int_equal(server.code, ENDED_NO_RECEIVE);

    connect_ends();
    memset(client.memory, 0xff, 8);
    end_post_receive(&server, 0, 7);
    end_post(&client, end_request(&client, REQUEST_SEND, 0, 8));
    turn_until(loop, client.has_ended && server.receive_count);
    assert_true(server.has_ended && server.receives[0].failed);
    assert_int_equal(server.memory[7], 0);
}

static void disconnecting_fails_what_is_posted_and_tells_only_the_peer(void **state) {
    connect_ends();
    /* An iWARP initiator sends empty WRITEs until it receives something, and closing a socket with
     * one unread would reset it. After a message each way, there is none. */
    end_post_receive(&client, 0, 8);
    end_post(&server, end_request(&server, REQUEST_SEND, 0, 8));
    turn_until(loop, client.receive_count && server.send_count);
    end_post_receive(&server, 0, 8);
    end_post(&client, end_request(&client, REQUEST_SEND, 0, 8));
    turn_until(loop, server.receive_count);
    end_post_receive(&server, 0, 8);
    end_post_receive(&client, 0, 8);
    server.pair->operations->disconnect(server.pair);
    end_post(&server, end_request(&server, REQUEST_WRITE, 0, 0));
    turn_until(loop,
               client.receive_count == 2 && server.receive_count == 2 && server.send_count == 2);
    assert_true(client.has_ended && !server.has_ended);
    assert_int_equal(client.code, 0);
    assert_true(client.receives[1].failed && server.receives[1].failed && server.sends[1].failed);
}

/* ASan would see any use of the freed memory. */
static void destroying_in_mid_transfer_lets_go_of_memory(void **state) {
    connect_ends();
    for (unsigned i = 0; i < SLOTS / 2; i++) {
        end_post(&server, end_transfer(&server, REQUEST_READ, &client, 0, 2 * MIB));
        end_post(&server, end_transfer(&server, REQUEST_WRITE, &client, 2 * MIB, 2 * MIB));
    }
    turn_until(loop, server.send_count);
    end_destroy(&client);
    turn_until(loop, server.send_count == SLOTS);
    assert_true(server.has_ended && server.sends[SLOTS - 1].failed);
}

#define ON(which, test)                                          \
    {                                                            \
#test " (" #which ")", test, start, stop, &(enum kind) { \
            which                                                \
        }                                                        \
    }
#define ON_ALL(test) ON(LOOPBACK, test), ON(IWARP, test), ON(IWARP_WITH_CRC, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_ALL(both_ends_learn_of_each_other),
        ON_ALL(a_rejection_carries_its_data),
        ON_ALL(a_closed_port_is_no_rejection),
        ON_ALL(messages_arrive_whole_and_in_order),
        ON_ALL(a_message_in_two_parts_arrives_as_one),
        ON_ALL(a_tail_is_not_read_after_its_send_has_completed_or_failed),
        ON_ALL(writes_land_before_the_message_behind_them),
        ON_ALL(unregistered_memory_may_change_while_it_is_written),
        ON_ALL(reads_complete_in_order_with_their_data),
        ON_ALL(a_key_allows_only_its_range_and_access),
        ON_ALL(a_deregistered_key_is_invalid_even_when_its_index_is_reused),
        ON_ALL(a_key_is_no_use_on_another_connection),
        ON_ALL(a_message_can_invalidate_a_key),
        ON_ALL(a_message_needs_a_receive_that_holds_it),
        ON_ALL(disconnecting_fails_what_is_posted_and_tells_only_the_peer),
        ON_ALL(destroying_in_mid_transfer_lets_go_of_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
