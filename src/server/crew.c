#include "server/crew.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Longer than a round trip to a nearby host, so that a busy shard never pays for waking up. */
#define SPIN_NS (50 * MICROSECOND_NS)

struct member {
    _Alignas(CACHE_LINE_BYTES) struct shard shard;
    struct crew *crew;
    pthread_t thread;
    bool is_running;
    atomic_size_t arriving;
    struct message close_peers, drained, stop;
};

struct crew {
    struct loop *control;
    unsigned count, last_chosen, drained_count;
    const char *closing_reason;
    struct shard *shards[SHARDS_MAX];
    struct member members[];
};

static void *run_shard(void *context) {
    struct member *member = context;
    char name[16];
    (void)snprintf(name, sizeof name, "shard %hhu", (unsigned char)member->shard.index);
    pthread_setname_np(pthread_self(), name);
    loop_run(member->shard.loop);
    return NULL;
}

static unsigned count_cores(void) {
    cpu_set_t cores;
    /* This fails only on a machine with more cores than the set can hold. */
    if (sched_getaffinity(0, sizeof cores, &cores) != 0)
        return SHARDS_MAX;
    return min32((uint32_t)CPU_COUNT(&cores), SHARDS_MAX);
}

static bool start_member(struct crew *crew, struct error *error) {
    struct member *member = &crew->members[crew->count];
    struct loop *loop = loop_create(error);
    if (!loop)
        return false;
    loop_set_spin(loop, SPIN_NS);
    shard_init(&member->shard, crew->count, loop);
    member->crew = crew;
    crew->shards[crew->count++] = &member->shard;
    int code = pthread_create(&member->thread, NULL, run_shard, member);
    member->is_running = code == 0;
    return code == 0 ||
           fail(error, code, "cannot start a thread: %s; lower --threads", errno_text(code));
}

struct crew *crew_start(struct loop *control, unsigned count, struct error *error) {
    if (count == 0)
        count = count_cores();
    size_t size_bytes = sizeof(struct crew) + count * sizeof(struct member);
    struct crew *crew = aligned_alloc(CACHE_LINE_BYTES, size_bytes);
    if (!crew) {
        fail(error, ENOMEM, "no memory for %u threads", count);
        return NULL;
    }
    memset(crew, 0, size_bytes);
    crew->control = control;
    while (crew->count < count) {
        if (!start_member(crew, error)) {
            crew_destroy(crew);
            return NULL;
        }
    }
    return crew;
}

static void stop_loop(struct message *message) {
    loop_stop(container_of(message, struct member, stop)->shard.loop);
}

void crew_stop(struct crew *crew) {
    for (unsigned index = 0; index < crew->count; index++) {
        struct member *member = &crew->members[index];
        if (!member->is_running)
            continue;
        member->stop.deliver = stop_loop;
        loop_post(member->shard.loop, &member->stop);
        pthread_join(member->thread, NULL);
        member->is_running = false;
    }
}

void crew_destroy(struct crew *crew) {
    crew_stop(crew);
    for (unsigned index = 0; index < crew->count; index++)
        loop_destroy(crew->members[index].shard.loop);
    free(crew);
}

unsigned crew_size(const struct crew *crew) {
    return crew->count;
}

struct shard *const *crew_shards(const struct crew *crew) {
    return crew->shards;
}

/* An arrival becomes a peer before it stops counting, so in this order none is missed. */
static size_t load_of(const struct member *member) {
    size_t arriving = atomic_load(&member->arriving);
    return arriving + atomic_load(&member->shard.peer_count);
}

static void deliver_arrival(struct message *message) {
    struct arrival *arrival = container_of(message, struct arrival, message);
    struct member *member = container_of(arrival->shard, struct member, shard);
    arrival->arrived(arrival);
    atomic_fetch_sub(&member->arriving, 1);
}

void crew_assign(struct crew *crew, struct arrival *arrival) {
    /* Equally busy shards take turns. */
    unsigned first = crew->last_chosen + 1;
    size_t least_load = SIZE_MAX;
    for (unsigned step = 0; step < crew->count; step++) {
        unsigned index = (first + step) % crew->count;
        size_t load = load_of(&crew->members[index]);
        if (load < least_load) {
            least_load = load;
            crew->last_chosen = index;
        }
    }
    struct member *member = &crew->members[crew->last_chosen];
    atomic_fetch_add(&member->arriving, 1);
    arrival->shard = &member->shard;
    arrival->message.deliver = deliver_arrival;
    loop_post(member->shard.loop, &arrival->message);
}

bool crew_has_peers(const struct crew *crew) {
    for (unsigned index = 0; index < crew->count; index++)
        if (load_of(&crew->members[index]) > 0)
            return true;
    return false;
}

static void count_stop(struct message *message) {
    struct crew_visit *visit = container_of(message, struct visit_stop, message)->visit;
    if (--visit->awaited_count == 0)
        visit->done(visit);
}

static void make_stop(struct message *message) {
    struct visit_stop *stop = container_of(message, struct visit_stop, message);
    stop->visit->run(stop->visit, stop->shard);
    message->deliver = count_stop;
    loop_post(stop->home, message);
}

void crew_visit(struct crew *crew, struct crew_visit *visit) {
    visit->awaited_count = crew->count;
    for (unsigned index = 0; index < crew->count; index++) {
        struct visit_stop *stop = &visit->stops[index];
        *stop =
            (struct visit_stop){visit, crew->shards[index], crew->control, {.deliver = make_stop}};
        loop_post(stop->shard->loop, &stop->message);
    }
}

static void deliver_result(struct message *message) {
    struct crew_call *call = container_of(message, struct crew_call, message);
    call->done(call);
}

static void send_result(void *context, int code) {
    struct crew_call *call = context;
    call->code = code;
    call->message.deliver = deliver_result;
    loop_post(call->crew->control, &call->message);
}

static void make_call(struct message *message) {
    struct crew_call *call = container_of(message, struct crew_call, message);
    if (!call->function(call->disk, call->crew->shards[0], send_result, call))
        send_result(call, ENOMEM);
}

void crew_call_disk(struct crew *crew, struct crew_call *call, crew_disk_call *function,
                    struct block_disk *disk) {
    call->crew = crew;
    call->function = function;
    call->disk = disk;
    call->message.deliver = make_call;
    loop_post(crew->shards[0]->loop, &call->message);
}

static void count_drained(struct message *message) {
    container_of(message, struct member, drained)->crew->drained_count++;
}

static void report_drained(struct shard *shard) {
    struct member *member = container_of(shard, struct member, shard);
    member->drained.deliver = count_drained;
    loop_post(member->crew->control, &member->drained);
}

static void close_peers(struct message *message) {
    struct member *member = container_of(message, struct member, close_peers);
    shard_close_peers(&member->shard, member->crew->closing_reason, report_drained);
}

void crew_close_peers(struct crew *crew, const char *reason) {
    crew->closing_reason = reason;
    for (unsigned index = 0; index < crew->count; index++) {
        struct member *member = &crew->members[index];
        member->close_peers.deliver = close_peers;
        loop_post(member->shard.loop, &member->close_peers);
    }
}

bool crew_is_drained(const struct crew *crew) {
    return crew->drained_count == crew->count;
}
