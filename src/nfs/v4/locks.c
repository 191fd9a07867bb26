/* LOCK, LOCKT and LOCKU (RFC 8881, sections 18.10 to 18.12): advisory byte-range locks, which split
 * and merge as POSIX's do. The server queues no request, so a client that wants to wait must poll.
 */
#include "nfs/v4/compound.h"

#include "base/log.h"

#include <fcntl.h>
#include <stdlib.h>

static bool get_is_write(struct xdr_reader *arguments) {
    uint32_t type = xdr_get_at_most(arguments, NFS4_LOCK_WRITE_BLOCKING);
    if (type == 0)
        xdr_reject(arguments);
    return type == NFS4_LOCK_WRITE || type == NFS4_LOCK_WRITE_BLOCKING;
}

/* Returns false if the range is empty, or runs past the largest offset. A length of all ones means
 * "to the end of the file". */
static bool get_range(struct xdr_reader *arguments, struct nfs4_range *range) {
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

static bool overlap(const struct nfs4_range *a, const struct nfs4_range *b) {
    return a->first <= b->last && b->first <= a->last;
}

static bool is_owned_by(const struct nfs4_state *state, const struct nfs4_client *client,
                        struct xdr_bytes owner) {
    return state->client == client && nfs4_same_bytes(state->owner, state->owner_bytes, owner);
}

static const struct nfs4_range *find_conflict(struct nfs4_compound *compound,
                                              struct xdr_bytes owner,
                                              const struct nfs4_range *wanted,
                                              struct nfs4_state **holder) {
    struct nfs4_file *file = nfs4_file_find(compound->server, &compound->current.file.handle);
    if (!file)
        return NULL;
    list_each (node, &file->states) {
        struct nfs4_state *state = *holder = container_of(node, struct nfs4_state, in_file);
        if (is_owned_by(state, compound->client, owner))
            continue;
        for (size_t index = 0; index < state->range_count; index++)
            if (overlap(&state->ranges[index], wanted) &&
                (wanted->is_write || state->ranges[index].is_write))
                return &state->ranges[index];
    }
    return NULL;
}

static nfs4_result deny(struct nfs4_compound *compound, const struct nfs4_range *held,
                        uint64_t client_id, struct xdr_bytes owner) {
    struct xdr_writer *results = compound->results;
    xdr_put64(results, held->first);
    xdr_put64(results, held->last == UINT64_MAX ? UINT64_MAX : held->last - held->first + 1);
    xdr_put32(results, held->is_write ? NFS4_LOCK_WRITE : NFS4_LOCK_READ);
    xdr_put64(results, client_id);
    xdr_put_opaque(results, owner.bytes, owner.length_bytes);
    compound->keeps_results = true;
    return NFS4ERR_DENIED;
}

/* LOCKT also reports the locks of programs on the server. A client that tests before it overwrites
 * an image must learn of a QEMU on this machine. */
static nfs4_result check_local_locks(struct nfs4_compound *compound,
                                     const struct nfs4_range *wanted) {
    struct flock lock = {
        .l_type = wanted->is_write ? F_WRLCK : F_RDLCK,
        .l_start = (off_t)min64(wanted->first, INT64_MAX),
        .l_len = wanted->last >= INT64_MAX ? 0 : (off_t)(wanted->last - wanted->first + 1),
    };
    if (file_test_local_lock(&compound->current.file, &lock) || lock.l_type == F_UNLCK)
        return NFS4_OK;
    struct nfs4_range held = {.first = (uint64_t)lock.l_start, .is_write = lock.l_type == F_WRLCK};
    held.last = lock.l_len ? held.first + (uint64_t)lock.l_len - 1 : UINT64_MAX;
    return deny(compound, &held, 0, (struct xdr_bytes){(const uint8_t *)"", 0});
}

static nfs4_result check_no_conflict(struct nfs4_compound *compound, struct xdr_bytes owner,
                                     const struct nfs4_range *wanted) {
    struct nfs4_state *holder;
    const struct nfs4_range *held;
    while ((held = find_conflict(compound, owner, wanted, &holder)) &&
           nfs4_client_expire(compound->server, holder->client))
        continue;
    if (!held)
        return NFS4_OK;
    return deny(compound, held, holder->client->id,
                (struct xdr_bytes){holder->owner, holder->owner_bytes});
}

static bool touch(const struct nfs4_range *a, const struct nfs4_range *b) {
    return overlap(a, b) || (a->last != UINT64_MAX && a->last + 1 == b->first) ||
           (b->last != UINT64_MAX && b->last + 1 == a->first);
}

/* Fills `ranges` with what the owner holds after locking or unlocking `change`, and returns their
 * number. That is at most two more than before. */
static size_t combine(const struct nfs4_state *state, struct nfs4_range change, bool locks,
                      struct nfs4_range *ranges) {
    struct nfs4_range merged = change;
    size_t count = 0;
    for (size_t index = 0; index < state->range_count; index++) {
        struct nfs4_range held = state->ranges[index];
        if (locks && held.is_write == change.is_write && touch(&held, &change)) {
            merged.first = min64(merged.first, held.first);
            merged.last = max64(merged.last, held.last);
        } else if (!overlap(&held, &change)) {
            ranges[count++] = held;
        } else {
            if (held.first < change.first)
                ranges[count++] = (struct nfs4_range){held.first, change.first - 1, held.is_write};
            if (held.last > change.last)
                ranges[count++] = (struct nfs4_range){change.last + 1, held.last, held.is_write};
        }
    }
    if (locks)
        ranges[count++] = merged;
    return count;
}

static nfs4_result change_ranges(struct nfs4_compound *compound, struct nfs4_state *state,
                                 struct nfs4_range change, bool locks) {
    struct nfs4_server *server = compound->server;
    struct nfs4_range *ranges = malloc((state->range_count + 2) * sizeof *ranges);
    if (!ranges)
        return NFS4ERR_DELAY;
    size_t count = combine(state, change, locks, ranges);
    size_t total_count = server->range_count - state->range_count + count;
    if (count > NFS4_OWNER_RANGES_MAX || total_count > NFS4_RANGES_MAX) {
        log_warning("NFS clients are at the limit on locked ranges: %d for an owner in a file, %d "
                    "in all",
                    NFS4_OWNER_RANGES_MAX, NFS4_RANGES_MAX);
        free(ranges);
        return NFS4ERR_NOSPC;
    }
    free(state->ranges);
    state->ranges = ranges;
    state->range_count = count;
    server->range_count = total_count;
    nfs4_put_current_stateid(compound, nfs4_state_advance(server, state, 0, 0));
    return NFS4_OK;
}

struct lock_request {
    struct nfs4_range range;
    bool is_reclaim, has_new_owner;
    struct nfs4_stateid stateid; /* the open's, for a new owner */
    struct xdr_bytes owner;
};

static struct nfs4_state *find_owner(const struct nfs4_state *open, struct xdr_bytes owner) {
    list_each (node, &open->file->states) {
        struct nfs4_state *state = container_of(node, struct nfs4_state, in_file);
        if (state->open == open && state != open && is_owned_by(state, open->client, owner))
            return state;
    }
    return NULL;
}

static nfs4_result lock(struct nfs4_compound *compound, const struct lock_request *request) {
    struct nfs4_server *server = compound->server;
    const struct nfs_handle *handle = &compound->current.file.handle;
    struct nfs4_state *state;
    nfs4_result status = nfs4_state_find(compound->client, &request->stateid, handle, &state);
    if (status)
        return status;
    bool is_open_stateid = state->open == state;
    if (is_open_stateid != request->has_new_owner)
        return NFS4ERR_BAD_STATEID;
    struct nfs4_state *open = state->open;
    struct xdr_bytes owner = request->has_new_owner
                                 ? request->owner
                                 : (struct xdr_bytes){state->owner, state->owner_bytes};
    if (!(open->access & (request->range.is_write ? NFS4_SHARE_WRITE : NFS4_SHARE_READ)))
        return NFS4ERR_OPENMODE;
    if ((status = nfs4_check_grace(server, compound->client, request->is_reclaim, NFS4_HELD_LOCK)))
        return status;
    if ((status = check_no_conflict(compound, owner, &request->range))) {
        compound->keeps_results = !request->is_reclaim;
        return request->is_reclaim ? NFS4ERR_RECLAIM_CONFLICT : status;
    }
    state = find_owner(open, owner);
    if (!state)
        state = nfs4_client_add_state(server, compound->client, handle, open, owner);
    if (!state)
        return NFS4ERR_NOSPC;
    nfs4_note_held(server, compound->client, NFS4_HELD_LOCK);
    status = change_ranges(compound, state, request->range, true);
    if (state->sequence == 0) /* it is new, and its first lock failed */
        nfs4_state_destroy(server, state);
    return status;
}

nfs4_result nfs4_op_lock(struct nfs4_compound *compound) {
    struct xdr_reader *arguments = compound->arguments;
    struct lock_request request = {.range.is_write = get_is_write(arguments)};
    request.is_reclaim = xdr_get_bool(arguments);
    bool is_valid = get_range(arguments, &request.range);
    request.has_new_owner = xdr_get_bool(arguments);
    if (request.has_new_owner)
        xdr_get32(arguments); /* open_seqid, and below lock_seqid: version 4.1 ignores both */
    request.stateid = nfs4_get_stateid_or_current(compound);
    xdr_get32(arguments);
    if (request.has_new_owner)
        request.owner = get_lock_owner(arguments);
    nfs4_result status = nfs4_need_file(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    if (!is_valid)
        return NFS4ERR_INVAL;
    if ((status = nfs4_lock_server(compound)))
        return status;
    return nfs4_unlock_server(compound, lock(compound, &request));
}

nfs4_result nfs4_op_lockt(struct nfs4_compound *compound) {
    struct nfs4_range range = {.is_write = get_is_write(compound->arguments)};
    bool is_valid = get_range(compound->arguments, &range);
    struct xdr_bytes owner = get_lock_owner(compound->arguments);
    nfs4_result status = nfs4_need_open(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    if ((status = nfs4_check_regular(compound->current.file.attributes.mode)))
        return status;
    if (!is_valid)
        return NFS4ERR_INVAL;
    if ((status = check_local_locks(compound, &range)))
        return status;
    if ((status = nfs4_lock_server(compound)))
        return status;
    if (nfs4_awaits_reclaim(compound->server, NFS4_HELD_LOCK))
        status = NFS4ERR_GRACE;
    else
        status = check_no_conflict(compound, owner, &range);
    return nfs4_unlock_server(compound, status);
}

nfs4_result nfs4_op_locku(struct nfs4_compound *compound) {
    struct nfs4_range range = {.is_write = get_is_write(compound->arguments)};
    xdr_get32(compound->arguments);
    struct nfs4_stateid stateid = nfs4_get_stateid_or_current(compound);
    bool is_valid = get_range(compound->arguments, &range);
    struct nfs4_state *state;
    nfs4_result status = nfs4_need_file(compound, NFS4ERR_ISDIR);
    if (status)
        return status;
    if (!is_valid)
        return NFS4ERR_INVAL;
    if ((status = nfs4_lock_server(compound)))
        return status;
    status = nfs4_state_find(compound->client, &stateid, &compound->current.file.handle, &state);
    if (!status && state->open == state)
        status = NFS4ERR_BAD_STATEID;
    if (!status)
        status = change_ranges(compound, state, range, false);
    return nfs4_unlock_server(compound, status);
}
