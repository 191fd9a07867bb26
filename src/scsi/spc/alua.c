#include "scsi/spc/alua.h"

#include "base/log.h"
#include "block/session/session.h"
#include "block/state/draft.h"
#include "scsi/target/dispatch.h"

#include <stdlib.h>

enum {
    GROUP_BYTES = 8,
    PORT_BYTES = 4,
    SUPPORTED_STATES = 0x8f,
    SET_LIST_BYTES_MAX = 4096,
    TRANSITION_SECONDS = 60, /* how long hosts should wait out the transitioning state */
};

static struct port_group *find_group(const struct block_disk *disk, uint16_t id) {
    for (size_t i = 0; i < disk->port_group_count; i++)
        if (disk->port_groups[i].settings.id == id)
            return &disk->port_groups[i];
    return NULL;
}

/* NULL without memory. */
static struct port_group *obtain_group(struct block_disk *disk, uint16_t id) {
    struct port_group *groups = find_group(disk, id);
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

/* Without memory it ignores a group that is new to this gateway. */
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
    const struct port_group *group = find_group(disk, group_id);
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

bool block_disk_set_port_group(struct block_disk *disk, const struct port_group_options *settings) {
    server_lock(disk->server);
    struct port_group *group = obtain_group(disk, settings->id);
    bool changes = group && !has_settings(group, settings);
    bool is_set = group && take_settings(group, settings);
    if (changes && is_set) {
        group->cause = CAUSE_IMPLICIT;
        /* The attention belongs to the end of a transition. */
        if (settings->state != PORT_TRANSITIONING)
            disk_raise(disk, EVENT_PORT_STATE_CHANGED, NULL);
        disk_changed(disk);
        cluster_update_group(disk, &(struct group_state){settings->id, settings->state,
                                                         settings->preferred, CAUSE_IMPLICIT});
    }
    server_unlock(disk->server);
    return is_set;
}

/* Makes the disk list every group that the target's portals name. */
static bool adopt_groups(struct block_disk *disk, const struct catalog_target *target) {
    for (size_t i = 0; i < target->portal_count; i++)
        if (!obtain_group(disk, port_group_of(disk, &target->portals[i])))
            return false;
    return true;
}

static bool lists_port(const uint8_t *descriptor, uint16_t port) {
    for (size_t i = 0; i < descriptor[7]; i++)
        if (get_be16(descriptor + GROUP_BYTES + i * PORT_BYTES + 2) == port)
            return true;
    return false;
}

static void add_ports(const struct block_disk *disk, const struct catalog_target *target,
                      uint8_t gateway, uint8_t *descriptor) {
    for (size_t i = 0; i < target->portal_count && descriptor[7] < UINT8_MAX; i++) {
        const struct catalog_portal *portal = &target->portals[i];
        uint16_t port = gateway_port(portal->relative_port, gateway);
        if (port_group_of(disk, portal) != get_be16(descriptor + 2) || lists_port(descriptor, port))
            continue;
        put_be16(descriptor + GROUP_BYTES + descriptor[7] * PORT_BYTES + 2, port);
        descriptor[7]++;
    }
}

/* Every gateway is taken to have the portals that this one has. */
static size_t describe_group(const struct block_disk *disk, const struct port_group *group,
                             const struct catalog_target *target, uint8_t *descriptor) {
    uint8_t gateways[CLUSTER_GATEWAYS_MAX];
    descriptor[0] = (uint8_t)((group->settings.preferred ? 0x80U : 0) | group->settings.state);
    descriptor[1] = SUPPORTED_STATES;
    put_be16(descriptor + 2, group->settings.id);
    descriptor[5] = (uint8_t)group->cause;
    for (size_t i = 0, count = cluster_gateway_numbers(disk, gateways); i < count; i++)
        add_ports(disk, target, gateways[i], descriptor);
    return GROUP_BYTES + descriptor[7] * (size_t)PORT_BYTES;
}

/* 0 without memory. */
static size_t describe_groups(struct block_task *task) {
    struct block_disk *disk = task->path->disk;
    const struct catalog_target *target = task->session->target;
    if (!adopt_groups(disk, target) ||
        !task_buffer(task, 8 + disk->port_group_count * (GROUP_BYTES + UINT8_MAX * PORT_BYTES)))
        return 0;
    size_t length_bytes = 4;
    if (task->command->cdb[1] >> 5) { /* the extended header */
        task->buffer[4] = 0x10;
        task->buffer[5] = TRANSITION_SECONDS;
        length_bytes = 8;
    }
    for (size_t i = 0; i < disk->port_group_count; i++)
        length_bytes +=
            describe_group(disk, &disk->port_groups[i], target, task->buffer + length_bytes);
    put_be32(task->buffer, (uint32_t)length_bytes - 4);
    return length_bytes;
}

void serve_report_port_groups(struct block_task *task) {
    server_lock(task->session->server);
    size_t length_bytes = describe_groups(task);
    server_unlock(task->session->server);
    if (length_bytes)
        task_reply(task, length_bytes, get_be32(task->command->cdb + 6));
    else
        task_end(task, SCSI_STATUS_BUSY);
}

static bool draft_groups(struct block_task *task, struct draft *draft) {
    struct block_disk *disk = task->path->disk;
    const uint8_t *list = task->buffer;
    if (!adopt_groups(disk, task->session->target))
        return task_end(task, SCSI_STATUS_BUSY);
    for (size_t offset = 4; offset < task->total_bytes; offset += 4) {
        const struct port_group *group = find_group(disk, get_be16(list + offset + 2));
        enum port_state state = list[offset] & 0x0f;
        if (state > PORT_UNAVAILABLE)
            return task_fail_parameter(task, offset);
        if (!group)
            return task_fail_parameter(task, offset + 2);
        if (group->settings.state == state)
            continue;
        if (!draft_set_group(draft,
                             &(struct group_state){group->settings.id, state,
                                                   group->settings.preferred, CAUSE_EXPLICIT}))
            return task_fail_parameter(task, offset + 2);
        draft->notice.events = 1U << EVENT_PORT_STATE_CHANGED;
    }
    return draft->notice.events != 0;
}

static bool edit_groups(struct block_task *task, struct draft *draft) {
    server_lock(task->session->server);
    bool changes = draft_groups(task, draft);
    server_unlock(task->session->server);
    return changes;
}

static void log_change(struct block_task *task, UNUSED const struct draft *draft) {
    log_info("disk %s: %s changed the states of its port groups", task->path->disk->name,
             task->session->nexus->id.host_name);
    task_finish(task);
}

static void set_groups(struct block_task *task) {
    task_change_state(task, HOLD_NOTHING, edit_groups, log_change);
}

void serve_set_port_groups(struct block_task *task) {
    uint32_t length_bytes = get_be32(task->command->cdb + 6);
    if (length_bytes % 4 || length_bytes > SET_LIST_BYTES_MAX)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 6);
    else
        task_receive_list(task, length_bytes, 0, set_groups);
}
