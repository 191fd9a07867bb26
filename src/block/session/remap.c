/* Giving a live session a new LUN map. A path that has left the map is retired: it refuses every
 * access, and is freed once no task points at it. */
#include "block/session/session.h"

#include <stdlib.h>

static bool lists_same_numbers(const struct disk_map *old, const struct disk_map *next) {
    if (old->count != next->count)
        return false;
    for (size_t i = 0; i < old->count; i++)
        if (old->entries[i].number != next->entries[i].number)
            return false;
    return true;
}

static void keep_path(struct path *path, const struct disk_mapping *lun) {
    bool was_read_only = path->read_only;
    uint16_t old_group = path->port_group;
    path->read_only = lun->read_only || lun->disk->read_only;
    path_refresh(path);
    server_lock(path->disk->server);
    if (path->read_only != was_read_only)
        itl_raise(path->itl, EVENT_SETTINGS_CHANGED);
    if (path->port_group != old_group && path->disk->transitions)
        itl_raise(path->itl, EVENT_PORT_STATE_CHANGED);
    server_unlock(path->disk->server);
}

/* Into `paths`, which stands beside `luns`. True if any path was retired. */
static bool move_paths(struct block_session *session, const struct disk_map *luns,
                       struct path **paths) {
    bool has_retired = false;
    for (size_t i = 0; i < session->luns.count; i++) {
        struct path *path = session->paths[i];
        if (!path)
            continue;
        session->paths[i] = NULL;
        const struct disk_mapping *lun = disk_map_find(luns, session->luns.entries[i].number);
        if (paths && lun && lun->disk == path->disk) {
            paths[lun - luns->entries] = path;
            keep_path(path, lun);
        } else {
            path_retire(path);
            has_retired = true;
        }
    }
    return has_retired;
}

/* A copy may have an end on any path. Hosts retry what ends with TASK ABORTED. */
static bool may_use_retired_path(const struct block_task *task, UNUSED const void *context) {
    return task->reaches_other_paths || list_is_linked(&task->path->retired_node);
}

static bool needs_retired_paths(const struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        const struct block_task *task = &session->tasks[i];
        bool is_alive = task->command || task->access.state == ACCESS_IN_STORE;
        if (is_alive && (list_is_linked(&task->path->retired_node) ||
                         (task->reaches_other_paths && task->ending)))
            return true;
    }
    return !list_is_empty(&session->functions);
}

/* ---- Numbers that pass to another disk ---- */

struct former_mapping {
    uint16_t number;
    uint32_t checksum; /* of its disk's identity */
};

static bool gives_away(const struct disk_map *luns, uint16_t number, uint32_t checksum) {
    const struct disk_mapping *lun = disk_map_find(luns, number);
    return lun && lun->disk->identity.checksum != checksum;
}

bool block_session_would_be_repointed(const struct block_session *session,
                                      const struct disk_map *luns) {
    for (size_t i = 0; i < session->luns.count; i++) {
        const struct disk_mapping *lun = &session->luns.entries[i];
        if (gives_away(luns, lun->number, lun->disk->identity.checksum))
            return true;
    }
    for (size_t i = 0; i < session->former_mapping_count; i++)
        if (gives_away(luns, session->former_mappings[i].number,
                       session->former_mappings[i].checksum))
            return true;
    return false;
}

/* A host keeps its device for a number that has gone. False without memory. */
static bool remember_former_luns(struct block_session *session, const struct disk_map *luns) {
    if (lists_same_numbers(&session->luns, luns))
        return true;
    struct former_mapping *former =
        calloc(session->former_mapping_count + session->luns.count + 1, sizeof *former);
    if (!former)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < session->former_mapping_count; i++)
        if (!disk_map_find(luns, session->former_mappings[i].number))
            former[count++] = session->former_mappings[i];
    for (size_t i = 0; i < session->luns.count; i++) {
        const struct disk_mapping *lun = &session->luns.entries[i];
        if (!disk_map_find(luns, lun->number))
            former[count++] = (struct former_mapping){lun->number, lun->disk->identity.checksum};
    }
    free(session->former_mappings);
    session->former_mappings = former;
    session->former_mapping_count = count;
    return true;
}

const char *block_session_check_map(struct block_session *session, const struct disk_map *luns) {
    if (block_session_would_be_repointed(session, luns))
        return "one of its LUNs now leads to another disk";
    return remember_former_luns(session, luns) ? NULL : "there is no memory for its new LUNs";
}

static void end_connection(struct timer *timer) {
    struct peer *peer = container_of(timer, struct block_session, ending_timer)->peer;
    peer->close(peer, "one of its LUNs now leads to another file");
}

void session_end_for_new_file(struct block_session *session) {
    session->ending_timer.expired = end_connection;
    if (session->peer && !session->closed && !session->ending_timer.running)
        timer_start(session->shard->loop, &session->ending_timer, 0);
}

/* ---- The new map ---- */

bool block_session_remap(struct block_session *session, const struct catalog_target *target,
                         const struct catalog_portal *portal, const struct disk_map *luns) {
    static const struct disk_map no_luns;
    struct path **paths = (struct path **)calloc(luns->count + 1, sizeof(struct path *));
    if (!paths)
        luns = &no_luns;
    session->target = target;
    session->portal = portal;
    session->map_changed |= !lists_same_numbers(&session->luns, luns);
    bool has_retired = move_paths(session, luns, paths);
    session->luns = *luns;
    if (paths) {
        free((void *)session->paths);
        session->paths = paths;
    }
    if (has_retired)
        session_abort_chosen(session, may_use_retired_path, NULL, false);
    if (!list_is_empty(&session->retired_paths) && needs_retired_paths(session))
        return false;
    session_free_retired_paths(session);
    return paths != NULL;
}
