/* When a loop polls and when it sleeps, on a clock that the tests move. */
#include "base/clock.h"
#include "base/event/spin.h"
#include "support/test.h"

#define LIMIT_NS (50 * MICROSECOND_NS)
#define NEVER UINT64_MAX
enum { WAITS = 10000 };

static struct spin spin;
static uint64_t now_ns, polled_ns;
static unsigned sleep_count;
static bool work_is_an_answer;

static int start(void **state) {
    spin = (struct spin){.limit_ns = LIMIT_NS};
    now_ns = SECOND_NS;
    polled_ns = sleep_count = 0;
    return 0;
}

/* Waits for work that comes after `polling_ns` if the loop polls, or `sleeping_ns` after it has
 * gone to sleep. */
static void await_work(uint64_t polling_ns, uint64_t sleeping_ns) {
    spin_note_work_ended(&spin, now_ns);
    for (uint64_t start_ns = now_ns; now_ns - start_ns < polling_ns; now_ns += MICROSECOND_NS) {
        if (!spin_continues(&spin, now_ns)) {
            now_ns += sleeping_ns;
            sleep_count++;
            break;
        }
        polled_ns += MICROSECOND_NS;
    }
    if (work_is_an_answer)
        spin_note_thread_answered(&spin);
    spin_note_work_began(&spin, now_ns);
}

static void await_other_core(void) {
    await_work(10 * MICROSECOND_NS, 30 * MICROSECOND_NS);
}

static void await_this_core(void) {
    await_work(NEVER, 10 * MICROSECOND_NS);
}

static void await_worker(void (*await)(void)) {
    spin_note_thread_woken(&spin);
    work_is_an_answer = true;
    await();
    work_is_an_answer = false;
}

static void a_loop_with_no_limit_never_polls(void **state) {
    spin.limit_ns = 0;
    for (unsigned i = 0; i < WAITS; i++) {
        await_other_core();
        await_worker(await_other_core);
    }
    assert_int_equal(polled_ns, 0);
}

static void rare_work_is_not_polled_for(void **state) {
    for (unsigned i = 0; i < WAITS; i++)
        await_work(MILLISECOND_NS, MILLISECOND_NS);
    assert_int_equal(polled_ns, 0);
}

static void a_busy_peer_on_another_core_keeps_the_loop_awake(void **state) {
    for (unsigned i = 0; i < WAITS; i++)
        await_other_core();
    assert_int_equal(sleep_count, 1);
    polled_ns = 0;
    await_work(NEVER, SECOND_NS);
    assert_int_equal(polled_ns, LIMIT_NS);
}

static void occasional_pauses_cost_few_sleeps(void **state) {
    for (unsigned i = 0; i < WAITS; i++) {
        if (i % 100)
            await_other_core();
        else
            await_work(MILLISECOND_NS, MILLISECOND_NS);
    }
    assert_in_range(sleep_count, WAITS / 100, 3 * WAITS / 100);
}

static void polling_stops_while_the_peer_needs_the_core_and_then_resumes(void **state) {
    for (unsigned i = 0; i < WAITS; i++)
        await_this_core();
    assert_in_range(polled_ns, LIMIT_NS, WAITS * LIMIT_NS / 100);
    sleep_count = 0;
    for (unsigned i = 0; i < WAITS; i++)
        await_other_core();
    assert_in_range(sleep_count, 0, SPIN_SKIPS_MAX);
}

static void a_worker_on_another_core_is_polled_for(void **state) {
    for (unsigned i = 0; i < WAITS; i++) {
        await_worker(await_other_core);
        await_other_core();
    }
    assert_int_equal(sleep_count, 1);
}

static void a_worker_on_this_core_is_slept_for_but_the_peer_is_not(void **state) {
    uint64_t wasted_ns = 0;
    for (unsigned i = 0; i < WAITS; i++) {
        polled_ns = 0;
        await_worker(await_this_core);
        wasted_ns += polled_ns;
        await_other_core();
    }
    assert_in_range(wasted_ns, LIMIT_NS, WAITS * LIMIT_NS / 100);
    assert_in_range(sleep_count, WAITS, WAITS + 1);
}

static void await_disk(void) {
    await_work(MILLISECOND_NS, MILLISECOND_NS);
}

static void a_quick_peer_is_polled_for_after_a_slow_job(void **state) {
    for (unsigned i = 0; i < WAITS; i++) {
        await_worker(await_disk);
        await_other_core();
    }
    assert_in_range(sleep_count, WAITS, WAITS + 1);
}

static void a_busy_peer_cannot_keep_a_worker_off_the_core(void **state) {
    await_other_core();
    await_other_core();
    polled_ns = sleep_count = 0;
    for (unsigned i = 0; i < WAITS && !sleep_count; i++) {
        spin_note_thread_woken(&spin);
        await_other_core();
    }
    assert_in_range(polled_ns, 0, LIMIT_NS);
}

#define TEST(function) cmocka_unit_test_setup(function, start)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_loop_with_no_limit_never_polls),
        TEST(rare_work_is_not_polled_for),
        TEST(a_busy_peer_on_another_core_keeps_the_loop_awake),
        TEST(occasional_pauses_cost_few_sleeps),
        TEST(polling_stops_while_the_peer_needs_the_core_and_then_resumes),
        TEST(a_worker_on_another_core_is_polled_for),
        TEST(a_worker_on_this_core_is_slept_for_but_the_peer_is_not),
        TEST(a_quick_peer_is_polled_for_after_a_slow_job),
        TEST(a_busy_peer_cannot_keep_a_worker_off_the_core),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
