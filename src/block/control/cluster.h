/* A shared disk is one that several gateways serve. This joins their cluster, follows the changes
 * that the others announce, and passes on changes that began here without a command. */
#pragma once

#include "block/state/draft.h"
#include "block/task/session_state.h"

/* The transient reservation of a gateway that has stopped is dropped, but only once it is this old.
 * A gateway that has just started may reserve before the others have seen that it is serving. */
#define RESERVE_GRACE_NS (10 * SECOND_NS)

/* Listens to the cluster, and loads its record. Blocks. */
bool cluster_join(struct block_disk *disk, struct cluster *cluster, struct error *error);

/* A gateway that has been fenced cannot reach the store, but it could still answer from its memory.
 * So a task on a shared disk that will not go to the store calls this first. It ends the task, and
 * returns false, unless the cluster has lately confirmed this gateway. */
bool cluster_confirm_task(struct block_task *task);

/* The rest need the lock. */

/* A cluster update passes on, in the background, what has already changed on this gateway: the end
 * of a transient reservation, or a port group's state. They do nothing for a disk that is not
 * shared. `waiter`, which may be NULL, is passed only on its own shard. */
void cluster_update_release(struct block_disk *disk, struct update_waiter *waiter);
void cluster_update_group(struct block_disk *disk, const struct group_state *group);

/* Lists the gateways' numbers and returns how many. A disk that is not shared has just 0. */
size_t cluster_gateway_numbers(const struct block_disk *disk,
                               uint8_t numbers[CLUSTER_GATEWAYS_MAX]);
