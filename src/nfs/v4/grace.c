/* Who may reclaim after a restart (RFC 8881, section 8.4). The state file lists each client with
 * the kinds of state that it has held, so the grace period holds back only what could conflict:
 * most clients never deny or lock, and then nobody waits.
 *
 * The file is XDR: a version, a count, and for each client NFS4_HELD_* bits and its owner string.
 */
#include "nfs/v4/state.h"

#include "base/log.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>

enum { RECORDS_VERSION = 1, HEADER_BYTES = 8, RECORD_OVERHEAD_BYTES = 12 };
#define RECORDS_BYTES_MAX (64 * MIB)
#define RETRY_NS SECOND_NS

struct reclaimer {
    struct list_node node;
    uint32_t held, owner_bytes;
    uint8_t owner[];
};

static struct reclaimer *reclaimer_at(struct list_node *node) {
    return container_of(node, struct reclaimer, node);
}

static void sum_reclaimable(struct nfs4_server *server) {
    uint32_t held = 0;
    list_each (node, &server->reclaimers)
        held |= reclaimer_at(node)->held;
    atomic_store(&server->reclaimable, held);
}

static struct reclaimer *find_reclaimer(struct nfs4_server *server, struct xdr_bytes owner) {
    list_each (node, &server->reclaimers) {
        struct reclaimer *reclaimer = reclaimer_at(node);
        if (nfs4_same_bytes(reclaimer->owner, reclaimer->owner_bytes, owner))
            return reclaimer;
    }
    return NULL;
}

static struct xdr_bytes owner_of(const struct nfs4_client *client) {
    return (struct xdr_bytes){client->owner, client->owner_bytes};
}

/* If the file lists a client twice, its records are merged. */
static bool add_reclaimer(struct nfs4_server *server, uint32_t held, struct xdr_bytes owner) {
    struct reclaimer *reclaimer = find_reclaimer(server, owner);
    if (!reclaimer) {
        reclaimer = calloc(1, sizeof *reclaimer + owner.length_bytes);
        if (!reclaimer)
            return false;
        reclaimer->owner_bytes = owner.length_bytes;
        memcpy(reclaimer->owner, owner.bytes, owner.length_bytes);
        list_append(&server->reclaimers, &reclaimer->node);
    }
    reclaimer->held |= held | NFS4_HELD_OPEN;
    return true;
}

/* With no `server` it only checks the file. A missing one has no records. */
static bool read_records(const char *path, struct nfs4_server *server, uint32_t *count,
                         struct error *error) {
    size_t length_bytes;
    char *bytes = state_file_read(path, RECORDS_BYTES_MAX, &length_bytes, error);
    if (!bytes)
        return error->code == ENOENT;
    struct xdr_reader reader = xdr_reader((const uint8_t *)bytes, length_bytes);
    bool is_whole = xdr_get32(&reader) == RECORDS_VERSION;
    *count = xdr_get32(&reader);
    for (uint32_t index = 0; is_whole && index < *count; index++) {
        uint32_t held = xdr_get32(&reader);
        struct xdr_bytes owner = xdr_get_opaque(&reader, NFS4_OPAQUE_BYTES_MAX);
        is_whole = !reader.failed && (!server || add_reclaimer(server, held, owner));
    }
    free(bytes);
    return (is_whole && !reader.failed) ||
           fail(error, EINVAL,
                "%s is damaged, or from a later release: delete it, at the cost of the locks that "
                "NFS clients hold",
                path);
}

bool nfs4_records_check(const char *path, struct error *error) {
    return read_records(path, NULL, &(uint32_t){0}, error);
}

bool nfs4_records_load(struct nfs4_server *server, struct error *error) {
    uint32_t count = 0;
    state_file_reserve(server->records_path);
    if (!read_records(server->records_path, server, &count, error))
        return false;
    sum_reclaimable(server);
    server->grace_end_ns = server->now_ns() + server->lease_seconds * SECOND_NS;
    if (count)
        log_info("NFS: earlier clients have %u seconds to reclaim their opens and locks",
                 server->lease_seconds);
    return true;
}

void nfs4_records_free(struct nfs4_server *server) {
    for (struct list_node *node; (node = list_pop(&server->reclaimers));)
        free(reclaimer_at(node));
}

/* Returns the size that the records need. With no room in `writer`, that is all it does. */
static size_t put_records(struct nfs4_server *server, struct xdr_writer *writer) {
    size_t size_bytes = HEADER_BYTES;
    uint32_t count = 0;
    xdr_put32(writer, RECORDS_VERSION);
    xdr_put32(writer, 0);
    list_each (node, &server->reclaimers) {
        const struct reclaimer *reclaimer = reclaimer_at(node);
        xdr_put32(writer, reclaimer->held);
        xdr_put_opaque(writer, reclaimer->owner, reclaimer->owner_bytes);
        size_bytes += RECORD_OVERHEAD_BYTES + reclaimer->owner_bytes;
        count++;
    }
    for (size_t index = 0; index < NFS4_CLIENTS_MAX; index++) {
        const struct nfs4_client *client = atomic_load(&server->clients[index]);
        /* Until RECLAIM_COMPLETE it is listed only as a reclaimer. If the grace period ends first,
         * it may still believe in a lock that goes to another (RFC 8881, section 8.4.3). */
        if (!client || !client->held || !client->has_reclaimed)
            continue;
        xdr_put32(writer, client->held);
        xdr_put_opaque(writer, client->owner, client->owner_bytes);
        size_bytes += RECORD_OVERHEAD_BYTES + client->owner_bytes;
        count++;
    }
    xdr_patch32(writer, XDR_UNIT_BYTES, count);
    return size_bytes;
}

bool nfs4_records_need_retry(struct nfs4_server *server) {
    uint64_t failed_ns = atomic_load(&server->save_failed_ns);
    return failed_ns && server->now_ns() - failed_ns >= RETRY_NS;
}

bool nfs4_records_are_saved(struct nfs4_server *server) {
    return atomic_load(&server->saved_version) == atomic_load(&server->records_version);
}

static void write_records(struct nfs4_server *server) {
    uint8_t header[HEADER_BYTES];
    struct xdr_writer writer = xdr_writer(header, sizeof header);
    struct error error;
    pthread_mutex_lock(&server->lock);
    uint64_t version = atomic_load(&server->records_version);
    bool has_forgotten = server->has_forgotten_record;
    server->has_forgotten_record = false;
    size_t size_bytes = put_records(server, &writer);
    uint8_t *bytes = malloc(size_bytes);
    if (bytes) {
        writer = xdr_writer(bytes, size_bytes);
        put_records(server, &writer);
    }
    pthread_mutex_unlock(&server->lock);
    bool is_saved =
        bytes ? state_file_replace(server->records_path, bytes, xdr_written_bytes(&writer), &error)
              : fail(&error, ENOMEM, "out of memory");
    if (is_saved)
        state_file_reserve(server->records_path);
    else
        log_error("NFS clients may lose their locks if the server restarts: %s", error.message);
    /* The file on disk still lists a client that has lost its state. After a restart, it could
     * reclaim a lock that has since gone to another. */
    if (!is_saved && has_forgotten)
        state_file_remove(server->records_path, &error);
    atomic_store(&server->save_failed_ns, is_saved ? 0 : max64(server->now_ns(), 1));
    free(bytes);
    atomic_store(&server->saved_version, version);
}

void nfs4_records_save(struct nfs4_server *server) {
    pthread_mutex_lock(&server->saving_lock);
    if (!nfs4_records_are_saved(server) || atomic_load(&server->save_failed_ns))
        write_records(server);
    pthread_mutex_unlock(&server->saving_lock);
}

void nfs4_note_held(struct nfs4_server *server, struct nfs4_client *client, uint32_t held) {
    if (held & ~client->held)
        atomic_fetch_add(&server->records_version, 1);
    client->held |= held;
}

void nfs4_forget_held(struct nfs4_server *server, struct nfs4_client *client) {
    if (client->held)
        atomic_fetch_add(&server->records_version, 1);
    server->has_forgotten_record |= client->held != 0;
    client->held = 0;
}

static void reclaimers_changed(struct nfs4_server *server) {
    sum_reclaimable(server);
    atomic_fetch_add(&server->records_version, 1);
    if (list_is_empty(&server->reclaimers))
        log_info("NFS: the grace period is over");
}

void nfs4_end_reclaims(struct nfs4_server *server, struct nfs4_client *client) {
    struct reclaimer *reclaimer = find_reclaimer(server, owner_of(client));
    client->has_reclaimed = true;
    if (client->held)
        atomic_fetch_add(&server->records_version, 1);
    if (!reclaimer)
        return;
    list_remove(&reclaimer->node);
    free(reclaimer);
    reclaimers_changed(server);
}

bool nfs4_awaits_reclaim(struct nfs4_server *server, uint32_t held) {
    if (!list_is_empty(&server->reclaimers) && server->now_ns() >= server->grace_end_ns) {
        nfs4_records_free(server);
        server->has_forgotten_record = true;
        reclaimers_changed(server);
    }
    return (atomic_load(&server->reclaimable) & held) != 0;
}

enum nfs4_status nfs4_check_grace(struct nfs4_server *server, const struct nfs4_client *client,
                                  bool is_reclaim, uint32_t conflicting) {
    /* This comes first because it also ends a grace period whose time is up. */
    bool must_wait = nfs4_awaits_reclaim(server, conflicting);
    if (is_reclaim) {
        bool may_reclaim = !client->has_reclaimed && find_reclaimer(server, owner_of(client));
        return may_reclaim ? NFS4_OK : NFS4ERR_NO_GRACE;
    }
    /* A client takes no new state before its RECLAIM_COMPLETE (RFC 8881, section 18.51). */
    return must_wait || !client->has_reclaimed ? NFS4ERR_GRACE : NFS4_OK;
}
