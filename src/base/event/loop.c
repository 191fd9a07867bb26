#include "base/event/loop.h"

#include "base/event/busy_meter.h"
#include "base/event/spin.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum {
    EVENTS_PER_TURN = 64,
    /* Deferred work may defer more. A bound keeps one busy connection from starving the rest. */
    DEFERRED_ROUNDS_PER_TURN = 8,
};

/* Posted messages, as a lock-free stack. It is the only part of a loop that other threads touch, so
 * it has a cache line of its own. */
struct mailbox {
    _Alignas(CACHE_LINE_BYTES) _Atomic(struct message *) newest;
    atomic_bool sleeping;
    atomic_uint senders; /* threads inside loop_post; the loop is not freed until they leave */
};

struct loop {
    struct mailbox mailbox;
    int epoll_fd;
    size_t watch_count;
    struct watch wake, alarm;
    uint64_t alarm_ns; /* what the alarm is set to, or 0 */
    struct epoll_event events[EVENTS_PER_TURN];
    int event_count;
    struct timer *timers;
    struct list deferred, pollers;
    uint64_t now_ns;
    uint64_t work_began_ns; /* when the last turn stopped waiting */
    struct spin spin;
    struct busy_meter busy;
    bool just_worked, simulated, stopped;
    uint8_t *scratch;
};

uint64_t loop_now_ns(const struct loop *loop) {
    return loop->now_ns;
}

uint64_t loop_read_clock_ns(const struct loop *loop) {
    return loop->simulated ? loop->now_ns : monotonic_ns();
}

void loop_update_clock(struct loop *loop) {
    loop->now_ns = loop_read_clock_ns(loop);
}

static void drain_counter(struct watch *watch, UNUSED uint32_t events) {
    eventfd_t count;
    eventfd_read(watch->fd, &count);
}

/* The wake-up is edge-triggered. Each write is a new edge, so its counter need never be read. */
static void ignore_wake(UNUSED struct watch *watch, UNUSED uint32_t events) {
}

struct loop *loop_create(struct error *error) {
    struct loop *loop = aligned_alloc(CACHE_LINE_BYTES, sizeof *loop);
    if (!loop) {
        fail_errno(error, "cannot create an event loop");
        return NULL;
    }
    memset(loop, 0, sizeof *loop);
    list_init(&loop->deferred);
    list_init(&loop->pollers);
    loop->now_ns = monotonic_ns();
    loop->scratch = aligned_alloc(PAGE_BYTES, LOOP_SCRATCH_BYTES);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wake = (struct watch){.ready = ignore_wake, .fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    loop->alarm = (struct watch){.ready = drain_counter,
                                 .fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)};
    if (!loop->scratch || loop->epoll_fd < 0 || loop->wake.fd < 0 || loop->alarm.fd < 0 ||
        !loop_watch(loop, &loop->wake, EPOLLIN | EPOLLET) ||
        !loop_watch(loop, &loop->alarm, EPOLLIN)) {
        fail_errno(error, "cannot create an event loop");
        loop_destroy(loop);
        return NULL;
    }
    loop->watch_count = 0; /* its own two do not count */
    return loop;
}

struct loop *loop_create_simulated(void) {
    struct error error;
    struct loop *loop = loop_create(&error);
    if (loop) {
        loop->simulated = true;
        loop->now_ns = SECOND_NS;
    }
    return loop;
}

void loop_destroy(struct loop *loop) {
    if (!loop)
        return;
    while (atomic_load(&loop->mailbox.senders))
        sched_yield();
    const int descriptors[] = {loop->epoll_fd, loop->wake.fd, loop->alarm.fd};
    for (size_t i = 0; i < array_length(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    free(loop->scratch);
    free(loop);
}

void loop_set_spin(struct loop *loop, uint64_t spin_ns) {
    loop->spin.limit_ns = spin_ns;
}

void loop_give_way(struct loop *loop) {
    spin_note_thread_woken(&loop->spin);
}

unsigned loop_busy_percent(const struct loop *loop, uint64_t now_ns) {
    return busy_meter_percent(&loop->busy, now_ns);
}

uint8_t *loop_scratch(struct loop *loop) {
    return loop->scratch;
}

int loop_descriptor(const struct loop *loop) {
    return loop->epoll_fd;
}

bool loop_watch(struct loop *loop, struct watch *watch, uint32_t events) {
    if (watch->registered && watch->events == events)
        return true;
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (epoll_ctl(loop->epoll_fd, watch->registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd,
                  &event) != 0)
        return false;
    loop->watch_count += !watch->registered;
    watch->registered = true;
    watch->events = events;
    return true;
}

void loop_unwatch(struct loop *loop, struct watch *watch) {
    if (!watch->registered)
        return;
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->registered = false;
    loop->watch_count--;
    for (int i = 0; i < loop->event_count; i++)
        if (loop->events[i].data.ptr == watch)
            loop->events[i].data.ptr = NULL;
}

void timer_cancel(struct loop *loop, struct timer *timer) {
    if (timer->running)
        timer_heap_remove(&loop->timers, timer);
}

void timer_start(struct loop *loop, struct timer *timer, uint64_t delay_ns) {
    timer_cancel(loop, timer);
    /* At least 1 ns, so that a timer which restarts itself waits for the next turn. */
    timer->deadline_ns = loop->now_ns + min64(max64(delay_ns, 1), UINT64_MAX - loop->now_ns);
    timer_heap_insert(&loop->timers, timer);
}

void loop_defer(struct loop *loop, struct deferred *deferred) {
    if (!list_is_linked(&deferred->node))
        list_append(&loop->deferred, &deferred->node);
}

void loop_add_poller(struct loop *loop, struct poller *poller) {
    if (!list_is_linked(&poller->node))
        list_append(&loop->pollers, &poller->node);
}

void loop_remove_poller(UNUSED struct loop *loop, struct poller *poller) {
    list_remove(&poller->node);
}

void loop_wake(struct loop *loop) {
    eventfd_write(loop->wake.fd, 1);
}

void loop_post(struct loop *loop, struct message *message) {
    struct mailbox *mailbox = &loop->mailbox;
    atomic_fetch_add(&mailbox->senders, 1);
    struct message *newest = atomic_load(&mailbox->newest);
    do
        message->next = newest;
    while (!atomic_compare_exchange_weak(&mailbox->newest, &newest, message));
    if (atomic_exchange(&mailbox->sleeping, false))
        loop_wake(loop);
    atomic_fetch_sub(&mailbox->senders, 1);
}

static bool deliver_messages(struct loop *loop) {
    if (!atomic_load_explicit(&loop->mailbox.newest, memory_order_relaxed))
        return false;
    spin_note_thread_answered(&loop->spin);
    struct message *oldest = NULL;
    for (struct message *message = atomic_exchange(&loop->mailbox.newest, NULL), *older; message;
         message = older) {
        older = message->next;
        message->next = oldest;
        oldest = message;
    }
    for (struct message *message = oldest, *newer; message; message = newer) {
        newer = message->next;
        message->deliver(message);
    }
    return true;
}

static bool run_timers(struct loop *loop) {
    bool ran = false;
    while (loop->timers && loop->timers->deadline_ns <= loop->now_ns) {
        struct timer *timer = loop->timers;
        timer_heap_remove(&loop->timers, timer);
        timer->expired(timer);
        ran = true;
    }
    return ran;
}

static bool run_deferred(struct loop *loop) {
    int rounds = 0;
    for (; rounds < DEFERRED_ROUNDS_PER_TURN && !list_is_empty(&loop->deferred); rounds++) {
        struct list round;
        list_init(&round);
        list_splice(&round, &loop->deferred);
        for (struct list_node *node; (node = list_pop(&round));) {
            struct deferred *deferred = container_of(node, struct deferred, node);
            deferred->run(deferred);
        }
    }
    return rounds > 0;
}

/* A poll may remove any poller, including its own, so each is put back on the loop's list before it
 * is called. */
static bool run_pollers(struct loop *loop) {
    bool worked = false;
    struct list round;
    list_init(&round);
    list_splice(&round, &loop->pollers);
    for (struct list_node *node; (node = list_pop(&round));) {
        struct poller *poller = container_of(node, struct poller, node);
        list_append(&loop->pollers, node);
        worked |= poller->poll(poller);
    }
    return worked;
}

/* False if something is already due, so that the loop must not sleep. */
static bool prepare_to_sleep(struct loop *loop) {
    if (!list_is_empty(&loop->deferred))
        return false;
    list_each (node, &loop->pollers) {
        struct poller *poller = container_of(node, struct poller, node);
        if (poller->arm)
            poller->arm(poller);
    }
    if (run_pollers(loop) || !list_is_empty(&loop->deferred))
        return false;
    while (list_pop(&loop->pollers))
        continue;
    atomic_store(&loop->mailbox.sleeping, true);
    return !atomic_load(&loop->mailbox.newest);
}

static int sleep_limit_ms(const struct loop *loop, uint64_t wait_ns) {
    if (loop->timers) {
        uint64_t deadline_ns = max64(loop->timers->deadline_ns, loop->now_ns);
        wait_ns = min64(wait_ns, deadline_ns - loop->now_ns);
    }
    if (wait_ns == LOOP_FOREVER)
        return -1;
    return (int)min64(wait_ns / MILLISECOND_NS + (wait_ns % MILLISECOND_NS != 0), INT_MAX);
}

static bool run_ready_work(struct loop *loop, int timeout_ms) {
    if (!loop->simulated || loop->watch_count) {
        int count = epoll_wait(loop->epoll_fd, loop->events, EVENTS_PER_TURN, timeout_ms);
        loop->event_count = count > 0 ? count : 0;
    }
    if (atomic_load_explicit(&loop->mailbox.sleeping, memory_order_relaxed))
        atomic_store(&loop->mailbox.sleeping, false);
    loop_update_clock(loop);
    loop->work_began_ns = loop->now_ns;
    bool worked = loop->event_count > 0;
    for (int i = 0; i < loop->event_count; i++) {
        struct watch *watch = loop->events[i].data.ptr;
        if (watch)
            watch->ready(watch, loop->events[i].events);
    }
    loop->event_count = 0;
    worked |= run_pollers(loop);
    worked |= deliver_messages(loop);
    worked |= run_timers(loop);
    return run_deferred(loop) || worked;
}

static bool turn_simulated(struct loop *loop, uint64_t wait_ns) {
    if (run_ready_work(loop, 0))
        return true;
    if (loop->timers)
        wait_ns = min64(wait_ns, loop->timers->deadline_ns - loop->now_ns);
    if (wait_ns == 0 || wait_ns == LOOP_FOREVER)
        return false;
    loop->now_ns += wait_ns;
    return run_ready_work(loop, 0);
}

bool loop_turn(struct loop *loop, uint64_t wait_ns) {
    if (loop->simulated)
        return turn_simulated(loop, wait_ns);
    /* What the caller queued since the last turn goes out before the loop waits for replies. */
    bool worked = run_deferred(loop);
    if (loop->just_worked || worked) {
        loop_update_clock(loop);
        spin_note_work_ended(&loop->spin, loop->now_ns);
    }
    if (loop->just_worked)
        busy_meter_add(&loop->busy, loop->now_ns, loop->now_ns - loop->work_began_ns);
    bool may_sleep = wait_ns && !worked && !spin_continues(&loop->spin, loop->now_ns);
    bool sleeps = may_sleep && prepare_to_sleep(loop);
    worked |=
        run_ready_work(loop, sleeps ? sleep_limit_ms(loop, wait_ns) : 0) || (may_sleep && !sleeps);
    if (worked)
        spin_note_work_began(&loop->spin, loop->work_began_ns);
    loop->just_worked = worked;
    return worked;
}

void loop_run(struct loop *loop) {
    while (!loop->stopped)
        loop_turn(loop, LOOP_FOREVER);
    loop->stopped = false;
}

void loop_stop(struct loop *loop) {
    loop->stopped = true;
}

void loop_park(struct loop *loop) {
    if (!prepare_to_sleep(loop))
        loop_wake(loop);
    uint64_t deadline_ns = loop->timers ? loop->timers->deadline_ns : 0;
    if (deadline_ns == loop->alarm_ns)
        return;
    struct itimerspec when = {.it_value = {.tv_sec = (time_t)(deadline_ns / SECOND_NS),
                                           .tv_nsec = (long)(deadline_ns % SECOND_NS)}};
    timerfd_settime(loop->alarm.fd, TFD_TIMER_ABSTIME, &when, NULL);
    loop->alarm_ns = deadline_ns;
}
