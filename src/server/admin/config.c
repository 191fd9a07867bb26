/* `penstock config`: prints what is running. What the state directory or the options of `serve`
 * supply is written out, so that the file gives hosts the same disks on any server. */
#include "block/observe.h"
#include "config/print.h"
#include "config/provision/merge.h"
#include "server/admin/action.h"

#include <stdlib.h>
#include <string.h>

struct printing {
    struct config config; /* a shallow copy, whose changed parts are in `arena` */
    struct arena *arena;
    enum print_secrets secrets;
    json_t *text;
    struct error *error;
};

static void *copy_of(struct arena *arena, const void *entries, size_t count, size_t entry_bytes) {
    void *copy = arena_array(arena, count, entry_bytes);
    return copy && count > 0 ? memcpy(copy, entries, count * entry_bytes) : copy;
}

/* A file keeps the block size with which it was last served, which only the state directory knows.
 */
static bool has_unstated_large_blocks(const struct disk *disk) {
    const struct config_disk *config = disk->config;
    if (config->block_size.text || is_device_path(config->location) || config->size_bytes % 4096)
        return false;
    struct block_disk_report *report = block_disk_describe(disk->block);
    bool is_large = report && report->block_bytes == 4096;
    free(report);
    return is_large;
}

/* A RAM disk is left to get a new identity, since it starts blank. For the same reason `create` is
 * dropped: another state directory would make a missing file again, under the old identity. */
static void pin_disk(struct config_disk *printed, const struct disk *disk) {
    if (printed->kind != DISK_FILE)
        return;
    printed->create.text = NULL;
    if (!printed->serial.text && !printed->naa.text)
        printed->serial.text = disk->identity.serial;
    if (has_unstated_large_blocks(disk))
        printed->block_size.text = "4096";
}

static bool pin_target(struct config_target *printed, uint64_t guid, struct arena *arena) {
    for (size_t index = 0; !printed->srp_guid.text && index < printed->portals_count; index++)
        if (printed->portals[index].catalog_entry.protocols == PROTOCOL_SRP &&
            !(printed->srp_guid.text = arena_format(arena, "%016jx", (uintmax_t)guid)))
            return false;
    return true;
}

static bool pin_options(struct config *printed, const struct server_options *options,
                        struct arena *arena) {
    if (options->memory_bytes &&
        !(printed->memory.text = arena_format(arena, "%ju", (uintmax_t)options->memory_bytes)))
        return false;
    return !options->has_metrics ||
           (printed->metrics.text =
                arena_format(arena, "%s", address_text(&options->metrics_address).text));
}

static bool pin(struct config *printed, const struct server *server, struct arena *arena) {
    const struct generation *generation = server->generation;
    if (!config_spell_out_luns(generation->config))
        return false;
    *printed = *generation->config;
    printed->disks = copy_of(arena, printed->disks, printed->disks_count, sizeof *printed->disks);
    printed->targets =
        copy_of(arena, printed->targets, printed->targets_count, sizeof *printed->targets);
    if (!printed->disks || !printed->targets)
        return false;
    for (size_t index = 0; index < printed->disks_count; index++)
        pin_disk(&printed->disks[index], generation->disks[index]);
    for (size_t index = 0; index < printed->targets_count; index++)
        if (!pin_target(&printed->targets[index], generation->catalog.targets[index].guid, arena))
            return false;
    return pin_options(printed, &server->options, arena);
}

static void print(void *context) {
    struct printing *printing = context;
    char *text = config_print(&printing->config, printing->secrets, printing->error);
    if (text && !(printing->text = json_string_nocheck(text)))
        fail_for_memory(printing->error);
    config_text_free(text);
}

bool config_action(struct action *action) {
    bool has_secrets = json_is_true(json_object_get(action->request, "secrets"));
    struct printing printing = {.arena = arena_create(),
                                .secrets = has_secrets ? SECRETS_INCLUDED : SECRETS_WITHHELD,
                                .error = &action->error};
    if (!printing.arena)
        return fail_for_memory(&action->error);
    if (pin(&printing.config, action->server, printing.arena))
        server_run_blocking(action->server, print, &printing);
    else
        fail_for_memory(&action->error);
    arena_destroy(printing.arena);
    action->result = printing.text;
    const struct config *config = action->server->generation->config;
    for (size_t index = 0; index < config->problem_count; index++)
        action_print(action, "this is not being served, and is left out: %s",
                     config->problems[index]);
    return printing.text != NULL;
}
