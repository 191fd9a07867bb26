/* Opens and lock states, and the stateids that name them (RFC 8881, section 8.2). A stateid's
 * `other` is the client id and a number. That number holds an index into the client's table, and a
 * generation that keeps an old stateid from matching the entry's next use. */
#include "nfs/v4/state.h"

#include "base/log.h"
#include "nfs/files/handle.h"

#include <stdlib.h>

enum { NUMBER_AT = 8, FIRST_ENTRY_COUNT = 16 };

static struct list *bucket_of(struct nfs4_server *server, const struct nfs_handle *handle) {
    return &server->files[handle_signature(handle) % NFS4_FILE_BUCKETS];
}

struct nfs4_file *nfs4_file_find(struct nfs4_server *server, const struct nfs_handle *handle) {
    list_each (node, bucket_of(server, handle)) {
        struct nfs4_file *file = container_of(node, struct nfs4_file, node);
        if (file_handles_equal(&file->handle, handle))
            return file;
    }
    return NULL;
}

static struct nfs4_file *file_for(struct nfs4_server *server, const struct nfs_handle *handle) {
    struct nfs4_file *file = nfs4_file_find(server, handle);
    if (file)
        return file;
    file = malloc(sizeof *file);
    if (!file)
        return NULL;
    file->handle = *handle;
    list_init(&file->states);
    list_append(bucket_of(server, handle), &file->node);
    return file;
}

/* The free entries form a list, whose end is marked by the index `entry_count`. */
static bool ensure_free_entry(struct nfs4_client *client) {
    if (client->first_free_entry < client->entry_count)
        return true;
    uint32_t count = max32(FIRST_ENTRY_COUNT, 2 * client->entry_count);
    pthread_mutex_lock(&client->lock);
    struct nfs4_state_entry *entries = realloc(client->entries, count * sizeof *entries);
    if (entries) {
        for (uint32_t index = client->entry_count; index < count; index++)
            entries[index] = (struct nfs4_state_entry){.next_free = index + 1};
        client->entries = entries;
        client->entry_count = count;
    }
    pthread_mutex_unlock(&client->lock);
    return entries != NULL;
}

static bool has_room(const struct nfs4_server *server, const struct nfs4_client *client) {

    if (server->state_count < NFS4_STATES_MAX && client->state_count < NFS4_CLIENT_STATES_MAX)
        return true;
    log_warning("NFS clients are at the limit on opens and lock owners: %d each, %d in all",
                NFS4_CLIENT_STATES_MAX, NFS4_STATES_MAX);
    return false;
}

struct nfs4_state *nfs4_state_create(struct nfs4_server *server, struct nfs4_client *client,
                                     const struct nfs_handle *handle, struct nfs4_state *open,
                                     struct xdr_bytes owner) {
    if (!has_room(server, client) || !ensure_free_entry(client))
        return NULL;
    struct nfs4_state *state = malloc(sizeof *state + owner.length_bytes);
    struct nfs4_file *file = state ? file_for(server, handle) : NULL;
    if (!file) {
        free(state);
        return NULL;
    }
    struct nfs4_state_entry *entry = &client->entries[client->first_free_entry];
    *state = (struct nfs4_state){.client = client,
                                 .file = file,
                                 .open = open ? open : state,
                                 .number = ++entry->generation * NFS4_CLIENT_STATES_MAX +
                                           client->first_free_entry,
                                 .owner_bytes = owner.length_bytes};
    memcpy(state->owner, owner.bytes, owner.length_bytes);
    list_append(&file->states, &state->in_file);
    client->first_free_entry = entry->next_free;
    client->state_count++;
    server->state_count++;
    pthread_mutex_lock(&client->lock);
    entry->state = state;
    pthread_mutex_unlock(&client->lock);
    return state;
}

static void release(struct nfs4_server *server, struct nfs4_state *state) {
    struct nfs4_client *client = state->client;
    uint32_t index = state->number % NFS4_CLIENT_STATES_MAX;
    pthread_mutex_lock(&client->lock);
    client->entries[index].state = NULL;
    pthread_mutex_unlock(&client->lock);
    client->entries[index].next_free = client->first_free_entry;
    client->first_free_entry = index;
    client->state_count--;
    server->state_count--;
    server->range_count -= state->range_count;
    if (state->deny)
        atomic_fetch_sub(&server->denial_count, 1);
    list_remove(&state->in_file);
    free(state->ranges);
    free(state);
}

void nfs4_state_destroy(struct nfs4_server *server, struct nfs4_state *state) {
    struct nfs4_file *file = state->file;
    list_each (node, &file->states) {
        struct nfs4_state *other = container_of(node, struct nfs4_state, in_file);
        if (other->open == state && other != state)
            release(server, other);
    }
    release(server, state);
    if (list_is_empty(&file->states)) {
        list_remove(&file->node);
        free(file);
    }
}

struct nfs4_stateid nfs4_state_advance(struct nfs4_server *server, struct nfs4_state *state,
                                       uint32_t access, uint32_t deny) {
    if (deny && !state->deny)
        atomic_fetch_add(&server->denial_count, 1);
    if (!deny && state->deny)
        atomic_fetch_sub(&server->denial_count, 1);
    pthread_mutex_lock(&state->client->lock);
    state->access = access;
    state->deny = deny;
    state->sequence = max32(state->sequence + 1, 1); /* 0 means "whichever is current" */
    pthread_mutex_unlock(&state->client->lock);
    struct nfs4_stateid stateid = {.sequence = state->sequence};
    put_be64(stateid.other, state->client->id);
    put_be32(stateid.other + NUMBER_AT, state->number);
    return stateid;
}

enum nfs4_status nfs4_state_find(const struct nfs4_client *client,
                                 const struct nfs4_stateid *stateid,
                                 const struct nfs_handle *handle, struct nfs4_state **state) {
    uint32_t number = get_be32(stateid->other + NUMBER_AT), index = number % NFS4_CLIENT_STATES_MAX;
    if (get_be64(stateid->other) != client->id || index >= client->entry_count)
        return NFS4ERR_BAD_STATEID;
    struct nfs4_state *found = *state = client->entries[index].state;
    if (!found || found->number != number ||
        (handle && !file_handles_equal(&found->file->handle, handle)))
        return NFS4ERR_BAD_STATEID;
    if (stateid->sequence == 0 || stateid->sequence == found->sequence)
        return NFS4_OK;
    return (int32_t)(stateid->sequence - found->sequence) < 0 ? NFS4ERR_OLD_STATEID
                                                              : NFS4ERR_BAD_STATEID;
}
