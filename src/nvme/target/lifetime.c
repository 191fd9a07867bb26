/* A queue from its accept until it is freed: its timeouts, changes of configuration, and the order
 * in which its parts close. */
#include "base/log.h"
#include "block/peer_report.h"
#include "nvme/target/admin/admin.h"
#include "nvme/target/authentication.h"
#include "rdma/channel.h"

#include <errno.h>
#include <inttypes.h>

/* Before a restart, how long a host may take to begin its reset, and to end it. */
#define RESET_START_NS SECOND_NS
#define RESET_END_NS (5 * SECOND_NS)

static struct nvme_queue *queue_of_host(struct host_connection *host) {
    return container_of(host, struct nvme_queue, host);
}

/* ---- Closing ---- */

/* A host closes its I/O queues in the ordinary course of things, so only faults of theirs count. */
static void log_end(const struct nvme_queue *queue) {
    struct address_text remote = address_text(&queue->host.remote);
    if (queue->has_logged_in && !queue->is_discovery && (!queue->id || queue->was_closed_by_fault))
        log_info("%s from %s closed: %s; controller=%u queue=%u commands=%" PRIu64,
                 queue->host.name, remote.text, queue->close_reason, queue->controller->id,
                 queue->id, queue->command_count);
    else if (queue->was_closed_by_fault && !queue->has_logged_in && queue->host.name[0])
        log_warning("refused %s from %s: %s", queue->host.name, remote.text, queue->close_reason);
    else if (queue->was_closed_by_fault)
        log_warning("dropped the connection from %s: %s", remote.text, queue->close_reason);
}

static void free_queue(struct nvme_queue *queue) {
    log_end(queue);
    deferred_cancel(&queue->wind_down);
    deferred_cancel(&queue->unpark);
    timer_cancel(queue->shard->loop, &queue->timer);
    timer_cancel(queue->shard->loop, &queue->put_off_timer);
    nvme_transfer_stop(queue);
    nvme_commands_destroy(queue);
    nvme_authentication_free(queue);
    nvme_controller_release(queue);
    shard_remove_peer(queue->shard, &queue->peer);
    queue->mover->destroy(queue);
}

static void session_closed(void *context) {
    struct nvme_queue *queue = context;
    queue->session = NULL;
    loop_defer(queue->shard->loop, &queue->wind_down);
}

static void left_table(struct host_connection *host) {
    struct nvme_queue *queue = queue_of_host(host);
    queue->has_left_table = true;
    loop_defer(queue->shard->loop, &queue->wind_down);
}

/* Closing the session aborts its tasks, after which newer writes wait for any that are in a store.
 * The host's next controller need wait no longer than that, so one stalled disk does not keep the
 * host from its others. */
static void stop_work(struct nvme_queue *queue) {
    queue->has_wound_down = true;
    nvme_drop_parked_commands(queue);
    nvme_commands_drop(&queue->put_off_commands);
    nvme_transfer_stop(queue);
    if (queue->session)
        block_session_close(queue->session, session_closed, queue);
    nvme_controller_leave(queue);
    host_leave(&queue->host);
}

static void wind_down(struct deferred *deferred) {
    struct nvme_queue *queue = container_of(deferred, struct nvme_queue, wind_down);
    if (!queue->has_wound_down)
        stop_work(queue);
    if (queue->has_mover_closed && queue->has_left_table && !queue->session)
        free_queue(queue);
}

void nvme_queue_mover_closed(struct nvme_queue *queue, int code, const char *reason) {
    queue->has_mover_closed = true;
    if (code == 0 || code == ECONNRESET)
        nvme_queue_close(queue, reason);
    else
        nvme_queue_fail(queue, reason);
}

static void close_peer(struct peer *peer, const char *reason) {
    nvme_queue_close(container_of(peer, struct nvme_queue, peer), reason);
}

/* Linux waits for its reconnect_delay after it has lost a connection, but not after a reset, which
 * it makes when a controller reports a persistent error. It then ends the connections itself. It
 * must be left to finish, because a command of the reset that is never answered costs it a minute.
 * Through an adapter it would dial before the new program listens, so there it is not asked. */
static bool dismiss(struct peer *peer, uint64_t waited_ns) {
    struct nvme_queue *queue = container_of(peer, struct nvme_queue, peer);
    if (queue->phase != QUEUE_CONNECTED || queue->id || queue->is_discovery ||
        (queue->channel && channel_pair(queue->channel)->is_on_adapter))
        return true;
    struct nvme_admin *admin = nvme_admin_of(queue);
    unsigned queue_count = nvme_controller_queue_count(queue);
    if (!admin->queue_count_at_dismissal) {
        if (!admin->event_request_count)
            return true;
        admin->queue_count_at_dismissal = queue_count;
        nvme_event_raise(queue, ON_END);
    }
    bool is_resetting =
        queue_count < admin->queue_count_at_dismissal || !(admin->status & NVME_CSTS_READY);
    return waited_ns >= (is_resetting ? RESET_END_NS : RESET_START_NS);
}

/* ---- Timeouts ---- */

static void tick(struct nvme_queue *queue) {
    bool is_busy = queue->mover->tick && queue->mover->tick(queue);
    is_busy |= nvme_fused_tick(queue) || queue->was_active || queue->taken_count;
    queue->was_active = false;
    if (queue->phase != QUEUE_CONNECTED)
        return;
    if (is_busy) {
        timer_start(queue->shard->loop, &queue->timer, NVME_TICK_NS);
        return;
    }
    block_session_trim(queue->session);
    nvme_commands_trim(queue);
    if (queue->mover->trim)
        queue->mover->trim(queue);
}

static void timer_expired(struct timer *timer) {
    struct nvme_queue *queue = container_of(timer, struct nvme_queue, timer);
    if (queue->phase == QUEUE_CONNECTED)
        tick(queue);
    else if (queue->phase == QUEUE_CONNECTING && queue->claim_deadline_ns)
        nvme_connect_resume(queue);
    else if (queue->phase == QUEUE_AUTHENTICATING)
        nvme_queue_fail(queue, "it did not authenticate in time");
    else
        nvme_queue_fail(queue, "it did not connect in time");
}

/* ---- Status and changes of configuration ---- */

static bool describe(const struct peer *peer, struct peer_report *report) {
    const struct nvme_queue *queue = container_of(peer, struct nvme_queue, peer);
    if (queue->phase != QUEUE_CONNECTED)
        return false;
    *report = (struct peer_report){
        .protocol = queue->mover->name,
        .portal_protocol = queue->mover->protocol,
        .host_name = queue->host.name,
        .target_name = queue->is_discovery ? NULL : queue->host.access.target->name,
        .local = queue->host.local,
        .remote = queue->host.remote,
        .controller_id = queue->controller->id,
        .queue_id = queue->id,
        .command_count = queue->command_count,
        .session = queue->session,
        .account = &queue->account,
        .channel = queue->channel,
    };
    return true;
}

/* A host that keeps trying may always have one refused queue, which must not keep the disks of an
 * older catalog open. */
static bool was_refused_by_this_catalog(const struct nvme_queue *queue) {
    return queue->phase == QUEUE_REFUSED && !queue->session &&
           (!queue->catalog || queue->catalog == queue->service->hosts.catalog);
}

static bool reconfigure(struct peer *peer) {
    struct nvme_queue *queue = container_of(peer, struct nvme_queue, peer);
    if (queue->phase == QUEUE_AWAITS_CONNECT || was_refused_by_this_catalog(queue))
        return true;
    if (queue->phase >= QUEUE_REFUSED)
        return false;
    queue->catalog = queue->service->hosts.catalog;
    bool has_moved = queue->is_discovery || host_reconfigure(&queue->host, queue->session);
    if (!queue->id && queue->phase == QUEUE_CONNECTED)
        nvme_admin_review(queue);
    return has_moved;
}

/* ---- Starting ---- */

static void resume(struct host_connection *host) {
    nvme_connect_resume(queue_of_host(host));
}

/* A host knows a port only by the number in the discovery log. */
static bool is_same_port(UNUSED const struct host_access *current,
                         UNUSED const struct host_access *next) {
    return true;
}

static const struct host_operations host_operations = {
    .resume = resume,
    .left = left_table,
    .is_same_port = is_same_port,
    .recheck_account = nvme_recheck_account,
};

void nvme_queue_start(struct nvme_queue *queue, const struct nvme_mover *mover,
                      struct nvme_service *service, struct shard *shard) {
    queue->mover = mover;
    queue->service = service;
    queue->shard = shard;
    queue->has_flow_control = true;
    queue->timer.expired = timer_expired;
    queue->wind_down.run = wind_down;
    queue->host.operations = &host_operations;
    queue->host.table = &service->hosts;
    queue->host.loop = shard->loop;
    queue->host.peer = &queue->peer;
    queue->host.protocol = mover->protocol;
    queue->peer.close = close_peer;
    queue->peer.dismiss = dismiss;
    queue->peer.describe = describe;
    queue->peer.reconfigure = reconfigure;
    list_init(&queue->free_commands);
    list_init(&queue->parked_commands);
    list_init(&queue->put_off_commands);
    nvme_transfer_init(queue, nvme_serve_control);
    shard_add_peer(shard, &queue->peer);
    timer_start(shard->loop, &queue->timer, NVME_CONNECT_TIMEOUT_NS);
}
