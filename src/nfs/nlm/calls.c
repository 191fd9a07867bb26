/* The procedures. A call is admitted where it arrives, takes its turn among its host's tasks on the
 * server's loop, and meets the file and the lock manager on a worker. */
#include "nfs/nlm/private.h"

#include "base/log.h"

#include <errno.h>
#include <stdlib.h>

static bool takes_lock(const struct nlm_call *call) {
    return call->procedure == NLM_LOCK || call->procedure == NLM_NM_LOCK;
}

static bool changes_locks(const struct nlm_call *call) {
    return takes_lock(call) || call->procedure == NLM_CANCEL || call->procedure == NLM_UNLOCK;
}

/* Clients wait and try again when they hear of a grace period, except in a reclaim or a CANCEL. */
static void set_status(struct nlm_call *call, int code) {
    switch (code) {
    case 0:
        call->status = NLM4_GRANTED;
        break;
    case LOCK_DENIED:
        if (!takes_lock(call) || !call->request.waits)
            call->status = NLM4_DENIED;
        else
            call->status = call->request.is_waiting ? NLM4_BLOCKED : NLM4_DENIED_NOLOCKS;
        break;
    case LOCK_IN_GRACE:
    case EAGAIN:
        call->status = NLM4_DENIED_GRACE_PERIOD;
        call->is_dropped = call->arguments.is_reclaim || call->procedure == NLM_CANCEL;
        break;
    case EBADF:
    case ESTALE:
        call->status = NLM4_STALE_FH;
        break;
    case EFBIG:
        call->status = NLM4_FBIG;
        break;
    case ENOLCK:
    case ENOMEM:
    case EIDRM:
        call->status = NLM4_DENIED_NOLOCKS;
        break;
    default:
        call->status = NLM4_FAILED;
    }
}

/* ---- Replying ---- */

struct nlm_result_call {
    struct rpc_callout callout;
    struct nlm_host *host;
    uint8_t arguments[NLM_RESULTS_BYTES_MAX];
};

static void result_sent(struct rpc_callout *callout, struct xdr_reader *results) {
    struct nlm_result_call *result = container_of(callout, struct nlm_result_call, callout);
    if (!results && callout->code != ECANCELED)
        log_warning("NFS: cannot send %s the result of its lock call (%s); let this server reach "
                    "its rpcbind and its lockd",
                    address_host_text(&result->host->address).text, errno_text(callout->code));
    result->host->call_count--;
    nlm_host_touch(result->host);
    free(result);
}

static void send_result(struct nlm_host *host, const struct nlm_call *call) {
    struct nlm_result_call *result = malloc(sizeof *result);
    if (!result)
        return;
    struct xdr_writer writer = xdr_writer(result->arguments, sizeof result->arguments);
    nlm_put_results(&writer, call);
    result->host = host;
    result->callout = (struct rpc_callout){.procedure = call->procedure - NLM_TEST + NLM_TEST_RES,
                                           .arguments = nlm_written(&writer),
                                           .is_one_way = true,
                                           .timeout_ns = NLM_ANSWER_NS,
                                           .done = result_sent};
    host->call_count++;
    rpc_callout_start(&host->lockd, &result->callout);
}

static void end_call(struct nlm_call *call) {
    struct nlm_host *host = call->task.host;
    if (call->is_message && !call->is_dropped && !call->server->is_stopping)
        send_result(host, call);
    host->call_count--;
    nlm_end_task(&call->task);
    call->reply(call);
}

/* ---- On a worker ---- */

static int test(struct nlm_call *call) {
    struct lock_conflict conflict = {0};
    int code = file_may_transfer(&call->file, false);
    if (code == EACCES)
        code = file_may_transfer(&call->file, true);
    if (code)
        return code;
    code = lock_test(call->server->locks, &call->file, &call->request, &conflict);
    if (code != LOCK_DENIED)
        return code;
    call->holder_range = conflict.range;
    if (conflict.client_id && conflict.protocol == LOCK_NLM)
        call->holder_svid = nlm_svid_of((struct xdr_bytes){conflict.owner, conflict.owner_bytes});
    return code;
}

/* A client reclaims again if it is told twice of one restart, as it is when the machine boots. So
 * outside the grace period it may reclaim what it already has, and nothing more. */
static int check_late_reclaim(struct nlm_call *call) {
    const struct lock_range *wanted = &call->request.range;
    struct lock_range *held = NULL;
    size_t count = 0;
    int code = lock_owner_ranges(call->server->locks, &call->file, &call->request.owner, wanted,
                                 &held, &count);
    bool is_held = count == 1 && held->first == wanted->first && held->last == wanted->last &&
                   held->is_write == wanted->is_write;
    free(held);
    if (code || is_held)
        return code;
    log_warning("NFS: %s has lost a lock in %s, because it reclaimed it outside its grace period",
                address_host_text(&call->task.host->address).text, file_export_path(&call->file));
    return LOCK_DENIED;
}

static int lock(struct nlm_call *call) {
    struct lock_conflict conflict;
    bool is_monitored = call->procedure == NLM_LOCK;
    int code = file_may_transfer(&call->file, call->arguments.is_exclusive);
    if (!code && call->is_late_reclaim)
        code = check_late_reclaim(call);
    if (code)
        return code;
    if (!nlm_record_save(call->task.host, is_monitored))
        return ENOLCK;
    code = lock_take(call->server->locks, &call->file, &call->request, &conflict);
    if (!code)
        nlm_record_save(call->task.host, is_monitored);
    return code;
}

/* It needs no right to the file, so that a change of mode cannot strand a lock. */
static int unlock(struct nlm_call *call) {
    int code =
        lock_release(call->server->locks, &call->file, &call->request.owner, &call->request.range);
    nlm_record_save(call->task.host, false);
    return code;
}

static void run(struct job *job) {
    struct nlm_call *call = container_of(job, struct nlm_call, task.job);
    if (call->procedure == NLM_TEST)
        call->code = test(call);
    else if (takes_lock(call))
        call->code = lock(call);
    else if (call->procedure == NLM_UNLOCK)
        call->code = unlock(call);
    else if (call->procedure == NLM_CANCEL)
        nlm_wait_take_back(call->wait, &call->file);
    else
        call->code = file_may_transfer(&call->file, call->arguments.share_access & NLM_SHARE_WRITE);
    file_close(&call->file);
}

/* ---- On the server's loop ---- */

static void remember(const struct nlm_call *call) {
    struct nlm_past_call past = nlm_past_call_of(call);
    nlm_remember(call->task.host, &past);
}

static void note_change(struct nlm_call *call) {
    struct nlm_host *host = call->task.host;
    remember(call);
    if (call->status == NLM4_GRANTED && call->procedure != NLM_CANCEL)
        nlm_settle_grants(call);
    if (call->procedure == NLM_LOCK)
        nlm_monitor(host);
    if (call->request.is_reclaim)
        nlm_grace_note_reclaim(host);
}

static void finish(struct job *job) {
    struct nlm_call *call = container_of(job, struct nlm_call, task.job);
    bool is_current = call->request.owner.client_id == call->task.host->client_id;
    set_status(call, is_current ? call->code : EIDRM);
    if (call->procedure == NLM_SHARE && call->status == NLM4_GRANTED)
        call->status = nlm_share(call);
    if (call->wait)
        nlm_wait_put(call->wait, call->status == NLM4_BLOCKED);
    if (changes_locks(call) && !call->server->is_stopping &&
        (call->status == NLM4_GRANTED || call->status == NLM4_BLOCKED))
        note_change(call);
    else if (takes_lock(call) && !call->is_dropped)
        remember(call);
    end_call(call);
}

/* These two return false if the call already has its results. */
static bool prepare_lock(struct nlm_call *call) {
    struct nlm_host *host = call->task.host;
    if (call->arguments.is_reclaim) {
        call->is_late_reclaim = !host->may_reclaim;
        if (host->may_reclaim) /* once that has ended, a worker reads this */
            host->has_reclaimed = true;
        return call->request.is_reclaim = true;
    }
    call->status = NLM4_DENIED_NOLOCKS;
    call->request.waits = call->arguments.blocks;
    return !call->arguments.blocks || (call->wait = nlm_wait_for(call));
}

/* If the lock has been granted, the client is told that CANCEL came too late, and unlocks. */
static bool prepare_cancel(struct nlm_call *call) {
    if ((call->wait = nlm_wait_find(call)))
        return true;
    call->status = nlm_was_just_granted(call) ? NLM4_DENIED : NLM4_GRANTED;
    if (call->status == NLM4_GRANTED)
        note_change(call);
    return false;
}

static bool prepare(struct nlm_call *call) {
    if (changes_locks(call) && nlm_is_overtaken(call))
        return false;
    if (takes_lock(call))
        return prepare_lock(call);
    if (call->procedure == NLM_CANCEL)
        return prepare_cancel(call);
    if (call->procedure == NLM_UNSHARE) {
        nlm_unshare(call);
        return false;
    }
    if (call->procedure == NLM_SHARE && call->server->is_in_grace && !call->arguments.is_reclaim) {
        call->status = NLM4_DENIED_GRACE_PERIOD;
        return false;
    }
    return true;
}

/* Returns false if the call must wait to learn whether its host has rebooted. A call from before
 * the reboot is dropped. */
static bool check_state(struct nlm_call *call) {
    struct nlm_host *host = call->task.host;
    uint32_t state = call->arguments.state;
    uint64_t serial = call->origin->serial;
    if (!state || call->procedure != NLM_LOCK)
        return true;
    if (!host->state)
        host->state = state;
    call->is_dropped = state != host->state && serial && serial <= host->reboot_serial;
    if (call->is_dropped)
        return true;
    if (state == host->state || state == host->other_state || call->has_checked_state ||
        (serial && serial == host->connection_serial)) {
        host->connection_serial = max64(host->connection_serial, serial);
        return true;
    }
    call->is_dropped = serial ? serial < host->connection_serial : state < host->state;
    if (call->is_dropped)
        return true;
    call->has_checked_state = true;
    nlm_suspect_reboot(host, state);
    return false;
}

static void start(struct nlm_task *task) {
    struct nlm_call *call = container_of(task, struct nlm_call, task);
    if (call->code)
        set_status(call, call->code);
    call->is_dropped |= call->server->is_stopping;
    if (!call->code && !call->is_dropped && !check_state(call)) {
        task->has_started = false; /* it starts again when the host is no longer suspect */
        return;
    }
    nlm_name_owner(&call->owner, task->host->client_id, call->arguments.svid);
    call->request.owner = call->owner.owner;
    if (!call->code && !call->is_dropped && prepare(call))
        nlm_submit(task, file_work_queue(&call->file), run, finish);
    else
        end_call(call);
}

static void free_all(struct nlm_call *call) {
    const struct rpc_origin *origin = call->origin;
    struct nlm_host *host =
        nlm_host_find(call->server, &origin->remote, &origin->local, call->arguments.caller_name);
    if (host && nlm_speaks_for(origin, host))
        nlm_release_host(host, "asked for that");
}

/* Results and grants go back on TCP if the host has used that. */
static void note_origin(struct nlm_host *host, const struct rpc_origin *origin) {
    host->has_used_tcp |= origin->serial != 0;
    host->has_used_privileged_port |= origin->is_privileged;
    if (host->lockd.is_udp == !host->has_used_tcp)
        return;
    rpc_callee_reset(&host->lockd);
    host->lockd.is_udp = !host->has_used_tcp;
}

static bool queue(struct nlm_call *call) {
    const struct rpc_origin *origin = call->origin;
    struct xdr_bytes name = call->arguments.caller_name;
    struct nlm_host *host = nlm_host_find(call->server, &origin->remote, &origin->local, name);
    if (!host)
        host = nlm_host_create(call->server, &origin->remote, &origin->local, name);
    if (!host || host->call_count >= NLM_HOST_CALLS_MAX) {
        set_status(call, host ? EAGAIN : ENOLCK);
        return false;
    }
    if (!origin->serial && host->has_used_tcp && call->procedure != NLM_TEST) {
        log_warning("NFS: ignored a lock call on UDP from %s, which also locks over TCP; make that "
                    "client use TCP alone",
                    address_host_text(&host->address).text);
        call->is_dropped = true;
        return false;
    }
    if (!call->code && call->arguments.is_reclaim)
        nlm_note_alive(host);
    note_origin(host, origin);
    host->call_count++;
    call->task = (struct nlm_task){.handle = &call->file.handle, .start = start};
    nlm_queue_task(host, &call->task);
    return true;
}

void nlm_serve(struct nlm_call *call) {
    if (call->procedure == NLM_STATD_CALLBACK)
        nlm_take_statd_callback(call);
    else if (call->procedure == NLM_GRANTED_RES)
        nlm_take_grant_result(call);
    else if (call->procedure == NLM_FREE_ALL)
        free_all(call);
    else if (queue(call))
        return;
    call->reply(call);
}

/* ---- Where the call arrives ---- */

/* A _MSG that fails still needs its host, to send the result to. A stranger gets none, so that it
 * can neither fill the table nor make the server call anyone. */
bool nlm_accept(struct nlm_call *call, struct xdr_reader *arguments) {
    struct file_caller caller = {call->server->layer, call->origin, &call->header->credential};
    if ((call->rpc_status = nlm_get_call(call, arguments)) != RPC_SUCCESS)
        return false;
    if (!call->arguments.handle.bytes)
        return true;
    call->code = file_admit(&call->file, &caller, call->arguments.handle);
    if (!call->code && !nlm_range_of(&call->arguments, &call->request.range))
        call->code = EFBIG;
    set_status(call, call->code);
    call->is_dropped |= call->code == EAGAIN && (call->is_message || !call->origin->serial);
    return !call->code || (call->is_message && !call->is_dropped &&
                           exports_admit_any(call->server->layer, call->origin) == 0);
}
