/* Some hosts resend a write through another gateway at once, too soon for the store to put the two
 * copies in order. For them a shared disk has one owner, and is in standby at the other gateways.
 *
 * A gateway that such hosts can use bids for the disk with each heartbeat, and becomes the owner
 * when every other gateway has granted one bid or been fenced. The owner grants none until its
 * writes for those hosts have ended. docs/internals/ceph.md shows why that is safe. */
#pragma once

#include "block/task/session_state.h"

/* The cluster's listener. The context is the disk. */
uint8_t *ownership_make_bid(void *context, size_t *length_bytes);
enum bid_answer ownership_answer_bid(void *context, const uint8_t *bytes, size_t length_bytes);
void ownership_bid_ended(void *context, enum bid_answer answer);

/* Starts to drain, if this gateway is the owner. That waits for no read. Needs the lock. */
void ownership_give_up(struct block_disk *disk);

/* For a disk that has just come online, or has gone offline and has no I/O left. Needs the lock. */
void ownership_reset(struct block_disk *disk);

/* From the first call until the second, the path's host counts as one that can reach this gateway.
 * Both are harmless for a path that needs no owner, and the second may repeat. */
void ownership_add_path(struct path *path);
void ownership_remove_path(struct path *path);
