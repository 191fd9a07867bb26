#include "block/session/session.h"
#include "block/state/reservations.h"
#include "scsi/spc/alua.h"

#include <stdlib.h>

static void path_init(struct path *path, struct block_session *session) {
    *path = (struct path){.session = session, .retry.run = share_retry};
    list_init(&path->dormant_tasks);
    list_init(&path->buffer_waiters);
}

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

/* Offline too, because that stops even a task that has already reached the medium. */
void path_retire(struct path *path) {
    make_absent(path);
    path->conditions |= STOP_OFFLINE;
    path->cluster = NULL;
    list_remove(&path->written_node);
    list_append(&path->session->retired_paths, &path->retired_node);
}

static struct path *path_create(struct block_session *session, const struct disk_mapping *lun) {
    struct io_channel *io_channel = &lun->disk->io_channels[session->shard->index];
    if (!io_channel->counts)
        io_channel->counts = calloc(1, sizeof *io_channel->counts);
    struct path *path = io_channel->counts ? malloc(sizeof *path) : NULL;
    if (!path)
        return NULL;
    path_init(path, session);
    server_lock(session->server);
    path->itl = itl_obtain(session->nexus, lun->disk);
    if (path->itl)
        path->itl->path_count++;
    server_unlock(session->server);
    if (!path->itl) {
        free(path);
        return NULL;
    }
    path->disk = lun->disk;
    path->disk_generation = &lun->disk->generation;
    path->read_only = lun->read_only || lun->disk->read_only;
    path->passthrough = lun->disk->passthrough;
    path->io_channel = io_channel;
    path->counts = io_channel->counts;
    list_append(&path->io_channel->paths, &path->io_channel_node);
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

struct path *path_at(struct block_session *session, size_t index) {
    if (!session->paths[index])
        session->paths[index] = path_create(session, &session->luns.entries[index]);
    return session->paths[index];
}

struct path *path_find(struct block_session *session, uint64_t lun) {
    const struct disk_map *map = &session->luns;
    uint16_t number;
    const struct disk_mapping *found =
        scsi_lun_decode(lun, &number) ? disk_map_find(map, number) : NULL;
    return found ? path_at(session, (size_t)(found - map->entries)) : &session->absent;
}

static unsigned current_conditions(const struct path *path) {
    const struct block_disk *disk = path->disk;
    struct registrant id = itl_registrant(path->itl);
    unsigned conditions = port_group_conditions(disk, path->port_group);
    if (path->itl->events || path->session->map_changed)
        conditions |= STOP_EVENT;
    if (path->has_lost_its_file && path->session->peer)
        conditions |= STOP_TRANSITIONING; /* which hosts retry, on their next connection */
    if (disk->passthrough)
        conditions |= STOP_NO_COPIES;
    if (disk->is_shared)
        conditions |= STOP_SHARED;
    if (disk->is_reserved && !itl_is_reserver(path->itl))
        conditions |= STOP_RESERVED;
    if (disk->reservations)
        conditions |= reservations_conditions(disk->reservations, &id);
    if (!disk->store || disk->is_out_of_step)
        conditions |= STOP_OFFLINE;
    else if (!disk->medium.is_thin)
        conditions |= STOP_THICK;
    if (path->read_only || disk->medium.read_only)
        conditions |= STOP_READ_ONLY;
    if (path->read_only)
        conditions |= STOP_NO_EXPLICIT_TRANSITIONS;
    if (disk->medium.cannot_compare)
        conditions |= STOP_NO_COMPARE;
    if (path_is_reader(path))
        conditions |= STOP_READER;
    if (disk->settings.write_protected)
        conditions |= STOP_SOFTWARE_PROTECTED;
    return conditions;
}

void path_refresh(struct path *path) {
    struct block_disk *disk = path->disk;
    server_lock(disk->server);
    struct store *store = disk->store;
    path->generation = atomic_load(&disk->generation);
    path->port_group = port_group_of(disk, path->session->portal);
    path->has_lost_its_file |=
        path->medium.serial && path->medium.file_digest != disk->medium.file_digest;
    path->conditions = current_conditions(path);
    path->medium = disk->medium;
    path->settings = disk->settings;
    path->cache_epoch = disk->cache_epoch;
    enum write_cache_mode cache = disk_write_cache(disk);
    server_unlock(disk->server);
    if (path->has_lost_its_file)
        session_end_for_new_file(path->session);

    /* A host that was told that the cache is off stops flushing, and need not notice when a reset
     * turns it on again. So a flush counts only within its epoch. */
    path->write_cache = cache == WRITE_CACHE_ON || (cache == WRITE_CACHE_AFTER_FLUSH &&
                                                    path->flushed_epoch == path->cache_epoch);
    /* The store cannot close before this shard has answered the barrier that detaches it. */
    path->cluster = store ? store->cluster : NULL;
    path->queue = store ? store->operations->queue(store, path->session->shard) : NULL;
}

void path_note_flush(struct path *path) {
    if (path->flushed_epoch == path->cache_epoch)
        return;
    path->flushed_epoch = path->cache_epoch;
    session_note_write(path);
    path_refresh(path);
}

enum scsi_sense_code condition_sense(unsigned conditions) {
    switch (conditions & -conditions) {
    case STOP_ABSENT:
        return SENSE_NO_SUCH_LUN;
    case STOP_TRANSITIONING:
        return SENSE_TRANSITIONING;
    case STOP_UNAVAILABLE:
        return SENSE_UNAVAILABLE;
    case STOP_STANDBY:
        return SENSE_STANDBY;
    case STOP_OFFLINE:
        return SENSE_OFFLINE;
    case STOP_NO_PORT_STATES:
    case STOP_NO_EXPLICIT_TRANSITIONS:
    case STOP_NO_COPIES:
    case STOP_SHARED:
    case STOP_THICK:
    case STOP_NO_COMPARE:
        return SENSE_INVALID_OPCODE;
    case STOP_READ_ONLY:
    case STOP_READER:
        return SENSE_WRITE_PROTECTED;
    case STOP_SOFTWARE_PROTECTED:
        return SENSE_SOFTWARE_WRITE_PROTECTED;
    default:
        return SENSE_NONE;
    }
}
