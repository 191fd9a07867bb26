/* The disks in a status. A sample needs no disk, so that a worker can describe it. */
#pragma once

#include "base/json.h"
#include "block/observe.h"
#include "server/disks/disks.h"

/* Zeroed at first. The shards add to `counts` and `silence_ns`. */
struct disk_sample {
    struct block_counts counts;
    uint64_t silence_ns;

    bool
        is_removed; /* so that it is not reported as offline while it closes; nothing else is set */
    const char *kind, *state; /* constants */
    char *problem;
    struct derived_identity identity;
    struct block_disk_report *report;
    json_t *gateways;
    int64_t allocated_bytes; /* -1 if it is not known */
};

/* On the main thread, after the shards. */
void disk_sample_take(struct disk_sample *sample, struct disk *disk);

/* On any thread, and only once, because it frees what the sample holds. */
json_t *disk_sample_describe(struct disk_sample *sample, const struct config_disk *config);
