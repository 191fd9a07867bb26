#include "block/state/draft.h"

#include "block/session/session.h"

#include <stdlib.h>

struct draft *draft_create(void) {
    struct draft *draft = calloc(1, sizeof *draft);
    struct reservations *reservations =
        malloc(sizeof *reservations + REGISTRATIONS_MAX * sizeof(struct registration));
    if (!draft || !reservations) {
        free(draft);
        free(reservations);
        return NULL;
    }
    *reservations = (struct reservations){0};
    draft->reservations = reservations;
    return draft;
}

void draft_destroy(struct draft *draft) {
    if (draft)
        free(draft->reservations);
    free(draft);
}

bool draft_set_group(struct draft *draft, const struct group_state *group) {
    size_t index = 0;
    while (index < draft->group_count && draft->groups[index].id != group->id)
        index++;
    if (index == DRAFT_GROUPS_MAX)
        return false;
    draft->groups[index] = *group;
    draft->group_count = max_size(draft->group_count, index + 1);
    return true;
}

bool draft_aborts_path(const struct draft *draft, const struct path *path) {
    if (!draft->notice.aborts_preempted)
        return false;
    struct nexus_id id = link_id(path->link);
    for (size_t i = 0; i < draft->reservations->count; i++) {
        const struct registration *registration = &draft->reservations->registrations[i];
        if (registration->preempted && nexus_id_covers(&registration->id, &id))
            return true;
    }
    return false;
}

void state_snapshot(const struct block_disk *disk, struct draft *draft) {
    const struct reservations *current = disk->reservations;
    if (current)
        memcpy(draft->reservations, current,
               sizeof *current + current->count * sizeof(struct registration));
    draft->is_reserved = disk->is_reserved;
    draft->reserver = disk->reserver;
    draft->modes = disk->modes;
}

static bool has_link(const struct block_disk *disk, const struct nexus_id *id) {
    list_each (node, &disk->links) {
        struct nexus_id linked = link_id(container_of(node, struct link, disk_node));
        if (nexus_id_covers(id, &linked))
            return true;
    }
    return false;
}

void state_publish(struct block_disk *disk, const struct draft *draft,
                   struct reservations *reservations) {
    if (reservations) {
        free(disk->reservations);
        disk->reservations = reservations;
    }
    if (!disk->is_reserved || !nexus_id_covers(&disk->reserver, &draft->reserver))
        disk->reserved_ns = monotonic_ns();
    /* Its nexus may have ended since the draft was made. */
    disk->is_reserved = draft->is_reserved &&
                        (draft->reserver.slot != disk->slot || has_link(disk, &draft->reserver));
    disk->reserver = draft->reserver;
    disk->cache_epoch += disk->modes.cache_disabled != draft->modes.cache_disabled;
    disk->modes = draft->modes;
    for (size_t i = 0; i < draft->group_count; i++)
        alua_apply(disk, &draft->groups[i]);
    disk_changed(disk);
}

void state_notify(struct block_disk *disk, const struct draft *draft, const struct nexus *except) {
    const struct reservations *reservations = draft->reservations;
    list_each (node, &disk->links) {
        struct link *link = container_of(node, struct link, disk_node);
        struct nexus_id id = link_id(link);
        unsigned attentions = link->nexus == except ? 0 : draft->notice.attentions;
        for (size_t i = 0; i < reservations->count; i++) {
            const struct registration *registration = &reservations->registrations[i];
            if (registration->attentions && nexus_id_covers(&registration->id, &id))
                attentions |= registration->attentions;
        }
        for (unsigned attention = 0; attention < ATTENTION_COUNT; attention++)
            if (attentions & 1U << attention)
                link_raise(link, attention);
    }
}
