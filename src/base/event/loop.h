/* The event loop. Everything here belongs to the loop's own thread, except loop_post,
 * loop_wake and loop_busy_percent.
 *
 * Callers embed the small structures below in their own, zeroed, with the callback set. Each may be
 * freed once it is removed or cancelled, even from its own callback.
 */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "base/event/timer_heap.h"
#include "base/list.h"

#include <sys/epoll.h>

struct loop;

/* A descriptor that the loop waits on. */
struct watch {
    void (*ready)(struct watch *watch, uint32_t events);
    int fd;
    uint32_t events; /* what loop_watch last asked for */
    bool registered;
};

/* Runs once after the current batch of events, which lets many replies go out in one system call.
 */
struct deferred {
    void (*run)(struct deferred *deferred);
    struct list_node node;
};

/* Sent to a loop from any thread. Messages of one sender arrive in order. */
struct message {
    void (*deliver)(struct message *message);
    struct message *next;
};

/* A source that can be read with no system call, such as a completion queue. It is polled on every
 * turn. Before the loop sleeps, each poller is armed and removed, so that idle sources cost
 * nothing. Its owner adds it again when the armed source signals its descriptor. */
struct poller {
    bool (*poll)(struct poller *poller); /* true if there was work */
    void (*arm)(struct poller *poller);  /* may be NULL; one more poll follows it */
    struct list_node node;
};

struct loop *loop_create(struct error *error);

/* A loop that never sleeps: with nothing to do, its clock jumps to the next timer. */
struct loop *loop_create_simulated(void);

void loop_destroy(struct loop *loop);

/* How long the loop keeps looking for work before it sleeps, as long as that has been finding
 * some. Zero, the default, never spins. */
void loop_set_spin(struct loop *loop, uint64_t spin_ns);

/* Tells the loop that it has woken a thread, which may need its core. Unless a message arrives
 * within one spin, the loop then sleeps as soon as it has no work. */
void loop_give_way(struct loop *loop);

/* How much of the last half second or so went on work. Polling that finds none does not count. */
unsigned loop_busy_percent(const struct loop *loop, uint64_t now_ns);

/* One turn, waiting at most `wait_ns` for an event. True if anything ran. */
bool loop_turn(struct loop *loop, uint64_t wait_ns);
#define LOOP_FOREVER UINT64_MAX

void loop_run(struct loop *loop); /* until loop_stop */
void loop_stop(struct loop *loop);

/* For running this loop inside another program's. After loop_park, the descriptor is readable when
 * a turn is due. Park again after each turn, and after anything that deferred work or started a
 * timer. */
int loop_descriptor(const struct loop *loop);
void loop_park(struct loop *loop);

/* Monotonic, and read once per turn. Outside a turn, loop_update_clock brings it up to date. */
uint64_t loop_now_ns(const struct loop *loop);
void loop_update_clock(struct loop *loop);
uint64_t loop_read_clock_ns(const struct loop *loop); /* the time now, however long the turn is */

/* Adds or changes a level-triggered watch. Unwatch before closing the descriptor. */
bool loop_watch(struct loop *loop, struct watch *watch, uint32_t events);
void loop_unwatch(struct loop *loop, struct watch *watch);

void timer_start(struct loop *loop, struct timer *timer, uint64_t delay_ns); /* or restart */
void timer_cancel(struct loop *loop, struct timer *timer);

/* it runs once, however often it is deferred */
void loop_defer(struct loop *loop, struct deferred *deferred);
static inline void deferred_cancel(struct deferred *deferred) {
    list_remove(&deferred->node);
}

void loop_add_poller(struct loop *loop, struct poller *poller); /* harmless if it is there */
void loop_remove_poller(struct loop *loop, struct poller *poller);

void loop_post(struct loop *loop, struct message *message);
void loop_wake(struct loop *loop); /* ends the present or next sleep; safe in a signal handler */

/* A buffer that any callback may use until it returns. */
#define LOOP_SCRATCH_BYTES (260 * KIB)
uint8_t *loop_scratch(struct loop *loop);
