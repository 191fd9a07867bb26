/* A generation is one configuration, with its disks and the catalog that the protocols consult.
 *
 * Each `apply` makes a new generation, which keeps the same objects for the disks that do not
 * change. The old one is freed once no connection or report can point into it. */
#pragma once

#include "server/disks/disks.h"

struct generation {
    struct config *base;   /* the administrator's configuration alone */
    struct config *config; /* that, with what commands have provisioned */
    struct disk **disks; /* in the order of `config->disks` */
    struct catalog catalog;
    struct list_node node;
};

/* Takes the configuration over, even if it fails. Two disks with one identity fail with EINVAL.
 * Nothing that is running changes, and new disks are DISK_UNSTARTED. `running` is NULL at start-up.
 */
struct generation *generation_create(struct config *config, const struct generation *running,
                                     const struct runtime *runtime, struct disks *disks,
                                     struct error *error);
void generation_destroy(struct generation *generation);

struct disk *generation_find_disk(const struct generation *generation, const char *name);

/* The disk that a user means by a word; `path` is that word as an absolute path. */
struct disk *generation_resolve_disk(const struct generation *generation, const char *word,
                                     const char *path);

/* What this generation does to a disk of an earlier one: "remove", "repoint", "shrink" or "reopen".
 * NULL if it keeps the disk. */
const char *generation_change_to(const struct generation *generation, const struct disk *disk);

/* catalog.c: the catalog is allocated in the configuration's arena. False without memory. */
bool generation_build_catalog(struct generation *generation, const struct runtime *runtime);
