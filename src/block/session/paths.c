#include "block/session/paths.h"

#include "block/control/nexus_end.h"
#include "block/control/ownership.h"
#include "block/task/quota.h"

#include <stdlib.h>

static void path_init(struct path *path, struct block_session *session) {
    *path = (struct path){.session = session, .retry.run = quota_retry};
    list_init(&path->dormant_tasks);
    list_init(&path->buffer_waiters);
}

/* It follows a generation that never changes, so that it is never refreshed from a disk. */
static void make_absent(struct path *path) {
    static const _Atomic uint32_t unchanging = 0;
    path->disk_generation = &unchanging;
    path->generation = 0;
    path->conditions = STOP_ABSENT;
}

void path_init_absent(struct path *path, struct block_session *session) {
    path_init(path, session);
    make_absent(path);
}

/* It is offline too, because that stops even a task that has already reached the medium. */
void path_retire(struct path *path) {
    ownership_remove_path(path);
    make_absent(path);
    path->conditions |= STOP_OFFLINE;
    path->cluster = NULL;
    list_remove(&path->written_node);
    list_append(&path->session->retired_paths, &path->retired_node);
}

static struct path *path_create(struct block_session *session, const struct disk_mapping *mapping) {
    struct block_disk *disk = mapping->disk;
    struct io_channel *channel = &disk->io_channels[session->shard->index];
    if (!channel->counts)
        channel->counts = calloc(1, sizeof *channel->counts);
    struct path *path = channel->counts ? malloc(sizeof *path) : NULL;
    if (!path)
        return NULL;
    path_init(path, session);
    server_lock(session->server);
    path->itl = itl_obtain(session->nexus, disk);
    if (path->itl)
        path->itl->path_count++;
    server_unlock(session->server);
    if (!path->itl) {
        free(path);
        return NULL;
    }
    path->disk = disk;
    path->disk_generation = &disk->generation;
    path->read_only = mapping->read_only || disk->read_only;
    path->passthrough = disk->passthrough;
    path->io_channel = channel;
    path->counts = channel->counts;
    list_append(&channel->paths, &path->io_channel_node);
    path->needs_owner = disk->is_shared && session->nexus->id.kind == REGISTRANT_WHOLE_HOST;
    ownership_add_path(path);
    path_refresh(path);
    return path;
}

void path_destroy(struct path *path, bool is_unmapped) {
    server_lock(path->disk->server);
    if (--path->itl->path_count == 0 && is_unmapped)
        itl_destroy(path->itl, NULL);
    server_unlock(path->disk->server);
    deferred_cancel(&path->retry);
    list_remove(&path->io_channel_node);
    list_remove(&path->written_node);
    free(path);
}

void paths_destroy_retired(struct block_session *session) {
    for (struct list_node *node; (node = list_pop(&session->retired_paths));)
        path_destroy(container_of(node, struct path, retired_node), true);
}

struct path *path_at(struct block_session *session, size_t index) {
    if (!session->paths[index])
        session->paths[index] = path_create(session, &session->map.entries[index]);
    return session->paths[index];
}

struct path *path_find(struct block_session *session, uint16_t number) {
    const struct disk_mapping *found = disk_map_find(&session->map, number);
    return found ? path_at(session, (size_t)(found - session->map.entries)) : &session->absent;
}
