/* Asymmetric logical unit access (SPC-4 5.16): REPORT and SET TARGET PORT GROUPS. */
#include "base/log.h"
#include "block/control/cluster.h"
#include "block/control/task_change.h"
#include "scsi/command/transfer.h"
#include "scsi/spc/spc.h"

enum {
    GROUP_BYTES = 8,
    PORT_BYTES = 4,
    SUPPORTED_STATES = 0x8f, /* T_SUP, U_SUP, S_SUP, AN_SUP and AO_SUP */
    PREF = 0x80,
    SET_LIST_BYTES_MAX = 4096,
    TRANSITION_SECONDS = 60, /* how long hosts should wait out the transitioning state */
};

/* The block layer numbers the states of a group, and the causes of a change, as SPC-4 does. */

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
    descriptor[0] =
        (uint8_t)((group->settings.preferred ? (unsigned)PREF : 0U) | group->settings.state);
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
    if (!port_groups_adopt(disk, target) ||
        !task_buffer(task, 8 + disk->port_group_count * (GROUP_BYTES + UINT8_MAX * PORT_BYTES)))
        return 0;
    size_t length_bytes = 4;
    if (cdb_of(task)[1] >> 5) { /* the extended header */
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
        task_reply(task, length_bytes, get_be32(cdb_of(task) + 6));
    else
        task_end(task, BLOCK_BUSY);
}

static bool draft_groups(struct block_task *task, struct draft *draft) {
    struct block_disk *disk = task->path->disk;
    const uint8_t *list = task->buffer;
    if (!port_groups_adopt(disk, task->session->target))
        return task_end(task, BLOCK_BUSY);
    for (size_t offset = 4; offset < task->total_bytes; offset += 4) {
        const struct port_group *group = port_group_find(disk, get_be16(list + offset + 2));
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
    uint32_t length_bytes = get_be32(cdb_of(task) + 6);
    if (length_bytes % 4 || length_bytes > SET_LIST_BYTES_MAX)
        task_fail_field(task, SENSE_PARAMETER_LIST_LENGTH, true, 6);
    else
        task_receive_list(task, length_bytes, 0, set_groups);
}
