/* The strict device can fail. Posters that follow the policies behind the reported failures end in
 * named violations, and the channel carries the same loads cleanly. */
#include "rdma/channel.h"
#include "rdma/loopback/loopback.h"
#include "rdma/strict/strict.h"
#include "support/pair_rig.h"

#include <string.h>

enum { DEPTH_MAX = 128, MESSAGE_BYTES = 64, SEGMENTS_MAX = 32, SEEDS = 4 };
#define DATA_OFFSET_BYTES MIB

/* Each command is answered with one WRITE per segment, and a reply. */
struct load {
    const char *profile;
    uint32_t depth, commands, segments, segment_bytes;
};

/* Two LUNs, each with 16 MiB in commands of 127 pages. A WRITE gathers at most 17 pages. */
static const struct load two_luns = {"cxgb4", 66, 66, 8, 0x7f000 / 8};
static const struct load one_lun = {"cxgb4", 33, 33, 8, 0x7f000 / 8};
static const struct load full_send_queue = {"cxgb4", 128, 300, 30, PAGE_BYTES};
static const struct load small_commands = {"cxgb4", 2, 2000, 0, 0};
static const struct load seven_requests_a_call = {"mlx4", 32, 500, 6, PAGE_BYTES};

static struct loop *loop;
static struct provider *network, *strict;
static struct provider_listener *listener;
static struct pair_end host, poster;
static struct load load;
static uint32_t commands_sent;

static void open_network(const char *profile, uint64_t seed, uint64_t delay_ns) {
    loop = loop_create_simulated();
    network = loopback_provider_create(&(struct loopback_provider_options){seed, delay_ns});
    strict = strict_provider_create(network, strict_find_profile(profile));
    listener = end_listen(strict, loop, end_take_incoming, &poster);
    end_dial(&host, network, loop, &listener->address);
    end_open(&host, loop, 4 * DEPTH_MAX, DEPTH_MAX);
    end_connect(&host, NULL, 0);
    turn_until(loop, poster.pair);
}

static enum strict_violation close_network(void) {
    enum strict_violation violation = strict_counters(strict)->first_violation;
    if (violation != VIOLATION_NONE)
        assert_non_null(strstr(poster.reason, strict_violation_name(violation)));
    end_destroy(&host);
    end_destroy(&poster);
    listener->close(listener);
    strict->destroy(strict);
    loop_destroy(loop);
    return violation;
}

/* ---- A host that keeps its queue full ---- */

static void send_command(size_t receive_offset_bytes) {
    if (commands_sent++ >= load.commands)
        return;
    end_post_receive(&host, receive_offset_bytes, MESSAGE_BYTES);
    end_post(&host, end_request(&host, REQUEST_SEND, 0, MESSAGE_BYTES));
}

static void host_completed(struct pair_end *end, const struct completion *completion) {
    if (completion->id & RECEIVE_ID_FLAG)
        send_command(completion->id & ~RECEIVE_ID_FLAG);
}

static void run_load(void) {
    commands_sent = 0;
    host.completed = host_completed;
    for (size_t i = 0; i < load.depth; i++)
        send_command(i * MESSAGE_BYTES);
    turn_until(loop, host.has_ended || host.receive_count == load.commands);
}

/* ---- The old policies ---- */

enum policy { ESTIMATE_SLOTS, REPOST_ON_EACH_RETRY, REPOST_AFTER_REPLY, SIGNAL_RARELY };

static struct {
    enum policy policy;
    uint32_t slots, slots_out, unsignalled;
    size_t waiting[DEPTH_MAX], first_waiting, end_waiting; /* their receive buffers */
} old;

static void post_old(struct work_request request, bool is_reply) {
    request.signalled = old.policy == SIGNAL_RARELY ? old.unsignalled == 111 : is_reply;
    old.unsignalled = request.signalled ? 0 : old.unsignalled + 1;
    old.slots_out++;
    end_post(&poster, request);
}

static bool try_answer(size_t buffer) {
    if (old.policy != REPOST_AFTER_REPLY)
        end_post_receive(&poster, buffer, MESSAGE_BYTES);
    if (old.policy == REPOST_ON_EACH_RETRY && old.slots_out + load.segments >= old.slots)
        return false;
    for (uint32_t i = 0; i < load.segments; i++)
        post_old(end_transfer(&poster, REQUEST_WRITE, &host, DATA_OFFSET_BYTES, load.segment_bytes),
                 false);
    post_old(end_request(&poster, REQUEST_SEND, buffer, MESSAGE_BYTES), true);
    return true;
}

static void poster_completed(struct pair_end *end, const struct completion *completion) {
    if (completion->id & RECEIVE_ID_FLAG) {
        old.waiting[old.end_waiting++ % DEPTH_MAX] = completion->id & ~RECEIVE_ID_FLAG;
    } else {
        old.slots_out -= load.segments + 1;
        if (old.policy == REPOST_AFTER_REPLY)
            end_post_receive(&poster, completion->id, MESSAGE_BYTES);
    }
    while (old.first_waiting < old.end_waiting &&
           try_answer(old.waiting[old.first_waiting % DEPTH_MAX]))
        old.first_waiting++;
}

static uint64_t delay_for(const struct load *chosen) {
    return chosen->depth == chosen->commands ? 0 : 20 * MICROSECOND_NS; /* a burst comes at once */
}

static void expect_of_policy(const struct load *chosen, enum policy policy, uint32_t slots,
                             enum strict_violation expected) {
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        load = *chosen;
        memset(&old, 0, sizeof old);
        old.policy = policy;
        old.slots = slots;
        open_network(load.profile, seed, delay_for(chosen));
        end_open(&poster, loop, slots, load.depth + 1);
        poster.completed = poster_completed;
        for (size_t i = 0; i < load.depth; i++)
            end_post_receive(&poster, i * MESSAGE_BYTES, MESSAGE_BYTES);
        end_accept(&poster, NULL, 0);
        run_load();
        turn_until(loop, poster.has_ended || !host.has_ended);
        assert_string_equal(strict_violation_name(close_network()),
                            strict_violation_name(expected));
    }
}

/* ---- The channel ---- */

static struct channel *channel;
static struct channel_work works[2 * DEPTH_MAX];
static struct remote_segment segments[SEGMENTS_MAX];

static uint32_t compose_reply(struct channel_work *work, uint8_t *message) {
    memset(message, 0, MESSAGE_BYTES);
    return MESSAGE_BYTES;
}

static void work_done(struct channel_work *work, bool complete) {
    work->done = NULL;
}

static bool answer(void *owner, const struct channel_message *message) {
    for (struct channel_work *work = works; work < works + array_length(works); work++)
        if (!work->done) {
            *work = (struct channel_work){.transfer = TRANSFER_WRITE,
                                          .local = pool_memory(channel_pool(channel)),
                                          .length_bytes = load.segments * load.segment_bytes,
                                          .segments = segments,
                                          .compose = compose_reply,
                                          .done = work_done};
            channel_submit(channel, work);
            return true;
        }
    return false;
}

static void channel_closed(void *owner, int code, const char *reason) {
    channel_destroy(channel);
    channel = NULL;
}

static void expect_channel_to_carry(const struct load *chosen) {
    static const struct channel_handler handler = {.received = answer, .closed = channel_closed};
    struct error error;
    load = *chosen;
    struct channel_demand demand = {.credits = load.depth,
                                    .receive_bytes = MESSAGE_BYTES,
                                    .send_bytes = MESSAGE_BYTES,
                                    .pool_bytes = MIB};
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        open_network(load.profile, seed, delay_for(chosen));
        for (size_t i = 0; i < load.segments; i++)
            segments[i] = (struct remote_segment){(uintptr_t)host.memory + DATA_OFFSET_BYTES,
                                                  host.region->remote_key, load.segment_bytes};
        channel = channel_adopt(loop, poster.pair, &demand, &handler, NULL, &error);
        poster.pair = NULL;
        assert_int_equal(channel_budget(channel)->credits, load.depth);
        channel_accept(channel, NULL, 0);
        run_load();
        assert_false(host.has_ended);
        turn_until(loop, channel_is_idle(channel));
        channel_close(channel, 0, "the test is over");
        turn_until(loop, !channel);
        assert_int_equal(close_network(), VIOLATION_NONE);
    }
}

/* ---- The reported failures ---- */

static void estimated_slots_overflow_the_send_queue(void **state) {
    expect_of_policy(&one_lun, ESTIMATE_SLOTS, 523, VIOLATION_NONE);
    expect_of_policy(&two_luns, ESTIMATE_SLOTS, 523, VIOLATION_SEND_QUEUE_OVERFLOW);
    expect_channel_to_carry(&two_luns);
}

static void reposting_on_each_retry_posts_a_receive_twice(void **state) {
    expect_of_policy(&full_send_queue, REPOST_ON_EACH_RETRY, 523, VIOLATION_RECEIVE_POSTED_TWICE);
    expect_channel_to_carry(&full_send_queue);
}

static void reposting_after_the_reply_leaves_a_command_no_receive(void **state) {
    expect_of_policy(&small_commands, REPOST_AFTER_REPLY, 523, VIOLATION_NO_RECEIVE);
    expect_channel_to_carry(&small_commands);
}

static void a_long_unsignalled_run_is_held_back(void **state) {
    expect_of_policy(&seven_requests_a_call, SIGNAL_RARELY, 224, VIOLATION_UNSIGNALLED_RUN);
    expect_channel_to_carry(&seven_requests_a_call);
}

/* ---- The other rules, on the tiny device ---- */

static void start_tiny(void) {
    open_network("tiny", 0, 0);
    end_open(&poster, loop, 8, 2);
    end_accept(&poster, NULL, 0);
    turn_until(loop, poster.is_established);
}

static void expect_violation(enum strict_violation expected) {
    turn_until(loop, poster.has_ended && host.has_ended);
    assert_string_equal(strict_violation_name(close_network()), strict_violation_name(expected));
}

static void finished_unsignalled_requests_keep_their_slots(void **state) {
    start_tiny();
    for (uint8_t i = 1; i <= 9; i++) {
        assert_false(poster.has_ended);
        struct work_request write = end_transfer(&poster, REQUEST_WRITE, &host, 0, 1);
        write.signalled = false;
        poster.memory[0] = i;
        end_post(&poster, write);
        turn_until(loop, host.memory[0] == i || poster.has_ended);
    }
    assert_int_equal(host.memory[0], 8);
    expect_violation(VIOLATION_SEND_QUEUE_OVERFLOW);
}

static void every_other_count_has_its_violation(void **state) {
    start_tiny();
    for (size_t i = 0; i < 3; i++)
        end_post_receive(&poster, i, 1);
    expect_violation(VIOLATION_RECEIVE_QUEUE_OVERFLOW);

    start_tiny();
    for (size_t i = 0; i < 2; i++)
        end_post(&poster, end_transfer(&poster, REQUEST_READ, &host, i, 1));
    expect_violation(VIOLATION_TOO_MANY_READS);

    start_tiny();
    for (size_t i = 0; i < 8; i++)
        poster.pair->operations->register_memory(poster.pair, poster.memory, 1, 0);
    expect_violation(VIOLATION_TOO_MANY_REGIONS);

    start_tiny();
    end_post(&poster,
             (struct work_request){.is_inline = true, .local = poster.memory, .length_bytes = 1});
    expect_violation(VIOLATION_INLINE_TOO_LARGE);
}

static void memory_must_be_registered_for_its_use(void **state) {
    start_tiny();
    end_post(&poster, end_transfer(&poster, REQUEST_WRITE, &host, END_MEMORY_BYTES - 1, 2));
    expect_violation(VIOLATION_BAD_KEY);

    start_tiny();
    struct work_request two_parts = end_request(&poster, REQUEST_SEND, 0, 1);
    two_parts.tail = (struct iovec){poster.memory, 1};
    end_post_receive(&host, 0, 2);
    end_post(&poster, two_parts);
    expect_violation(VIOLATION_BAD_KEY);

    start_tiny();
    end_post_receive(&poster, 0, 1);
    poster.pair->operations->deregister(poster.pair, poster.region);
    expect_violation(VIOLATION_BAD_KEY);

    start_tiny();
    poster.region =
        poster.pair->operations->register_memory(poster.pair, poster.memory, 1, ACCESS_LOCAL_WRITE);
    end_post(&poster, end_transfer(&poster, REQUEST_READ, &host, 0, 1));
    expect_violation(VIOLATION_READ_SINK_NOT_WRITABLE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(estimated_slots_overflow_the_send_queue),
        cmocka_unit_test(reposting_on_each_retry_posts_a_receive_twice),
        cmocka_unit_test(reposting_after_the_reply_leaves_a_command_no_receive),
        cmocka_unit_test(a_long_unsignalled_run_is_held_back),
        cmocka_unit_test(finished_unsignalled_requests_keep_their_slots),
        cmocka_unit_test(every_other_count_has_its_violation),
        cmocka_unit_test(memory_must_be_registered_for_its_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
