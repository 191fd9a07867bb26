/* The access state of each group of target ports, at each disk. Hosts use these states to choose
 * between paths. All but the first two functions need the lock. */
#pragma once

#include "block/state/disk_state.h"

/* Gateways exchange these numbers, so they are fixed. */
enum port_group_cause { CAUSE_NONE, CAUSE_EXPLICIT, CAUSE_IMPLICIT };

struct port_group {
    struct port_group_options settings; /* it owns the list of ports */
    enum port_group_cause cause;        /* of its last change */
};

/* The part of a group that can change while the disk is served. */
struct group_state {
    uint16_t id;
    enum port_state state;
    bool preferred;
    enum port_group_cause cause;
};

/* False without memory. */
bool port_groups_init(struct block_disk *disk, const struct port_group_options *groups,
                      size_t count);
void port_groups_free(struct block_disk *disk);

struct port_group *port_group_find(const struct block_disk *disk, uint16_t id); /* or NULL */
uint16_t port_group_of(const struct block_disk *disk, const struct catalog_portal *portal);

/* The conditions that stop commands which arrive through a group. */
unsigned port_group_conditions(const struct block_disk *disk, uint16_t group_id);

/* Makes the disk list every group that the target's portals name. False without memory. */
bool port_groups_adopt(struct block_disk *disk, const struct catalog_target *target);

/* Takes an administrator's settings, and says whether they differed. False without memory. */
bool port_group_configure(struct block_disk *disk, const struct port_group_options *settings,
                          bool *has_changed);

/* Without memory it ignores a group that is new to this gateway. */
void port_group_apply(struct block_disk *disk, const struct group_state *state);
