/* One configuration, with its disks and the catalog that the transports consult. A change makes a
 * new edition, which shares the disks that stay; the old one is kept while anything may point into
 * it. */
#pragma once

#include "server/disks/disks.h"

struct generation {
    struct config *config;
    struct disk **disks; /* beside the configuration's */
    struct catalog catalog;
    struct list_node node;
};

/* Takes the configuration over, even if it fails, which for two disks of one identity is with
 * EINVAL. It changes nothing that runs: new disks are unstarted. `running` may be NULL. */
struct generation *generation_create(struct config *config, const struct generation *running,
                               const struct runtime *runtime, struct disks *disks,
                               struct error *error);
void generation_destroy(struct generation *generation);

struct disk *generation_find_disk(const struct generation *generation, const char *name);

/* The disk that a user means by a word; `path` is that word as an absolute path. */
struct disk *generation_resolve_disk(const struct generation *generation, const char *word,
                                  const char *path);

/* What an edition does to an earlier one's disk: "remove", "repoint", "shrink" or "reopen". NULL if
 * it keeps it. */
const char *generation_change_to(const struct generation *generation, const struct disk *disk);

/* In catalog.c. It lives in the configuration's arena. False without memory. */
bool generation_build_catalog(struct generation *generation, const struct runtime *runtime);
