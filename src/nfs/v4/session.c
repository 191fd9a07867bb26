/* Client ids and sessions (RFC 8881, sections 2.10, 18.35 and 18.36). There is no back channel. */
#include "nfs/v4/compound.h"

#include "base/random.h"

#include <stdlib.h>

enum {
    MESSAGE_BYTES_MIN = 256, /* enough for a SEQUENCE with the largest credential */
    HEADROOM_BYTES = 8192,   /* around the largest READ or WRITE */
    CREATE_FLAGS_KNOWN = 7,
    SECURITY_ENTRIES_MAX = 16,
};

static uint32_t caller_uid(const struct nfs4_compound *compound) {
    return compound->caller.credential->uid;
}

static bool is_admitted_anywhere(const struct file_caller *caller) {
    const struct export_description *export;
    for (size_t index = 0; (export = file_layer_export(caller->layer, index)); index++)
        if (export_admits(export, caller->origin))
            return true;
    exports_log_refusal(caller->layer, caller->origin, "/");
    return false;
}

struct exchange_id_request {
    uint64_t verifier;
    struct xdr_bytes owner;
    uint32_t flags, uid;
};

/* Finds or creates the client record, by the cases of RFC 8881, section 18.35.4. */
static nfs4_result exchange(struct nfs4_server *server, const struct exchange_id_request *requested,
                            struct nfs4_client **client) {
    struct nfs4_client *known = *client = nfs4_client_named(server, requested->owner, true);
    if (requested->flags & NFS4_EXCHANGE_UPDATE) {
        if (!known)
            return NFS4ERR_NOENT;
        if (known->uid != requested->uid)
            return NFS4ERR_PERM;
        return known->verifier == requested->verifier ? NFS4_OK : NFS4ERR_NOT_SAME;
    }
    if (known && known->uid == requested->uid && known->verifier == requested->verifier)
        return NFS4_OK;
    if (known && known->uid != requested->uid) {
        bool is_in_use = known->state_count || known->session_count;
        if (is_in_use && !nfs4_client_expire(server, known))
            return NFS4ERR_CLID_INUSE;
    }
    /* A client that has restarted keeps its old state until CREATE_SESSION confirms that. */
    struct nfs4_client *unconfirmed = nfs4_client_named(server, requested->owner, false);
    if (unconfirmed)
        nfs4_client_destroy(server, unconfirmed);
    if (!(*client = nfs4_client_create(server, requested->owner)))
        return NFS4ERR_DELAY;
    (*client)->verifier = requested->verifier;
    (*client)->uid = requested->uid;
    return NFS4_OK;
}

static void put_exchange(struct nfs4_compound *compound, const struct nfs4_client *client) {
    struct xdr_writer *results = compound->results;
    uint8_t name[sizeof(uint64_t)];
    put_be64(name, file_layer_server_id(compound->server->layer));
    xdr_put64(results, client->id);
    xdr_put32(results, client->create_sequence + 1);
    xdr_put32(results,
              NFS4_EXCHANGE_USE_NON_PNFS | (client->is_confirmed ? NFS4_EXCHANGE_CONFIRMED : 0));
    xdr_put32(results, NFS4_PROTECT_NONE);
    xdr_put64(results, 0);                      /* so_minor_id */
    xdr_put_opaque(results, name, sizeof name); /* so_major_id */
    xdr_put_opaque(results, name, sizeof name); /* eir_server_scope */
    xdr_put32(results, 0);                      /* no implementation id */
}

nfs4_result nfs4_op_exchange_id(struct nfs4_compound *compound) {
    struct xdr_reader *arguments = compound->arguments;
    struct exchange_id_request requested = {.verifier = xdr_get64(arguments),
                                            .uid = caller_uid(compound)};
    requested.owner = xdr_get_opaque(arguments, NFS4_OPAQUE_BYTES_MAX);
    requested.flags = xdr_get32(arguments);
    uint32_t protection = xdr_get_at_most(arguments, NFS4_PROTECT_SSV);
    if (protection != NFS4_PROTECT_NONE) /* both kinds need Kerberos */
        return protection == NFS4_PROTECT_SSV ? NFS4ERR_ENCR_ALG_UNSUPP : NFS4ERR_INVAL;
    if (xdr_get_bool(arguments)) { /* the implementation's domain, name and date */
        xdr_get_opaque(arguments, UINT32_MAX);
        xdr_get_opaque(arguments, UINT32_MAX);
        xdr_take(arguments, 12);
    }
    if (arguments->failed)
        return NFS4ERR_BADXDR;
    if ((requested.flags & ~NFS4_EXCHANGE_CLIENT_FLAGS) || requested.owner.length_bytes == 0)
        return NFS4ERR_INVAL;
    if (!is_admitted_anywhere(&compound->caller))
        return NFS4ERR_ACCESS;
    struct nfs4_client *client;
    pthread_mutex_lock(&compound->server->lock);
    nfs4_result status = exchange(compound->server, &requested, &client);
    if (!status)
        put_exchange(compound, client);
    return nfs4_unlock_server(compound, status);
}

static void skip_callback_security(struct xdr_reader *arguments) {
    for (uint32_t count = xdr_get_at_most(arguments, SECURITY_ENTRIES_MAX); count > 0; count--) {
        uint32_t flavour = xdr_get32(arguments);
        if (flavour == RPC_AUTH_NONE)
            continue;
        xdr_get32(arguments);
        xdr_get_opaque(arguments, NFS4_OPAQUE_BYTES_MAX);
        if (flavour == RPC_AUTH_SYS) {
            xdr_get64(arguments);
            xdr_take(arguments, xdr_get_at_most(arguments, RPC_GROUPS_MAX) * 4);
        } else if (flavour == NFS4_RPCSEC_GSS) {
            xdr_get_opaque(arguments, NFS4_OPAQUE_BYTES_MAX);
        } else {
            xdr_reject(arguments);
        }
    }
}

/* A session's quota is a 64th of the session slots that are still free, so that later clients get
 * some too. */
static struct nfs4_channel_attrs negotiate_fore_channel(const struct nfs4_compound *compound,
                                                        struct nfs4_channel_attrs requested) {
    const struct rpc_origin *origin = compound->caller.origin;
    size_t free_session_slots =
        NFS4_ALL_SESSION_SLOTS_MAX -
        min_size(NFS4_ALL_SESSION_SLOTS_MAX, compound->server->session_slot_count);
    uint32_t quota = max32(NFS4_SESSION_SLOTS_MIN, (uint32_t)free_session_slots / 64);
    return (struct nfs4_channel_attrs){
        .request_bytes = min32(requested.request_bytes, origin->transfer_bytes + HEADROOM_BYTES),
        .response_bytes = min32(requested.response_bytes, origin->transfer_bytes + HEADROOM_BYTES),
        .cached_response_bytes =
            min32(requested.cached_response_bytes, NFS4_CACHED_REPLY_BYTES_MAX),
        .operation_count = min32(requested.operation_count, NFS4_OPERATIONS_MAX),
        .session_slot_count = min32(requested.session_slot_count, min32(origin->calls_max, quota)),
    };
}

/* Confirms the client, and destroys its record from before it restarted. It returns false while
 * that one has a call in progress: a write of it could land on top of the new client's. */
static bool confirm(struct nfs4_server *server, struct nfs4_client *client) {
    struct nfs4_client *earlier =
        nfs4_client_named(server, (struct xdr_bytes){client->owner, client->owner_bytes}, true);
    if (earlier && earlier != client) {
        if (!nfs4_client_quiesce(server, earlier))
            return false;
        nfs4_client_destroy(server, earlier);
    }
    client->is_confirmed = true;
    return true;
}

static nfs4_result add_session(struct nfs4_compound *compound, struct nfs4_client *client,
                               struct nfs4_channel_attrs fore,
                               const struct nfs4_channel_attrs *back) {
    if (fore.request_bytes < MESSAGE_BYTES_MIN || fore.response_bytes < MESSAGE_BYTES_MIN)
        return NFS4ERR_TOOSMALL;
    if (fore.session_slot_count == 0 || fore.operation_count == 0)
        return NFS4ERR_INVAL;
    if (client->session_count == NFS4_CLIENT_SESSIONS_MAX)
        return NFS4ERR_NOSPC;
    fore = negotiate_fore_channel(compound, fore);
    struct nfs4_session *session =
        calloc(1, sizeof *session + fore.session_slot_count * sizeof *session->session_slots);
    if (!session || !confirm(compound->server, client)) {
        free(session);
        return NFS4ERR_DELAY;
    }
    session->fore_channel = fore;
    put_be64(session->id, client->id);
    random_secret(session->id + sizeof client->id, sizeof session->id - sizeof client->id);
    compound->server->session_slot_count += fore.session_slot_count;
    client->session_count++;
    pthread_mutex_lock(&client->lock);
    list_append(&client->sessions, &session->node);
    pthread_mutex_unlock(&client->lock);

    struct xdr_writer reply = xdr_writer(client->create_reply, sizeof client->create_reply);
    xdr_put_fixed(&reply, session->id, sizeof session->id);
    xdr_put32(&reply, client->create_sequence + 1);
    xdr_put32(&reply, 0); /* not persistent, and with no back channel */
    nfs4_put_channel_attrs(&reply, &fore);
    nfs4_put_channel_attrs(&reply, back);
    client->create_reply_bytes = xdr_written_bytes(&reply);
    return NFS4_OK;
}

nfs4_result nfs4_op_create_session(struct nfs4_compound *compound) {
    struct xdr_reader *arguments = compound->arguments;
    uint64_t id = xdr_get64(arguments);
    uint32_t sequence = xdr_get32(arguments), flags = xdr_get32(arguments);
    struct nfs4_channel_attrs fore = nfs4_get_channel_attrs(arguments),
                              back = nfs4_get_channel_attrs(arguments);
    xdr_get32(arguments); /* the callback program */
    skip_callback_security(arguments);
    if (arguments->failed)
        return NFS4ERR_BADXDR;
    if (flags > CREATE_FLAGS_KNOWN)
        return NFS4ERR_INVAL;
    if (!is_admitted_anywhere(&compound->caller))
        return NFS4ERR_ACCESS;
    pthread_mutex_lock(&compound->server->lock);
    struct nfs4_client *client = nfs4_client_find(compound->server, id);
    if (!client)
        return nfs4_unlock_server(compound, NFS4ERR_STALE_CLIENTID);
    if (!client->is_confirmed && client->uid != caller_uid(compound))
        return nfs4_unlock_server(compound, NFS4ERR_CLID_INUSE);
    nfs4_result status = NFS4ERR_SEQ_MISORDERED;
    if (sequence == client->create_sequence)
        status = client->create_status;
    else if (sequence == client->create_sequence + 1)
        status = add_session(compound, client, fore, &back);
    /* A failure uses up its sequence id too. NFS4ERR_DELAY does not, because Linux retries with the
     * same one. */
    if (status != NFS4ERR_SEQ_MISORDERED && status != NFS4ERR_DELAY) {
        client->create_sequence = sequence;
        client->create_status = (enum nfs4_status)status;
    }
    if (!status) {
        nfs4_client_renew(compound->server, client);
        xdr_put_fixed(compound->results, client->create_reply, client->create_reply_bytes);
    }
    return nfs4_unlock_server(compound, status);
}

/* If it finds the session, the caller holds its client's lock. */
static struct nfs4_session *lock_session(struct nfs4_server *server, const uint8_t *id,
                                         struct nfs4_client **client) {
    if (!(*client = nfs4_client_entry(server, get_be64(id))))
        return NULL;
    pthread_mutex_lock(&(*client)->lock);
    list_each (node, &(*client)->sessions) {
        struct nfs4_session *session = container_of(node, struct nfs4_session, node);
        if (memcmp(session->id, id, sizeof session->id) == 0)
            return session;
    }
    pthread_mutex_unlock(&(*client)->lock);
    return NULL;
}

nfs4_result nfs4_op_destroy_session(struct nfs4_compound *compound) {
    const uint8_t *id = xdr_take(compound->arguments, NFS4_SESSION_ID_BYTES);
    if (!id)
        return NFS4ERR_BADXDR;
    if (compound->session && memcmp(compound->session->id, id, NFS4_SESSION_ID_BYTES) == 0 &&
        compound->finished_count + 1 < compound->operation_count)
        return NFS4ERR_NOT_ONLY_OP;
    struct nfs4_client *client;
    pthread_mutex_lock(&compound->server->lock);
    struct nfs4_session *session = lock_session(compound->server, id, &client);
    if (!session)
        return nfs4_unlock_server(compound, NFS4ERR_BADSESSION);
    /* A client that lost its connection relies on this: once the session is gone, no write of it
     * can land on top of a later one. */
    bool has_other_calls = session->call_count > (session == compound->session ? 1U : 0U);
    if (!has_other_calls)
        nfs4_session_destroy(compound->server, client, session);
    pthread_mutex_unlock(&client->lock);
    return nfs4_unlock_server(compound, has_other_calls ? NFS4ERR_DELAY : NFS4_OK);
}

nfs4_result nfs4_op_destroy_clientid(struct nfs4_compound *compound) {
    uint64_t id = xdr_get64(compound->arguments);
    if (compound->arguments->failed)
        return NFS4ERR_BADXDR;
    pthread_mutex_lock(&compound->server->lock);
    struct nfs4_client *client = nfs4_client_find(compound->server, id);
    if (!client)
        return nfs4_unlock_server(compound, NFS4ERR_STALE_CLIENTID);
    if (client->session_count || client->state_count ||
        !nfs4_client_quiesce(compound->server, client))
        return nfs4_unlock_server(compound, NFS4ERR_CLIENTID_BUSY);
    nfs4_client_destroy(compound->server, client);
    return nfs4_unlock_server(compound, NFS4_OK);
}

/* Any connection may carry a session's calls, so there is nothing to note. */
nfs4_result nfs4_op_bind_conn_to_session(struct nfs4_compound *compound) {
    const uint8_t *id = xdr_take(compound->arguments, NFS4_SESSION_ID_BYTES);
    uint32_t direction = xdr_get32(compound->arguments);
    xdr_get_bool(compound->arguments);
    if (compound->arguments->failed)
        return NFS4ERR_BADXDR;
    struct nfs4_client *client;
    if (!lock_session(compound->server, id, &client))
        return NFS4ERR_BADSESSION;
    pthread_mutex_unlock(&client->lock);
    if (direction != NFS4_CHANNEL_FORE && direction != NFS4_CHANNEL_FORE_OR_BOTH)
        return NFS4ERR_INVAL;
    xdr_put_fixed(compound->results, id, NFS4_SESSION_ID_BYTES);
    xdr_put32(compound->results, NFS4_CHANNEL_FORE);
    xdr_put_bool(compound->results, false);
    return NFS4_OK;
}

static nfs4_result replay(struct nfs4_compound *compound,
                          const struct nfs4_session_slot *session_slot) {
    if (session_slot->uid != caller_uid(compound))
        return NFS4ERR_SEQ_FALSE_RETRY;
    if (session_slot->reply_bytes == 0) {
        compound->is_uncached_retry = true;
        return NFS4_OK;
    }
    xdr_rewind(compound->results, 0);
    xdr_put_fixed(compound->results, session_slot->reply, session_slot->reply_bytes);
    return NFS4_REPLAYED;
}

/* The session slot's sequence id tells a new call from a retry (RFC 8881, section 2.10.6.1). */
static nfs4_result claim_session_slot(struct nfs4_compound *compound, struct nfs4_client *client,
                                      struct nfs4_session *session, uint32_t index,
                                      uint32_t sequence) {
    if (compound->operation_count > session->fore_channel.operation_count)
        return NFS4ERR_TOO_MANY_OPS;
    if (compound->call->call_bytes > session->fore_channel.request_bytes)
        return NFS4ERR_REQ_TOO_BIG;
    if (index >= session->fore_channel.session_slot_count)
        return NFS4ERR_BADSLOT;
    struct nfs4_session_slot *session_slot = &session->session_slots[index];
    if (session_slot->is_busy)
        return sequence == session_slot->sequence ? NFS4ERR_DELAY : NFS4ERR_SEQ_MISORDERED;
    if (sequence == session_slot->sequence && session_slot->was_used)
        return replay(compound, session_slot);
    if (sequence != session_slot->sequence + 1)
        return NFS4ERR_SEQ_MISORDERED;
    session_slot->sequence = sequence;
    session_slot->uid = caller_uid(compound);
    session_slot->is_busy = session_slot->was_used = true;
    session->call_count++;
    client->call_count++;
    compound->client = client;
    compound->client_id = client->id;
    compound->session = session;
    compound->session_slot = session_slot;
    return NFS4_OK;
}

nfs4_result nfs4_op_sequence(struct nfs4_compound *compound) {
    struct xdr_reader *arguments = compound->arguments;
    const uint8_t *id = xdr_take(arguments, NFS4_SESSION_ID_BYTES);
    uint32_t sequence = xdr_get32(arguments), index = xdr_get32(arguments);
    xdr_get32(arguments); /* sa_highest_slotid */
    compound->must_cache = xdr_get_bool(arguments);
    if (arguments->failed)
        return NFS4ERR_BADXDR;
    struct nfs4_client *client;
    struct nfs4_session *session = lock_session(compound->server, id, &client);
    if (!session)
        return NFS4ERR_BADSESSION;
    uint32_t highest_session_slot = session->fore_channel.session_slot_count - 1;
    nfs4_result status = claim_session_slot(compound, client, session, index, sequence);
    pthread_mutex_unlock(&client->lock);
    if (status)
        return status;
    xdr_put_fixed(compound->results, id, NFS4_SESSION_ID_BYTES);
    xdr_put32(compound->results, sequence);
    xdr_put32(compound->results, index);
    xdr_put32(compound->results, highest_session_slot);
    xdr_put32(compound->results, highest_session_slot);
    xdr_put32(compound->results, 0); /* sr_status_flags */
    return NFS4_OK;
}

/* This needs no lock, because no other call reads the reply of a busy session slot. */
static void keep_reply(struct nfs4_compound *compound) {
    struct nfs4_session_slot *session_slot = compound->session_slot;
    size_t length_bytes = xdr_written_bytes(compound->results);
    session_slot->reply_bytes = 0;
    if (length_bytes > NFS4_CACHED_REPLY_BYTES_MAX || compound->results->failed ||
        rpc_payload_is_in_chunk(compound->call))
        return;
    if (length_bytes > session_slot->capacity_bytes) {
        uint8_t *larger = realloc(session_slot->reply, length_bytes);
        if (!larger)
            return;
        session_slot->reply = larger;
        session_slot->capacity_bytes = (uint32_t)length_bytes;
    }
    memcpy(session_slot->reply, compound->results->start, length_bytes);
    session_slot->reply_bytes = (uint32_t)length_bytes;
}

/* A client with a call in flight never expires, so the lease is renewed only here. */
void nfs4_release_session_slot(struct nfs4_compound *compound) {
    struct nfs4_client *client = compound->client;
    struct nfs4_session *session = compound->session;
    if (!session)
        return;
    keep_reply(compound);
    uint64_t now_ns = compound->server->now_ns();
    pthread_mutex_lock(&client->lock);
    compound->session_slot->is_busy = false;
    if (client->id == compound->client_id) {
        client->call_count--;
        client->renewed_ns = now_ns;
    }
    if (--session->call_count == 0 && !list_is_linked(&session->node))
        nfs4_session_free(session);
    pthread_mutex_unlock(&client->lock);
}

nfs4_result nfs4_op_reclaim_complete(struct nfs4_compound *compound) {
    if (xdr_get_bool(compound->arguments)) /* for one file system, after a migration */
        return nfs4_need_object(compound);
    nfs4_result status = nfs4_lock_server(compound);
    if (status)
        return status;
    if (compound->client->has_reclaimed)
        return nfs4_unlock_server(compound, NFS4ERR_COMPLETE_ALREADY);
    nfs4_end_reclaims(compound->server, compound->client);
    return nfs4_unlock_server(compound, NFS4_OK);
}
