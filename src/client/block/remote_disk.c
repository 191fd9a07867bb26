/* Queues a disk's requests, sends their children, sends each again while that is safe, and keeps
 * the timeout.
 *
 * A command waits from when it is sent or, if later, from when the oldest command ahead of it was
 * answered, so a deep queue on a slow network is not a fault. After half the timeout it is aborted
 * and sent again. After the whole of it, it fails.
 */
#include "client/block/remote_disk.h"

#include "base/text.h"
#include "client/block/child.h"
#include "client/block/multipath.h"
#include "client/common/request_clock.h"

#include <errno.h>
#include <stdlib.h>

enum { TICKS_BEFORE_PING = 4, RETRIES_MAX = 16, BUSY_PAUSE_DOUBLINGS_MAX = 7 };

/* Enough to fill any network, and little enough that a ping behind it is answered soon. */
#define SENT_BYTES_MAX (64 * MIB)
#define IDLE_BEFORE_CHECK_NS SECOND_NS

struct remote_disk {
    struct backend backend;
    struct driver *driver;
    struct multipath multipath;
    struct child_planner planner;
    struct loop *loop;

    struct list waiting; /* requests that are not yet wholly split */
    struct list free_children, retries;
    struct list sent; /* oldest first */
    uint32_t sent_count;
    uint64_t sent_bytes;
    struct deferred dispatch;
    struct timer busy_pause;
    bool is_aborting, is_closing;
    bool disk_may_differ; /* so the commands still in flight may be answered by another disk */

    /* A target may make each write durable until the session has shown that it flushes. So once the
     * caller has flushed, a flush goes ahead of the first write of each later connection, and again
     * after DRIVER_RETRY, which may mean that the target has reopened the disk. The writes behind
     * this leading flush do not wait for its answer. */
    bool caller_flushes, needs_leading_flush;
    struct error leading_flush_error; /* kept for the caller's next flush */

    struct request_clock clock; /* the next four times are by it */
    uint64_t oldest_answered_ns, succeeded_ns, received_ns, refused_ns;
    uint64_t messages_received; /* the driver's count at `received_ns` */
    struct error last_refusal;  /* to explain a timeout */
    uint64_t used_ns; /* by the event loop's clock, which also runs while the handle is idle */

    struct child_request children[DRIVER_COMMANDS_MAX];
};

static struct child_request *child_at(struct list_node *node) {
    return container_of(node, struct child_request, node);
}

static struct client_request *request_at(struct list_node *node) {
    return container_of(node, struct client_request, node);
}

static bool has_work(const struct remote_disk *disk) {
    return disk->sent_count || !list_is_empty(&disk->waiting) || !list_is_empty(&disk->retries);
}

static bool is_raw(const struct child_request *child) {
    return child->command.action == DRIVER_RAW;
}

/* ---- Ending ---- */

static void end_child(struct remote_disk *disk, struct child_request *child) {
    struct client_request *parent = child->parent;
    list_prepend(&disk->free_children, &child->node);
    if (--parent->unfinished_children || list_is_linked(&parent->node))
        return;
    if (parent->failure_code || !parent_needs_flush(parent, &disk->planner)) {
        parent->end(parent);
        return;
    }
    parent->ends_with_flush = true;
    parent->queued_ns = disk->clock.now_ns;
    list_prepend(&disk->waiting, &parent->node);
}

static void fail_child(struct remote_disk *disk, struct child_request *child,
                       const struct error *error) {
    client_request_fail(child->parent, error);
    end_child(disk, child);
}

/* Fails what is not in flight and began to wait by `cutoff_ns`. A request's end may submit another,
 * so they are all collected before any ends. */
static void fail_unsent(struct remote_disk *disk, uint64_t cutoff_ns, const struct error *error) {
    struct list failed_children, failed_requests;
    list_init(&failed_children);
    list_init(&failed_requests);
    list_each (node, &disk->retries) {
        if (child_at(node)->retrying_since_ns <= cutoff_ns) {
            list_remove(node);
            list_append(&failed_children, node);
        }
    }
    list_each (node, &disk->waiting) {
        struct client_request *request = request_at(node);
        if (max64(request->queued_ns, disk->succeeded_ns) > cutoff_ns)
            break;
        client_request_fail(request, error);
        if (!request->unfinished_children)
            list_append(&failed_requests, node);
    }
    for (struct list_node *node; (node = list_pop(&failed_children));)
        fail_child(disk, child_at(node), error);
    for (struct list_node *node; (node = list_pop(&failed_requests));)
        request_at(node)->end(request_at(node));
}

/* ---- Results ---- */

static uint64_t attempt_start_ns(const struct remote_disk *disk,
                                 const struct child_request *child) {
    return max64(child->sent_ns, disk->oldest_answered_ns);
}

static uint64_t wait_start_ns(const struct remote_disk *disk, const struct child_request *child) {
    return child->retrying_since_ns ? child->retrying_since_ns : attempt_start_ns(disk, child);
}

static void retry(struct remote_disk *disk, struct child_request *child) {
    child->retrying_since_ns = wait_start_ns(disk, child);
    if (child->parent->failure_code)
        end_child(disk, child);
    else
        list_append(&disk->retries, &child->node);
}

static void handle_success(struct remote_disk *disk, struct child_request *child,
                           const struct driver_result *result) {
    static const struct error short_transfer = {EIO,
                                                "the target reported success, but moved less data"};
    if (child->command.action == DRIVER_FLUSH && disk->leading_flush_error.code) {
        struct error error = disk->leading_flush_error;
        disk->leading_flush_error.code = 0;
        fail_child(disk, child, &error);
        return;
    }
    if (result->is_short) {
        fail_child(disk, child, &short_transfer);
        return;
    }
    child_advance(child);
    disk->succeeded_ns = disk->clock.now_ns;
    disk->multipath.failures = 0;
    if (!child->length_bytes) {
        end_child(disk, child);
        return;
    }
    /* The command covered only a part of the child, and the rest has a whole timeout again. */
    child->retrying_since_ns = disk->clock.now_ns;
    child->busy_count = child->retry_count = 0;
    retry(disk, child);
}

static void handle_unsupported(struct remote_disk *disk, struct child_request *child,
                               const struct error *error) {
    enum child_fallback fallback = child_fall_back(child, &disk->planner, error);
    if (fallback == FALLBACK_RETRY)
        retry(disk, child);
    else if (fallback == FALLBACK_DONE)
        end_child(disk, child);
    else
        fail_child(disk, child, error);
}

static void handle_refusal(struct remote_disk *disk, struct child_request *child,
                           const struct driver_result *result) {
    disk->last_refusal = *result->error;
    disk->refused_ns = disk->clock.now_ns;
    if (result->status == DRIVER_BUSY) {
        timer_start(disk->loop, &disk->busy_pause,
                    MILLISECOND_NS << min32(child->busy_count++, BUSY_PAUSE_DOUBLINGS_MAX));
        retry(disk, child);
    } else if (result->status == DRIVER_OTHER_PATH && disk->multipath.setup.path_count > 1) {
        multipath_disconnect(&disk->multipath, result->error);
        retry(disk, child);
    } else if (result->status == DRIVER_RETRY && ++child->retry_count < RETRIES_MAX) {
        retry(disk, child);
    } else if (result->status == DRIVER_UNSUPPORTED) {
        handle_unsupported(disk, child, result->error);
    } else {
        fail_child(disk, child, result->error);
    }
}

/* The child's own command goes ahead even if the flush has failed. But a target may report lost
 * writes to only one flush, so that error must reach the caller. */
static void handle_leading_flush(struct remote_disk *disk, struct child_request *child,
                                 const struct driver_result *result) {
    enum driver_status status = result->status;
    if (status == DRIVER_RETRY || status == DRIVER_BUSY || status == DRIVER_OTHER_PATH) {
        disk->needs_leading_flush = true;
        handle_refusal(disk, child, result);
        return;
    }
    if (status == DRIVER_FAILED && (result->error->code == EIO || result->error->code == ENOSPC))
        disk->leading_flush_error = *result->error;
    if (!child->retrying_since_ns) /* which would count as overdue at the next tick */
        child->retrying_since_ns = disk->clock.now_ns;
    list_prepend(&disk->retries, &child->node);
}

static void handle_answer(struct remote_disk *disk, struct child_request *child,
                          const struct driver_result *result) {
    if (result->status == DRIVER_GOOD && disk->disk_may_differ && !is_raw(child)) {
        retry(disk, child); /* after the check */
        return;
    }
    if (result->disk_may_differ) {
        disk->multipath.needs_check = disk->disk_may_differ = true;
        if (result->was_powered_on)
            multipath_notify_power_on(&disk->multipath);
    }
    if (result->status == DRIVER_RETRY)
        disk->needs_leading_flush = true;
    if (child->is_leading_flush)
        handle_leading_flush(disk, child, result);
    else if (result->status == DRIVER_GOOD)
        handle_success(disk, child, result);
    else
        handle_refusal(disk, child, result);
}

/* How far past its offset a command may write. A raw command may write anywhere. */
static uint64_t writable_bytes(const struct remote_disk *disk, const struct child_request *child) {
    if (is_raw(child))
        return disk->driver->operations->raw_may_write(child->command.raw_command) ? UINT64_MAX : 0;
    return child_writes(child) ? child->command.length_bytes : 0;
}

static void handle_no_answer(struct remote_disk *disk, struct child_request *child,
                             enum driver_status status) {
    static const struct error unknown_outcome = {
        ECONNRESET, "the connection was lost, so it may or may not have been carried out"};
    if (status != DRIVER_ABORTED)
        multipath_note_loss(&disk->multipath, child->offset_bytes,
                            status == DRIVER_LOST ? writable_bytes(disk, child) : 0);
    /* A raw command is never sent twice. */
    if (is_raw(child) && status != DRIVER_UNSENT && !disk->is_closing)
        fail_child(disk, child, &unknown_outcome);
    else
        retry(disk, child);
}

static void command_done(struct driver_command *command, const struct driver_result *result) {
    struct child_request *child = container_of(command, struct child_request, command);
    struct remote_disk *disk = child->disk;
    bool was_oldest = list_first(&disk->sent) == &child->node;
    list_remove(&child->node);
    disk->sent_count--;
    disk->sent_bytes -= command->length_bytes;
    disk->used_ns = loop_now_ns(disk->loop);
    loop_defer(disk->loop, &disk->dispatch);
    if (!driver_status_is_answer(result->status)) {
        handle_no_answer(disk, child, result->status);
        return;
    }
    if (was_oldest)
        disk->oldest_answered_ns = disk->clock.now_ns;
    handle_answer(disk, child, result);
}

/* ---- Sending ---- */

static struct child_request *next_child(struct remote_disk *disk) {
    if (!list_is_empty(&disk->retries))
        return child_at(list_pop(&disk->retries));
    if (list_is_empty(&disk->waiting) || list_is_empty(&disk->free_children))
        return NULL;
    struct child_request *child = child_at(list_pop(&disk->free_children));
    struct client_request *parent = request_at(list_first(&disk->waiting));
    if (child_split(child, parent, &disk->planner))
        list_remove(&parent->node);
    return child;
}

static bool check_sendable(const struct remote_disk *disk, const struct child_request *child,
                           struct error *error) {
    const struct driver_command *command = &child->command;
    if (is_raw(child) && command->data.element->iov_len > disk->driver->transfer_bytes_max)
        return fail(error, EMSGSIZE, "it is too large for the path now in use");
    if (multipath_is_unfenced(&disk->multipath, command->offset_bytes, command->length_bytes) &&
        child_writes(child))
        return fail(error, EIO, "a write left on a dead path may still land here, and %s",
                    disk->driver->operations->fence_refusal);
    return true;
}

static void send_child(struct remote_disk *disk, struct child_request *child) {
    struct error error;
    if (child->parent->failure_code) {
        end_child(disk, child);
        return;
    }
    child_choose_command(child, &disk->planner);
    if (!check_sendable(disk, child, &error)) {
        fail_child(disk, child, &error);
        return;
    }
    if (child->command.action == DRIVER_FLUSH) {
        disk->caller_flushes = true;
        disk->needs_leading_flush = false;
    } else if (disk->caller_flushes && disk->needs_leading_flush && child_writes(child) &&
               !(child->parent->flags & PENSTOCK_DURABLE)) {
        child_lead_with_flush(child);
        disk->needs_leading_flush = false;
    }
    child->sent_ns = disk->clock.now_ns;
    child->is_aborted = false;
    list_append(&disk->sent, &child->node);
    disk->sent_count++;
    disk->sent_bytes += child->command.length_bytes;
    disk->driver->operations->submit(disk->driver, &child->command);
}

static bool may_send(const struct remote_disk *disk) {
    return disk->multipath.state == MULTIPATH_UP && !disk->multipath.needs_check &&
           !disk->busy_pause.running && disk->sent_count < disk->driver->commands_max &&
           disk->sent_bytes < SENT_BYTES_MAX;
}

static void dispatch(struct deferred *deferred) {
    struct remote_disk *disk = container_of(deferred, struct remote_disk, dispatch);
    struct multipath *multipath = &disk->multipath;
    if (multipath->state != MULTIPATH_UP)
        multipath_set_wanted(multipath, has_work(disk));
    else if (multipath->needs_check && has_work(disk) && !disk->sent_count && !disk->is_aborting)
        multipath_check(multipath);
    for (struct child_request *child; may_send(disk) && (child = next_child(disk));)
        send_child(disk, child);
}

static void busy_pause_over(struct timer *timer) {
    dispatch(&container_of(timer, struct remote_disk, busy_pause)->dispatch);
}

/* Some targets, such as tgt, give a disk's address to another disk and report nothing. Penstock,
 * which is known by its origin, ends the connection instead. */
static bool may_have_been_replaced(const struct remote_disk *disk) {
    return !*disk->backend.facts.origin && !has_work(disk) &&
           loop_now_ns(disk->loop) - disk->used_ns >= IDLE_BEFORE_CHECK_NS;
}

static void submit(struct backend *backend, struct client_request *request) {
    struct remote_disk *disk = container_of(backend, struct remote_disk, backend);
    request->queued_ns = disk->clock.now_ns;
    if (request->operation == OPERATION_REFRESH ||
        (request->operation != OPERATION_COMMAND && may_have_been_replaced(disk)))
        disk->multipath.needs_check = true;
    disk->used_ns = loop_now_ns(disk->loop);
    list_append(&disk->waiting, &request->node);
    loop_defer(disk->loop, &disk->dispatch);
    if (!disk->clock.timer.running) {
        disk->received_ns = disk->clock.now_ns;
        request_clock_start(&disk->clock);
    }
}

static void cancel(struct backend *backend, struct client_request *request,
                   const struct error *why) {
    struct remote_disk *disk = container_of(backend, struct remote_disk, backend);
    client_request_fail(request, why);
    if (!request->unfinished_children) {
        request->end(request);
        return;
    }
    list_each (node, &disk->sent)
        if (child_at(node)->parent == request)
            multipath_disconnect(&disk->multipath, why);
    list_each (node, &disk->retries) {
        if (child_at(node)->parent == request) {
            list_remove(node);
            end_child(disk, child_at(node));
        }
    }
}

/* ---- Timeouts ---- */

/* Only one abort is in flight at a time, but every overdue command keeps its waiting time. */
static void abort_one_overdue(struct remote_disk *disk) {
    list_each (node, &disk->sent) {
        struct child_request *child = child_at(node);
        uint64_t waited_ns = disk->clock.now_ns - attempt_start_ns(disk, child);
        if (waited_ns < disk->clock.timeout_ns / 2 || is_raw(child) || child->is_aborted)
            continue;
        child->retrying_since_ns = wait_start_ns(disk, child);
        if (disk->is_aborting)
            continue;
        disk->is_aborting = child->is_aborted = true;
        disk->driver->operations->abort(disk->driver, &child->command);
    }
}

/* How long the target has sent nothing while it owed an answer. */
static uint64_t measure_silence_ns(struct remote_disk *disk) {
    uint64_t count = disk->driver->operations->messages_received(disk->driver);
    if (count != disk->messages_received || !disk->sent_count) {
        disk->messages_received = count;
        disk->received_ns = disk->clock.now_ns;
    }
    return disk->clock.now_ns - disk->received_ns;
}

/* Only the end of the connection takes a command's buffers back from a target that keeps them. */
static void watch_connection(struct remote_disk *disk, uint64_t cutoff_ns,
                             const struct error *timeout) {
    struct multipath *multipath = &disk->multipath;
    uint64_t silent_ns = measure_silence_ns(disk);
    if (multipath->state == MULTIPATH_UP && silent_ns >= multipath_silence_limit_ns(multipath))
        multipath_time_out(multipath);
    list_each (node, &disk->sent) {
        if (wait_start_ns(disk, child_at(node)) <= cutoff_ns) {
            client_request_fail(child_at(node)->parent, timeout);
            multipath_disconnect(multipath, timeout);
        }
    }
    if (multipath->state != MULTIPATH_UP)
        return;
    if (silent_ns >= TICKS_BEFORE_PING * disk->clock.tick_ns)
        disk->driver->operations->ping(disk->driver);
    abort_one_overdue(disk);
}

static const char *timeout_cause(const struct remote_disk *disk, uint64_t cutoff_ns) {
    if (disk->refused_ns > cutoff_ns)
        return disk->last_refusal.message;
    return disk->multipath.failures ? disk->multipath.error.message : "the disk gave no answer";
}

static void tick(struct timer *timer) {
    struct remote_disk *disk = container_of(timer, struct remote_disk, clock.timer);
    request_clock_advance(&disk->clock);
    if (!has_work(disk)) {
        multipath_set_wanted(&disk->multipath, false);
        return;
    }
    request_clock_start(&disk->clock);
    uint64_t cutoff_ns = request_clock_cutoff_ns(&disk->clock);
    struct error timeout;
    backend_describe_timeout(&timeout, &disk->multipath.setup, timeout_cause(disk, cutoff_ns));
    if (disk->multipath.is_connected)
        watch_connection(disk, cutoff_ns, &timeout);
    fail_unsent(disk, cutoff_ns, &timeout);
}

/* ---- What failover reports ---- */

static void up(void *owner) {
    struct remote_disk *disk = owner;
    struct backend_facts *facts = &disk->backend.facts;
    *facts = disk->multipath.description.facts;
    facts->url = multipath_url(&disk->multipath);
    text_copy(facts->transport, sizeof facts->transport, disk->driver->transport);
    disk->is_aborting = disk->disk_may_differ = false;
    disk->needs_leading_flush = true;
    disk->used_ns = loop_now_ns(disk->loop);
    disk->received_ns = disk->clock.now_ns;
    loop_defer(disk->loop, &disk->dispatch);
}

static void aborted(void *owner) {
    struct remote_disk *disk = owner;
    disk->is_aborting = false;
    abort_one_overdue(disk);
    loop_defer(disk->loop, &disk->dispatch);
}

static void may_differ(void *owner) {
    struct remote_disk *disk = owner;
    disk->multipath.needs_check = disk->disk_may_differ = true;
}

static void down(void *owner) {
    struct remote_disk *disk = owner;
    multipath_set_wanted(&disk->multipath, has_work(disk));
}

static void failed(void *owner) {
    struct remote_disk *disk = owner;
    multipath_set_wanted(&disk->multipath, false);
    fail_unsent(disk, UINT64_MAX, &disk->multipath.error);
}

static void closed(void *owner) {
    struct remote_disk *disk = owner;
    struct backend_setup setup = disk->multipath.setup;
    fail_unsent(disk, UINT64_MAX, &(struct error){ECANCELED, "the handle was destroyed"});
    deferred_cancel(&disk->dispatch);
    timer_cancel(disk->loop, &disk->busy_pause);
    disk->driver->operations->destroy(disk->driver);
    free(disk->planner.zeros.iov_base);
    free(disk);
    setup.handler->closed(setup.owner);
}

/* ---- Lifetime ---- */

static void close_disk(struct backend *backend) {
    struct remote_disk *disk = container_of(backend, struct remote_disk, backend);
    disk->is_closing = true;
    timer_cancel(disk->loop, &disk->clock.timer);
    multipath_close(&disk->multipath, !disk->sent_count && !disk->is_aborting);
}

static void init_queues(struct remote_disk *disk) {
    list_init(&disk->waiting);
    list_init(&disk->free_children);
    list_init(&disk->retries);
    list_init(&disk->sent);
    for (uint32_t tag = 0; tag < array_length(disk->children); tag++) {
        struct child_request *child = &disk->children[tag];
        child->disk = disk;
        child->command.tag = tag;
        child->command.done = command_done;
        list_append(&disk->free_children, &child->node);
    }
}

struct backend *remote_disk_open(const struct backend_setup *setup, struct driver *driver,
                                 struct error *error) {
    static const struct backend_operations operations = {submit, cancel, close_disk};
    static const struct multipath_handler handler = {up, aborted, may_differ, down, failed, closed};
    struct remote_disk *disk = calloc(1, sizeof *disk);
    uint8_t *zeros = calloc(1, CHILD_ZEROS_BYTES);
    if (!disk || !zeros) {
        free(disk);
        free(zeros);
        driver->operations->destroy(driver);
        fail(error, ENOMEM, "no memory to open a disk");
        return NULL;
    }
    disk->backend.operations = &operations;
    disk->driver = driver;
    disk->planner = (struct child_planner){.description = &disk->multipath.description,
                                           .zeros = {zeros, CHILD_ZEROS_BYTES}};
    disk->loop = setup->loop;
    disk->dispatch.run = dispatch;
    disk->busy_pause.expired = busy_pause_over;
    request_clock_init(&disk->clock, setup->loop, backend_timeout_ns(setup), tick);
    init_queues(disk);
    multipath_open(&disk->multipath, setup, driver, &handler, disk);
    return &disk->backend;
}
