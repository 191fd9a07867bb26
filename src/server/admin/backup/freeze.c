/* `penstock disk freeze`. It starts as an action, and then runs beside the others: flush, hold the
 * writes, flush again, tell the client, and wait for its `thaw`. The first flush keeps the hold
 * short.
 *
 * Anything may end it at any step, so a step only starts work, and `advance` follows each. */
#include "block/freeze.h"
#include "base/log.h"
#include "base/random.h"
#include "server/admin/backup/backup.h"

#include <errno.h>
#include <stdlib.h>

/* Hosts usually time out after 30 s. This also bounds a run of freezes that overlap. */
#define HELD_NS_MAX (FREEZE_SECONDS_MAX * SECOND_NS)

enum freeze_step {
    FREEZE_NEW,
    FREEZE_FLUSHING,
    FREEZE_HOLDING,
    FREEZE_FLUSHING_HELD,
    FREEZE_READY
};

struct freeze {
    struct backup_source source;
    struct control_request *thaw_request; /* or NULL */
    json_int_t id;
    uint64_t limit_ns;
    uint64_t held_since_ns; /* by this freeze, or those that it overlapped; 0 until it holds */
    enum freeze_step step;
    bool is_ending, is_flushing, is_passing_barrier;
    struct block_freeze *hold;
    struct disk_call flush_call, barrier_call;
    struct store_request flush;
    block_disk_done *flushed;
    struct timer check, deadline;
    struct list_node node;
};

static const char *name_of(const struct freeze *freeze) {
    return freeze->source.disk->config->name.text;
}

/* ---- On the shard ---- */

static void finish_flush(struct store_request *request, int code) {
    struct freeze *freeze = container_of(request, struct freeze, flush);
    freeze->flushed(&freeze->flush_call, code);
}

static bool start_flush(UNUSED struct block_disk *disk, struct shard *shard, block_disk_done *done,
                        void *call) {
    struct freeze *freeze = container_of(call, struct freeze, flush_call);
    struct store_queue *queue =
        freeze->source.store->operations->queue(freeze->source.store, shard);
    freeze->flushed = done;
    freeze->flush = (struct store_request){.action = STORE_FLUSH, .done = finish_flush};
    queue->submit(queue, &freeze->flush);
    return true;
}

static bool hold_writes(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                        void *call) {
    struct freeze *freeze = container_of(call, struct freeze, barrier_call);
    freeze->hold = block_disk_freeze(disk, shard, done, call);
    return freeze->hold != NULL;
}

static bool release_writes(UNUSED struct block_disk *disk, UNUSED struct shard *shard,
                           block_disk_done *done, void *call) {
    struct freeze *freeze = container_of(call, struct freeze, barrier_call);
    block_disk_thaw(freeze->hold, done, call);
    freeze->hold = NULL;
    return true;
}

/* ---- Steps ---- */

static void flush(struct freeze *freeze) {
    freeze->is_flushing = true;
    reactors_call_disk(freeze->source.server->runtime.reactors, &freeze->flush_call, start_flush,
                       freeze->source.disk->block);
}

static void pass_barrier(struct freeze *freeze, disk_call_function *function) {
    freeze->is_passing_barrier = true;
    reactors_call_disk(freeze->source.server->runtime.reactors, &freeze->barrier_call, function,
                       freeze->source.disk->block);
}

static void start_holding(struct freeze *freeze) {
    struct loop *loop = freeze->source.server->runtime.control;
    uint64_t now_ns = loop_now_ns(loop), since_ns = now_ns;
    list_each (node, &freeze->source.server->freezes) {
        const struct freeze *other = container_of(node, struct freeze, node);
        if (other->source.disk == freeze->source.disk && other->held_since_ns)
            since_ns = min64(since_ns, other->held_since_ns);
    }
    freeze->held_since_ns = since_ns;
    freeze->limit_ns = min64(freeze->limit_ns, max64(since_ns + HELD_NS_MAX, now_ns) - now_ns);
    timer_start(loop, &freeze->deadline, freeze->limit_ns);
    pass_barrier(freeze, hold_writes);
}

static void wind_down(struct freeze *freeze) {
    if (freeze->is_passing_barrier)
        return;
    if (freeze->hold) {
        pass_barrier(freeze, release_writes);
        return;
    }
    freeze->held_since_ns = 0;
    if (freeze->is_flushing)
        return;
    if (freeze->thaw_request) {
        log_info("on request, the disk '%s' is thawed", name_of(freeze));
        control_request_finish(freeze->source.request, NULL);
        control_request_finish(freeze->thaw_request, json_object());
    }
    disk_unpin(freeze->source.disk);
    list_remove(&freeze->node);
    free(freeze);
}

static void advance(struct freeze *freeze) {
    if (freeze->is_ending) {
        wind_down(freeze);
        return;
    }
    freeze->step++;
    if (freeze->step == FREEZE_HOLDING) {
        start_holding(freeze);
    } else if (freeze->step != FREEZE_READY) {
        flush(freeze);
    } else {
        log_info("on request, the disk '%s' is frozen", name_of(freeze));
        control_request_send(freeze->source.request, json_pack("{sI}", "id", freeze->id));
    }
}

/* With NULL, it ends at its client's wish. The freeze may be freed by this. */
static void end(struct freeze *freeze, const struct error *failure) {
    if (failure && !freeze->is_ending) {
        log_warning("disk freeze failed: %s", failure->message);
        backup_refuse(freeze->source.request, failure);
    }
    freeze->is_ending = true;
    timer_cancel(freeze->source.server->runtime.control, &freeze->check);
    timer_cancel(freeze->source.server->runtime.control, &freeze->deadline);
    wind_down(freeze);
}

static void finish_call(struct freeze *freeze, int code, const char *verb) {
    struct error error;
    if (code == 0) {
        advance(freeze);
        return;
    }
    fail(&error, code, "cannot %s the disk '%s': %s", verb, name_of(freeze),
         flush_failure_text(code));
    end(freeze, &error);
}

static void was_flushed(struct disk_call *call) {
    struct freeze *freeze = container_of(call, struct freeze, flush_call);
    freeze->is_flushing = false;
    finish_call(freeze, call->code, "flush");
}

static void has_passed_barrier(struct disk_call *call) {
    struct freeze *freeze = container_of(call, struct freeze, barrier_call);
    freeze->is_passing_barrier = false;
    finish_call(freeze, call->code, "hold");
}

/* ---- What ends it early ---- */

static void time_out(struct timer *deadline) {
    struct freeze *freeze = container_of(deadline, struct freeze, deadline);
    struct error error;
    fail(&error, ETIMEDOUT, "the disk '%s' was thawed after %.1f s, before %s had finished",
         name_of(freeze), (double)freeze->limit_ns / SECOND_NS,
         freeze->step == FREEZE_READY ? "the command" : "its writes and its flush");
    end(freeze, &error);
}

static void check(struct timer *timer) {
    struct freeze *freeze = container_of(timer, struct freeze, check);
    struct error error;
    if (backup_may_go_on(&freeze->source, &error))
        timer_start(freeze->source.server->runtime.control, timer, BACKUP_CHECK_NS);
    else
        end(freeze, &error);
}

/* ---- Requests ---- */

bool freeze_action(struct action *action) {
    struct server *server = action->server;
    json_int_t limit_s = json_integer_at(action->request, "timeout_s");
    struct freeze *freeze = calloc(1, sizeof *freeze);
    if (!freeze)
        return fail_for_memory(&action->error);
    if (!backup_begin(&freeze->source, action, "frozen")) {
        free(freeze);
        return false;
    }
    random_secret(&freeze->id, sizeof freeze->id);
    freeze->limit_ns = min64((uint64_t)limit_s, FREEZE_SECONDS_MAX) * SECOND_NS;
    freeze->flush_call.done = was_flushed;
    freeze->barrier_call.done = has_passed_barrier;
    freeze->check.expired = check;
    freeze->deadline.expired = time_out;
    list_append(&server->freezes, &freeze->node);
    timer_start(server->runtime.control, &freeze->check, BACKUP_CHECK_NS);
    advance(freeze);
    return true;
}

void freeze_thaw(struct server *server, struct control_request *request) {
    struct error error = {ENOENT, "the disk was thawed before the command had finished"};
    list_each (node, &server->freezes) {
        struct freeze *freeze = container_of(node, struct freeze, node);
        if (freeze->id != json_integer_at(request->body, "id") || freeze->is_ending)
            continue;
        if (backup_may_go_on(&freeze->source, &error)) {
            freeze->thaw_request = request;
            end(freeze, NULL);
            return;
        }
        end(freeze, &error);
    }
    backup_refuse(request, &error);
}
