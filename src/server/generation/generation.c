#include "server/generation/generation.h"

#include "base/log.h"
#include "config/provision/merge.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static bool same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static bool same_bytes(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return a_bytes == b_bytes && (a_bytes == 0 || memcmp(a, b, a_bytes) == 0);
}

static bool same_identity(const struct block_disk_options *a, const struct block_disk_options *b) {
    return same_text(a->vendor, b->vendor) && same_text(a->product, b->product) &&
           same_text(a->revision, b->revision) && a->serial_ends_in_nul == b->serial_ends_in_nul &&
           memcmp(a->naa, b->naa, sizeof a->naa) == 0 &&
           memcmp(&a->unique_ids, &b->unique_ids, sizeof a->unique_ids) == 0 &&
           same_bytes(a->designators, a->designator_bytes, b->designators, b->designator_bytes);
}

/* Writing out the serial number that was derived, as `penstock config` does, changes nothing. */
static bool same_serial(const struct disk *disk, const struct config_disk *wanted) {
    return same_text(disk->config->serial.text, wanted->serial.text) ||
           (!identity_comes_from_store(disk->config) &&
            same_text(disk->identity.serial, wanted->serial.text));
}

static bool has_ports_of(const struct block_disk_options *disk,
                         const struct port_group_options *group) {
    for (size_t index = 0; index < disk->port_group_count; index++) {
        const struct port_group_options *own = &disk->port_groups[index];
        if (own->id == group->id)
            return same_bytes(own->relative_ports, own->relative_port_count * sizeof(uint16_t),
                              group->relative_ports, group->relative_port_count * sizeof(uint16_t));
    }
    return group->relative_port_count == 0;
}

static bool has_all_ports_of(const struct block_disk_options *a,
                             const struct block_disk_options *b) {
    for (size_t index = 0; index < b->port_group_count; index++)
        if (!has_ports_of(a, &b->port_groups[index]))
            return false;
    return true;
}

static bool same_behaviour(const struct block_disk_options *a, const struct block_disk_options *b) {
    return a->block_bytes == b->block_bytes && a->physical_block_bytes == b->physical_block_bytes &&
           a->read_only == b->read_only && a->write_cache == b->write_cache &&
           a->without_implicit_transitions == b->without_implicit_transitions &&
           a->without_explicit_transitions == b->without_explicit_transitions &&
           has_all_ports_of(a, b) && has_all_ports_of(b, a);
}

/* Why `disk` cannot simply take on the configuration `wanted`, or NULL if it can. */
static const char *change_between(const struct disk *disk, const struct config_disk *wanted) {
    const struct config_disk *old = disk->config;
    if (!wanted)
        return "remove";
    if (old->kind != wanted->kind || !same_text(old->location, wanted->location) ||
        !same_text(old->rbd.text, wanted->rbd.text) ||
        !same_text(old->ceph_config.text, wanted->ceph_config.text))
        return "repoint";
    uint64_t served_bytes = wanted->capacity.text ? disk->size_bytes : 0;
    if (wanted->size_bytes > 0 && wanted->size_bytes < max64(old->size_bytes, served_bytes))
        return "shrink";
    if ((old->kind == DISK_RAM && old->size_bytes != wanted->size_bytes) ||
        old->direct_io != wanted->direct_io || old->never_shares != wanted->never_shares ||
        !same_text(old->ceph_user.text, wanted->ceph_user.text) || !same_serial(disk, wanted) ||
        !same_identity(&old->options, &wanted->options) ||
        !same_behaviour(&old->options, &wanted->options))
        return "reopen";
    return NULL;
}

/* Configurations mostly keep their order, so the place after the last match is tried first. */
static struct disk *find_disk_near(const struct generation *generation, const char *name,
                                   size_t *likely_index) {
    const struct config_disk *config = config_find_disk(generation->config, name, *likely_index);
    if (!config)
        return NULL;
    *likely_index = (size_t)(config - generation->config->disks) + 1;
    return generation->disks[*likely_index - 1];
}

struct disk *generation_find_disk(const struct generation *generation, const char *name) {
    return find_disk_near(generation, name, &(size_t){0});
}

struct disk *generation_resolve_disk(const struct generation *generation, const char *word,
                                     const char *path) {
    struct disk *disk = generation_find_disk(generation, word);
    for (size_t index = 0; !disk && index < generation->config->disks_count; index++)
        if (same_text(generation->config->disks[index].location, path))
            disk = generation->disks[index];
    return disk ? disk : generation_find_disk(generation, path);
}

const char *generation_change_to(const struct generation *generation, const struct disk *disk) {
    const char *name = disk->config->name.text;
    if (generation_find_disk(generation, name) == disk)
        return NULL;
    const char *change = change_between(disk, config_find_disk(generation->config, name, 0));
    return change ? change : "reopen";
}

static bool gather_disks(struct generation *generation, const struct generation *running,
                         struct disks *disks, struct error *error) {
    const struct config *config = generation->config;
    size_t likely_index = 0;
    bool has_new_disk = false;
    for (size_t index = 0; index < config->disks_count; index++) {
        const struct config_disk *wanted = &config->disks[index];
        struct disk *disk =
            running ? find_disk_near(running, wanted->name.text, &likely_index) : NULL;
        if (!disk || change_between(disk, wanted)) {
            disk = disk_create(disks, wanted, error);
            has_new_disk = true;
        }
        if (!disk)
            return false;
        disk->generation_count++;
        generation->disks[index] = disk;
    }
    /* A command gives a new disk a random identity. */
    if (!has_new_disk || (running && running->base == generation->base))
        return true;
    return generation_check_identities(generation, error);
}

static bool has_problem(const struct config *config, const char *problem) {
    for (size_t index = 0; index < config->problem_count; index++)
        if (strcmp(config->problems[index], problem) == 0)
            return true;
    return false;
}

bool generation_serves_records_of(const struct generation *generation,
                                  const struct generation *other, struct error *error) {
    const struct config *config = generation->config;
    for (size_t index = 0; index < config->problem_count; index++)
        if (!has_problem(other->config, config->problems[index]))
            return fail(error, EINVAL, "%s", config->problems[index]);
    return true;
}

/* A starting server serves what it can. A running one takes no change that stops it serving more.
 */
static bool check_problems(const struct generation *generation, const struct generation *running,
                           struct error *error) {
    for (size_t index = 0; !running && index < generation->config->problem_count; index++)
        log_error("%s", generation->config->problems[index]);
    return !running || generation_serves_records_of(generation, running, error);
}

static bool build(struct generation *generation, const struct generation *running,
                  const struct runtime *runtime, struct disks *disks, struct error *error) {
    bool was_merged = running && running->base == generation->base;
    generation->config = (was_merged ? config_merge_again : config_merge)(
        generation->base, generation->provisions, error);
    if (!generation->config || !check_problems(generation, running, error))
        return false;
    generation->disks = (struct disk **)arena_array(
        generation->arena, generation->config->disks_count, sizeof(struct disk *));
    if (!generation->disks)
        return fail_for_memory(error);
    return gather_disks(generation, running, disks, error) &&
           (generation_build_catalog(generation, runtime) || fail_for_memory(error));
}

/* Takes `base` and `provisions` over. */
static struct generation *create(struct config *base, struct provisions *provisions,
                                 const struct generation *running, const struct runtime *runtime,
                                 struct disks *disks, struct error *error) {
    struct arena *arena = arena_create();
    struct generation *generation = arena ? arena_array(arena, 1, sizeof *generation) : NULL;
    if (!generation) {
        if (arena)
            arena_destroy(arena);
        provisions_release(provisions);
        config_destroy(base);
        fail_for_memory(error);
        return NULL;
    }
    *generation = (struct generation){.base = base, .provisions = provisions, .arena = arena};
    if (build(generation, running, runtime, disks, error))
        return generation;
    generation_destroy(generation);
    return NULL;
}

struct generation *generation_create(struct config *config, const struct generation *running,
                                     const struct runtime *runtime, struct disks *disks,
                                     struct error *error) {
    struct provisions *provisions = running ? provisions_retain(running->provisions)
                                            : provisions_load(runtime->state.directory, error);
    if (provisions)
        return create(config, provisions, running, runtime, disks, error);
    config_destroy(config);
    return NULL;
}

struct generation *generation_derive(const struct generation *running,
                                     struct provisions *provisions, const struct runtime *runtime,
                                     struct disks *disks, struct error *error) {
    return create(config_retain(running->base), provisions, running, runtime, disks, error);
}

void generation_destroy(struct generation *generation) {
    for (size_t index = 0; generation->disks && index < generation->config->disks_count; index++) {
        struct disk *disk = generation->disks[index];
        if (disk && --disk->generation_count == 0)
            disk_destroy(disk);
    }
    list_remove(&generation->node);
    config_destroy(generation->config);
    config_destroy(generation->base);
    provisions_release(generation->provisions);
    arena_destroy(generation->arena);
}
