#include "block/state/port_groups.h"

#include <stdlib.h>
#include <string.h>

struct port_group *port_group_find(const struct block_disk *disk, uint16_t id) {
    for (size_t i = 0; i < disk->port_group_count; i++)
        if (disk->port_groups[i].settings.id == id)
            return &disk->port_groups[i];
    return NULL;
}

/* NULL without memory. */
static struct port_group *obtain_group(struct block_disk *disk, uint16_t id) {
    struct port_group *groups = port_group_find(disk, id);
    if (groups)
        return groups;
    groups = reallocarray(disk->port_groups, disk->port_group_count + 1, sizeof *groups);
    if (!groups)
        return NULL;
    disk->port_groups = groups;
    groups[disk->port_group_count] = (struct port_group){.settings.id = id};
    return &groups[disk->port_group_count++];
}

static bool has_settings(const struct port_group *group,
                         const struct port_group_options *settings) {
    const struct port_group_options *own = &group->settings;
    size_t count = own->relative_port_count;
    return own->state == settings->state && own->preferred == settings->preferred &&
           count == settings->relative_port_count &&
           (!count ||
            memcmp(own->relative_ports, settings->relative_ports, count * sizeof(uint16_t)) == 0);
}

/* False, with nothing changed, without memory. */
static bool take_settings(struct port_group *group, const struct port_group_options *settings) {
    uint16_t *ports = calloc(settings->relative_port_count + 1, sizeof *ports);
    if (!ports)
        return false;
    for (size_t i = 0; i < settings->relative_port_count; i++)
        ports[i] = settings->relative_ports[i];
    free((void *)group->settings.relative_ports);
    group->settings = *settings;
    group->settings.relative_ports = ports;
    return true;
}

bool port_groups_init(struct block_disk *disk, const struct port_group_options *groups,
                      size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct port_group *group = obtain_group(disk, groups[i].id);
        if (!group || !take_settings(group, &groups[i]))
            return false;
    }
    return true;
}

void port_groups_free(struct block_disk *disk) {
    for (size_t i = 0; i < disk->port_group_count; i++)
        free((void *)disk->port_groups[i].settings.relative_ports);
    free(disk->port_groups);
}

void port_group_apply(struct block_disk *disk, const struct group_state *state) {
    struct port_group *group = obtain_group(disk, state->id);
    if (!group)
        return;
    group->settings.state = state->state;
    group->settings.preferred = state->preferred;
    group->cause = state->cause;
}

uint16_t port_group_of(const struct block_disk *disk, const struct catalog_portal *portal) {
    for (size_t i = 0; i < disk->port_group_count; i++) {
        const struct port_group_options *group = &disk->port_groups[i].settings;
        for (size_t port = 0; port < group->relative_port_count; port++)
            if (group->relative_ports[port] == portal->relative_port)
                return group->id;
    }
    return portal->port_group;
}

unsigned port_group_conditions(const struct block_disk *disk, uint16_t group_id) {
    if (!disk->transitions)
        return STOP_NO_PORT_STATES | STOP_NO_EXPLICIT_TRANSITIONS;
    unsigned conditions =
        disk->transitions & TRANSITIONS_EXPLICIT ? 0 : STOP_NO_EXPLICIT_TRANSITIONS;
    const struct port_group *group = port_group_find(disk, group_id);
    switch (group ? group->settings.state : PORT_ACTIVE_OPTIMIZED) {
    case PORT_STANDBY:
        return conditions | STOP_STANDBY;
    case PORT_UNAVAILABLE:
        return conditions | STOP_UNAVAILABLE;
    case PORT_TRANSITIONING:
        return conditions | STOP_TRANSITIONING;
    default:
        return conditions;
    }
}

bool port_groups_adopt(struct block_disk *disk, const struct catalog_target *target) {
    for (size_t i = 0; i < target->portal_count; i++)
        if (!obtain_group(disk, port_group_of(disk, &target->portals[i])))
            return false;
    return true;
}

bool port_group_configure(struct block_disk *disk, const struct port_group_options *settings,
                          bool *has_changed) {
    struct port_group *group = obtain_group(disk, settings->id);
    *has_changed = false;
    if (!group)
        return false;
    if (has_settings(group, settings))
        return true;
    if (!take_settings(group, settings))
        return false;
    group->cause = CAUSE_IMPLICIT;
    *has_changed = true;
    return true;
}
