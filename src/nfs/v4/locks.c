/* LOCK, LOCKT and LOCKU (RFC 8881, sections 18.10 to 18.12), on the lock manager. The manager may
 * block, so each checks its stateid, gives up the server's lock, and then takes it again. */
#include "nfs/v4/compound.h"

#include <errno.h>

static uint32_t get_lock_type(struct xdr_reader *arguments) {
    uint32_t type = xdr_get_at_most(arguments, NFS4_LOCK_WRITE_BLOCKING);
    if (type == 0)
        xdr_reject(arguments);
    return type;
}

static bool is_write(uint32_t type) {
    return type == NFS4_LOCK_WRITE || type == NFS4_LOCK_WRITE_BLOCKING;
}

/* Returns false if the range is empty, or runs past the largest offset. A length of all ones means
 * "to the end of the file". */
static bool get_range(struct xdr_reader *arguments, struct lock_range *range) {
    range->first = xdr_get64(arguments);
    uint64_t length_bytes = xdr_get64(arguments);
    range->last = length_bytes == UINT64_MAX ? UINT64_MAX : range->first + length_bytes - 1;
    return length_bytes == UINT64_MAX ||
           (length_bytes > 0 && length_bytes <= UINT64_MAX - range->first);
}

static struct xdr_bytes get_lock_owner(struct xdr_reader *arguments) {
    xdr_get64(arguments); /* the client id, which the session gives already */
    return xdr_get_opaque(arguments, NFS4_OPAQUE_BYTES_MAX);
}

static nfs4_result status_of(int code) {
    switch (code) {
    case LOCK_IN_GRACE:
        return NFS4ERR_GRACE;
    case ENOLCK:
        return NFS4ERR_NOSPC;
    case EIDRM:
        return NFS4ERR_BADSESSION;
    default:
        return nfs4_status_of(code);
    }
}

/* A holder that is no version 4 client has no name that would mean anything to one. */
static nfs4_result deny(struct nfs4_compound *compound, const struct lock_conflict *conflict) {
    struct xdr_writer *results = compound->results;
    const struct lock_range *held = &conflict->range;
    bool has_name = conflict->protocol == LOCK_NFS4;
    xdr_put64(results, held->first);
    xdr_put64(results, held->last == UINT64_MAX ? UINT64_MAX : held->last - held->first + 1);
    xdr_put32(results, held->is_write ? NFS4_LOCK_WRITE : NFS4_LOCK_READ);
    xdr_put64(results, has_name ? conflict->client_id : 0);
    xdr_put_opaque(results, conflict->owner, has_name ? conflict->owner_bytes : 0);
    compound->keeps_results = true;
    return NFS4ERR_DENIED;
}

/* The arguments of LOCK or LOCKU. */
struct lock_call {
    struct lock_request request;
    bool has_new_owner;
    struct nfs4_stateid stateid; /* the open's, for a new owner */
    uint8_t owner_storage[NFS4_OPAQUE_BYTES_MAX];
};

/* With the server's lock: finds the state that the call names, and fills in the call's owner. */
static nfs4_result find_state(struct nfs4_compound *compound, struct lock_call *call,
                              struct nfs4_state **state) {
    nfs4_result status =
        nfs4_state_find(compound->client, &call->stateid, &compound->current.file.handle, state);
    if (status)
        return status;
    if (!(*state)->open != call->has_new_owner)
        return NFS4ERR_BAD_STATEID;
    call->request.owner.protocol = LOCK_NFS4;
    call->request.owner.client_id = compound->client_id;
    if (!call->has_new_owner)
        call->request.owner.name = xdr_copy(call->owner_storage, (*state)->owner);
    call->stateid.sequence = 0; /* other calls may advance it before this one looks again */
    return NFS4_OK;
}

static nfs4_result check_lock(struct nfs4_compound *compound, struct lock_call *call) {
    struct nfs4_client *client = compound->client;
    struct nfs4_state *state;
    nfs4_result status = find_state(compound, call, &state);
    if (status)
        return status;
    const struct nfs4_state *open = state->open ? state->open : state;
    if (!(open->access & (call->request.range.is_write ? NFS4_SHARE_WRITE : NFS4_SHARE_READ)))
        return NFS4ERR_OPENMODE;
    status = nfs4_check_grace(compound->server, client, call->request.is_reclaim, NFS4_HELD_LOCK);
    if (status)
        return status;
    call->request.waits &= nfs4_has_back_channel(client);
    struct xdr_bytes name = {client->owner, client->owner_bytes};
    return lock_add_client(compound->server->locks, LOCK_NFS4, client->id, name,
                           &compound->caller.origin->remote)
               ? NFS4_OK
               : NFS4ERR_DELAY;
}

/* With the server's lock, once the manager has made the change. */
static nfs4_result put_lock_stateid(struct nfs4_compound *compound, struct lock_call *call) {
    struct nfs4_server *server = compound->server;
    const struct file *file = &compound->current.file;
    struct xdr_bytes owner = call->request.owner.name;
    struct nfs4_state *named, *state;
    nfs4_result status = find_state(compound, call, &named);
    if (status)
        return status;
    state =
        named->open ? named : nfs4_state_of_owner(compound->client, &file->handle, named, owner);
    if (!state && !(state = nfs4_client_add_state(server, compound->client, file, named, owner)))
        return NFS4ERR_NOSPC;
    nfs4_note_held(server, compound->client, NFS4_HELD_LOCK);
    nfs4_put_current_stateid(compound, nfs4_state_advance(server, state, 0, 0));
    return NFS4_OK;
}

static nfs4_result with_server_lock(struct nfs4_compound *compound, struct lock_call *call,
                                    nfs4_result (*step)(struct nfs4_compound *compound,
                                                        struct lock_call *call)) {
    nfs4_result status = nfs4_lock_server(compound);
    return status ? status : nfs4_unlock_server(compound, step(compound, call));
}

static nfs4_result lock(struct nfs4_compound *compound, struct lock_call *call) {
    struct lock_manager *locks = compound->server->locks;
    struct file *file = &compound->current.file;
    struct lock_conflict conflict;
    nfs4_result status = with_server_lock(compound, call, check_lock);
    if (status)
        return status;
    int code = lock_take(locks, file, &call->request, &conflict);
    if (code == LOCK_DENIED)
        return call->request.is_reclaim ? NFS4ERR_RECLAIM_CONFLICT : deny(compound, &conflict);
    if (code)
        return status_of(code);
    status = with_server_lock(compound, call, put_lock_stateid);
    if (status) /* the file was closed meanwhile, or the client has too many owners */
        lock_release(locks, file, &call->request.owner, &call->request.range);
    return status;
}

nfs4_result nfs4_op_lock(struct nfs4_compound *compound) {
    struct xdr_reader *arguments = compound->arguments;
    uint32_t type = get_lock_type(arguments);
    struct lock_call call = {.request.range.is_write = is_write(type)};
    call.request.is_reclaim = xdr_get_bool(arguments);
    call.request.waits = type > NFS4_LOCK_WRITE && !call.request.is_reclaim;
    bool is_valid = get_range(arguments, &call.request.range);
    call.has_new_owner = xdr_get_bool(arguments);
    if (call.has_new_owner)
        xdr_get32(arguments); /* open_seqid, and below lock_seqid: version 4.1 ignores both */
    call.stateid = nfs4_get_stateid_or_current(compound);
    xdr_get32(arguments);
    if (call.has_new_owner)
        call.request.owner.name = get_lock_owner(arguments);
    nfs4_result status = nfs4_need_open(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    return is_valid ? lock(compound, &call) : NFS4ERR_INVAL;
}

nfs4_result nfs4_op_lockt(struct nfs4_compound *compound) {
    struct file *file = &compound->current.file;
    struct lock_request request = {
        .owner = {.protocol = LOCK_NFS4, .client_id = compound->client_id},
        .range.is_write = is_write(get_lock_type(compound->arguments))};
    struct lock_conflict conflict;
    bool is_valid = get_range(compound->arguments, &request.range);
    request.owner.name = get_lock_owner(compound->arguments);
    nfs4_result status = nfs4_need_open(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    if ((status = nfs4_check_regular(file->attributes.mode)))
        return status;
    if (!is_valid)
        return NFS4ERR_INVAL;
    if ((status = nfs4_status_of(file_may_transfer(file, false))))
        return status;
    int code = lock_test(compound->server->locks, file, &request, &conflict);
    return code == LOCK_DENIED ? deny(compound, &conflict) : status_of(code);
}

static nfs4_result check_unlock(struct nfs4_compound *compound, struct lock_call *call) {
    struct nfs4_state *state;
    return find_state(compound, call, &state);
}

nfs4_result nfs4_op_locku(struct nfs4_compound *compound) {
    struct file *file = &compound->current.file;
    struct lock_call call = {0};
    get_lock_type(compound->arguments);
    xdr_get32(compound->arguments);
    call.stateid = nfs4_get_stateid_or_current(compound);
    bool is_valid = get_range(compound->arguments, &call.request.range);
    nfs4_result status = nfs4_need_file(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    if (!is_valid)
        return NFS4ERR_INVAL;
    if ((status = nfs4_need_export_worker(compound, file)) ||
        (status = with_server_lock(compound, &call, check_unlock)))
        return status;
    int code =
        lock_release(compound->server->locks, file, &call.request.owner, &call.request.range);
    return code ? status_of(code) : with_server_lock(compound, &call, put_lock_stateid);
}
