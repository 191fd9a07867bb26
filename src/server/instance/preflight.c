#include "server/instance/preflight.h"

#include "config/provision/merge.h"
#include "server/generation/generation.h"

#include <errno.h>

static bool check_identities(struct config *config, const struct state *state, struct arena *arena,
                             struct error *error) {
    size_t count = config->disks_count;
    struct disk *disks = arena_array(arena, count, sizeof *disks);
    struct generation generation = {
        .config = config,
        .arena = arena,
        .disks = (struct disk **)arena_array(arena, count, sizeof(struct disk *))};
    if (!disks || !generation.disks)
        return fail_for_memory(error);
    for (size_t index = 0; index < count; index++) {
        disks[index].config = &config->disks[index];
        disks[index].identity = identify_disk(&config->disks[index], state->server_id);
        generation.disks[index] = &disks[index];
    }
    return generation_check_identities(&generation, error);
}

static bool check_merged(struct config *config, const struct state *state, struct error *error) {
    if (config->problem_count > 0)
        return fail(error, EINVAL, "%s", config->problems[0]);
    struct arena *arena = arena_create();
    if (!arena)
        return fail_for_memory(error);
    bool is_sound = check_identities(config, state, arena, error);
    arena_destroy(arena);
    return is_sound;
}

bool server_would_start(struct config *config, const struct state *state, struct error *error) {
    struct provisions *provisions = provisions_load(state->directory, error);
    struct config *merged = provisions ? config_merge(config, provisions, error) : NULL;
    bool would_start = merged && check_merged(merged, state, error);
    config_destroy(merged);
    provisions_release(provisions);
    return would_start;
}
