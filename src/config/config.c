#include "config/config.h"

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
        config->arena = arena;
    else if (arena)
        arena_destroy(arena);
    return config;
}

void config_destroy(struct config *config) {
    if (!config)
        return;
    setting_set_clear(&config->disk_names);
    arena_destroy(config->arena);
}

const struct config_disk *config_find_disk(const struct config *config, const char *name,
                                           size_t likely_index) {
    if (likely_index < config->disks_count &&
        strcmp(config->disks[likely_index].name.text, name) == 0)
        return &config->disks[likely_index];
    const struct setting *found =
        setting_set_find(&config->disk_names, &(struct setting){.text = name});
    return found ? container_of(found, struct config_disk, name) : NULL;
}
