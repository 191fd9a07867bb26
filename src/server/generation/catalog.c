/* Builds a generation's catalog, which says which host sees which disks. */
#include "server/generation/generation.h"

static bool build_lun_map(struct disk_map *map, struct arena *arena, struct disk *const *disks,
                          const struct config_lun *luns, size_t count) {
    map->entries = arena_array(arena, count, sizeof *map->entries);
    if (!map->entries)
        return false;
    map->count = count;
    for (size_t index = 0; index < count; index++)
        map->entries[index] = (struct disk_mapping){.number = luns[index].number,
                                                    .read_only = luns[index].is_read_only,
                                                    .disk = disks[luns[index].disk_index]->block};
    return true;
}

static bool build_merged_map(struct disk_map *map, struct arena *arena, struct disk *const *disks,
                             const struct host_lun *luns, size_t count) {
    map->entries = arena_array(arena, count, sizeof *map->entries);
    map->count = count;
    for (size_t index = 0; map->entries && index < count; index++)
        map->entries[index] = (struct disk_mapping){luns[index].number, luns[index].is_read_only,
                                                    disks[luns[index].disk_index]->block};
    return map->entries != NULL;
}

static bool build_rule_map(struct disk_map *map, struct arena *arena, struct disk *const *disks,
                           const struct config_initiator *initiator) {
    if (initiator->all_luns)
        return build_merged_map(map, arena, disks, initiator->all_luns, initiator->all_lun_count);
    return !initiator->luns ||
           build_lun_map(map, arena, disks, initiator->luns, initiator->luns_count);
}

static bool build_target(struct catalog_target *target, struct arena *arena,
                         struct disk *const *disks, const struct config_target *config) {
    struct disk_map common;
    target->name = config->name.text;
    target->portals = arena_array(arena, config->portals_count, sizeof *target->portals);
    target->rules = arena_array(arena, config->initiators_count, sizeof *target->rules);
    if (!target->portals || !target->rules ||
        !build_lun_map(&common, arena, disks, config->luns, config->luns_count))
        return false;
    target->portal_count = config->portals_count;
    for (size_t index = 0; index < target->portal_count; index++)
        target->portals[index] = config->portals[index].catalog_entry;
    target->rule_count = config->initiators_count;
    for (size_t index = 0; index < target->rule_count; index++) {
        const struct config_initiator *initiator = &config->initiators[index];
        struct host_rule *rule = &target->rules[index];
        *rule = initiator->rule;
        rule->map = common;
        if (!build_rule_map(&rule->map, arena, disks, initiator))
            return false;
    }
    return true;
}

bool generation_build_catalog(struct generation *generation, const struct runtime *runtime) {
    const struct config *config = generation->config;
    struct catalog *catalog = &generation->catalog;
    struct catalog_target *targets = arena_array(
        generation->arena, config->targets_count + config->subsystems_count, sizeof *targets);
    if (!targets)
        return false;
    catalog->targets = targets;
    catalog->target_count = config->targets_count + config->subsystems_count;
    for (size_t index = 0; index < config->targets_count; index++) {
        if (!build_target(&targets[index], generation->arena, generation->disks,
                          &config->targets[index]))
            return false;
        targets[index].guid =
            identify_srp_target(&config->targets[index], runtime->state.server_id);
    }
    for (size_t index = 0; index < config->subsystems_count; index++) {
        struct catalog_target *subsystem = &targets[config->targets_count + index];
        if (!build_target(subsystem, generation->arena, generation->disks,
                          &config->subsystems[index]))
            return false;
        subsystem->settings = &config->subsystems[index].nvme;
    }
    if (config->discovery) {
        catalog->discovery_account = config->discovery->account;
        catalog->discovery_mutual_account = config->discovery->mutual_account;
    }
    return true;
}
