#include "nfs/v4/compound.h"

#include <errno.h>

static const struct {
    nfs4_handler *run;
    bool needs_no_session;
} operations[NFS4_OP_LAST_OF_MINOR_2 + 1] = {
    [NFS4_OP_ACCESS] = {nfs4_op_access, false},
    [NFS4_OP_CLOSE] = {nfs4_op_close, false},
    [NFS4_OP_COMMIT] = {nfs4_op_commit, false},
    [NFS4_OP_CREATE] = {nfs4_op_create, false},
    [NFS4_OP_GETATTR] = {nfs4_op_getattr, false},
    [NFS4_OP_GETFH] = {nfs4_op_getfh, false},
    [NFS4_OP_LINK] = {nfs4_op_link, false},
    [NFS4_OP_LOCK] = {nfs4_op_lock, false},
    [NFS4_OP_LOCKT] = {nfs4_op_lockt, false},
    [NFS4_OP_LOCKU] = {nfs4_op_locku, false},
    [NFS4_OP_LOOKUP] = {nfs4_op_lookup, false},
    [NFS4_OP_LOOKUPP] = {nfs4_op_lookupp, false},
    [NFS4_OP_NVERIFY] = {nfs4_op_nverify, false},
    [NFS4_OP_OPEN] = {nfs4_op_open, false},
    [NFS4_OP_OPEN_DOWNGRADE] = {nfs4_op_open_downgrade, false},
    [NFS4_OP_PUTFH] = {nfs4_op_putfh, false},
    [NFS4_OP_PUTPUBFH] = {nfs4_op_putrootfh, false},
    [NFS4_OP_PUTROOTFH] = {nfs4_op_putrootfh, false},
    [NFS4_OP_READ] = {nfs4_op_read, false},
    [NFS4_OP_READDIR] = {nfs4_op_readdir, false},
    [NFS4_OP_READLINK] = {nfs4_op_readlink, false},
    [NFS4_OP_REMOVE] = {nfs4_op_remove, false},
    [NFS4_OP_RENAME] = {nfs4_op_rename, false},
    [NFS4_OP_RESTOREFH] = {nfs4_op_restorefh, false},
    [NFS4_OP_SAVEFH] = {nfs4_op_savefh, false},
    [NFS4_OP_SECINFO] = {nfs4_op_secinfo, false},
    [NFS4_OP_SETATTR] = {nfs4_op_setattr, false},
    [NFS4_OP_VERIFY] = {nfs4_op_verify, false},
    [NFS4_OP_WRITE] = {nfs4_op_write, false},
    [NFS4_OP_BIND_CONN_TO_SESSION] = {nfs4_op_bind_conn_to_session, true},
    [NFS4_OP_EXCHANGE_ID] = {nfs4_op_exchange_id, true},
    [NFS4_OP_CREATE_SESSION] = {nfs4_op_create_session, true},
    [NFS4_OP_DESTROY_SESSION] = {nfs4_op_destroy_session, true},
    [NFS4_OP_FREE_STATEID] = {nfs4_op_free_stateid, false},
    [NFS4_OP_SECINFO_NO_NAME] = {nfs4_op_secinfo_no_name, false},
    [NFS4_OP_SEQUENCE] = {nfs4_op_sequence, false},
    [NFS4_OP_TEST_STATEID] = {nfs4_op_test_stateid, false},
    [NFS4_OP_DESTROY_CLIENTID] = {nfs4_op_destroy_clientid, true},
    [NFS4_OP_RECLAIM_COMPLETE] = {nfs4_op_reclaim_complete, false},
    [NFS4_OP_ALLOCATE] = {nfs4_op_allocate, false},
    [NFS4_OP_COPY] = {nfs4_op_copy, false},
    [NFS4_OP_DEALLOCATE] = {nfs4_op_deallocate, false},
    [NFS4_OP_SEEK] = {nfs4_op_seek, false},
};

nfs4_result nfs4_status_of(int code) {
    static const uint16_t statuses[] = {
        [EPERM] = NFS4ERR_PERM,
        [ENOENT] = NFS4ERR_NOENT,
        [ENXIO] = NFS4ERR_NXIO,
        [EACCES] = NFS4ERR_ACCESS,
        [EBUSY] = NFS4ERR_ACCESS,
        [EEXIST] = NFS4ERR_EXIST,
        [EXDEV] = NFS4ERR_XDEV,
        [ENOTDIR] = NFS4ERR_NOTDIR,
        [EISDIR] = NFS4ERR_ISDIR,
        [EINVAL] = NFS4ERR_INVAL,
        [EFBIG] = NFS4ERR_FBIG,
        [ENOSPC] = NFS4ERR_NOSPC,
        [EROFS] = NFS4ERR_ROFS,
        [EMLINK] = NFS4ERR_MLINK,
        [ENAMETOOLONG] = NFS4ERR_NAMETOOLONG,
        [ENOTEMPTY] = NFS4ERR_NOTEMPTY,
        [EDQUOT] = NFS4ERR_DQUOT,
        [ESTALE] = NFS4ERR_STALE,
        [EBADF] = NFS4ERR_BADHANDLE,
        [EOPNOTSUPP] = NFS4ERR_NOTSUPP,
        [EAGAIN] = NFS4ERR_DELAY,
        [EILSEQ] = NFS4ERR_BADNAME,
    };
    if (code == 0)
        return NFS4_OK;
    return (size_t)code < array_length(statuses) && statuses[code] ? statuses[code] : NFS4ERR_IO;
}

nfs4_result nfs4_need_object(struct nfs4_compound *compound) {
    if (compound->arguments->failed)
        return NFS4ERR_BADXDR;
    return compound->current.kind == NFS4_NOTHING ? NFS4ERR_NOFILEHANDLE : NFS4_OK;
}

nfs4_result nfs4_need_file(struct nfs4_compound *compound, nfs4_result if_pseudo) {
    nfs4_result status = nfs4_need_object(compound);
    return status || compound->current.kind == NFS4_FILE ? status : if_pseudo;
}

nfs4_result nfs4_need_worker(struct nfs4_compound *compound, struct work_queue *work_queue) {
    compound->wanted_work_queue = work_queue;
    return compound->work_queue == work_queue ? NFS4_OK : NFS4_TO_WORKER;
}

nfs4_result nfs4_need_open(struct nfs4_compound *compound, nfs4_result if_pseudo) {
    struct file *file = &compound->current.file;
    nfs4_result status = nfs4_need_file(compound, if_pseudo);
    if (status || (status = nfs4_need_worker(compound, file_work_queue(file))))
        return status;
    return nfs4_status_of(file_open(file));
}

nfs4_result nfs4_need_room(struct nfs4_compound *compound, size_t results_bytes) {
    if (compound->has_reserved || xdr_room_bytes(compound->results) >= results_bytes)
        return NFS4_OK;
    compound->wanted_room_bytes = xdr_written_bytes(compound->results) + results_bytes;
    return NFS4_TO_MORE_ROOM;
}

size_t nfs4_allowed_bytes(const struct nfs4_compound *compound) {
    size_t used_bytes = RPC_REPLY_HEADER_BYTES + xdr_written_bytes(compound->results);
    size_t limit_bytes = compound->session->fore_channel.response_bytes;
    return limit_bytes - min_size(limit_bytes, used_bytes);
}

void nfs4_clear_object(struct nfs4_object *object) {
    if (object->kind == NFS4_FILE)
        file_close(&object->file);
    object->kind = NFS4_NOTHING;
    object->has_stateid = false;
}

void nfs4_set_file(struct nfs4_compound *compound, const struct file *file) {
    nfs4_clear_object(&compound->current);
    compound->current.kind = NFS4_FILE;
    compound->current.file = *file;
}

nfs4_result nfs4_lock_server(struct nfs4_compound *compound) {
    if (compound->arguments->failed)
        return NFS4ERR_BADXDR;
    pthread_mutex_lock(&compound->server->lock);
    if (compound->client->id == compound->client_id)
        return NFS4_OK;
    return nfs4_unlock_server(compound, NFS4ERR_BADSESSION);
}

nfs4_result nfs4_unlock_server(struct nfs4_compound *compound, nfs4_result status) {
    compound->awaits_records |= !nfs4_records_are_saved(compound->server);
    pthread_mutex_unlock(&compound->server->lock);
    return status;
}

struct nfs4_stateid nfs4_get_stateid_or_current(struct nfs4_compound *compound) {
    static const struct nfs4_stateid stands_for_current = {.sequence = 1};
    struct nfs4_stateid stateid = nfs4_get_stateid(compound->arguments);
    if (compound->current.has_stateid && memcmp(&stateid, &stands_for_current, sizeof stateid) == 0)
        return compound->current.stateid;
    return stateid;
}

void nfs4_put_current_stateid(struct nfs4_compound *compound, struct nfs4_stateid stateid) {
    compound->current.stateid = stateid;
    compound->current.has_stateid = true;
    nfs4_put_stateid(compound->results, &stateid);
}

static nfs4_result check_size(const struct nfs4_compound *compound) {
    size_t reply_bytes = RPC_REPLY_HEADER_BYTES + xdr_written_bytes(compound->results);
    const struct nfs4_session *session = compound->session;
    if (compound->results->failed ||
        (session && reply_bytes > session->fore_channel.response_bytes))
        return NFS4ERR_REP_TOO_BIG;
    if (compound->must_cache && session &&
        reply_bytes > session->fore_channel.cached_response_bytes)
        return NFS4ERR_REP_TOO_BIG_TO_CACHE;
    return NFS4_OK;
}

static void end_operation(struct nfs4_compound *compound, nfs4_result status) {
    struct xdr_writer *results = compound->results;
    nfs4_result size_status = status && !compound->keeps_results ? NFS4_OK : check_size(compound);
    if (size_status || (status && !compound->keeps_results)) {
        status = size_status ? size_status : status;
        xdr_rewind(results, compound->operation_at);
        xdr_put32(results, compound->operation);
        xdr_put32(results, status);
        if (compound->operation == NFS4_OP_SETATTR)
            xdr_put32(results, 0); /* the attributes that were set */
    }
    xdr_patch32(results, compound->operation_at + XDR_UNIT_BYTES, status);
    compound->status = status;
    compound->finished_count++;
}

static nfs4_result check_position(const struct nfs4_compound *compound) {
    uint32_t operation = compound->operation;
    if (compound->finished_count > 0) {
        if (operation == NFS4_OP_SEQUENCE)
            return NFS4ERR_SEQUENCE_POS;
        if (compound->is_uncached_retry)
            return NFS4ERR_RETRY_UNCACHED_REP;
        return operation == NFS4_OP_BIND_CONN_TO_SESSION ? NFS4ERR_NOT_ONLY_OP : NFS4_OK;
    }
    if (operation == NFS4_OP_SEQUENCE)
        return NFS4_OK;
    if (!operations[operation].needs_no_session)
        return NFS4ERR_OP_NOT_IN_SESSION;
    return compound->operation_count > 1 ? NFS4ERR_NOT_ONLY_OP : NFS4_OK;
}

static nfs4_result start_operation(struct nfs4_compound *compound) {
    uint32_t operation = xdr_get32(compound->arguments);
    uint32_t last =
        compound->minor_version == 1 ? NFS4_OP_LAST_OF_MINOR_1 : NFS4_OP_LAST_OF_MINOR_2;
    bool is_legal = operation >= NFS4_OP_FIRST && operation <= last;
    compound->operation = is_legal ? operation : NFS4_OP_ILLEGAL;
    compound->operation_at = xdr_written_bytes(compound->results);
    xdr_put32(compound->results, compound->operation);
    xdr_put32(compound->results, NFS4_OK);
    if (!is_legal)
        return compound->arguments->failed ? NFS4ERR_BADXDR : NFS4ERR_OP_ILLEGAL;
    nfs4_result status = check_position(compound);
    if (status)
        return status;
    return operations[operation].run ? operations[operation].run(compound) : NFS4ERR_NOTSUPP;
}

/* Returns a detour, or NFS4_OK when only the reply is left. */
static nfs4_result run_operations(struct nfs4_compound *compound) {
    while (!compound->status && compound->finished_count < compound->operation_count) {
        struct xdr_reader arguments = *compound->arguments;
        nfs4_result status = start_operation(compound);
        if (status == NFS4_WAITS || status == NFS4_REPLAYED)
            return status;
        if (status >= NFS4_TO_WORKER) {
            *compound->arguments = arguments;
            xdr_rewind(compound->results, compound->operation_at);
            return status;
        }
        end_operation(compound, status);
    }
    compound->awaits_records |= nfs4_records_need_retry(compound->server);
    if (compound->awaits_records && nfs4_need_worker(compound, &compound->server->work_queue))
        return NFS4_TO_WORKER;
    if (compound->awaits_records)
        nfs4_records_save(compound->server);
    compound->awaits_records = false;
    return NFS4_OK;
}

static void follow_transition(struct nfs4_compound *compound, nfs4_result transition);

static void run_on_shard(struct nfs4_compound *compound) {
    follow_transition(compound, run_operations(compound));
}

static void run_on_worker(struct job *job) {
    struct nfs4_compound *compound = container_of(job, struct nfs4_compound, job);
    compound->transition = run_operations(compound);
    if (compound->current.kind == NFS4_FILE)
        file_close(&compound->current.file);
    if (compound->saved.kind == NFS4_FILE)
        file_close(&compound->saved.file);
}

static void back_on_shard(struct job *job) {
    struct nfs4_compound *compound = container_of(job, struct nfs4_compound, job);
    compound->work_queue = NULL;
    if (compound->transition == NFS4_TO_SHARD)
        run_on_shard(compound);
    else
        follow_transition(compound, compound->transition);
}

static void room_granted(struct rpc_call *call) {
    run_on_shard(call->workspace);
}

static void follow_transition(struct nfs4_compound *compound, nfs4_result transition) {
    if (transition == NFS4_TO_WORKER) {
        compound->work_queue = compound->wanted_work_queue;
        compound->job = (struct job){.run = run_on_worker, .done = back_on_shard};
        job_submit(compound->work_queue, compound->caller.origin->shard->loop, &compound->job);
    } else if (transition == NFS4_TO_MORE_ROOM) {
        compound->has_reserved = true;
        rpc_reserve(compound->call, compound->wanted_room_bytes, room_granted);
    } else if (transition == NFS4_REPLAYED) {
        rpc_reply(compound->call);
    } else if (transition == NFS4_OK) {
        xdr_patch32(compound->results, 0, compound->status);
        xdr_patch32(compound->results, compound->count_at, compound->finished_count);
        nfs4_release_session_slot(compound);
        rpc_reply(compound->call);
    }
}

void nfs4_resume(struct nfs4_compound *compound, nfs4_result status) {
    end_operation(compound, status);
    run_on_shard(compound);
}

void nfs4_serve(struct rpc_call *call) {
    struct nfs4_compound *compound = call->workspace;
    struct nfs4_server *server = call->context;
    memset(compound, 0, offsetof(struct nfs4_compound, current));
    compound->current.kind = compound->saved.kind = NFS4_NOTHING;
    compound->current.has_stateid = compound->saved.has_stateid = false;
    compound->call = call;
    compound->server = server;
    compound->caller = (struct file_caller){server->layer, call->origin, &call->header.credential};
    compound->arguments = &call->arguments;
    compound->results = &call->results;
    struct xdr_bytes tag = xdr_get_opaque(&call->arguments, NFS4_OPAQUE_BYTES_MAX);
    compound->minor_version = xdr_get32(&call->arguments);
    compound->operation_count = xdr_get32(&call->arguments);
    if (call->arguments.failed) {
        rpc_fail(call, RPC_GARBAGE_ARGUMENTS);
        return;
    }
    xdr_put32(&call->results, NFS4_OK);
    xdr_put_opaque(&call->results, tag.bytes, tag.length_bytes);
    compound->count_at = xdr_written_bytes(&call->results);
    xdr_put32(&call->results, 0);
    if (call->results.failed)
        compound->status = NFS4ERR_REP_TOO_BIG;
    if (compound->minor_version != 1 && compound->minor_version != 2)
        compound->status = NFS4ERR_MINOR_VERS_MISMATCH;
    run_on_shard(compound);
}
