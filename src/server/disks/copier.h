/* Copies a served disk to a file, as it was at one moment: see block/snapshot.h. */
#pragma once

#include "block/disk.h"
#include "store/clone_file.h"

#include <stdatomic.h>

struct disk_copy {
    struct block_disk *disk;
    struct store *store; /* it must stay open */
    struct shard *shard; /* which carries the reads */
    uint64_t size_bytes;
    struct clone_file *file;
    atomic_bool must_stop; /* any thread may set it */
    uint64_t shared_bytes; /* afterwards, how much was not copied but shared */
};

/* It blocks until the file is whole, though not yet synced. */
bool disk_copy_run(struct disk_copy *copy, struct error *error);
