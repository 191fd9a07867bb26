/* One configuration, with its disks and the catalog that the transports consult. A change makes a
 * new edition, which shares the disks that stay; the old one is kept while anything may point into
 * it. */
#pragma once

#include "server/disks.h"

struct edition {
    struct config *config;
    struct disk **disks; /* beside the configuration's */
    struct catalog catalog;
    struct list_node node;
};

/* Takes the configuration over, even if it fails, which for two disks of one identity is with
 * EINVAL. It changes nothing that runs: new disks are unstarted. `running` may be NULL. */
struct edition *edition_create(struct config *config, const struct edition *running,
                               const struct runtime *runtime, struct disks *disks,
                               struct error *error);
void edition_destroy(struct edition *edition);

struct disk *edition_find_disk(const struct edition *edition, const char *name);

/* The disk that a user means by a word; `path` is that word as an absolute path. */
struct disk *edition_resolve_disk(const struct edition *edition, const char *word,
                                  const char *path);

/* What an edition does to an earlier one's disk: "remove", "repoint", "shrink" or "reopen". NULL if
 * it keeps it. */
const char *edition_fate_of(const struct edition *edition, const struct disk *disk);

/* In catalog.c. It lives in the configuration's arena. False without memory. */
bool edition_build_catalog(struct edition *edition, const struct runtime *runtime);
