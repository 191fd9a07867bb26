/* The NLM program: its life, the way that a shard's call takes to its loop and back, and the end of
 * a host that holds nothing. */
#include "nfs/nlm/private.h"

#include "base/random.h"
#include "nfs/files/shard/turn.h"
#include "rpc/retry.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Calls on TCP and RDMA ---- */

struct nlm_shard_call {
    struct nlm_call call;
    struct rpc_call *rpc;
    struct rpc_retry retry;
    struct message message;
};

static void send_reply(struct message *message) {
    struct nlm_shard_call *carried = container_of(message, struct nlm_shard_call, message);
    const struct nlm_call *call = &carried->call;
    struct rpc_call *rpc = carried->rpc;
    if (call->is_dropped) {
        rpc_disconnect(rpc, "a lock call must be sent again");
        rpc_fail(rpc, RPC_SYSTEM_ERROR);
    } else if (call->rpc_status != RPC_SUCCESS) {
        rpc_fail(rpc, call->rpc_status);
    } else {
        if (!call->is_message)
            nlm_put_results(&rpc->results, call);
        rpc_reply(rpc);
    }
}

static void return_to_shard(struct nlm_call *call) {
    struct nlm_shard_call *carried = container_of(call, struct nlm_shard_call, call);
    carried->message.deliver = send_reply;
    loop_post(call->origin->shard->loop, &carried->message);
}

static void serve_on_loop(struct message *message) {
    nlm_serve(&container_of(message, struct nlm_shard_call, message)->call);
}

/* A call that its export's quota refuses still goes to the loop, from where a _MSG gets its result.
 */
static void resume(struct rpc_call *rpc, bool is_refused) {
    struct nlm_shard_call *carried = rpc->workspace;
    if (is_refused)
        carried->call.code = EAGAIN;
    loop_post(carried->call.server->loop, &carried->message);
}

/* It runs again while the export's rules wait for a name or for a user's groups. */
static void admit(struct rpc_call *rpc) {
    struct nlm_server *server = rpc->context;
    struct nlm_shard_call *carried = rpc->workspace;
    struct xdr_reader arguments = rpc->arguments;
    carried->call = (struct nlm_call){server, rpc->origin, &rpc->header, .reply = return_to_shard,
                                      .number = rpc->number};
    struct nlm_call *call = &carried->call;
    if (!nlm_accept(call, &arguments)) {
        if (call->code != EAGAIN ||
            !rpc_retry_later(&carried->retry, rpc, FILE_LOOKUP_WAIT_NS, admit))
            send_reply(&carried->message);
    } else if (call->code || !call->arguments.handle.bytes ||
               file_take_turn(&call->file, rpc,
                              (struct rpc_turn){.keeps_order = true, .resume = resume})) {
        resume(rpc, false);
    }
}

static void serve(struct rpc_call *rpc) {
    struct nlm_shard_call *carried = rpc->workspace;
    *carried = (struct nlm_shard_call){.rpc = rpc, .message.deliver = serve_on_loop};
    admit(rpc);
}

static void report(struct rpc_call *rpc) {
    static const char *const names[NLM_PROCEDURE_COUNT] = {
        [NLM_TEST] = "NLM_TEST",       [NLM_LOCK] = "NLM_LOCK",
        [NLM_CANCEL] = "NLM_CANCEL",   [NLM_UNLOCK] = "NLM_UNLOCK",
        [NLM_SHARE] = "NLM_SHARE",     [NLM_UNSHARE] = "NLM_UNSHARE",
        [NLM_NM_LOCK] = "NLM_NM_LOCK", [NLM_FREE_ALL] = "NLM_FREE_ALL"};
    const struct nlm_call *call = &((const struct nlm_shard_call *)rpc->workspace)->call;
    rpc->report.operation = names[call->procedure];
    rpc->report.status = call->status;
    rpc->report.offset_bytes = call->arguments.offset_bytes;
    if (call->status == NLM4_DENIED_GRACE_PERIOD)
        rpc->report.outcome = RPC_OUTCOME_DELAYED;
    else if (call->status == NLM4_DENIED_NOLOCKS)
        rpc->report.outcome = RPC_OUTCOME_ERROR;
    else if (call->status != NLM4_GRANTED)
        rpc->report.outcome = RPC_OUTCOME_DECLINED;
}

struct rpc_program nlm_program(struct nlm_server *server) {
    return (struct rpc_program){.number = NLM_PROGRAM,
                                .version = NLM_VERSION,
                                .procedure_count = NLM_PROCEDURE_COUNT,
                                .workspace_bytes = sizeof(struct nlm_shard_call),
                                .serve = serve,
                                .context = server,
                                .report = report};
}

/* ---- Idle hosts ---- */

static bool may_hold_locks(struct nlm_host *host) {
    return list_is_linked(&host->in_earlier) ||
           lock_client_is_busy(host->server->locks, LOCK_NLM, host->client_id);
}

static void remove_record(struct job *job) {
    struct nlm_host *host = container_of(job, struct nlm_host, saving.job);
    nlm_record_remove(host);
}

static void free_host(struct job *job) {
    struct nlm_host *host = container_of(job, struct nlm_host, saving.job);
    host->server->busy_count--;
    nlm_host_free(host);
}

/* Whatever ends its last use starts the timer again. */
static void host_is_idle(struct timer *timer) {
    struct nlm_host *host = container_of(timer, struct nlm_host, idle_timer);
    if (may_hold_locks(host) || !list_is_empty(&host->tasks) || host->call_count ||
        host->wait_count || host->share_count)
        return;
    nlm_host_close(host);
    nlm_host_unlist(host);
    nlm_unmonitor(host);
    host->server->busy_count++;
    host->saving.host = host;
    nlm_submit(&host->saving, &host->server->work_queue, remove_record, free_host);
}

/* ---- Life ---- */

static bool awaits_reclaim(void *context) {
    return ((struct nlm_server *)context)->is_in_grace;
}

static void destroy_host(struct nlm_host *host) {
    nlm_drop_shares(host);
    nlm_host_unlist(host);
    nlm_host_free(host);
}

static void init(struct nlm_server *server, const struct nlm_options *options) {
    server->layer = options->layer;
    server->locks = options->locks;
    server->loop = options->loop;
    server->grace_ns = options->grace_seconds * SECOND_NS;
    server->host_is_idle = host_is_idle;
    random_secret(&server->last_cookie, sizeof server->last_cookie);
    for (size_t index = 0; index < NLM_HOST_BUCKETS; index++)
        list_init(&server->hosts[index]);
    for (size_t index = 0; index < NLM_SHARE_BUCKETS; index++)
        list_init(&server->shares[index]);
    list_init(&server->earlier_hosts);
    list_init(&server->udp_sockets);
    work_queue_init(&server->work_queue, options->workers, 1);
    rpc_dialer_init(&server->dialer, options->loop);
    nlm_monitor_init(server);
    (void)snprintf(server->directory, sizeof server->directory, "%s/nlm", options->state_directory);
}

struct nlm_server *nlm_create(const struct nlm_options *options, struct error *error) {
    struct nlm_server *server = calloc(1, sizeof *server);
    if (!server) {
        fail(error, ENOMEM, "out of memory");
        return NULL;
    }
    init(server, options);
    if (!nlm_records_load(server, error)) {
        nlm_each_host(server, destroy_host);
        free(server);
        return NULL;
    }
    lock_manager_add_protocol(
        options->locks, LOCK_NLM,
        &(struct lock_callbacks){server, .awaits_reclaim = awaits_reclaim, .wake = nlm_wake});
    nlm_grace_begin(server);
    return server;
}

struct rpc_dialer *nlm_dialer(struct nlm_server *server) {
    return &server->dialer;
}

void nlm_note_listed(struct nlm_server *server) {
    nlm_grace_notify(server);
    nlm_monitor_again(server);
}

static void forget_unexported(struct nlm_host *host) {
    nlm_drop_unexported_waits(host);
    nlm_drop_unexported_shares(host);
    nlm_save_host(host);
}

static void exports_changed(struct message *message) {
    struct nlm_server *server = container_of(message, struct nlm_server, exports_changed);
    server->is_change_posted = false;
    server->busy_count--;
    nlm_each_host(server, forget_unexported);
}

void nlm_note_exports(struct nlm_server *server) {
    if (atomic_exchange(&server->is_change_posted, true))
        return;
    server->busy_count++;
    server->exports_changed.deliver = exports_changed;
    loop_post(server->loop, &server->exports_changed);
}

static void stop_host(struct nlm_host *host) {
    host->was_waiting = host->wait_count > 0;
    nlm_drop_waits(host);
    nlm_host_close(host);
    nlm_resume_tasks(host);
}

static void await_idle(struct nlm_server *server) {
    while (server->busy_count)
        loop_turn(server->loop, LOOP_FOREVER);
}

void nlm_stop(struct nlm_server *server) {
    server->is_stopping = true;
    nlm_listen_on_udp(server, NULL, 0);
    nlm_each_host(server, stop_host);
    rpc_callee_close(&server->statd);
    timer_cancel(server->loop, &server->statd_timer);
    timer_cancel(server->loop, &server->grace_timer);
    await_idle(server);
}

static void remove_if_idle(struct nlm_host *host) {
    if (!may_hold_locks(host) && !host->was_waiting)
        nlm_record_remove(host);
}

/* A record that stayed would cost a grace period after the machine's next boot. */
void nlm_destroy(struct nlm_server *server) {
    await_idle(server);
    nlm_each_host(server, remove_if_idle);
    nlm_each_host(server, nlm_record_finish);
    if (server->host_count)
        nlm_records_sync(server);
    nlm_each_host(server, destroy_host);
    free(server);
}
