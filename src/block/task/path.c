/* Keeping a path's copy of its disk's state up to date. */
#include "block/state/port_groups.h"
#include "block/state/reservations.h"
#include "block/task/session_state.h"

static void disconnect(struct timer *timer) {
    struct block_session *session = container_of(timer, struct block_session, disconnect_timer);
    session->peer->close(session->peer, session->front_end->reasons.other_file);
}

/* The host has cached the old file's contents, and only a new connection makes it look again. A
 * path can be refreshed from inside the connection's own code, so that is closed on the next turn.
 */
static void disconnect_for_new_file(struct block_session *session) {
    session->disconnect_timer.expired = disconnect;
    if (session->peer && !session->closed && !session->disconnect_timer.running)
        timer_start(session->shard->loop, &session->disconnect_timer, 0);
}

/* A host that has just arrived is told to wait until it is known whether the disk follows it. */
static unsigned conditions_without_ownership(const struct path *path, unsigned port_conditions) {
    const struct disk_ownership *ownership = &path->disk->ownership;
    bool is_undecided = ownership->last_decided_bid < path->itl->first_bid &&
                        !ownership->lacks_lease &&
                        !(port_conditions & (STOP_STANDBY | STOP_UNAVAILABLE));
    return is_undecided ? STOP_TRANSITIONING : STOP_STANDBY;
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
    if (path->needs_owner && disk->store && !disk_is_owned_here(disk))
        conditions |= conditions_without_ownership(path, conditions);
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

void path_note_portal(struct path *path) {
    path->portal_port = path->session->portal->relative_port;
    path->portal_group = path->session->portal->port_group;
}

void path_refresh(struct path *path) {
    struct block_disk *disk = path->disk;
    server_lock(disk->server);
    struct store *store = disk->store;
    path->generation = atomic_load(&disk->generation);
    path->port_group = port_group_of(disk, path->session->portal);
    path_note_portal(path);
    path->has_lost_its_file |=
        path->medium.serial && path->medium.file_digest != disk->medium.file_digest;
    path->conditions = current_conditions(path);
    path->medium = disk->medium;
    path->settings = disk->settings;
    path->cache_epoch = disk->cache_epoch;
    path->is_limited = disk->is_limited;
    enum write_cache_mode cache = disk_write_cache(disk);
    server_unlock(disk->server);
    if (path->has_lost_its_file)
        disconnect_for_new_file(path->session);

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
