/* A controller's record of its namespaces, from which it learns what its host must be told.
 *
 * Each namespace is an ANA group of its own, with the same number, because each disk has its own
 * state at each port group. */
#include "block/session/paths.h"
#include "block/state/port_groups.h"
#include "nvme/target/admin/admin.h"

#include <stdlib.h>

/* By the number that the log page and the feature's mask give each kind. */
static const enum block_event notice_events[] = {
    [1] = EVENT_REGISTRATIONS_PREEMPTED,
    [2] = EVENT_RESERVATIONS_RELEASED,
    [3] = EVENT_RESERVATIONS_PREEMPTED,
};

/* Needs the lock. */
static enum nvme_ana_state ana_state(const struct path *path) {
    if (path->conditions & STOP_TRANSITIONING)
        return NVME_ANA_STATE_CHANGE;
    if (path->conditions & (STOP_UNAVAILABLE | STOP_STANDBY | STOP_OFFLINE))
        return NVME_ANA_STATE_INACCESSIBLE;
    const struct port_group *group = port_group_find(path->disk, path->port_group);
    return path->disk->transitions && group && group->settings.state == PORT_ACTIVE_NON_OPTIMIZED
               ? NVME_ANA_STATE_NON_OPTIMIZED
               : NVME_ANA_STATE_OPTIMIZED;
}

static void observe(struct path *path, struct nvme_namespace *record) {
    path_update(path);
    record->generation = path->generation;
    record->block_count = path->medium.block_count;
    record->is_read_only = path->conditions & (STOP_READ_ONLY | STOP_SOFTWARE_PROTECTED);
    server_lock(path->disk->server);
    record->ana_state = ana_state(path);
    for (size_t kind = 1; kind < array_length(notice_events); kind++)
        record->notice_counts[kind] = path->itl->event_counts[notice_events[kind]];
    server_unlock(path->disk->server);
}

/* ---- Noting differences: each returns a bit for every enum nvme_event that is due ---- */

static unsigned note_changed(struct nvme_admin *admin, uint16_t nsid) {
    size_t count = admin->changed_count, index = 0;
    if (count > NVME_NAMESPACES_MAX)
        return 1U << ON_NAMESPACES;
    while (index < count && admin->changed_nsids[index] < nsid)
        index++;
    bool is_listed = index < count && admin->changed_nsids[index] == nsid;
    if (!is_listed && ++admin->changed_count <= NVME_NAMESPACES_MAX) {
        memmove(admin->changed_nsids + index + 1, admin->changed_nsids + index,
                (count - index) * sizeof nsid);
        admin->changed_nsids[index] = nsid;
    }
    return 1U << ON_NAMESPACES;
}

/* A namespace that comes or goes takes its group with it, which is no change of state. */
static unsigned note_added_or_removed(struct nvme_admin *admin, uint16_t nsid) {
    admin->ana_change_count++;
    return note_changed(admin, nsid);
}

/* When the list is full, the gap in the last one's number tells the host that some were lost. */
static unsigned note_reservation(struct nvme_admin *admin, uint16_t nsid, uint8_t kind) {
    admin->notice_count++;
    if (admin->unread_notice_count < NVME_RESERVATION_NOTICES_MAX)
        admin->notices[admin->unread_notice_count++] =
            (struct nvme_reservation_notice){.nsid = nsid, .kind = kind};
    admin->notices[admin->unread_notice_count - 1].number = admin->notice_count;
    return 1U << ON_RESERVATION;
}

static unsigned note_differences(struct nvme_admin *admin, const struct nvme_namespace *old,
                                 struct nvme_namespace *now) {
    unsigned events = 0;
    if (now->block_count != old->block_count || now->is_read_only != old->is_read_only)
        events |= note_changed(admin, now->nsid);
    if (now->ana_state != old->ana_state) {
        now->ana_change_count++;
        admin->ana_change_count++;
        events |= 1U << ON_ANA;
    }
    for (size_t kind = 1; kind < array_length(notice_events); kind++)
        if (now->notice_counts[kind] != old->notice_counts[kind] &&
            !(now->masked_notices >> kind & 1))
            events |= note_reservation(admin, now->nsid, (uint8_t)kind);
    return events;
}

/* ---- Reviewing ---- */

/* Fills in `next`, which has room for the session's map. Both lists are in order of NSID. */
static unsigned merge(struct nvme_queue *queue, struct nvme_namespace *next, bool map_is_new) {
    struct nvme_admin *admin = nvme_admin_of(queue);
    const struct block_session *session = queue->session;
    size_t old_index = 0;
    unsigned events = 0;
    for (size_t i = 0; i < session->map.count; i++) {
        uint16_t nsid = session->map.entries[i].number;
        struct path *path = session->paths[i];
        while (old_index < admin->namespace_count && admin->namespaces[old_index].nsid < nsid)
            events |= note_added_or_removed(admin, admin->namespaces[old_index++].nsid);
        if (old_index == admin->namespace_count || admin->namespaces[old_index].nsid != nsid) {
            next[i] = (struct nvme_namespace){.nsid = nsid, .ana_change_count = 1};
            observe(path, &next[i]);
            events |= note_added_or_removed(admin, nsid);
            continue;
        }
        const struct nvme_namespace *old = &admin->namespaces[old_index++];
        next[i] = *old;
        if (map_is_new || old->generation != *path->disk_generation)
            observe(path, &next[i]);
        events |= note_differences(admin, old, &next[i]);
    }
    while (old_index < admin->namespace_count)
        events |= note_added_or_removed(admin, admin->namespaces[old_index++].nsid);
    return events;
}

/* A review has two records of each namespace at once. */
static bool reserve_namespaces(struct nvme_queue *queue, size_t count) {
    const size_t each_bytes = 2 * sizeof(struct nvme_namespace) + sizeof(struct path *) +
                              sizeof(struct path) + sizeof(struct itl_nexus);
    struct nvme_admin *admin = nvme_admin_of(queue);
    struct error unused;
    if (count <= admin->reserved_namespace_count)
        return true;
    size_t more_bytes = (count - admin->reserved_namespace_count) * each_bytes;
    if (!memory_reserve(&queue->account, queue->account.reserved_bytes + more_bytes, &unused))
        return false;
    admin->reserved_namespace_count = count;
    return true;
}

/* A connected host does not lose its controller to the limit when it is given more disks. */
bool nvme_namespaces_review(struct nvme_queue *queue, bool map_is_new) {
    struct nvme_admin *admin = nvme_admin_of(queue);
    struct block_session *session = queue->session;
    bool is_first = !queue->has_logged_in;
    if (map_is_new && !reserve_namespaces(queue, session->map.count) && is_first)
        return false;
    for (size_t i = 0; i < session->map.count; i++)
        if (!path_at(session, i))
            return false;
    struct nvme_namespace *next = calloc(session->map.count + 1, sizeof *next);
    if (!next)
        return false;
    unsigned events = merge(queue, next, map_is_new);
    free(admin->namespaces);
    admin->namespaces = next;
    admin->namespace_count = session->map.count;
    if (is_first)
        admin->changed_count = 0;
    for (unsigned event = 0; event < NVME_EVENT_KINDS && !is_first; event++)
        if (events >> event & 1)
            nvme_event_raise(queue, event);
    return true;
}

struct nvme_namespace *nvme_namespace_find(const struct nvme_queue *queue, uint32_t nsid) {
    const struct disk_map *map = &queue->session->map;
    const struct disk_mapping *mapping =
        nsid <= NVME_NSID_MAX ? disk_map_find(map, (uint16_t)nsid) : NULL;
    return mapping ? &nvme_admin_of(queue)->namespaces[mapping - map->entries] : NULL;
}

struct path *nvme_namespace_path(const struct nvme_queue *queue, uint32_t nsid) {
    const struct nvme_namespace *record = nvme_namespace_find(queue, nsid);
    if (!record)
        return NULL;
    struct path *path = queue->session->paths[record - nvme_admin_of(queue)->namespaces];
    path_update(path);
    return path;
}
