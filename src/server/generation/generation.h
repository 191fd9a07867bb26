/* A generation is one configuration, with its disks and the catalog that the protocols consult.
 *
 * Each `apply` or provisioning command makes a new generation, which keeps the same objects for the
 * disks that do not change. The old one is freed once no connection or report can point into it. */
#pragma once

#include "config/provision/provisions.h"
#include "server/disks/disks.h"

struct generation {
    struct config *base;   /* the administrator's configuration alone */
    struct config *config; /* that, with what commands have provisioned */
    struct provisions *provisions;
    struct arena *arena;
    struct disk **disks; /* in the order of `config->disks` */
    struct catalog catalog;
    struct list_node node;
};

/* Takes the administrator's configuration over, even if it fails. Two disks with one identity fail
 * with EINVAL, as does a configuration that contradicts what was provisioned, or that takes away
 * something which that needs from a running server. Nothing that is running changes, and new disks
 * are DISK_UNSTARTED. `running` is NULL at start-up, when it reads the state directory. */
struct generation *generation_create(struct config *config, const struct generation *running,
                                     const struct runtime *runtime, struct disks *disks,
                                     struct error *error);

/* The same, for the running configuration with other provisions, which it takes over. */
struct generation *generation_derive(const struct generation *running,
                                     struct provisions *provisions, const struct runtime *runtime,
                                     struct disks *disks, struct error *error);
void generation_destroy(struct generation *generation);

/* Fails with EINVAL if it leaves out a provisioned record that `other` serves. */
bool generation_serves_records_of(const struct generation *generation,
                                  const struct generation *other, struct error *error);

struct disk *generation_find_disk(const struct generation *generation, const char *name);

/* The disk that a user means by a word; `path` is that word as an absolute path. */
struct disk *generation_resolve_disk(const struct generation *generation, const char *word,
                                     const char *path);

/* What this generation does to a disk of an earlier one: "remove", "repoint", "shrink" or "reopen".
 * NULL if it keeps the disk. */
const char *generation_change_to(const struct generation *generation, const struct disk *disk);

/* identities.c: fails with EINVAL if two disks have one identity. It reads only the `config` and
 * `identity` of each. */
bool generation_check_identities(const struct generation *generation, struct error *error);

/* catalog.c: false without memory. */
bool generation_build_catalog(struct generation *generation, const struct runtime *runtime);
