#include "base/event/loop.h"
#include "base/event/workers.h"
#include "support/test.h"

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static struct loop *loop;

static int open_loop(void **state) {
    struct error error;
    loop = loop_create(&error);
    return !loop;
}

static int open_simulated_loop(void **state) {
    loop = loop_create_simulated();
    return !loop;
}

static int close_loop(void **state) {
    loop_destroy(loop);
    return 0;
}

struct noted_timer {
    struct timer timer;
    uint64_t due_ns, fired_ns;
};

static void note_time(struct timer *timer) {
    container_of(timer, struct noted_timer, timer)->fired_ns = loop_now_ns(loop);
}

static void timers_fire_when_due_unless_cancelled(void **state) {
    struct noted_timer timers[500] = {0};
    unsigned seed = 1;
    for (int step = 0; step < 2000; step++) {
        struct noted_timer *noted = &timers[rand_r(&seed) % array_length(timers)];
        uint64_t delay_ns = rand_r(&seed) % 4 ? 1 + rand_r(&seed) % 1000 : 0;
        noted->timer.expired = note_time;
        noted->due_ns = delay_ns ? loop_now_ns(loop) + delay_ns : 0;
        if (delay_ns)
            timer_start(loop, &noted->timer, delay_ns);
        else
            timer_cancel(loop, &noted->timer);
    }
    while (loop_turn(loop, LOOP_FOREVER))
        continue;
    for (size_t i = 0; i < array_length(timers); i++)
        assert_int_equal(timers[i].fired_ns, timers[i].due_ns);
}

static unsigned runs;

static void defer_again(struct deferred *deferred) {
    runs++;
    loop_defer(loop, deferred);
}

static void endless_deferred_work_does_not_starve_timers(void **state) {
    struct deferred busy = {.run = defer_again};
    struct noted_timer noted = {.timer.expired = note_time};
    runs = 0;
    loop_defer(loop, &busy);
    timer_start(loop, &noted.timer, MILLISECOND_NS);
    while (!noted.fired_ns)
        loop_turn(loop, LOOP_FOREVER);
    deferred_cancel(&busy);
    assert_true(runs > 0);
}

static struct watch rivals[2];

static void unwatch_both(struct watch *watch, uint32_t events) {
    runs++;
    loop_unwatch(loop, &rivals[0]);
    loop_unwatch(loop, &rivals[1]);
}

static void a_removed_watch_gets_no_pending_event(void **state) {
    runs = 0;
    for (int i = 0; i < 2; i++) {
        rivals[i] = (struct watch){.ready = unwatch_both, .fd = eventfd(1, 0)};
        assert_true(loop_watch(loop, &rivals[i], EPOLLIN));
    }
    loop_turn(loop, 0);
    assert_int_equal(runs, 1);
    close(rivals[0].fd);
    close(rivals[1].fd);
}

static void a_parked_loop_is_readable_only_when_a_turn_is_due(void **state) {
    struct pollfd readable = {.fd = loop_descriptor(loop), .events = POLLIN};
    struct noted_timer noted = {.timer.expired = note_time};
    loop_park(loop);
    assert_int_equal(poll(&readable, 1, 0), 0);
    timer_start(loop, &noted.timer, MILLISECOND_NS);
    loop_park(loop);
    assert_int_equal(poll(&readable, 1, 60000), 1);
    loop_turn(loop, 0);
    assert_true(noted.fired_ns);
    loop_park(loop);
    assert_int_equal(poll(&readable, 1, 0), 0);
}

enum { SENDERS = 3, MESSAGES = 5000 };

static struct letter {
    struct message message;
    unsigned sender, number;
} letters[SENDERS][MESSAGES];
static unsigned next_numbers[SENDERS];

static void check_order(struct message *message) {
    struct letter *letter = container_of(message, struct letter, message);
    assert_int_equal(letter->number, next_numbers[letter->sender]++);
    if (++runs == SENDERS * MESSAGES)
        loop_stop(loop);
}

static void *send_letters(void *context) {
    unsigned sender = (uintptr_t)context;
    for (unsigned i = 0; i < MESSAGES; i++) {
        letters[sender][i] = (struct letter){{.deliver = check_order}, sender, i};
        loop_post(loop, &letters[sender][i].message);
    }
    return NULL;
}

static void messages_wake_the_loop_and_keep_their_order(void **state) {
    pthread_t threads[SENDERS];
    runs = 0;
    for (uintptr_t i = 0; i < SENDERS; i++)
        pthread_create(&threads[i], NULL, send_letters, (void *)i);
    loop_run(loop);
    for (int i = 0; i < SENDERS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(next_numbers[i], MESSAGES);
    }
}

static sem_t thaw;

static void wait_for_thaw(struct job *job) {
    sem_wait(&thaw);
}

static void do_nothing(struct job *job) {
}

static void count_run(struct job *job) {
    runs++;
}

static void a_stalled_work_queue_leaves_workers_for_the_others(void **state) {
    struct error error;
    struct workers *workers = workers_create(&error);
    struct work_queue stalled, healthy;
    struct job stuck[20], quick = {.run = do_nothing, .done = count_run};
    work_queue_init(&stalled, workers, 2);
    work_queue_init(&healthy, workers, 2);
    sem_init(&thaw, 0, 0);
    runs = 0;
    for (size_t i = 0; i < array_length(stuck); i++) {
        stuck[i] = (struct job){.run = wait_for_thaw, .done = count_run};
        job_submit(&stalled, loop, &stuck[i]);
    }
    job_submit(&healthy, loop, &quick);
    while (runs < 1)
        loop_turn(loop, LOOP_FOREVER);
    assert_int_equal(stalled.threads_busy, 2);
    for (size_t i = 0; i < array_length(stuck); i++)
        sem_post(&thaw);
    while (runs < 1 + array_length(stuck))
        loop_turn(loop, LOOP_FOREVER);
    workers_destroy(workers);
}

#define real_time(test) cmocka_unit_test_setup_teardown(test, open_loop, close_loop)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(timers_fire_when_due_unless_cancelled, open_simulated_loop,
                                        close_loop),
        real_time(endless_deferred_work_does_not_starve_timers),
        real_time(a_removed_watch_gets_no_pending_event),
        real_time(a_parked_loop_is_readable_only_when_a_turn_is_due),
        real_time(messages_wake_the_loop_and_keep_their_order),
        real_time(a_stalled_work_queue_leaves_workers_for_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
