/* Cuts requests into commands, sends each again while that is safe, and keeps the timeout.
 *
 * A command waits from when it is sent or, if later, when the oldest command ahead of it was
 * answered, so a deep queue on a slow link is not a fault. After half the timeout it is aborted and
 * sent again. After the whole of it, it fails.
 */
#include "client/block/remote_disk.h"

#include "base/text.h"
#include "client/block/child.h"
#include "client/block/multipath.h"
#include "client/scsi/status.h"
#include "scsi/wire.h"

#include <errno.h>
#include <stdlib.h>

enum {
    TICKS_PER_TIMEOUT = 64,
    TICKS_BEFORE_PING = 4,
    ATTENTIONS_MAX = 16,
    PAUSE_DOUBLINGS_MAX = 7
};

/* Enough to fill any link, and little enough that a ping behind it is answered soon. */
#define SENT_BYTES_MAX (64 * MIB)
#define REST_NS SECOND_NS /* after which the disk is checked before it is used */

struct scsi_disk {
    struct backend backend;
    struct scsi_route route;
    struct piece_planner planner;
    struct loop *loop;

    struct list waiting;                    /* requests with more to cut */
    struct list free_pieces, retries, sent; /* `sent` is oldest first */
    uint32_t sent_count;
    uint64_t sent_bytes;
    struct deferred pump;
    struct timer pause; /* while the disk is busy */
    bool is_aborting, is_closing;
    bool doubts_answers; /* those in flight behind a unit attention may come from another disk */

    /* A target may make each write durable until the session has shown that it flushes. So once the
     * caller has flushed, a flush goes ahead of the first write of each later connection, and again
     * after a unit attention, which may mean that the disk was reopened. The writes behind it do
     * not wait for its answer. */
    bool caller_flushes, owes_flush;
    struct error flush_failure; /* of such a flush, kept for the caller's next one */

    /* This clock moves only with the ticks, so time that the caller spends away from its loop is
     * not held against the target. */
    struct timer tick;
    uint64_t clock_ns, last_tick_ns;
    uint64_t oldest_answered_ns, succeeded_ns, received_ns, heard_count;
    uint64_t refused_ns;
    uint64_t used_ns;          /* by the loop's clock, which also runs while the handle is idle */
    struct error last_refusal; /* to explain a timeout */

    struct piece pieces[INITIATOR_COMMANDS_MAX];
};

static struct piece *piece_at(struct list_node *node) {
    return container_of(node, struct piece, node);
}

static uint64_t tick_ns(const struct scsi_disk *disk) {
    return route_timeout_ns(&disk->route) / TICKS_PER_TIMEOUT;
}

static bool has_work(const struct scsi_disk *disk) {
    return disk->sent_count || !list_is_empty(&disk->waiting) || !list_is_empty(&disk->retries);
}

/* ---- Ending ---- */

static void fail_request(struct client_request *request, const struct error *error) {
    client_request_fail(request, error->code, "%s", error->message);
    list_remove(&request->node);
}

static void end_piece(struct scsi_disk *disk, struct piece *piece) {
    struct client_request *request = piece->request;
    list_prepend(&disk->free_pieces, &piece->node);
    if (--request->pieces_out || list_is_linked(&request->node))
        return;
    if (request->failure_code || !piece_needs_flush(request, &disk->planner)) {
        client_request_end(request);
        return;
    }
    request->stage = STAGE_FINAL_FLUSH;
    request->queued_ns = disk->clock_ns;
    list_prepend(&disk->waiting, &request->node);
}

static void fail_piece(struct scsi_disk *disk, struct piece *piece, const struct error *error) {
    fail_request(piece->request, error);
    end_piece(disk, piece);
}

/* Fails what is not in flight and began to wait by `limit_ns`. */
static void fail_unsent(struct scsi_disk *disk, uint64_t limit_ns, const struct error *error) {
    struct list doomed_pieces, doomed_requests;
    list_init(&doomed_pieces);
    list_init(&doomed_requests);
    list_each (node, &disk->retries) {
        if (piece_at(node)->troubled_ns <= limit_ns) {
            list_remove(node);
            list_append(&doomed_pieces, node);
        }
    }
    list_each (node, &disk->waiting) {
        struct client_request *request = container_of(node, struct client_request, node);
        if (max64(request->queued_ns, disk->succeeded_ns) > limit_ns)
            break;
        fail_request(request, error);
        if (!request->pieces_out)
            list_append(&doomed_requests, node);
    }
    for (struct list_node *node; (node = list_pop(&doomed_pieces));)
        fail_piece(disk, piece_at(node), error);
    for (struct list_node *node; (node = list_pop(&doomed_requests));)
        client_request_end(container_of(node, struct client_request, node));
}

/* ---- Answers ---- */

static uint64_t wait_start_ns(const struct scsi_disk *disk, const struct piece *piece) {
    return piece->troubled_ns ? piece->troubled_ns
                              : max64(piece->sent_ns, disk->oldest_answered_ns);
}

static void retry(struct scsi_disk *disk, struct piece *piece) {
    piece->troubled_ns = wait_start_ns(disk, piece);
    if (piece->request->failure_code)
        end_piece(disk, piece);
    else
        list_append(&disk->retries, &piece->node);
}

static void take_success(struct scsi_disk *disk, struct piece *piece) {
    if (piece->method == METHOD_FLUSH && disk->flush_failure.code) {
        struct error failure = disk->flush_failure;
        disk->flush_failure.code = 0;
        fail_piece(disk, piece, &failure);
        return;
    }
    if (!piece_take_answer(piece, &disk->planner)) {
        fail_piece(disk, piece,
                   &(struct error){EIO, "the target reported success, but moved less data"});
        return;
    }
    disk->succeeded_ns = disk->clock_ns;
    disk->route.failures = 0;
    if (!piece->length_bytes) {
        end_piece(disk, piece);
        return;
    }
    piece->troubled_ns = disk->clock_ns;
    piece->attempts = piece->attentions = 0;
    retry(disk, piece);
}

static void take_failure(struct scsi_disk *disk, struct piece *piece, enum status_verdict verdict,
                         const struct error *error) {
    enum piece_fallback fallback =
        verdict == VERDICT_UNSUPPORTED
            ? piece_fall_back(piece, &disk->planner, error->code == EOPNOTSUPP)
            : FALLBACK_NONE;
    if (verdict == VERDICT_BUSY) {
        timer_start(disk->loop, &disk->pause,
                    MILLISECOND_NS << min32(piece->attempts++, PAUSE_DOUBLINGS_MAX));
        retry(disk, piece);
    } else if (verdict == VERDICT_OTHER_PATH && disk->route.setup.path_count > 1) {
        route_drop(&disk->route, error);
        retry(disk, piece);
    } else if (fallback == FALLBACK_RETRY ||
               (verdict == VERDICT_ATTENTION && ++piece->attentions < ATTENTIONS_MAX)) {
        retry(disk, piece);
    } else if (fallback == FALLBACK_DONE) {
        end_piece(disk, piece);
    } else {
        fail_piece(disk, piece, error);
    }
}

/* The write goes ahead whatever the answer. But a target may report lost writes to only one flush,
 * so that news must reach the caller. */
static void take_first_flush(struct scsi_disk *disk, struct piece *piece,
                             enum status_verdict verdict, const struct error *error) {
    if (verdict == VERDICT_FAILED && (error->code == EIO || error->code == ENOSPC))
        disk->flush_failure = *error;
    list_prepend(&disk->retries, &piece->node);
}

static void take_loss(struct scsi_disk *disk, struct piece *piece, enum initiator_outcome outcome) {
    bool is_raw = piece->method == METHOD_RAW;
    if (outcome == OUTCOME_LOST && piece_changes_disk(piece))
        route_note_loss(&disk->route, piece->offset_bytes,
                        is_raw ? UINT64_MAX : piece->covered_bytes);
    else if (outcome != OUTCOME_ABORTED)
        route_note_loss(&disk->route, 0, 0);
    if (is_raw && outcome != OUTCOME_UNSENT && !disk->is_closing)
        fail_piece(
            disk, piece,
            &(struct error){ECONNRESET,
                            "the connection was lost, so it may or may not have been carried out"});
    else
        retry(disk, piece);
}

static void note_doubt(struct scsi_disk *disk, const struct piece *piece) {
    disk->route.needs_check = disk->doubts_answers = true;
    if (sense_is_power_on(status_sense(&piece->command)))
        route_note_power_on(&disk->route);
}

static void command_done(struct initiator_command *command, enum initiator_outcome outcome) {
    struct piece *piece = container_of(command, struct piece, command);
    struct scsi_disk *disk = piece->disk;
    bool was_oldest = list_first(&disk->sent) == &piece->node;
    list_remove(&piece->node);
    disk->sent_count--;
    disk->used_ns = loop_now_ns(disk->loop);
    disk->sent_bytes -= piece->covered_bytes;
    loop_defer(disk->loop, &disk->pump);
    if (outcome != OUTCOME_ANSWERED) {
        take_loss(disk, piece, outcome);
        return;
    }
    if (was_oldest)
        disk->oldest_answered_ns = disk->clock_ns;
    struct error error;
    enum status_verdict verdict =
        piece->method == METHOD_RAW ? VERDICT_GOOD : status_judge(command, &error);
    if (verdict == VERDICT_GOOD && disk->doubts_answers && piece->method != METHOD_RAW) {
        retry(disk, piece);
        return;
    }
    if (piece_casts_doubt(piece))
        note_doubt(disk, piece);
    bool is_final =
        verdict == VERDICT_GOOD || verdict == VERDICT_UNSUPPORTED || verdict == VERDICT_FAILED;
    disk->owes_flush |= verdict == VERDICT_ATTENTION || (piece->flushes_first && !is_final);
    if (piece->flushes_first && is_final) {
        take_first_flush(disk, piece, verdict, &error);
    } else if (verdict == VERDICT_GOOD) {
        take_success(disk, piece);
    } else {
        disk->last_refusal = error;
        disk->refused_ns = disk->clock_ns;
        take_failure(disk, piece, verdict, &error);
    }
}

/* ---- Sending ---- */

static struct piece *next_piece(struct scsi_disk *disk) {
    if (!list_is_empty(&disk->retries))
        return piece_at(list_pop(&disk->retries));
    if (list_is_empty(&disk->waiting) || list_is_empty(&disk->free_pieces))
        return NULL;
    struct piece *piece = piece_at(list_pop(&disk->free_pieces));
    struct client_request *request =
        container_of(list_first(&disk->waiting), struct client_request, node);
    if (piece_cut(piece, request, &disk->planner))
        list_remove(&request->node);
    return piece;
}

static void send_piece(struct scsi_disk *disk, struct piece *piece) {
    struct initiator *initiator = disk->route.initiator;
    piece_make_command(piece, &disk->planner);
    if (piece->request->failure_code) {
        end_piece(disk, piece);
    } else if (piece->command.length_bytes > initiator->transfer_bytes_max) {
        fail_piece(disk, piece,
                   &(struct error){EMSGSIZE, "it is too large for the path now in use"});
    } else if (piece->covered_bytes && piece_changes_disk(piece) &&
               route_is_in_doubt(&disk->route, piece->offset_bytes, piece->covered_bytes)) {
        fail_piece(disk, piece,
                   &(struct error){EIO, "a write left on a dead path may still land here, and the "
                                        "target refused a LUN RESET"});
    } else {
        disk->caller_flushes |= piece->method == METHOD_FLUSH;
        if (disk->caller_flushes && disk->owes_flush && piece_may_be_cached(piece))
            piece_flush_first(piece);
        disk->owes_flush &= piece->method != METHOD_FLUSH;
        piece->sent_ns = disk->clock_ns;
        piece->is_aborted = false;
        list_append(&disk->sent, &piece->node);
        disk->sent_count++;
        disk->sent_bytes += piece->covered_bytes;
        initiator->operations->submit(initiator, &piece->command);
    }
}

static void pump(struct deferred *deferred) {
    struct scsi_disk *disk = container_of(deferred, struct scsi_disk, pump);
    struct scsi_route *route = &disk->route;
    if (route->state != ROUTE_UP)
        route_set_wanted(route, has_work(disk));
    else if (route->needs_check && has_work(disk) && !disk->sent_count && !disk->is_aborting)
        route_check(route);
    for (struct piece *piece; route->state == ROUTE_UP && !route->needs_check &&
                              !disk->pause.running &&
                              disk->sent_count < route->initiator->commands_max &&
                              disk->sent_bytes < SENT_BYTES_MAX && (piece = next_piece(disk));)
        send_piece(disk, piece);
}

static void pause_over(struct timer *timer) {
    pump(&container_of(timer, struct scsi_disk, pause)->pump);
}

/* tgt gives a LUN's number to another disk without a word. Penstock ends the connection. */
static bool has_rested(const struct scsi_disk *disk) {
    return !*disk->backend.facts.origin && !has_work(disk) &&
           loop_now_ns(disk->loop) - disk->used_ns >= REST_NS;
}

static void submit(struct backend *backend, struct client_request *request) {
    struct scsi_disk *disk = container_of(backend, struct scsi_disk, backend);
    request->queued_ns = disk->clock_ns;
    disk->route.needs_check |= request->operation == OPERATION_REFRESH ||
                               (request->operation != OPERATION_COMMAND && has_rested(disk));
    disk->used_ns = loop_now_ns(disk->loop);
    list_append(&disk->waiting, &request->node);
    loop_defer(disk->loop, &disk->pump);
    if (!disk->tick.running) {
        disk->last_tick_ns = loop_now_ns(disk->loop);
        disk->received_ns = disk->clock_ns;
        timer_start(disk->loop, &disk->tick, tick_ns(disk));
    }
}

static void cancel(struct backend *backend, struct client_request *request,
                   const struct error *why) {
    struct scsi_disk *disk = container_of(backend, struct scsi_disk, backend);
    fail_request(request, why);
    if (!request->pieces_out) {
        client_request_end(request);
        return;
    }
    list_each (node, &disk->sent)
        if (piece_at(node)->request == request)
            route_drop(&disk->route, why);
    list_each (node, &disk->retries) {
        if (piece_at(node)->request == request) {
            list_remove(node);
            end_piece(disk, piece_at(node));
        }
    }
}

/* ---- Time ---- */

static void abort_one_overdue(struct scsi_disk *disk) {
    struct initiator *initiator = disk->route.initiator;
    list_each (node, &disk->sent) {
        struct piece *piece = piece_at(node);
        uint64_t waited_ns = disk->clock_ns - max64(piece->sent_ns, disk->oldest_answered_ns);
        if (waited_ns < route_timeout_ns(&disk->route) / 2 || piece->method == METHOD_RAW ||
            piece->is_aborted)
            continue;
        piece->troubled_ns = wait_start_ns(disk, piece);
        if (disk->is_aborting)
            continue;
        disk->is_aborting = piece->is_aborted = true;
        initiator->operations->manage(initiator, SCSI_ABORT_TASK, disk->route.description.lun,
                                      &piece->command);
    }
}

/* Only the end of the connection takes a command's buffers back from a target that keeps them. */
static void watch_connection(struct scsi_disk *disk, uint64_t limit_ns,
                             const struct error *timeout) {
    struct scsi_route *route = &disk->route;
    struct initiator *initiator = route->initiator;
    if (initiator->messages_received != disk->heard_count || !disk->sent_count) {
        disk->heard_count = initiator->messages_received;
        disk->received_ns = disk->clock_ns;
    }
    uint64_t silent_ns = disk->clock_ns - disk->received_ns;
    if (route->state == ROUTE_UP && silent_ns >= route_patience_ns(route))
        route_give_up(route);
    list_each (node, &disk->sent) {
        if (wait_start_ns(disk, piece_at(node)) <= limit_ns) {
            fail_request(piece_at(node)->request, timeout);
            route_drop(route, timeout);
        }
    }
    if (route->state == ROUTE_UP && silent_ns >= TICKS_BEFORE_PING * tick_ns(disk))
        initiator->operations->ping(initiator);
    if (route->state == ROUTE_UP)
        abort_one_overdue(disk);
}

static void describe_timeout(const struct scsi_disk *disk, uint64_t limit_ns, struct error *error) {
    const struct scsi_route *route = &disk->route;
    const char *cause = disk->refused_ns > limit_ns ? disk->last_refusal.message
                        : route->failures           ? route->error.message
                                                    : "the disk gave no answer";
    fail(error, ETIMEDOUT, "gave up after the timeout of %.4g s: %.400s",
         (double)route_timeout_ns(route) / (double)SECOND_NS, cause);
}

static void tick(struct timer *timer) {
    struct scsi_disk *disk = container_of(timer, struct scsi_disk, tick);
    uint64_t now_ns = loop_now_ns(disk->loop);
    disk->clock_ns += min64(now_ns - disk->last_tick_ns, 4 * tick_ns(disk));
    disk->last_tick_ns = now_ns;
    if (!has_work(disk)) {
        route_set_wanted(&disk->route, false);
        return;
    }
    timer_start(disk->loop, timer, tick_ns(disk));
    /* Two ticks early, so that the error reaches the caller within the timeout. */
    uint64_t limit_ns = disk->clock_ns - (route_timeout_ns(&disk->route) - 2 * tick_ns(disk));
    struct error timeout;
    describe_timeout(disk, limit_ns, &timeout);
    if (disk->route.initiator)
        watch_connection(disk, limit_ns, &timeout);
    fail_unsent(disk, limit_ns, &timeout);
}

/* ---- What the route reports ---- */

static void opened(void *owner, const struct error *error) {
    struct backend_setup *setup = &((struct scsi_disk *)owner)->route.setup;
    setup->handler->opened(setup->owner, error);
}

static void up(void *owner) {
    struct scsi_disk *disk = owner;
    struct backend_facts *facts = &disk->backend.facts;
    *facts = disk->route.description.facts;
    facts->url = route_url(&disk->route);
    memcpy(facts->origin, disk->route.description.origin, SCSI_ORIGIN_BYTES);
    text_copy(facts->transport, sizeof facts->transport, disk->route.initiator->transport);
    disk->is_aborting = disk->doubts_answers = false;
    disk->owes_flush = true;
    disk->used_ns = loop_now_ns(disk->loop);
    disk->received_ns = disk->clock_ns;
    loop_defer(disk->loop, &disk->pump);
}

static void aborted(void *owner) {
    struct scsi_disk *disk = owner;
    disk->is_aborting = false;
    abort_one_overdue(disk);
    loop_defer(disk->loop, &disk->pump);
}

static void down(void *owner) {
    struct scsi_disk *disk = owner;
    route_set_wanted(&disk->route, has_work(disk));
}

static void hopeless(void *owner) {
    struct scsi_disk *disk = owner;
    disk->route.is_wanted = false;
    fail_unsent(disk, UINT64_MAX, &disk->route.error);
}

static void closed(void *owner) {
    struct scsi_disk *disk = owner;
    struct backend_setup setup = disk->route.setup;
    fail_unsent(disk, UINT64_MAX, &(struct error){ECANCELED, "the handle was destroyed"});
    deferred_cancel(&disk->pump);
    timer_cancel(disk->loop, &disk->pause);
    free(disk->planner.zeros);
    free(disk);
    setup.handler->closed(setup.owner);
}

static void close_disk(struct backend *backend) {
    struct scsi_disk *disk = container_of(backend, struct scsi_disk, backend);
    disk->is_closing = true;
    timer_cancel(disk->loop, &disk->tick);
    route_close(&disk->route, !disk->sent_count && !disk->is_aborting);
}

struct backend *scsi_disk_open(const struct backend_setup *setup, struct error *error) {
    static const struct backend_operations operations = {submit, cancel, close_disk};
    static const struct scsi_route_handler handler = {opened, up, aborted, down, hopeless, closed};
    struct scsi_disk *disk = calloc(1, sizeof *disk);
    uint8_t *zeros = calloc(1, PIECE_ZEROS_BYTES);
    if (!disk || !zeros) {
        free(disk);
        free(zeros);
        fail(error, ENOMEM, "no memory to open a disk");
        return NULL;
    }
    disk->backend.operations = &operations;
    disk->planner = (struct piece_planner){.description = &disk->route.description, .zeros = zeros};
    disk->loop = setup->loop;
    disk->pump.run = pump;
    disk->pause.expired = pause_over;
    disk->tick.expired = tick;
    disk->clock_ns = setup->paths[0].url.options.timeout_ns; /* so that no limit is below 0 */
    list_init(&disk->waiting);
    list_init(&disk->free_pieces);
    list_init(&disk->retries);
    list_init(&disk->sent);
    for (size_t i = 0; i < array_length(disk->pieces); i++) {
        disk->pieces[i].disk = disk;
        disk->pieces[i].command.done = command_done;
        list_append(&disk->free_pieces, &disk->pieces[i].node);
    }
    route_open(&disk->route, setup, &handler, disk);
    return &disk->backend;
}
