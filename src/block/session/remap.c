/* Giving a live session a new map of disks. A path that has left the map is retired: it refuses
 * every access, and is freed once no task points at it. */
#include "block/host.h"
#include "block/session/paths.h"

#include <stdlib.h>

static bool lists_same_numbers(const struct disk_map *old, const struct disk_map *next) {
    if (old->count != next->count)
        return false;
    for (size_t i = 0; i < old->count; i++)
        if (old->entries[i].number != next->entries[i].number)
            return false;
    return true;
}

static void keep_path(struct path *path, const struct disk_mapping *mapping) {
    bool was_read_only = path->read_only;
    uint16_t old_group = path->port_group;
    path->read_only = mapping->read_only || mapping->disk->read_only;
    path_refresh(path);
    server_lock(path->disk->server);
    if (path->read_only != was_read_only)
        itl_raise(path->itl, EVENT_SETTINGS_CHANGED);
    if (path->port_group != old_group && path->disk->transitions)
        itl_raise(path->itl, EVENT_PORT_STATE_CHANGED);
    server_unlock(path->disk->server);
}

/* Moves each path that the new map keeps to its place in `paths`, which has one place for each of
 * that map's entries, and retires the rest. True if it retired any. */
static bool move_paths(struct block_session *session, const struct disk_map *map,
                       struct path **paths) {
    bool has_retired = false;
    for (size_t i = 0; i < session->map.count; i++) {
        struct path *path = session->paths[i];
        if (!path)
            continue;
        session->paths[i] = NULL;
        const struct disk_mapping *mapping = disk_map_find(map, session->map.entries[i].number);
        if (paths && mapping && mapping->disk == path->disk) {
            paths[mapping - map->entries] = path;
            keep_path(path, mapping);
        } else {
            path_retire(path);
            has_retired = true;
        }
    }
    return has_retired;
}

/* A copy may use any of the session's paths, so every copy is aborted. Its host will retry it. */
static bool may_use_retired_path(const struct block_task *task, UNUSED const void *context) {
    return task->uses_other_paths || list_is_linked(&task->path->retired_node);
}

static bool needs_retired_paths(const struct block_session *session) {
    for (uint32_t i = 0; i < session->used_tasks; i++) {
        const struct block_task *task = &session->tasks[i];
        bool is_alive = task->command || task_is_referenced(task);
        if (is_alive && (list_is_linked(&task->path->retired_node) ||
                         (task->uses_other_paths && task_is_ending(task))))
            return true;
    }
    return !list_is_empty(&session->functions);
}

/* ---- Numbers that pass to another disk ---- */

struct former_mapping {
    uint16_t number;
    uint32_t checksum; /* of its disk's identity */
};

static bool leads_elsewhere(const struct disk_map *map, uint16_t number, uint32_t checksum) {
    const struct disk_mapping *mapping = disk_map_find(map, number);
    return mapping && mapping->disk->identity.checksum != checksum;
}

bool block_session_would_be_repointed(const struct block_session *session,
                                      const struct disk_map *map) {
    for (size_t i = 0; i < session->map.count; i++) {
        const struct disk_mapping *mapping = &session->map.entries[i];
        if (leads_elsewhere(map, mapping->number, mapping->disk->identity.checksum))
            return true;
    }
    for (size_t i = 0; i < session->former_mapping_count; i++)
        if (leads_elsewhere(map, session->former_mappings[i].number,
                            session->former_mappings[i].checksum))
            return true;
    return false;
}

void block_session_each_former_number(const struct block_session *session,
                                      void (*note)(void *context, uint16_t number), void *context) {
    for (size_t i = 0; i < session->former_mapping_count; i++)
        note(context, session->former_mappings[i].number);
}

/* A host keeps its device for a number that has left the map, so that number must not come back
 * with another disk either. False without memory. */
static bool remember_former_mappings(struct block_session *session, const struct disk_map *map) {
    if (lists_same_numbers(&session->map, map))
        return true;
    struct former_mapping *former =
        calloc(session->former_mapping_count + session->map.count + 1, sizeof *former);
    if (!former)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < session->former_mapping_count; i++)
        if (!disk_map_find(map, session->former_mappings[i].number))
            former[count++] = session->former_mappings[i];
    for (size_t i = 0; i < session->map.count; i++) {
        const struct disk_mapping *mapping = &session->map.entries[i];
        if (!disk_map_find(map, mapping->number))
            former[count++] =
                (struct former_mapping){mapping->number, mapping->disk->identity.checksum};
    }
    free(session->former_mappings);
    session->former_mappings = former;
    session->former_mapping_count = count;
    return true;
}

/* Comes before block_session_remap. Returns NULL, or why the connection must end instead. An event
 * would not be enough: it stops one command, and those behind it would reach the wrong disk. */
static const char *check_map(struct block_session *session, const struct disk_map *map) {
    const struct disconnect_reasons *reasons = &session->front_end->reasons;
    if (block_session_would_be_repointed(session, map))
        return reasons->other_disk;
    return remember_former_mappings(session, map) ? NULL : reasons->no_memory_for_map;
}

/* ---- The new map ---- */

bool block_session_remap(struct block_session *session, const struct catalog_target *target,
                         const struct catalog_portal *portal, const struct disk_map *map) {
    static const struct disk_map no_disks;
    struct path **paths = (struct path **)calloc(map->count + 1, sizeof(struct path *));
    if (!paths)
        map = &no_disks;
    session->target = target;
    session->portal = portal;
    session->map_changed |= !lists_same_numbers(&session->map, map);
    bool has_retired = move_paths(session, map, paths);
    session->map = *map;
    if (paths) {
        free((void *)session->paths);
        session->paths = paths;
    }
    if (has_retired)
        session_abort_chosen(session, may_use_retired_path, NULL, false);
    if (!list_is_empty(&session->retired_paths) && needs_retired_paths(session))
        return false;
    paths_destroy_retired(session);
    return paths != NULL;
}

bool host_reconfigure(struct host_connection *connection, struct block_session *session) {
    const struct host_access *access = &connection->access;
    const char *refusal = host_readmit(connection);
    if (!refusal && session)
        refusal = check_map(session, &access->rule->map);
    if (refusal) {
        connection->peer->close(connection->peer, refusal);
        return false;
    }
    return !session ||
           block_session_remap(session, access->target, access->portal, &access->rule->map);
}
