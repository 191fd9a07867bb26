/* Asymmetric access: the state of each group of target ports, at each disk. */
#pragma once

#include "block/state/disk_state.h"

enum port_group_cause { CAUSE_NONE, CAUSE_EXPLICIT, CAUSE_IMPLICIT };

struct port_group {
    struct port_group_options settings; /* it owns the list of ports */
    enum port_group_cause cause;        /* of its last change */
};

/* False without memory. */
bool port_groups_init(struct block_disk *disk, const struct port_group_options *groups,
                      size_t count);
void port_groups_free(struct block_disk *disk);

struct group_state;

/* These need the lock. The last gives what stops commands that arrive through a group. */
void port_group_apply(struct block_disk *disk, const struct group_state *state);
uint16_t port_group_of(const struct block_disk *disk, const struct catalog_portal *portal);
unsigned port_group_conditions(const struct block_disk *disk, uint16_t group_id);
