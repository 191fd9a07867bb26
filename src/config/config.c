#include "config/config.h"

#include <stdlib.h>
#include <string.h>

const struct choice access_state_choices[] = {{"optimized", PORT_ACTIVE_OPTIMIZED},
                                              {"nonoptimized", PORT_ACTIVE_NON_OPTIMIZED},
                                              {"standby", PORT_STANDBY},
                                              {"unavailable", PORT_UNAVAILABLE},
                                              {"transitioning", PORT_TRANSITIONING},
                                              {NULL, 0}};

const struct choice disk_kind_choices[] = {{"file", DISK_FILE},
                                           {"ram", DISK_RAM},
                                           {"passthrough", DISK_PASSTHROUGH},
                                           {"rbd", DISK_RBD},
                                           {NULL, 0}};

struct config *config_create(void) {
    struct arena *arena = arena_create();
    struct config *config = arena ? arena_array(arena, 1, sizeof *config) : NULL;
    if (config)
        *config = (struct config){.arena = arena, .reference_count = 1};
    else if (arena)
        arena_destroy(arena);
    return config;
}

void config_destroy(struct config *config) {
    for (struct config *base; config && --config->reference_count == 0; config = base) {
        base = config->base;
        if (config->provisions)
            config->release_provisions(config->provisions);
        setting_set_clear(&config->disk_names);
        arena_destroy(config->arena);
    }
}

struct config *config_retain(struct config *config) {
    config->reference_count++;
    return config;
}

static int compare_disk_name(const void *name, const void *disk) {
    return strcmp(name, ((const struct config_disk *)disk)->name.text);
}

/* A merged configuration has the disks of its base, and then the others in order of name. */
const struct config_disk *config_find_disk(const struct config *config, const char *name,
                                           size_t likely_index) {
    if (likely_index < config->disks_count &&
        strcmp(config->disks[likely_index].name.text, name) == 0)
        return &config->disks[likely_index];
    const struct config *base = config->base ? config->base : config;
    const struct setting *found =
        setting_set_find(&base->disk_names, &(struct setting){.text = name});
    if (found)
        return &config->disks[container_of(found, struct config_disk, name) - base->disks];
    if (config->disks_count == base->disks_count)
        return NULL;
    return bsearch(name, config->disks + base->disks_count, config->disks_count - base->disks_count,
                   sizeof *config->disks, compare_disk_name);
}
