/* Freezing a disk: its hosts' writes wait, and all else goes on, resets and reservations included.
 * A disk may have several freezes, and thaws when the last ends. */
#pragma once

#include "block/disk.h"

struct block_freeze;

/* Both are called on `shard`'s thread, and `done` follows there with 0, never from inside the call.
 * The first is done once no write is in the store. It returns NULL without memory. */
struct block_freeze *block_disk_freeze(struct block_disk *disk, struct shard *shard,
                                       block_disk_done *done, void *context);
/* After that. It frees the freeze. */
void block_disk_thaw(struct block_freeze *freeze, block_disk_done *done, void *context);
