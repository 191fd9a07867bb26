#include "block/state/draft.h"

#include <stdlib.h>
#include <string.h>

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

bool draft_aborts_nexus(const struct draft *draft, const struct itl_nexus *itl) {
    if (!draft->notice.aborts_preempted)
        return false;
    struct registrant id = itl_registrant(itl);
    for (size_t i = 0; i < draft->reservations->count; i++) {
        const struct registration *registration = &draft->reservations->registrations[i];
        if (registration->preempted && registrant_covers(&registration->id, &id))
            return true;
    }
    return false;
}

void draft_copy_from_disk(const struct block_disk *disk, struct draft *draft) {
    const struct reservations *current = disk->reservations;
    if (current)
        memcpy(draft->reservations, current,
               sizeof *current + current->count * sizeof(struct registration));
    draft->is_reserved = disk->is_reserved;
    draft->reserver = disk->reserver;
    draft->settings = disk->settings;
}

static bool has_itl_nexus(const struct block_disk *disk, const struct registrant *id) {
    list_each (node, &disk->itl_nexuses) {
        struct registrant present = itl_registrant(container_of(node, struct itl_nexus, disk_node));
        if (registrant_covers(id, &present))
            return true;
    }
    return false;
}

void draft_publish(struct block_disk *disk, const struct draft *draft,
                   struct reservations *reservations) {
    if (reservations) {
        free(disk->reservations);
        disk->reservations = reservations;
    }
    if (!disk->is_reserved || !registrant_covers(&disk->reserver, &draft->reserver))
        disk->reserved_ns = monotonic_ns();
    /* The reserver may have logged out of this gateway since the draft was made. */
    disk->is_reserved = draft->is_reserved && (draft->reserver.gateway != disk->gateway ||
                                               has_itl_nexus(disk, &draft->reserver));
    disk->reserver = draft->reserver;
    disk->cache_epoch += disk->settings.cache_disabled != draft->settings.cache_disabled;
    disk->settings = draft->settings;
    for (size_t i = 0; i < draft->group_count; i++)
        port_group_apply(disk, &draft->groups[i]);
    disk_changed(disk);
}

bool draft_adopt(struct block_disk *disk, const struct draft *draft, uint64_t generation) {
    if (generation <= disk->record_generation && disk->has_record)
        return true;
    struct reservations *reservations = reservations_copy(draft->reservations);
    if (!reservations)
        return false;
    disk->record_generation = generation;
    disk->has_record = true;
    draft_publish(disk, draft, reservations);
    return true;
}

void draft_raise_events(struct block_disk *disk, const struct draft *draft,
                        const struct nexus *except) {
    const struct reservations *reservations = draft->reservations;
    list_each (node, &disk->itl_nexuses) {
        struct itl_nexus *itl = container_of(node, struct itl_nexus, disk_node);
        struct registrant id = itl_registrant(itl);
        unsigned events = itl->nexus == except ? 0 : draft->notice.events;
        for (size_t i = 0; i < reservations->count; i++) {
            const struct registration *registration = &reservations->registrations[i];
            if (registration->events && registrant_covers(&registration->id, &id))
                events |= registration->events;
        }
        for (unsigned event = 0; event < DISK_EVENT_COUNT; event++)
            if (events & 1U << event)
                itl_raise(itl, event);
    }
}
